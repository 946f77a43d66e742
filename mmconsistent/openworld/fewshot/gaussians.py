"""Gaussians fitted to sets of local descriptors."""

from typing import NamedTuple

import torch
from torch import Tensor

RIDGE = 0.01


class Gaussian(NamedTuple):
    mean: Tensor  # (..., d)
    covariance: Tensor  # (..., d, d)


def covariance(descriptors: Tensor) -> Tensor:
    """(..., n, d) -> (..., d, d), with the divisor n − 1."""
    centred = descriptors - descriptors.mean(-2, keepdim=True)
    return centred.mT @ centred / max(1, descriptors.shape[-2] - 1)


def fit_gaussian(descriptors: Tensor) -> Gaussian:
    """In float64: with fewer descriptors than channels, float32's rounding can outweigh the ridge."""
    spread = covariance(descriptors.double())
    return Gaussian(descriptors.double().mean(-2), spread + RIDGE * torch.eye(spread.shape[-1]).to(spread))


def gaussian_kl(first: Gaussian, second: Gaussian) -> Tensor:
    """KL(first ‖ second), broadcast over the leading dimensions. Values that are not finite give NaN, not an error."""
    first_root, second_root = (torch.linalg.cholesky_ex(gaussian.covariance).L for gaussian in (first, second))
    precision = _inverse_from_root(second_root)
    trace = torch.einsum("...ij,...ij->...", precision, first.covariance)  # it forms no matrix for each pair
    log_ratio = _log_determinant(second_root) - _log_determinant(first_root)
    return (trace + _squared_distance(first, second, precision) + log_ratio - first.mean.shape[-1]) / 2


def task_conditioned_distance(first: Gaussian, second: Gaussian, task: Gaussian) -> Tensor:
    """TCD: how far two Gaussians' means and covariances lie apart, measured in the task's covariance."""
    precision = _inverse_from_root(torch.linalg.cholesky_ex(task.covariance).L)
    change = (first.covariance - second.covariance) @ precision
    return _squared_distance(first, second, precision) + (change * change.mT).sum((-2, -1))


def _inverse_from_root(root: Tensor) -> Tensor:
    inverse_root = torch.linalg.solve_triangular(root, torch.eye(root.shape[-1]).to(root), upper=False)
    return inverse_root.mT @ inverse_root


def _squared_distance(first: Gaussian, second: Gaussian, precision: Tensor) -> Tensor:
    difference = first.mean - second.mean
    return (torch.einsum("...i,...ij->...j", difference, precision) * difference).sum(-1)


def _log_determinant(root: Tensor) -> Tensor:
    return 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
