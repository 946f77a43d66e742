"""Distribution matching with the two constraints of Deng et al., CVPR 2024. Each is one class's sum, not a mean.

Feature maps are (n, d, m): images, channels and positions.
"""

import torch
from torch import Tensor


def mean_matching(real: Tensor, synthetic: Tensor) -> Tensor:
    return (real.mean(0) - synthetic.mean(0)).square().sum()


def covariance_matching(real: Tensor, synthetic: Tensor) -> Tensor:
    return (_local_covariance(real) - _local_covariance(synthetic)).square().sum()


def class_centralisation(features: Tensor) -> Tensor:
    """The spread of a class's (n, D) synthetic images under a trained network."""
    return (features - features.mean(0)).square().sum()


def _local_covariance(maps: Tensor) -> Tensor:
    """(d, d), centred across the images and summed over the positions."""
    centred = maps - maps.mean(0)
    return torch.einsum("nam,nbm->ab", centred, centred) / len(maps)
