import math

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import cross_entropy

from mmconsistent.backbones import TimmBackbone
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.images import PathList
from mmconsistent.engine.interfaces import Step
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError
from mmconsistent.openworld import FewShotLearner
from mmconsistent.openworld.fewshot.defence import ATTACKS, Defence, harmonic_mean, perturb
from mmconsistent.openworld.fewshot.episodes import EpisodeSampler
from mmconsistent.openworld.fewshot.evaluator import mean_and_interval
from mmconsistent.openworld.fewshot.gaussians import (
    Gaussian,
    covariance,
    fit_gaussian,
    gaussian_kl,
    task_conditioned_distance,
)
from mmconsistent.openworld.fewshot.methods import Sizes, dn4
from mmconsistent.openworld.fewshot.methods.adm import kl_scores
from mmconsistent.openworld.fewshot.methods.covamnet import covariance_similarities
from mmconsistent.openworld.fewshot.methods.dn4 import dn4_scores

METHODS = [
    {"type": name}
    for name in ("DN4", "CovaMNet", "ADM", "KLMeasure", "ProtoNet", "BaselinePlusPlus", "NearestClassMean")
]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def normal(mean, variance):
    return Gaussian(torch.tensor([mean]), torch.tensor([[variance]]))


def test_episodes_never_repeat_a_sample_and_label_their_queries():
    labels = np.repeat(range(6), [9, 9, 9, 9, 9, 4])
    samples = ClassificationSet(tuple("abcdef"), PathList(map(str, range(len(labels)))), labels)
    for seed in range(20):
        support, queries, rows = EpisodeSampler(samples, 5, 2, 3, "test").draw(np.random.default_rng(seed))
        assert len({*support.flat, *queries}) == 25
        assert (labels[support] == labels[support[:, :1]]).all()
        assert (labels[queries] == labels[support[rows, 0]]).all()
    with pytest.raises(UserError, match=r"6 classes with 2 \+ 3 samples, but the test part has 5"):
        EpisodeSampler(samples, 6, 2, 3, "test")


def test_the_interval_is_students():
    assert mean_and_interval([0.5, 0.6, 0.7, 0.8, 0.9]) == pytest.approx((0.7, 0.196324), abs=1e-5)


def test_conv64f_has_the_published_size():
    backbone = TimmBackbone("conv64f", weights=None, strides=None)
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 112_832
    assert backbone(torch.zeros(1, 3, 84, 84))[0].shape == (1, 64, 21, 21)


@pytest.mark.parametrize("settings", [*METHODS, {"type": "KLMeasure", "contrastive": True}], ids=str)
def test_scores_follow_the_classes_and_ignore_the_order_of_examples_and_other_queries(settings):
    method = build(MODELS, settings, sizes=Sizes(9, 4, 7)).eval()
    queries, support = random(5, 9, 4), [random(count, 9, 4, seed=count) for count in (1, 2, 3)]
    scores = method(queries, support)
    reordered = method(queries, [support[c].flip(0) for c in (2, 0, 1)])
    torch.testing.assert_close(reordered, scores[:, [2, 0, 1]], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(method(queries[:1], support), scores[:1], atol=1e-4, rtol=1e-4)


def test_dn4(monkeypatch):
    query, pool = torch.tensor([[[1.0, 0], [0, 1]]]), torch.tensor([[[1.0, 0], [1, 1], [-1, 0]]])
    assert dn4_scores(query, [pool], 2).item() == pytest.approx(1 + math.sqrt(2), abs=1e-5)
    images = random(3, 9, 4)
    torch.testing.assert_close(dn4_scores(images, [images], 1), torch.full((3, 1), 9.0))
    scores = dn4_scores(random(2, 9, 4, seed=1), [images], 3)
    monkeypatch.setattr(dn4, "MAX_SIMILARITIES", 100)
    torch.testing.assert_close(
        dn4_scores(3 * random(2, 9, 4, seed=1).flip(1), [images * images[..., :1].exp()], 3), scores
    )
    assert dn4_scores(torch.zeros(1, 9, 4), [images], 3) == 0
    with pytest.raises(UserError, match="4 neighbours"):
        dn4_scores(query, [pool], 4)


def test_covamnet():
    pool, query = torch.tensor([[[1.0, 0], [-1, 0], [0, 2], [0, -2]]]), torch.tensor([[[3.0, 0], [4, 1]]])
    torch.testing.assert_close(covariance(pool[0]), torch.diag(torch.tensor([2 / 3, 8 / 3])))
    for moved in (pool, pool + torch.tensor([5.0, -7])):
        assert covariance_similarities(query, [moved])[0, 0].tolist() == pytest.approx([0.24, 3.093333], abs=1e-5)
    assert (covariance_similarities(random(3, 9, 4), [random(2, 9, 4, seed=1)]) >= 0).all()


def test_covamnet_prefers_the_shape_of_a_class_to_its_spread():
    diagonal = random(2, 50, 1).expand(-1, -1, 2)
    query, support = diagonal[:1], [diagonal[1:], 10 * random(1, 50, 2, seed=1)]
    assert covariance_similarities(query, support).sum(2).argmax() == 1
    assert build(MODELS, {"type": "CovaMNet"}, sizes=Sizes(50, 2, 7)).eval()(query, support).argmax() == 0


def test_the_divergence_between_gaussians():
    assert gaussian_kl(normal(0.0, 1.0), normal(0.0, 4.0)).item() == pytest.approx(0.318147, abs=1e-5)
    assert gaussian_kl(normal(0.0, 4.0), normal(0.0, 1.0)).item() == pytest.approx(0.806853, abs=1e-5)
    assert gaussian_kl(normal(3.0, 1.0), normal(1.0, 1.0)).item() == pytest.approx(2)
    query, pool = random(1, 9, 4), random(2, 9, 4, seed=1)
    expected = kl_divergence(*(MultivariateNormal(*fit_gaussian(own.flatten(0, 1))) for own in (query, pool)))
    assert kl_scores(query, [pool, query])[0].tolist() == pytest.approx([-expected.item(), 0], abs=1e-5)
    both = kl_scores(query, [pool, random(1, 9, 4, seed=2)], contrastive=True)
    assert both[0, 0].item() == pytest.approx(-both[0, 1].item())


@pytest.mark.parametrize("slots", [None, 3])
def test_adm_pairs_each_class_with_its_own_dn4_score(slots):
    method = build(MODELS, {"type": "ADM", "slots": slots}, sizes=Sizes(9, 4, 7)).eval()
    queries, support = random(5, 9, 4), random(3, 2, 9, 4, seed=1)
    expected = kl_scores(queries, support) + dn4_scores(queries, support, 1)
    torch.testing.assert_close(method(queries, support), expected, atol=1e-3, rtol=1e-4)
    if slots:
        with pytest.raises(UserError, match="3 slots"):
            method(queries, support[:2])


def test_the_regularisers():
    clean, attacked = fit_gaussian(random(9, 4)), fit_gaussian(random(9, 4, seed=1))
    plain = sum((one - other).square().sum() for one, other in zip(clean, attacked, strict=True))
    torch.testing.assert_close(task_conditioned_distance(clean, attacked, Gaussian(None, torch.eye(4).double())), plain)
    logits = torch.tensor([[0.75, 0.25]]).log()
    assert Defence(skl=1).regulariser(None, None, None, logits, logits.flip(1)).item() == pytest.approx(math.log(3))
    assert (harmonic_mean(80, 20), harmonic_mean(0, 0)) == (32, 0)


@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
def test_perturbations_stay_small_and_raise_the_loss_even_of_a_sure_model(attack):
    images, weights = (127 + 200 * random(6, 3, 4, 4)).clamp(0, 255), random(48, 3, seed=1).requires_grad_()

    def classify(pixels):
        return pixels.flatten(1) @ weights

    labels = classify(images).argmax(1)
    moved = perturb(classify, images, labels, attack, 0.02, torch.Generator().manual_seed(0))
    assert (moved - images).abs().max().item() == pytest.approx(0.02 * 255, abs=1e-4)
    assert 0 <= moved.min() <= moved.max() <= 255
    margins = [
        classify(own).gather(1, labels[:, None]) - classify(own).scatter(1, labels[:, None], -1e9).amax(1, keepdim=True)
        for own in (images, moved)
    ]
    assert (margins[1] < margins[0]).all()
    assert weights.grad is None
    assert torch.equal(perturb(classify, images, labels, attack, 0), images)


def test_pgd_reaches_the_edge_of_a_wide_range_from_any_start():
    images, weights, labels = torch.full((6, 3, 4, 4), 127.0), random(48, 2), torch.arange(6) % 2
    moved = [perturb(lambda pixels: pixels.flatten(1) @ weights, images, labels, attack, 0.2) for attack in ATTACKS]
    torch.testing.assert_close(*moved)


def test_fgsm_follows_the_cross_entropys_gradient():
    images, weights, labels = 127 + random(6, 3, 4, 4), random(48, 3, seed=1) / 1000, torch.arange(6) % 3
    (gradient,) = torch.autograd.grad(cross_entropy(images.requires_grad_().flatten(1) @ weights, labels), images)
    moved = perturb(lambda pixels: pixels.flatten(1) @ weights, images.detach(), labels, "fgsm", 0.01)
    torch.testing.assert_close(moved, images + 2.55 * gradient.sign())


def test_without_a_perturbation_the_defended_loss_is_twice_the_plain_one_and_statistics_move_once():
    def learner(defence):
        torch.manual_seed(0)
        backbone = {"type": "TimmBackbone", "name": "conv64f", "weights": None, "norm_eval": defence != "live"}
        settings = {"attack": "pgd", "kld": 1, "tcd": 1, "skl": 1, "max_epsilon": 0}
        return FewShotLearner(("a", "b"), backbone, {"type": "DN4"}, 16, defence and settings).train()

    views = {"pixels": (127 + 60 * random(6, 1, 16, 16, 3)).byte(), "warp": torch.eye(2, 3).expand(6, 1, 2, 3)}
    episode = {"views": views, "image_size": 16, "support_shape": (2, 2), "labels": torch.arange(2)}
    batches = [{"episodes": [episode | {"base_labels": torch.zeros(6), "share": 1, "epsilon_share": 1}]}]
    models = [learner(defence) for defence in (None, "frozen", "live")]
    plain, defended, _ = (model.accumulate_gradients(batches, Step(0, 1))["loss"].item() for model in models)
    assert defended == pytest.approx(2 * plain, abs=1e-5)
    assert models[2].encoder.backbone.model[1].num_batches_tracked == 1
