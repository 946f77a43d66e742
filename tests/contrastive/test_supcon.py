"""SupCon against values worked out by hand, and against a plain loop."""

import math

import pytest
import torch
from torch import nn

from mmconsistent.contrastive import SupCon, supcon_loss
from mmconsistent.contrastive.collapse import collapse_warnings, spread, used_dimensions
from mmconsistent.contrastive.projection import Projector
from mmconsistent.contrastive.supcon import positive_warnings
from mmconsistent.engine.interfaces import Step
from mmconsistent.errors import UserError

E = torch.eye(3)
ANGLES = torch.tensor([0.0, 30, 90, 180, 200]).deg2rad()


def method(**settings):
    return SupCon(nn.Identity(), 8, 3, **settings)


def looped(embeddings, labels, temperature, anchors=None):
    rows = nn.functional.normalize(embeddings.double())
    logits, losses = (rows @ rows.T / temperature).tolist(), []
    for i in anchors or range(len(rows)):
        others = [a for a in range(len(rows)) if a != i]
        if positives := [p for p in others if labels[p] == labels[i]]:
            losses.append(
                math.log(sum(math.exp(logits[i][a]) for a in others))
                - sum(logits[i][p] for p in positives) / len(positives)
            )
    return sum(losses) / len(losses)


@pytest.fixture
def batch():
    """Six images of two views each."""
    torch.manual_seed(0)
    return torch.randn(12, 8), torch.tensor([0, 0, 0, 1, 1, 2]).repeat_interleave(2), torch.arange(12) // 2


@pytest.mark.parametrize(
    ("embeddings", "labels", "temperature", "expected"),
    [
        (torch.ones(6, 3), [0, 0, 1, 1, 1, 2], 0.3, math.log(5)),
        (E[[0, 0, 1, 1]], [0, 0, 1, 1], 1, 0.551445),
        (E[[0, 0, 1, 1]], [0, 0, 1, 1], 0.5, 0.239545),
        (torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1), [0, 0, 0, 1, 1], 0.5, 0.663516),
        (E[[0, 1, 1, 2]], [0, 1, 1, 2], 1, 0.551445),
        (E[[0, 0, 1, 1]], [2**40, 2**40, 2**40 + 1, 2**40 + 1], 1, 0.551445),
    ],
)
def test_known_values(embeddings, labels, temperature, expected):
    assert supcon_loss(embeddings, torch.tensor(labels), temperature=temperature).item() == pytest.approx(
        expected, abs=1e-5
    )


def test_order_rotation_and_length_do_not_matter(batch):
    embeddings, labels, _ = batch
    order, rotation = torch.randperm(12), torch.linalg.qr(torch.randn(8, 8)).Q
    changed = (embeddings @ rotation * torch.logspace(-3, 4, 12)[:, None])[order]
    assert supcon_loss(changed, labels[order]).item() == pytest.approx(looped(embeddings, labels, 0.1), abs=1e-4)


def test_perfect_embeddings_leave_the_logarithm_of_the_positives():
    labels = torch.arange(3).repeat(4)
    assert supcon_loss(E[labels], labels, temperature=0.02).item() == pytest.approx(math.log(3), abs=1e-5)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_no_positives_give_a_zero_with_a_zero_gradient(count):
    embeddings = torch.ones(count, 3, requires_grad=True)
    loss = supcon_loss(embeddings, torch.arange(count))
    loss.backward()
    assert loss == 0
    assert not embeddings.grad.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_tiny_temperature_change_nothing(batch, dtype):
    embeddings, labels = batch[0].to(dtype).requires_grad_(), batch[1]
    with torch.autocast("cpu", dtype):
        loss = supcon_loss(embeddings, labels, temperature=0.005)
    loss.backward()
    assert loss.item() == pytest.approx(looped(embeddings, labels, 0.005), rel=1e-5)
    assert embeddings.grad.isfinite().all()


@pytest.mark.parametrize(
    ("labels", "temperature"),
    [(torch.zeros(3).long(), 0), (torch.zeros(3), 0.1), (torch.zeros(2).long(), 0.1), (torch.eye(3).long(), 0.1)],
)
def test_bad_input_is_refused(labels, temperature):
    with pytest.raises(UserError):
        supcon_loss(E, labels, temperature=temperature)


def test_the_methods_options(batch):
    embeddings, labels, _ = batch
    whole = looped(embeddings, labels, 0.1)

    def loss(**settings):
        return pytest.approx(method(**settings).loss(*batch, views=2)[0].item(), abs=1e-4)

    assert loss() == whole
    assert loss(base_temperature=0.07) == whole / 0.7
    assert loss(anchors="first") == looped(embeddings, labels, 0.1, range(0, 12, 2))
    assert loss(max_positives=12) == whole  # in-batch KCL
    assert loss(max_positives=1) != whole


def test_anchors_without_positives_are_reported():
    _, values = method().loss(torch.eye(5), torch.tensor([0, 0, 1, 2, 3]), torch.arange(5), views=1)
    assert values["contrast/anchors_with_positives"] == pytest.approx(0.4)
    assert positive_warnings(values)


def test_each_kind_of_collapse_is_told_from_health(batch):
    late, line = Step(80, 100), torch.tensor([1.0, -1] * 6)[:, None] * torch.ones(8)

    def warnings(rows):
        return collapse_warnings(
            {"embedding/spread": spread(rows), "embedding/dimensions": used_dimensions(rows)}, late
        )

    assert not warnings(batch[0])
    assert "one point" in warnings(torch.ones(12, 8))[0]
    assert "line" in warnings(line)[0]
    assert "ln(M − 1)" in collapse_warnings({"loss": 4.8442, "contrast/loss_if_collapsed": math.log(127)}, late)[0]
    assert used_dimensions(torch.cat([E, -E])) == pytest.approx(3)


def test_projectors():
    assert [tuple(p.shape) for p in Projector(8192).parameters()] == [(512, 8192), (512,), (128, 512), (128,)]
    assert Projector(4, layers=1, final_relu=True)(torch.linspace(-3, 3, 8).view(2, 4)).min() == 0
    moco = Projector(8, 4, 16, layers=3, batch_norm=True, final_norm=True)
    assert [type(layer) for layer in moco] == [nn.Linear, nn.BatchNorm1d, nn.ReLU] * 2 + [nn.Linear, nn.BatchNorm1d]
    assert moco[0].bias is None
    assert not moco[-1].affine
