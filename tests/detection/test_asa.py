import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from mmconsistent.detection import ASAAssigner, asa_assign
from mmconsistent.detection.detectors import asa
from mmconsistent.detection.detectors.asa import dynamic_k, inside_any_box, matching_cost
from tests.detection.recorded import every_case, floats, longs


def inputs_of(case):
    predictions = floats(case["priors"]), floats(case["scores"]).logit(), floats(case["pred_boxes"])
    return *predictions, floats(case["gt_boxes"], -1, 4), longs(case["gt_labels"])


def random_inputs(seed, boxes):
    generator = torch.Generator().manual_seed(seed)
    cells = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)) * 8
    priors = torch.cat([cells, torch.full((64, 1), 8.0)], 1)
    reach = 3 + 20 * torch.rand(64, 4, generator=generator)
    corners = 40 * torch.rand(boxes, 2, generator=generator)
    gt_boxes = torch.cat([corners, corners + 30 * torch.rand(boxes, 2, generator=generator)], 1)
    predicted = torch.cat([cells - reach[:, :2], cells + reach[:, 2:]], 1)
    logits, labels = torch.randn(64, 3, generator=generator), torch.randint(3, (boxes,), generator=generator)
    return priors, logits, predicted, gt_boxes, labels


@every_case("asa")
@pytest.mark.parametrize("sync_free", [False, True])
def test_assignment_is_the_released_one(case, sync_free):
    priors, logits, boxes, gt_boxes, labels = inputs_of(case)
    settings = {"topk": case["topk"], "iou_weight": case["iou_weight"], "sync_free": sync_free}
    result = asa_assign(priors, logits[None], boxes[None], [gt_boxes], [labels], **settings)
    assert result.gt_index[0].tolist() == case["expected"]["assigned_gt"]
    positive = result.gt_index[0] >= 0
    torch.testing.assert_close(result.iou[0, positive], floats(case["expected"]["positive_ious"]), atol=1e-5, rtol=0)
    assert not result.iou[0, ~positive].any()


@every_case("asa")
def test_candidates_costs_and_counts_are_the_released_ones(case):
    priors, logits, boxes, gt_boxes, labels = inputs_of(case)
    expected, cells = case["expected"], inside_any_box(priors, gt_boxes).nonzero()[:, 0]
    assert cells.tolist() == expected["candidate_indices"]
    if expected["dynamic_k"] is not None:
        cost, ious = matching_cost(priors[cells], logits[cells], boxes[cells], gt_boxes, labels, case["iou_weight"])
        assert dynamic_k(ious, case["topk"]).tolist() == expected["dynamic_k"]
        released = floats(
            [[math.inf if value is None else value for value in row] for row in expected["candidate_cost"]]
        ).T
        torch.testing.assert_close(cost[released.isfinite()], released[released.isfinite()], rtol=1e-4, atol=1e-5)
        assert cost.isfinite().all()


@every_case("asa")
def test_the_assigner_speaks_mmdetections_interface(case):
    priors, logits, boxes, gt_boxes, labels = inputs_of(case)
    predictions = InstanceData(priors=priors[:, [0, 1, 2, 2]], scores=logits, bboxes=boxes)
    result = ASAAssigner(case["topk"], case["iou_weight"]).assign(
        predictions, InstanceData(bboxes=gt_boxes, labels=labels)
    )
    assert (result.gt_inds - 1).tolist() == case["expected"]["assigned_gt"]
    assert result.labels[result.gt_inds > 0].tolist() == case["expected"]["positive_labels"]


def test_a_box_far_from_every_candidate_takes_the_nearest():
    priors = floats([[x, 8, 8] for x in (1400, 1000, 704, 696, 1200)])
    gt_boxes = floats([[1, 1, 5, 5], [690, 0, 1500, 16]])
    boxes = floats([[0, 0, 1, 1]] * 5)
    cost, _ = matching_cost(priors, torch.zeros(5, 2), boxes, gt_boxes, longs([0, 1]), 2.0)
    assert cost[0].argsort().tolist() == [3, 2, 1, 4, 0]


def test_predictions_that_are_not_finite_raise_nothing():
    priors, logits, boxes, gt_boxes, labels = random_inputs(0, 3)
    logits[20:30], boxes[25:35] = math.nan, math.nan
    assert asa_assign(priors, logits[None], boxes[None], [gt_boxes], [labels]).iou.isfinite().all()


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_positives_are_valid_candidates_whatever_the_order_of_the_boxes(seed, count):
    priors, logits, boxes, gt_boxes, labels = random_inputs(seed, count)
    valid = (priors[:, 0] < 48).expand(2, -1)
    gt_index, iou = asa_assign(
        priors,
        logits.expand(2, -1, -1),
        boxes.expand(2, -1, -1),
        [gt_boxes, gt_boxes.flip(0)],
        [labels, labels.flip(0)],
        valid=valid,
    )
    positive = gt_index[0] >= 0
    assert not (positive & ~(valid[0] & inside_any_box(priors, gt_boxes))).any()
    assert torch.equal(gt_index[1], torch.where(positive, count - 1 - gt_index[0], -1))
    torch.testing.assert_close(iou[0, positive], box_iou(boxes, gt_boxes)[positive, gt_index[0, positive]])


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(0, 64))
def test_the_sync_free_form_assigns_alike(seed, count, valid_cells):
    priors, logits, boxes, gt_boxes, labels = random_inputs(seed, count)
    counts = count, 0, count // 2
    truth = ([values[:own] for own in counts] for values in (gt_boxes, labels))
    arguments = priors, torch.stack([logits, logits, -logits]), torch.stack([boxes, boxes, boxes + 2]), *truth
    valid = torch.arange(64) < torch.tensor([[valid_cells], [64], [50]])
    with patch.object(asa, "_MOST_COSTS", 64 * 14):  # the more boxes, the fewer images at a time
        together = asa_assign(*arguments, valid=valid, sync_free=True)
    torch.testing.assert_close(together, asa_assign(*arguments, valid=valid))
