"""Judging labels by the other images' labels: small classifiers on frozen features, cross-validated.

The features come from a network that has never seen the labels. Those of the user's model would not do, since a
fine-tuned network carries its training labels in them.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from mmconsistent.auditing.findings import log_odds
from mmconsistent.backbones import backbone_settings
from mmconsistent.classification.encoder import Encoder
from mmconsistent.data.images import StrPath
from mmconsistent.data.likeness import Pictures, find_links, groups_of
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.distributed import cpu_has_bfloat16, current_device
from mmconsistent.engine.earlier_run import trained_images

BACKBONE = {"type": "TimmBackbone", "name": "vit_small_patch14_dinov2.lvd142m"}
FOLDS = 5
LEAST_EXAMPLES = 3  # of a class in the other folds, for its labels to be judged
BATCH = 32


class FrozenFeatures:
    def __init__(self, backbone: StrPath | None) -> None:
        self.encoder = Encoder(BACKBONE | ({} if backbone is None else backbone_settings(str(backbone))))
        self.encoder.backbone.init_weights()
        self.encoder.requires_grad_(False).eval().to(current_device())

    @torch.no_grad()
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 RGB (N, 3, S, S) -> maps (N, D, H, W), on the CPU."""
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
            maps = [self.encoder.feature_map(batch.to(current_device())) for batch in images.split(BATCH)]
        return torch.cat(maps).float().cpu()


def may_have_trained_on(checkpoint: Checkpoint, paths: Sequence[str]) -> np.ndarray:
    """(N,) bool. A model that does not say, such as another library's, may have trained on any."""
    trained = trained_images(checkpoint)
    return np.ones(len(paths), bool) if trained is None else trained.has_seen(paths, surely=False)


def deal_folds(paths: Sequence[str]) -> np.ndarray:
    """(N,) each image's fold. Copies and neighbouring frames share their faults, and so share a fold."""
    pictures, folds = Pictures.of(paths), np.zeros(len(paths), int)
    groups = groups_of(find_links(pictures, compare_closely=False).alike, len(pictures.paths))[pictures.of_path]
    if np.bincount(groups).max() > len(paths) / 2:  # one video is cut into runs of frames
        return pictures.of_path * FOLDS // len(pictures.paths)
    for fold, (_, own) in enumerate(GroupKFold(min(FOLDS, len(set(groups)))).split(folds, groups=groups)):
        folds[own] = fold
    return folds


def out_of_fold(
    features: np.ndarray, targets: np.ndarray, count: int, folds: np.ndarray, strength: float = 10
) -> np.ndarray:
    """(N, count) probabilities, each from a logistic regression on the other folds' rows whose target is not -1.

    They are NaN for a target of which those folds have too few examples. Targets weigh alike, or every label of a rare
    class would be suspect. ``strength`` is scikit-learn's C: low enough that a few wrong labels change little.
    """
    probabilities = np.full((len(features), count), np.nan)
    for fold in np.unique(folds):
        rows = (targets >= 0) & (folds != fold)
        rows &= np.bincount(targets[rows], minlength=count)[targets] >= LEAST_EXAMPLES
        if len(known := np.unique(targets[rows])) > 1:
            with warnings.catch_warnings():  # the last digits do not change a ranking
                warnings.simplefilter("ignore", ConvergenceWarning)
                warnings.filterwarnings("ignore", "The number of unique classes")
                head = LogisticRegression(C=strength, class_weight="balanced").fit(features[rows], targets[rows])
            probabilities[np.ix_(folds == fold, known)] = head.predict_proba(features[folds == fold])
    return probabilities


def class_doubts(
    by_model: np.ndarray, by_second: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From two witnesses' (N, C) probabilities: the likeliest other class, and their log odds against the label."""
    is_label = labels[:, None] == np.arange(by_model.shape[1])
    model, second = (np.where(is_label, -1, np.nan_to_num(own)) for own in (by_model, by_second))

    def against(others: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        rival = others.max(axis=1).clip(min=1e-9)
        return log_odds(rival / (rival + probabilities[is_label]))

    return (model + second).argmax(axis=1), against(model, by_model), against(second, by_second)


def standardised(features: np.ndarray) -> np.ndarray:
    """Centred, with rows of length 1 on average."""
    centred = features.astype(np.float32) - features.mean(axis=0, dtype=np.float32)
    return centred / max(float(np.sqrt(np.square(centred).sum(axis=1).mean())), 1e-12)
