"""A head for short runs on few labels: no anchors, and many positives for every object from the first step."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import box_iou

from mmconsistent.detection.detectors.dense_head import DenseHead, DenseOutputs, Targets, flatten_levels
from mmconsistent.detection.detectors.levels import cell_grid
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError

POSITIVES = 10  # an object
SCORE_POWER, IOU_POWER = 0.5, 6.0
_MAX_LOG_DISTANCE = 6.0


def assign_by_alignment(
    centres: Tensor, scores: Tensor, boxes: Tensor, truth: InstanceData, valid: Tensor, reach: float
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment (Feng et al., "TOOD", 2021) for one image: each cell's object, or -1, and its quality.

    Args:
        centres, scores, boxes, valid: (N, 2), (N, C), (N, 4) and (N,).
        reach: Cells this near to an object's middle count as inside it, so that the smallest objects have some.
    """
    if len(truth) == 0:
        return torch.full_like(valid, -1, dtype=torch.long), torch.zeros_like(scores[:, 0])
    middles = (truth.bboxes[:, None, :2] + truth.bboxes[:, None, 2:]) / 2
    inside = ((centres - middles).abs() < (truth.bboxes[:, None, 2:] - middles).clamp(min=reach)).all(2) & valid
    ious = box_iou(truth.bboxes, boxes) * inside  # (M, N)
    fit = scores.T[truth.labels].pow(SCORE_POWER) * ious.pow(IOU_POWER)
    best = fit.topk(min(POSITIVES, fit.shape[1])).indices
    chosen = torch.zeros_like(inside).scatter_(1, best, True) & (fit > 0)
    owners = torch.where(chosen.any(0), (ious * chosen).argmax(0), -1)
    chosen &= owners == torch.arange(len(truth), device=owners.device)[:, None]
    fit, ious = fit * chosen, ious * chosen
    # An object's best cell is taught its best IoU as its score, and the others proportionally less.
    quality = fit / fit.amax(1, keepdim=True).clamp(min=1e-30) * ious.amax(1, keepdim=True)
    return owners, quality.amax(0)


@MODELS.register_module()
class PointHead(DenseHead):
    """Each cell's middle predicts its distances to a box's sides, and a score that says how well that box fits.

    The arguments are those of ``FAM3DHead``.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        feat_channels: int = 256,
        stacked_convs: int = 4,
        norm_groups: int = 32,
        strides: Annotated[Sequence[int], Unit.MEANING] = (8, 16, 32, 64, 128),
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        tower_std: float = 0.01,
    ) -> None:
        super().__init__(
            num_classes, in_channels, feat_channels, stacked_convs, norm_groups, strides, 1, test_cfg, tower_std
        )
        if train_cfg:
            raise UserError("PointHead has its own assignment, and takes no train_cfg.")

    def forward(self, features: Sequence[Tensor]) -> DenseOutputs:
        self.check_levels(features)
        logits, box_maps, priors = [], [], []
        for level, (feature, stride) in enumerate(zip(features, self.strides, strict=True)):
            level_logits, deltas, _ = self.run_towers(feature, level)
            middles = (cell_grid(feature) + 0.5) * stride  # (2, H, W)
            before, after = (1.5 * stride * deltas.clamp(max=_MAX_LOG_DISTANCE).exp()).split(2, 1)
            logits.append(level_logits)
            box_maps.append(torch.cat([middles - before, middles + after], 1))
            priors.append(torch.cat([middles, torch.full_like(middles[:1], stride)]).flatten(1).T)
        level_sizes = [level_priors.shape[0] for level_priors in priors]
        boxes = flatten_levels(box_maps, 4)
        return DenseOutputs(flatten_levels(logits, self.num_classes), boxes, torch.cat(priors), level_sizes)

    @torch.no_grad()
    def targets(self, outputs: DenseOutputs, truth: Sequence[InstanceData], valid: Tensor) -> Targets:
        centres, reach = outputs.priors[:, :2], 0.75 * self.strides[0]
        per_image = zip(outputs.logits.sigmoid(), outputs.boxes, truth, valid, strict=True)
        owners, quality = map(
            torch.stack, zip(*(assign_by_alignment(centres, *one, reach) for one in per_image), strict=True)
        )
        return Targets(owners, quality, valid, quality.sum())

    def class_loss(self, logits: Tensor, labels: Tensor, counted: Tensor, quality: Tensor) -> Tensor:
        """The quality focal loss (Li et al., 2020)."""
        wanted = torch.zeros_like(logits).scatter_(2, labels.clamp(min=0)[..., None], quality[..., None])
        losses = (
            binary_cross_entropy_with_logits(logits, wanted, reduction="none") * (logits.sigmoid() - wanted).square()
        )
        return (losses.sum(2) * counted).sum()
