"""The Mean-Teacher baseline's head: nine anchors a cell, assigned by their IoU with the boxes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from mmconsistent.detection.boxes import decode_deltas
from mmconsistent.detection.detectors.dense_head import DenseHead, DenseOutputs, Targets, flatten_levels
from mmconsistent.detection.detectors.levels import Levels
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError

POSITIVE_IOU, NEGATIVE_IOU = 0.5, 0.4
# Width and height, in units of the smallest square anchor.
_SHAPES = [
    (2 ** (octave / 3) / ratio**0.5, 2 ** (octave / 3) * ratio**0.5) for ratio in (0.5, 1, 2) for octave in range(3)
]


def match_by_iou(anchors: Tensor, gt_boxes: Tensor, valid: Tensor) -> Tensor:
    """(N,) each anchor's box, counted from 1; 0 for background, and -1 for neither.

    It gives what MMDetection's ``MaxIoUAssigner`` does, whose loop makes a GPU wait twice for each box.
    """
    if len(gt_boxes) == 0:
        return valid.long() - 1
    ious = box_iou(gt_boxes, anchors).masked_fill_(~valid, -1)  # (M, N)
    best, owners = ious.max(0)
    matches = torch.where(best >= POSITIVE_IOU, owners + 1, (valid & (best < NEGATIVE_IOU)).long() - 1)
    # A box also takes the anchors that fit it best, and a later box overrules an earlier one.
    numbers = torch.arange(1, len(gt_boxes) + 1, dtype=torch.int32, device=ious.device)
    claims = ((ious == ious.amax(1, keepdim=True)) * numbers[:, None]).amax(0)
    return torch.where(claims > 0, claims, matches)


@MODELS.register_module()
class IoUAnchorHead(DenseHead):
    """RetinaNet's anchors and assignment, on the towers and losses of ``FAM3DHead``. The arguments are the same."""

    anchor_sides: Tensor  # (9, 2) in strides

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        feat_channels: int = 256,
        stacked_convs: int = 4,
        norm_groups: int = 32,
        strides: Annotated[Sequence[int], Unit.MEANING] = (8, 16, 32, 64, 128),
        anchor_scale: Annotated[float, Unit.MEANING] = 4.0,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        tower_std: float = 0.01,
    ) -> None:
        anchors = len(_SHAPES)
        super().__init__(
            num_classes, in_channels, feat_channels, stacked_convs, norm_groups, strides, anchors, test_cfg, tower_std
        )
        if train_cfg:
            raise UserError("IoUAnchorHead assigns by IoU, and takes no train_cfg.")
        self.register_buffer("anchor_sides", anchor_scale * torch.tensor(_SHAPES), persistent=False)

    def forward(self, features: Sequence[Tensor]) -> DenseOutputs:
        self.check_levels(features)
        logits, deltas, _ = zip(*(self.run_towers(maps, level) for level, maps in enumerate(features)), strict=True)
        levels = Levels(features, self.strides)
        priors = levels.priors()[:, None].expand(-1, len(_SHAPES), -1).flatten(0, 1)
        boxes = decode_deltas(priors[:, :2], self._sides(priors), flatten_levels(deltas, 4), dim=2)
        level_sizes = [size * len(_SHAPES) for size in levels.sizes]
        return DenseOutputs(flatten_levels(logits, self.num_classes), boxes, priors, level_sizes)

    @torch.no_grad()
    def targets(self, outputs: DenseOutputs, truth: Sequence[InstanceData], valid: Tensor) -> Targets:
        """Both losses are divided by the number of positives, at least one an image."""
        centres, halves = outputs.priors[:, :2], self._sides(outputs.priors) / 2
        anchors = torch.cat([centres - halves, centres + halves], 1)
        matches = torch.stack([match_by_iou(anchors, own.bboxes, used) for own, used in zip(truth, valid, strict=True)])
        positive = (matches > 0).float()
        return Targets((matches - 1).clamp(min=-1), positive, matches >= 0, positive.sum(1).clamp(min=1).sum())

    def _sides(self, priors: Tensor) -> Tensor:
        """(N, 2) anchor widths and heights in pixels."""
        return (priors[:, 2].reshape(-1, len(_SHAPES), 1) * self.anchor_sides).flatten(0, 1)
