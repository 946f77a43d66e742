"""Topping up the rare looks within a class: K-means sub-clusters, filled with elastically deformed copies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmengine.dist import is_main_process

from mmconsistent.backbones import backbone_settings
from mmconsistent.classification.encoder import Encoder
from mmconsistent.classification.inference import encode_images, unit_rows
from mmconsistent.data.class_names import relabel
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.checks import check_choice, check_count, check_range
from mmconsistent.engine.distributed import current_device, gather_lists

_LARGEST_SIZE = 224  # ImageNet networks' own


def top_up(clusters: np.ndarray, rng: np.random.Generator, *, fill: str, max_repeat: int) -> np.ndarray:
    """Positions of the members to copy, so that the smallest sub-cluster, or all, reach the size of the largest.

    No sub-cluster grows beyond ``max_repeat`` times its size, so that a few outliers cannot dominate.
    """
    names, sizes = np.unique(clusters, return_counts=True)
    filled = [sizes.argmin()] if fill == "smallest" else range(len(names))
    wanted = np.minimum(sizes.max(), max_repeat * sizes) - sizes
    return np.concatenate([rng.choice(np.flatnonzero(clusters == names[index]), wanted[index]) for index in filled])


@dataclass(frozen=True)
class Subclusters:
    """A batch source's ``subclusters``.

    Attributes:
        classes: The classes to top up. None takes the one with the fewest training images.
        clusters: K-means' K.
        fill: "smallest" or "all" sub-clusters.
        max_repeat: The most that a sub-cluster is multiplied by.
        backbone: The timm name or backbone file whose features are clustered.
        download: False leaves a named backbone untrained, for runs without a network.
        sigma, alpha: The deformation's smoothness and strength, in pixels.
    """

    classes: Sequence[str] | None = None
    clusters: int = 5
    fill: str = "smallest"
    max_repeat: int = 10
    backbone: str = "resnet18.tv_in1k"
    download: bool = True
    sigma: float = 8.0
    alpha: float = 36.0

    def __post_init__(self) -> None:
        check_choice("subclusters.fill", self.fill, ("smallest", "all"))
        check_count("subclusters.clusters", self.clusters)
        check_count("subclusters.max_repeat", self.max_repeat)
        check_range("subclusters.sigma", self.sigma, 0.1)

    def copies(self, train: ClassificationSet, image_size: int, seed: int) -> np.ndarray:
        """The positions in ``train`` of the virtual copies, the same on every rank."""
        from sklearn.cluster import KMeans

        present, counts = np.unique(train.labels, return_counts=True)
        chosen = present[[counts.argmin()]]
        if self.classes is not None:
            chosen = np.intersect1d(relabel(np.arange(len(self.classes)), self.classes, train.classes), present)
        encoder, copies = self._encoder(seed), []
        for label in chosen:
            members = np.flatnonzero(train.labels == label)
            features = encode_images(encoder, train.subset(members).read, len(members), min(image_size, _LARGEST_SIZE))
            if is_main_process():  # K-means' sums depend on the thread count
                count = min(self.clusters, len(np.unique(features, axis=0)))
                clusters = KMeans(count, n_init=10, random_state=seed).fit_predict(unit_rows(features))
                rng = keyed_rng(seed, "top up", label)
                copies += members[top_up(clusters, rng, fill=self.fill, max_repeat=self.max_repeat)].tolist()
        return np.array(gather_lists(copies), np.int64)

    def _encoder(self, seed: int) -> Encoder:
        settings = backbone_settings(self.backbone)
        if not self.download and settings["weights"] == "pretrained":
            settings["weights"] = None
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            encoder = Encoder({"type": "TimmBackbone", **settings})
            encoder.backbone.init_weights()
        return encoder.to(current_device()).eval()
