"""The groups of discovery_tiny's graph against K-means, for every choice of a set's new classes."""

import argparse
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np

from mmconsistent.classification.frozen_encoder import RememberingEncoder
from mmconsistent.classification.inference import encode_images, unit_rows
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.config import read_config
from mmconsistent.openworld.discovery.evaluator import clustering_accuracy, kmeans_groups
from mmconsistent.openworld.discovery.graph import cut_graph, damp_nuisance

RECIPE = read_config("discovery_tiny")
NEW = RECIPE.data.new_classes
SIZES = {"all": (None,) * NEW, "100, 100, 100": (100, 100, 100), "100, 50, 20": (100, 50, 20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="its training part is used")
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps the features of one data set")
    args = parser.parse_args()

    images = read_classification(args.data, split="train")
    features = _stored_features(images, args.work_dir / "features.npy")
    print("images a group | choices | K-means | K-means, damped | graph | graph, damped | better | worse | worst")
    for name, sizes in SIZES.items():
        rows = 100 * np.array(list(_accuracies(features, images.labels, sizes)))
        gains = rows[:, -1] - rows[:, 0]
        cells = [len(rows), *(f"{mean:.1f}" for mean in rows.mean(0)), (gains > 0).sum(), (gains < 0).sum()]
        print(name, *cells, f"{gains.min():+.1f}", sep=" | ", flush=True)


def _stored_features(images: ClassificationSet, file: Path) -> np.ndarray:
    if not file.exists():
        encoder = RememberingEncoder(RECIPE.model.backbone).eval()
        encoder.backbone.init_weights()
        encoder.remember_features()
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, encode_images(encoder, images.read, len(images), RECIPE.data.image_size))
    return np.load(file)


def _accuracies(features: np.ndarray, labels: np.ndarray, sizes: tuple[int | None, ...]) -> Iterator[list[float]]:
    """Leaves out the last choice, the last three classes, on which the method's constants were chosen."""
    for number, choice in enumerate(list(combinations(np.unique(labels), NEW))[:-1]):
        rng, is_known = np.random.default_rng(number), ~np.isin(labels, choice)
        members = [rng.permutation(np.flatnonzero(labels == label)) for label in rng.permutation(choice)]
        rows = np.concatenate([own[:size] for own, size in zip(members, sizes, strict=True)])
        both = unit_rows(features[rows]), damp_nuisance(features[rows], features[is_known], labels[is_known])
        found = [*(kmeans_groups(own, NEW) for own in both), *(cut_graph(own, NEW).groups for own in both)]
        yield [clustering_accuracy(labels[rows], groups) for groups in found]


if __name__ == "__main__":
    main()
