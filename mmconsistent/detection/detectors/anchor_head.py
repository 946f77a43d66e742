"""The Mean-Teacher baseline's head: nine anchors a cell, assigned by their IoU with the boxes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import decode_deltas
from mmconsistent.detection.detectors.alignment import cell_grid
from mmconsistent.detection.detectors.dense_head import DenseHead, DenseOutputs, Targets, cell_priors, flatten_levels
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError

# Width and height, in units of the smallest square anchor.
_SHAPES = [
    (2 ** (octave / 3) / ratio**0.5, 2 ** (octave / 3) * ratio**0.5) for ratio in (0.5, 1, 2) for octave in range(3)
]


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
        self.assigner = MaxIoUAssigner(pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0)
        self.register_buffer("anchor_sides", anchor_scale * torch.tensor(_SHAPES), persistent=False)

    def forward(self, features: Sequence[Tensor]) -> DenseOutputs:
        self.check_levels(features)
        logits, deltas, priors = [], [], []
        for level, (feature, stride) in enumerate(zip(features, self.strides, strict=True)):
            level_logits, level_deltas, _ = self.run_towers(feature, level)
            logits.append(level_logits)
            deltas.append(level_deltas)
            priors.append(cell_priors(cell_grid(feature), stride)[:, None].expand(-1, len(_SHAPES), -1).flatten(0, 1))
        all_priors = torch.cat(priors)
        boxes = decode_deltas(all_priors[:, :2], self._sides(all_priors), flatten_levels(deltas, 4), dim=2)
        level_sizes = [level_priors.shape[0] for level_priors in priors]
        return DenseOutputs(flatten_levels(logits, self.num_classes), boxes, all_priors, level_sizes)

    @torch.no_grad()
    def targets(self, outputs: DenseOutputs, truth: Sequence[InstanceData], valid: Tensor) -> Targets:
        """Both losses are divided by the number of positives, at least one an image."""
        centres, halves = outputs.priors[:, :2], self._sides(outputs.priors) / 2
        anchors = torch.cat([centres - halves, centres + halves], 1)
        matches = torch.full_like(valid, -1, dtype=torch.long)  # MMDetection's code: -1 ignored, 0 background
        for image, instances in enumerate(truth):
            own_anchors = InstanceData(priors=anchors[valid[image]])
            matches[image, valid[image]] = self.assigner.assign(own_anchors, instances).gt_inds
        positive = (matches > 0).float()
        return Targets((matches - 1).clamp(min=-1), positive, matches >= 0, positive.sum(1).clamp(min=1).sum())

    def _sides(self, priors: Tensor) -> Tensor:
        """(N, 2) anchor widths and heights in pixels."""
        return (priors[:, 2].reshape(-1, len(_SHAPES), 1) * self.anchor_sides).flatten(0, 1)
