"""Samplers, sub-clusters, SMOTE and soft labels."""

import numpy as np
import pytest
import torch

from mmconsistent.classification import ClassificationData, Classifier, FeatureBatches, ImageBatches
from mmconsistent.classification.sampling import make_sampler
from mmconsistent.classification.smote import smote
from mmconsistent.classification.soft_labels import inverse_distance_weights
from mmconsistent.classification.subclusters import top_up
from mmconsistent.engine.loading import StepBatches
from tests.classification.leaves import CLASSES, write_folders

LABELS = np.repeat(range(5), [50, 100, 110, 615, 125])
EVERYTHING = {"rotation": 15, "flip": 0.5, "hue": 0.1, "rand_augment": "rand-n2-m9", "cutout": {"along_veins": True}}


def frozen_classifier(data):
    torch.manual_seed(0)
    model = Classifier(CLASSES, {"type": "TimmBackbone", "name": "test_convnext", "weights": None})
    model.begin_stage(data, resumed=False, encoder="frozen")
    return model


def test_balanced_batches_rotate_their_spare_slots_and_use_up_each_class():
    sampler = make_sampler("balanced", LABELS, 5, 128, seed=0)
    batches = np.array([sampler.batch(step) for step in range(5)])
    assert all(sorted(np.bincount(LABELS[batch])) == [25, 25, 26, 26, 26] for batch in batches)
    assert np.bincount(LABELS[batches.ravel()]).tolist() == [128] * 5
    assert len(set(batches[LABELS[batches] == 3])) == 128
    assert np.array_equal(make_sampler("balanced", LABELS, 5, 128, seed=0).batch(4), batches[4])


@pytest.mark.parametrize("batch_size", [6, 7])
def test_small_batches_hold_at_least_two_of_each_of_their_classes(batch_size):
    sampler = make_sampler("balanced", LABELS, 6, batch_size, seed=0)
    counts = np.array([np.bincount(LABELS[sampler.batch(step)], minlength=5) for step in range(50)])
    assert (counts.sum(axis=1) == batch_size).all()
    assert not (counts == 1).any()
    assert counts.sum(axis=0) / counts.sum() == pytest.approx([0.2] * 5, abs=0.03)
    assert sampler.class_shares.tolist() == [0.2] * 5 + [0]


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_weighted_sampling(power):
    sampler = make_sampler("weighted", LABELS, 5, 20000, seed=0, balance_power=power)
    expected = np.bincount(LABELS) ** (1 - power) / (np.bincount(LABELS) ** (1 - power)).sum()
    assert sampler.class_shares == pytest.approx(expected)
    assert np.bincount(LABELS[sampler.batch(0)]) / 20000 == pytest.approx(expected, abs=0.01)


def test_a_batch_does_not_depend_on_its_split_or_on_the_workers(leaves):
    batches = ImageBatches(ClassificationData(str(leaves), 32), 0, 7, views=2, sampling="balanced", augment=EVERYTHING)
    whole, parts = batches.load(3, 0, 1), [batches.load(3, part, 3) for part in range(3)]
    assert torch.equal(whole["labels"], torch.cat([part["labels"] for part in parts]))
    for name, values in whole["views"].items():
        assert torch.equal(values, torch.cat([part["views"][name] for part in parts]))
    assert len(whole["views"]["warp"].flatten(0, 1).unique(dim=0)) == 14
    from_workers = list(StepBatches(batches).iterate(range(2, 4), workers=2))
    torch.testing.assert_close(from_workers[1][0], whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sizes", "fill", "expected"),
    [
        ([50, 30, 10], "smallest", [50, 30, 50]),
        ([50, 30, 10], "all", [50, 50, 50]),
        ([50, 2], "all", [50, 20]),
        ([4], "all", [4]),
    ],
)
def test_sub_clusters_are_topped_up(sizes, fill, expected):
    clusters = np.repeat(range(len(sizes)), sizes)
    copies = top_up(clusters, np.random.default_rng(0), fill=fill, max_repeat=10)
    assert np.bincount(np.concatenate([clusters, clusters[copies]])).tolist() == expected


def test_virtual_copies_are_deformed_training_images_of_the_chosen_class(leaves):
    data = ClassificationData(str(leaves), 32)
    settings = {"classes": ["mosaic"], "clusters": 3, "fill": "all", "backbone": "test_resnet", "download": False}
    batches = ImageBatches(data, 0, 8, subclusters=settings)
    batches.prepare(None)
    copies = batches.pool[len(data.train_set) :]
    assert set(data.train_set.labels[copies]) == {1}
    batches.global_batch = len(batches.pool)
    batches.prepare(None)
    assert len(batches.load(0, 0, 1)["views"]["pixels"].unique(dim=0)) == len(data.train_set) + len(copies)


def test_smote_meets_the_counts_with_points_between_near_classmates():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(34, 6)), np.repeat(range(4), [20, 10, 3, 1])
    blends = smote(features, labels, np.array([20, 25, 20, 4]), rng)
    assert np.bincount(labels[blends.first]).tolist() == [20, 25, 20, 4]
    assert np.array_equal(labels[blends.first], labels[blends.second])
    new, first, second = blends.features(features, np.arange(69)), features[blends.first], features[blends.second]
    assert np.array_equal(new[:34], features)
    np.testing.assert_allclose(
        *(
            np.linalg.norm(new - first, axis=1) + np.linalg.norm(new - second, axis=1),
            np.linalg.norm(first - second, axis=1),
        )
    )
    for start, end in zip(blends.first[34:49], blends.second[34:49], strict=True):
        assert end in 20 + np.linalg.norm(features[20:30] - features[start], axis=1).argsort()[1:6]


def test_inverse_distance_weights():
    centroids = np.diag([0.5, 1, 1, 1, 1])
    assert inverse_distance_weights(np.zeros((1, 5)), centroids)[0] == pytest.approx([1 / 3, *[1 / 6] * 4])
    np.testing.assert_allclose(inverse_distance_weights(centroids, centroids), np.eye(5), atol=1e-5)


def test_soft_targets_do_not_depend_on_the_validation_set(leaves, tmp_path):
    loaded = []
    for seed, classes in enumerate([CLASSES, CLASSES[::-1]], start=1):
        data = ClassificationData(str(leaves), 32, val=str(write_folders(tmp_path / str(seed), 2, classes, seed)))
        batches = FeatureBatches(data, 0, 60, smote=True, soft_labels=True)
        batches.prepare(frozen_classifier(data))
        loaded.append(batches.load(0, 0, 1))
    torch.testing.assert_close(*loaded, rtol=0, atol=0)
    targets = loaded[0]["targets"]
    assert targets.argmax(dim=1).bincount().tolist() == [20, 20, 20]
    torch.testing.assert_close(targets.sum(dim=1), torch.ones(60))
    assert ((targets.amax(dim=1) > 0.8) & (targets.amin(dim=1) > 0)).all()
