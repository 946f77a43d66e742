"""KCL, TSC, their queue and targets, and TSC's metrics."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from mmconsistent.classification import ClassificationData, ImageBatches
from mmconsistent.contrastive import (
    TSC,
    kcl_loss,
    match_targets,
    tsc_loss,
    tsc_metrics,
    uniform_targets,
)
from mmconsistent.contrastive.key_queue import KeyQueue
from mmconsistent.contrastive.similarity import draw_at_most, unit
from mmconsistent.contrastive.targets import move_centres
from mmconsistent.engine.interfaces import Step

E = torch.eye(2)
ONE_ANCHOR = (E[:1], E[:1], torch.tensor([0]), E, torch.tensor([0, 1]))


def test_known_losses():
    targets = torch.stack([E[0], -E[0]])
    assert kcl_loss(*ONE_ANCHOR, temperature=1).item() == pytest.approx(0.861995, abs=1e-5)
    assert tsc_loss(*ONE_ANCHOR, targets, temperature=1).item() == pytest.approx(1.504417, abs=1e-5)
    assert tsc_loss(*ONE_ANCHOR, targets, temperature=1, form="released").item() == pytest.approx(0.919366, abs=1e-5)


@pytest.mark.parametrize(("k", "drawn"), [(2, 2), (9, 5), (0, 5)])
def test_undrawn_classmates_stay_in_the_denominator(k, drawn):
    queue, labels = E[[1] * 6], torch.tensor([0] * 5 + [-1])
    loss = kcl_loss(*ONE_ANCHOR[:3], queue, labels, k=k, temperature=1)
    assert loss.item() == pytest.approx(math.log(math.e + 6) - 1 / (drawn + 1), abs=1e-5)


def test_positives_are_drawn_uniformly_for_each_anchor():
    torch.manual_seed(0)
    drawn = draw_at_most(torch.tensor([True, False, True, True, True]).repeat(4000, 1), 2)
    assert (drawn.sum(dim=1) == 2).all()
    assert drawn.float().mean(dim=0).tolist() == pytest.approx([0.5, 0, 0.5, 0.5, 0.5], abs=0.03)


@pytest.mark.parametrize(("count", "width"), [(5, 128), (5, 4), (2, 1)])
def test_few_targets_are_a_regular_simplex(count, width):
    targets = uniform_targets(count, width)
    torch.testing.assert_close(targets @ targets.T, (torch.eye(count) * count - 1) / (count - 1))
    torch.testing.assert_close(targets.sum(dim=0), torch.zeros(width))


def test_six_targets_in_three_dimensions_become_an_octahedron():
    targets = uniform_targets(6, 3)
    assert (targets @ targets.T).sort().values.tolist() == [pytest.approx([-1, 0, 0, 0, 0, 1], abs=0.01)] * 6


def test_matching_recovers_a_permutation():
    targets, order = uniform_targets(5, 8), torch.tensor([3, 0, 4, 1, 2])
    assert torch.equal(match_targets(targets[order], targets), order)


def test_centres_move_a_tenth_stay_when_absent_and_start_at_the_first_mean():
    centres = torch.tensor([[1.0, 0], [0, -1], [0, 0]])
    moved = move_centres(centres, torch.tensor([[1.0, 1], [-5, 5], [3, 4]]), torch.tensor([0, 0, 2]))
    torch.testing.assert_close(moved, unit(torch.tensor([[0.9, 0.1], [0, -1], [3, 4]])))


def test_the_queue_wraps_round():
    queue = KeyQueue(8, 2)
    queue.shorten(5)
    queue.push(E[[0, 0, 0]], torch.arange(3))
    assert queue.contents()[1].tolist() == [0, 1, 2, -1, -1]
    queue.push(E[[1, 1, 1]], torch.arange(3, 6))
    assert queue.contents()[1].tolist() == [5, 1, 2, 3, 4]
    assert torch.equal(queue.contents()[0], E[[1, 0, 0, 1, 1]])
    queue.push(torch.ones(7, 2), torch.arange(10, 17))
    assert sorted(queue.contents()[1].tolist()) == [12, 13, 14, 15, 16]


class Pixels(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1) / 255 - 0.5)


def test_a_step_pairs_shuffled_keys_with_their_queries_and_queues_them_afterwards(leaves):
    torch.manual_seed(0)
    network = Pixels(3 * 16 * 16, 4)
    method = TSC(network, 4, 3, queue_size=100, momentum=0.75)
    nn.init.normal_(network.weight)
    method.begin_stage(network, train_size=28, resumed=False, targeted=False)
    assert torch.equal(method.key_encoder.network.weight, network.weight)
    network.weight.data *= 3
    queue_before = [part.clone() for part in method.queue.contents()]
    assert len(queue_before[0]) == 27

    batch = ImageBatches(ClassificationData(str(leaves), 16), 0, 8, views=2).load(0, 0, 1)
    values = method.accumulate_gradients(network, [batch], Step(0, 1))
    torch.testing.assert_close(method.key_encoder.network.weight, network.weight / 2)  # 0.75 · 1 + 0.25 · 3
    images = batch["views"]["pixels"][:, 0].permute(0, 3, 1, 2)
    keys = unit(method.key_encoder(images))
    torch.testing.assert_close(method.queue.keys[:8], keys)
    torch.testing.assert_close(values["loss"], kcl_loss(network(images), keys, batch["labels"], *queue_before))


def test_metrics_of_features_on_the_simplex():
    labels = np.arange(5).repeat(3)
    metrics = tsc_metrics(uniform_targets(5, 8).numpy()[labels], labels, neighbours=2)
    assert metrics == pytest.approx(
        {"alignment": 0, "uniformity": 1.581139, "neighbourhood_uniformity": 1.581139}, abs=1e-5
    )


def test_neighbourhood_uniformity_grows_to_uniformity():
    torch.manual_seed(0)
    features, labels = unit(torch.randn(30, 4)).numpy(), np.arange(30) % 6
    metrics = [tsc_metrics(features, labels, neighbours=k) for k in (1, 2, 3, 4, 5, 10)]
    values = [each["neighbourhood_uniformity"] for each in metrics]
    assert values == sorted(values)
    assert values[-2] == values[-1] == pytest.approx(metrics[0]["uniformity"])


def test_alignment_and_reasonability_by_hand():
    features, labels = np.array([[0.6, 0.8], [0.6, -0.8], [0.8, 0.6], [-1, 0]]), np.array([0, 0, 1, 3])
    distances = np.abs(np.arange(4) - np.arange(4)[:, None])  # class 2 has no features
    metrics = tsc_metrics(features, labels, neighbours=1, class_distances=distances)
    assert metrics["alignment"] == pytest.approx(2 * 1.6 / 4 / 3)
    assert metrics["reasonability"] == pytest.approx((1 + 1 + 2) / 3)
