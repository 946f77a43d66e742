"""Losses, pooling, schedules and scores against values worked out by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mmconsistent.classification import focal_loss
from mmconsistent.classification.classifier import mix_up
from mmconsistent.classification.embedding_metrics import centroid_metrics, silhouettes
from mmconsistent.classification.encoder import Encoder, GridPooling
from mmconsistent.classification.figures import embedding_figure, tsne_maps
from mmconsistent.classification.head import ClassifierHead
from mmconsistent.classification.losses import inverse_frequency_weights, prior_shift
from mmconsistent.engine.config import read_config
from mmconsistent.engine.schedule import LRSchedule
from mmconsistent.reports.pictures import confusion_figure
from mmconsistent.scoring.class_metrics import confusion_matrix, overall_scores, per_class_scores


def parameter_count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(("probability", "expected"), [(0.5, 0.173287), (0.9, 0.00105361)])
def test_focal_loss(probability, expected):
    logits = torch.tensor([[probability, 1 - probability]]).log()
    assert focal_loss(logits, torch.eye(2)[:1]).item() == pytest.approx(expected, rel=1e-5)


def test_a_certain_answer_has_a_finite_focal_gradient():
    logits = torch.tensor([[200.0, 0]], requires_grad=True)
    focal_loss(logits, torch.eye(2)[:1], gamma=0.5).backward()
    assert logits.grad.isfinite().all()


def test_cross_entropy_on_mixed_labels():
    torch.manual_seed(0)
    logits, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, 2])
    targets = F.one_hot(labels).float()
    assert torch.equal(mix_up(targets, 1.0), targets)
    torch.testing.assert_close(mix_up(targets, 0.3).sum(dim=1), torch.ones(4))
    expected = 0.3 * F.cross_entropy(logits, labels) + 0.7 * F.cross_entropy(logits, labels.roll(1))
    torch.testing.assert_close(focal_loss(logits, mix_up(targets, 0.3), gamma=0), expected)


def test_a_class_without_images_gets_no_weight_and_no_shift():
    assert inverse_frequency_weights(np.array([30, 10, 0])) == pytest.approx([2 / 3, 2, 0])
    shift = prior_shift(torch.tensor([0.75, 0.25, 0]), torch.tensor([0.5, 0.5, 0]))
    assert shift.exp().tolist() == pytest.approx([1.5, 0.5, 1])


@pytest.mark.parametrize("size", [(16, 16), (7, 10), (3, 1)])
def test_grid_pooling_is_adaptive_average_pooling(size):
    torch.manual_seed(0)
    pooling, feature_map = GridPooling(6, channels=5), torch.randn(2, 6, *size)
    torch.testing.assert_close(
        pooling(feature_map), F.adaptive_avg_pool2d(pooling.reduce(feature_map).relu(), 4).flatten(1)
    )


@torch.no_grad()
def test_the_cassava_encoders_sizes():
    encoder = Encoder({"type": "TimmBackbone", "name": "efficientnet_b3", "weights": None}, {}).eval()
    (feature_map,) = encoder.backbone(torch.ones(1, 3, 512, 512))
    assert feature_map.shape == (1, 1536, 16, 16)
    assert (encoder.width, parameter_count(encoder.grid), round(parameter_count(encoder.backbone), -5)) == (
        8192,
        786_944,
        10_700_000,
    )
    torch.testing.assert_close(
        encoder.grid(feature_map).view(512, 16).mean(dim=1), encoder.grid.reduce(feature_map).relu().mean(dim=(0, 2, 3))
    )


def test_the_vit_heads_size():
    assert parameter_count(ClassifierHead(768, 5, **read_config("cassava_vit").model.head).body) == 98_432


def test_the_recipes_learning_rates():
    assert 3e-4 * LRSchedule(**read_config("cassava_supcon").stages.classifier.lr_schedule).factor(
        5, 10
    ) == pytest.approx(1.55e-4)
    vit = LRSchedule(**read_config("cassava_vit").lr_schedule)
    rates = [3e-5 * vit.factor(step, 2000) for step in (0, 100, 1050, 2000, 3000)]
    assert rates == pytest.approx([3e-7, 3e-5, 1.65e-5, 3e-6, 3e-6])


def test_scores_count_classes_that_are_never_predicted_or_never_true():
    labels, predicted = np.array([0, 1, 1, 1]), np.array([1, 1, 1, 2])
    assert confusion_matrix(labels, predicted, 4).tolist() == [[0, 1, 0, 0], [0, 2, 1, 0], [0] * 4, [0] * 4]
    assert overall_scores(labels, predicted) == pytest.approx({"accuracy": 0.5, "macro_f1": 2 / 9})
    assert per_class_scores(labels, predicted, "abcd") == {
        "a": {"images": 1, "recall": 0, "precision": 0, "f1": 0},
        "b": pytest.approx({"images": 3, "recall": 2 / 3, "precision": 2 / 3, "f1": 2 / 3}),
    }


def test_silhouettes_and_centroids():
    points, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
    assert silhouettes(points, labels).mean() == pytest.approx(0.899749, abs=1e-5)
    assert silhouettes(points, np.array([0, 0, 0, 1]))[3] == 0
    assert not silhouettes(points, np.zeros(4)).any()
    assert centroid_metrics(points, labels) == {"distance_to_centroid": 0.5, "centroid_distances": [[0, 10], [10, 0]]}


def test_figures_cope_with_few_points_and_odd_names():
    features = np.random.default_rng(0).normal(size=(5, 64))
    maps, components, variance = tsne_maps(features)
    assert ([points.shape for points in maps], components, variance) == ([(5, 2)] * 2, 4, pytest.approx(1))
    assert embedding_figure(np.ones((9, 4)), np.zeros(9, int), ["a"], "") is None
    assert confusion_figure(np.eye(2, dtype=int), [r"$\oops{$", "木薯"]).mode == "RGB"
