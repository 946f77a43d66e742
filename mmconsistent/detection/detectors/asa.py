"""Adaptive sample assignment (ASA): each box takes the cells that predict it at the lowest cost.

Wang et al., "Consistent-Teacher", CVPR 2023. Shapes: B images, N cells, C classes, M boxes, K candidate cells.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from mmdet.models.task_modules import AssignResult, BaseAssigner
from mmengine.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import padded_truth
from mmconsistent.detection.detectors.focal import focal_costs

_BLOCK_VALUES = 2**17
_MOST_COSTS = 2**25  # in a group of images that are assigned together; each takes about 20 bytes
_MAX_EXPONENT = 38.5  # 10 ** d overflows float32 just above this


class Assignment(NamedTuple):
    gt_index: Tensor  # (B, N): the box of each cell, within its image; -1 for background
    iou: Tensor  # (B, N): IoU of the cell's prediction with that box; 0 for background


@torch.no_grad()
def asa_assign(
    priors: Tensor,
    logits: Tensor,
    boxes: Tensor,
    gt_boxes: Sequence[Tensor],
    gt_labels: Sequence[Tensor],
    *,
    topk: int = 13,
    iou_weight: float = 2.0,
    valid: Tensor | None = None,
    sync_free: bool | None = None,
) -> Assignment:
    """Assign cells to boxes.

    Candidates are the cells strictly inside any box. A box takes its k cheapest candidates, where k is the sum of
    its ``topk`` best IoUs, rounded down and at least 1. A cell taken twice goes to the cheapest of all boxes.

    Args:
        priors: (N, 3) x, y and stride of each cell.
        logits: (B, N, C) class logits.
        boxes: (B, N, 4) predicted x1, y1, x2, y2 in pixels.
        gt_boxes, gt_labels: (M, 4) and (M,) for each image. M may be 0.
        valid: (B, N) cells that may be assigned. None for all.
        sync_free: Cost every cell of every image together and mask the others out, so that the host never waits for
            a GPU. The result is the same. On a CPU it is slower, so None does it on a GPU only.
    """
    gt_index = torch.full(logits.shape[:2], -1, dtype=torch.long, device=logits.device)
    iou = torch.zeros(logits.shape[:2], device=logits.device)
    priors, logits, boxes = priors.float(), logits.float(), boxes.float()
    valid = torch.ones_like(gt_index, dtype=torch.bool) if valid is None else valid
    if sync_free or (sync_free is None and not logits.is_cpu):
        all_boxes, all_labels = padded_truth(gt_boxes, gt_labels)
        together = max(1, _MOST_COSTS // (max(all_labels.shape[1], logits.shape[2]) * len(priors)))
        for group in (slice(first, first + together) for first in range(0, len(logits), together)):
            gt_index[group], iou[group] = _assign_masked(
                priors,
                logits[group],
                boxes[group],
                all_boxes[group].float(),
                all_labels[group],
                valid[group],
                topk,
                iou_weight,
            )
        return Assignment(gt_index, iou)

    for image, (targets, labels) in enumerate(zip(gt_boxes, gt_labels, strict=True)):
        cells = (inside_any_box(priors, targets) & valid[image]).nonzero()[:, 0]
        if len(cells) == 0:
            continue
        cost_of = partial(matching_cost, gt_boxes=targets.float(), gt_labels=labels, iou_weight=iou_weight)
        per_cell = priors, logits[image], boxes[image]
        blocks = [
            cost_of(*(own.index_select(0, block) for own in per_cell))
            for block in _blocks(cells, max(len(targets), logits.shape[2]))
        ]
        cost, ious = (torch.cat(parts, 1) for parts in zip(*blocks, strict=True))
        owners, takers = _take_cheapest(cost, dynamic_k(ious, topk), topk)
        contested = (takers > 1).nonzero()[:, 0]
        owners[contested] = cost[:, contested].argmin(0)
        gt_index[image, cells], iou[image, cells] = owners, _owners_ious(ious, owners)
    return Assignment(gt_index, iou)


def _assign_masked(
    priors: Tensor,
    logits: Tensor,
    boxes: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    valid: Tensor,
    topk: int,
    iou_weight: float,
) -> Assignment:
    """For several images, with truth from ``padded_truth``. No size depends on a value."""
    is_real, candidates = gt_labels >= 0, inside_any_box(priors, gt_boxes) & valid
    cost, ious = matching_cost(priors, logits, boxes, gt_boxes, gt_labels.clamp(min=0), iou_weight)  # (B, M, N)
    cost.masked_fill_(~(is_real[:, :, None] & candidates[:, None]), math.inf)
    owners, takers = _take_cheapest(cost, dynamic_k(ious.mul_(candidates[:, None]), topk) * is_real, topk)
    owners = torch.where(takers > 1, cost.argmin(1), owners).masked_fill_(~candidates, -1)
    return Assignment(owners, _owners_ious(ious, owners))


def inside_any_box(priors: Tensor, gt_boxes: Tensor) -> Tensor:
    """(..., N) whether each cell lies strictly inside at least one of the (..., M, 4) boxes."""
    if len(gt_boxes) == 0:
        return torch.zeros_like(priors[:, 0], dtype=torch.bool)
    x1, y1, x2, y2 = gt_boxes.movedim(-1, 0)[..., None]  # each (..., M, 1)
    margins = []  # in floats, since a CPU is slow to make and reduce booleans
    for block in _blocks(priors, x1.numel()):
        x, y = block[:, :2].T.contiguous()
        margins.append((x - x1).clamp_(max=x2 - x).clamp_(max=y - y1).clamp_(max=y2 - y).amax(-2))
    return torch.cat(margins, -1) > 0


def _blocks(cells: Tensor, values_each: int) -> Sequence[Tensor]:
    """On a CPU, few enough cells at a time that the temporaries stay in its cache."""
    return cells.split(max(64, _BLOCK_VALUES // values_each)) if cells.is_cpu else [cells]


def matching_cost(
    priors: Tensor, logits: Tensor, boxes: Tensor, gt_boxes: Tensor, gt_labels: Tensor, iou_weight: float
) -> tuple[Tensor, Tensor]:
    """The (..., M, K) cost, focal + IoU + distance, and the IoUs. All but ``priors`` may have an axis of images."""
    cost = focal_costs(logits, gt_labels)

    x1, y1, x2, y2 = boxes.movedim(-1, 0).contiguous()[..., None, :]  # each (..., 1, K)
    gt_x1, gt_y1, gt_x2, gt_y2 = gt_boxes.movedim(-1, 0)[..., None]  # each (..., M, 1)
    overlap = torch.minimum(x2, gt_x2).sub_(torch.maximum(x1, gt_x1)).clamp_(min=0)
    overlap *= torch.minimum(y2, gt_y2).sub_(torch.maximum(y1, gt_y1)).clamp_(min=0)
    union = ((x2 - x1) * (y2 - y1) + (gt_x2 - gt_x1) * (gt_y2 - gt_y1)).sub_(overlap).clamp_(min=1e-6)
    ious = overlap.div_(union).nan_to_num_(0.0)
    cost.sub_((ious + 1e-7).log_(), alpha=iou_weight)

    x, y, stride = priors.T.contiguous()
    distance = (x - (gt_x1 + gt_x2) / 2).square_().add_((y - (gt_y1 + gt_y2) / 2).square_()).sqrt_().div_(stride)
    # 0.001 * 10^d. Past float32's range it grows linearly instead, so that the nearer cell is still the cheaper.
    beyond = (distance - _MAX_EXPONENT).clamp_(min=0).mul_(0.01).add_(1)
    cost += distance.clamp_(max=_MAX_EXPONENT).sub_(3).mul_(math.log(10)).exp_().mul_(beyond)
    return cost, ious


def dynamic_k(ious: Tensor, topk: int) -> Tensor:
    """(..., M) how many cells each box takes."""
    return ious.topk(min(topk, ious.shape[-1]), sorted=False).values.sum(-1).long().clamp_(min=1)


def _take_cheapest(cost: Tensor, counts: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """(..., K) each candidate's box, or -1, and how many boxes took it. With several, the first means nothing."""
    cheapest = cost.topk(min(topk, cost.shape[-1]), largest=False).indices  # (..., M, topk); no count exceeds topk
    taken = (torch.arange(cheapest.shape[-1], device=cost.device) < counts[..., None]).long()
    box_numbers = torch.arange(cost.shape[-2], device=cost.device)[:, None]
    zeros = taken.new_zeros(*cost.shape[:-2], cost.shape[-1])
    takers = zeros.scatter_add(-1, cheapest.flatten(-2), taken.flatten(-2))
    sole_taker = zeros.scatter_add(-1, cheapest.flatten(-2), (taken * box_numbers).flatten(-2))
    return sole_taker.masked_fill_(takers == 0, -1), takers


def _owners_ious(ious: Tensor, owners: Tensor) -> Tensor:
    return ious.gather(-2, owners.clamp(min=0).unsqueeze(-2)).squeeze(-2).masked_fill_(owners < 0, 0)


@TASK_UTILS.register_module()
class ASAAssigner(BaseAssigner):
    """``asa_assign`` for a config. It also stands in for ``DynamicSoftLabelAssigner`` in MMDetection's heads."""

    def __init__(self, topk: int = 13, iou_weight: float = 2.0, sync_free: bool | None = None) -> None:
        self.topk, self.iou_weight, self.sync_free = topk, iou_weight, sync_free

    def assign_batch(
        self,
        priors: Tensor,
        logits: Tensor,
        boxes: Tensor,
        targets: Sequence[InstanceData],
        valid: Tensor | None = None,
    ) -> Assignment:
        gt_boxes, gt_labels = [target.bboxes for target in targets], [target.labels for target in targets]
        return asa_assign(
            priors,
            logits,
            boxes,
            gt_boxes,
            gt_labels,
            topk=self.topk,
            iou_weight=self.iou_weight,
            valid=valid,
            sync_free=self.sync_free,
        )

    def assign(
        self, pred_instances: InstanceData, gt_instances: InstanceData, gt_instances_ignore: InstanceData | None = None
    ) -> AssignResult:
        """One image. ``pred_instances`` has ``priors`` (x, y, stride, stride), ``scores`` as logits, and ``bboxes``."""
        priors, logits, boxes = pred_instances.priors[:, :3], pred_instances.scores, pred_instances.bboxes
        (gt_index,), (iou,) = self.assign_batch(priors, logits[None], boxes[None], [gt_instances])
        labels = torch.cat([gt_instances.labels, gt_index.new_full((1,), -1)])[gt_index]
        return AssignResult(len(gt_instances), gt_index + 1, iou, labels)
