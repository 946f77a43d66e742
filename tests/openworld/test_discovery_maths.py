import math
from itertools import product

import numpy as np
import pytest
import torch

from mmconsistent.classification.inference import unit_rows
from mmconsistent.errors import UserError
from mmconsistent.openworld.discovery import losses
from mmconsistent.openworld.discovery.evaluator import clustering_accuracy, kmeans_groups
from mmconsistent.openworld.discovery.graph import cut_graph, damp_nuisance
from mmconsistent.openworld.divergences import symmetric_kl

LABELS = torch.tensor([1, -1, 0, -1, -1])


def cosines(*shape):
    return 2 * torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) - 1


def test_the_symmetric_divergence():
    logits = torch.tensor([0.75, 0.25]).log()
    assert symmetric_kl(logits, logits.flip(0)).item() == pytest.approx(math.log(3) / 2, abs=1e-5)


def test_sinkhorn_scales_groups_then_images():
    expected = (cosines(8, 3).double() / 0.05).exp()
    for _ in range(3):
        expected /= 3 * expected.sum(0)
        expected /= 8 * expected.sum(1, keepdim=True)
    torch.testing.assert_close(losses.sinkhorn(cosines(8, 3)), 8 * expected.float())
    torch.testing.assert_close(losses.sinkhorn(torch.ones(8, 4).half()), torch.full((8, 4), 0.25))
    assert losses.sinkhorn(cosines(8, 3), rounds=500).sum(0).tolist() == pytest.approx([8 / 3] * 3, abs=0.02)


def test_each_large_view_supervises_the_three_others():
    known, groups, terms = cosines(4, 5, 2), cosines(4, 2, 5, 3), []
    for head, large, view in product(range(2), range(2), range(4)):
        targets = torch.zeros(5, 5)
        targets[0, 1] = targets[2, 0] = 1
        targets[LABELS < 0, 2:] = losses.sinkhorn(groups[large, head, LABELS < 0])
        if view != large:
            terms.append(
                torch.nn.functional.cross_entropy(torch.cat([known[view], groups[view, head]], 1) / 0.1, targets)
            )
    torch.testing.assert_close(
        losses.swapped_cross_entropy(known, groups, LABELS, 2), torch.tensor(terms).view(2, 6).mean(1)
    )


def test_assigned_groups_replace_sinkhorns():
    known, groups, assigned = cosines(2, 5, 2), cosines(2, 1, 5, 3), torch.tensor([0, 2, 0, 2, 2])
    logits = torch.cat([known, groups[:, 0]], 2).flatten(0, 1) / 0.1
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 4, 0, 4, 4]).repeat(2))
    torch.testing.assert_close(losses.swapped_cross_entropy(known, groups, LABELS, 2, assigned), expected[None])


def test_the_graph_finds_a_small_group_where_kmeans_splits_the_large_one():
    rng, truth = np.random.default_rng(0), np.repeat([0, 1], [200, 15])
    features = np.column_stack([rng.uniform(-1, 1, 215) * (1 - truth), 0.5 * truth, np.full(215, 3)])
    features = unit_rows(features + rng.normal(0, 0.03, features.shape))
    assert clustering_accuracy(truth, kmeans_groups(features, 2)) < 0.7
    graph = cut_graph(features, 2)
    assert clustering_accuracy(truth, graph.groups) == 1
    assert (truth[graph.neighbours] == truth[:, None]).all()
    with_copies = cut_graph(np.vstack([features, np.repeat(features[:1], 30, 0)]), 2)
    assert clustering_accuracy(np.pad(truth, (0, 30)), with_copies.groups) == 1
    with pytest.raises(UserError, match="2 different unlabelled images are too few for 2 groups"):
        cut_graph(features[[0, 1, 1]], 2)


def test_what_varies_within_the_known_classes_is_damped():
    known = np.array([[1, 1, 0], [-1, 1, 0], [1, 0, 1], [-1, 0, 1]])  # all of the variance is in x: 3 times the mean
    damped = damp_nuisance(np.array([[2.0, 1, 0], [0, 1, 0], [0, 1, 1]]), known, np.array([0, 0, 1, 1]))
    assert damped[1:] @ damped[0] == pytest.approx([0.5**0.5, 0.5])
    assert np.isfinite(damp_nuisance(damped, known, np.arange(4))).all()  # one image a class


def test_the_inter_class_term_is_the_mean_over_mixed_pairs():
    known, groups = cosines(4, 5, 2), cosines(4, 2, 5, 3)
    logits = losses.joint_logits(known, groups)
    pairs = [symmetric_kl(logits[:, :, i], logits[:, :, j]).mean() for i, j in product((0, 2), (1, 3, 4))]
    divergence = losses.inter_class_divergence(known, groups, LABELS)
    torch.testing.assert_close(divergence, torch.stack(pairs).mean())
    assert 0 < divergence < 20
    assert losses.inter_class_divergence(known, groups, LABELS.abs()) == 0


def test_the_intra_class_term_compares_views_under_an_images_own_head():
    known, groups = cosines(2, 5, 2), cosines(2, 1, 5, 3)
    expected = (
        symmetric_kl(*known[:, [0, 2]] / 0.1).mean() / 2 + symmetric_kl(*groups[:, :, [1, 3, 4]] / 0.1).mean() / 3
    )
    torch.testing.assert_close(losses.intra_class_divergence(known, groups, LABELS), expected)
    assert losses.intra_class_divergence(known[[0, 0]], groups[[0, 0]], LABELS.abs()) == 0


def test_clustering_accuracy_maps_groups_to_classes_one_to_one():
    truth = np.array([0, 0, 1, 1, 2, 2])
    assert clustering_accuracy(truth, np.array([1, 1, 0, 0, 0, 2])) == pytest.approx(5 / 6)
    assert clustering_accuracy(truth, np.array([1, 1, -1, -1, 0, 2])) == pytest.approx(3 / 6)
