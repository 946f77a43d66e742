"""UniCLR's losses against values worked out by hand, and against explicit whitening."""

import math

import pytest
import torch

from mmconsistent.contrastive import UniCLR, UnlabeledBatches, UnlabeledData, sim_affinity, sim_trace, sim_whitening
from mmconsistent.contrastive.similarity import unit
from mmconsistent.contrastive.uniclr_loss import symmetric_loss
from mmconsistent.engine.interfaces import Step
from mmconsistent.errors import UserError

Q = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
TURNED = Q[[2, 3, 1, 0]]
SAME = torch.ones(4, 2)
LOSSES = (sim_affinity, sim_whitening, sim_trace)


@pytest.mark.parametrize(
    ("loss", "queries", "keys", "expected"),
    [
        (sim_affinity, Q, Q, 0.626523),
        (sim_whitening, Q, Q, 1.002187),
        (sim_trace, Q, Q, -700 / 407),
        (sim_affinity, Q, TURNED, 1.683092),
        (sim_affinity, SAME, SAME, math.log(4)),
        (sim_whitening, SAME, SAME, math.log(4)),
        (sim_trace, SAME, SAME, 0),
    ],
)
def test_known_values_with_finite_gradients(loss, queries, keys, expected):
    queries = queries.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(queries, keys)
    value.backward()
    assert value.item() == pytest.approx(expected, abs=1e-5)
    assert queries.grad.isfinite().all()


def test_the_symmetric_loss():
    assert symmetric_loss(Q @ TURNED.T).item() == pytest.approx(math.sqrt(32))
    assert sim_affinity(Q, TURNED, symmetry_weight=0).item() == pytest.approx(1.626523, abs=1e-5)
    affinity = (Q @ Q.T).requires_grad_()
    symmetric_loss(affinity).backward()
    assert not affinity.grad.any()


@pytest.mark.parametrize("loss", LOSSES)
def test_rotation_changes_nothing_and_one_row_is_refused(loss):
    torch.manual_seed(0)
    queries, keys, rotation = torch.randn(9, 5), torch.randn(9, 5), torch.linalg.qr(torch.randn(5, 5)).Q
    torch.testing.assert_close(loss(queries @ rotation, keys @ rotation), loss(queries, keys))
    with pytest.raises(UserError, match="N ≥ 2"):
        loss(queries[:1], keys[:1])


def test_only_sim_whitening_differentiates_the_statistics():
    torch.manual_seed(0)
    queries, keys = torch.randn(6, 3, dtype=torch.float64, requires_grad=True), torch.randn(6, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(sim_whitening, (queries, keys))
    rows = unit(torch.cat([queries, keys])).detach()
    inverse = torch.linalg.inv(rows.T.cov() + 0.01 * torch.eye(3))
    explicit = -((unit(queries) - rows.mean(0)) @ inverse @ (unit(keys) - rows.mean(0)).T).trace() / 6
    torch.testing.assert_close(*(torch.autograd.grad(value, queries) for value in (explicit, sim_trace(queries, keys))))
    assert abs(sim_trace(keys, keys)) < 3 * 11 / 12
    torch.testing.assert_close(
        sim_whitening(queries, keys), sim_whitening(queries, keys, temperature=6, divide_by_batch=False)
    )


@pytest.mark.parametrize(("step", "momentum"), [(0, 0.8), (5, 0.9)])
def test_the_key_encoder_follows_with_a_rising_momentum(leaves, step, momentum):
    backbone = {"type": "TimmBackbone", "name": "test_resnet", "weights": None}
    model = UniCLR((), backbone, "SimTrace", momentum=0.8, raise_momentum=True, projector={"hidden": 16, "width": 4})
    key_weight = model.key_encoder.network[1][0].weight
    key_weight.data.fill_(1)
    model.projector[0].weight.data.zero_()
    model.accumulate_gradients(
        [UnlabeledBatches(UnlabeledData(str(leaves), 32), 0, 4, {}).load(0, 0, 1)], Step(step, 10)
    )
    assert key_weight.unique().item() == pytest.approx(momentum)
    assert key_weight.grad is None
