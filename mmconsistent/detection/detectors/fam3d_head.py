"""Consistent-Teacher's head: one anchor a cell, boxes aligned by FAM-3D, targets from ASA."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from mmengine.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import decode_deltas
from mmconsistent.detection.detectors.alignment import align_joined, neighbours
from mmconsistent.detection.detectors.asa import ASAAssigner
from mmconsistent.detection.detectors.dense_head import DenseHead, DenseOutputs, Targets, flatten_levels, normal_conv
from mmconsistent.detection.detectors.levels import Levels, join
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError


def _build_assigner(
    assigner: Mapping[str, Any], allowed_border: int = -1, pos_weight: float = -1, debug: bool = False
) -> ASAAssigner:
    """MMDetection's configs all carry the last three, at the values that switch them off."""
    if assigner.get("type") != "ASAAssigner" or (allowed_border, pos_weight) != (-1, -1):
        raise UserError("FAM3DHead needs train_cfg=dict(assigner=dict(type='ASAAssigner')).")
    return build(TASK_UTILS, assigner)


@MODELS.register_module()
class FAM3DHead(DenseHead):
    """ATSS-style towers whose boxes are aligned across levels and positions before they are assigned and trained.

    Args:
        anchor_scale: An anchor's side, in strides.
        alignment: "3d" across levels and positions, "2d" across positions only, or "none". None, which the command
            line makes of that word, is the same.
        padding: See ``align_boxes``.
        train_cfg: Its ``assigner`` is an ``ASAAssigner``. MMDetection's detectors pass their own in.
        test_cfg: See ``PostProcessor``. Passed in likewise.
        tower_std: The spread of the towers' first weights. At a high rate, Adam's first steps swamp small ones.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        feat_channels: int = 256,
        stacked_convs: int = 4,
        norm_groups: int = 32,
        strides: Annotated[Sequence[int], Unit.MEANING] = (8, 16, 32, 64, 128),
        anchor_scale: Annotated[float, Unit.MEANING] = 8.0,
        alignment: str | None = "3d",
        padding: Annotated[str, Unit.MEANING] = "zeros",
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        tower_std: float = 0.01,
    ) -> None:
        super().__init__(
            num_classes, in_channels, feat_channels, stacked_convs, norm_groups, strides, 1, test_cfg, tower_std
        )
        alignment = "none" if alignment is None else alignment
        if alignment not in ("3d", "2d", "none"):
            raise UserError(f"FAM3DHead's alignment is '3d', '2d' or 'none', not {alignment!r}.")
        self.anchor_scale, self.alignment, self.padding = anchor_scale, alignment, padding
        self.assigner = call_with_settings(_build_assigner, train_cfg, "train_cfg") if train_cfg else ASAAssigner()
        if alignment != "none":
            reduced = feat_channels // 4
            context = 3 * reduced if alignment == "3d" else reduced
            self.reduce = normal_conv(2 * stacked_convs * feat_channels, reduced, 1, std=0.001)
            self.spatial_offset = normal_conv(context, 8, 3, std=0.001)
            if alignment == "3d":
                self.scale_offset = normal_conv(context, 4, 3, std=0.001)

    def forward(self, features: Sequence[Tensor]) -> DenseOutputs:
        self.check_levels(features)
        logits, deltas, reduced = [], [], []
        for level, feature in enumerate(features):
            level_logits, level_deltas, tower_layers = self.run_towers(feature, level)
            logits.append(level_logits)
            deltas.append(level_deltas)
            if self.alignment != "none":
                reduced.append(self.reduce(torch.cat(tower_layers, 1)).relu())
        levels = Levels(features, self.strides)
        centres, sides = levels.cells * levels.strides, self.anchor_scale * levels.strides
        boxes = decode_deltas(centres, sides, join(deltas), dim=1)  # (B, 4, N)
        if self.alignment != "none":
            boxes = self._align(levels, boxes, reduced)
        all_logits = flatten_levels(logits, self.num_classes)
        return DenseOutputs(all_logits, boxes.transpose(1, 2).contiguous(), levels.priors(), levels.sizes)

    def targets(self, outputs: DenseOutputs, truth: Sequence[InstanceData], valid: Tensor) -> Targets:
        """A positive's box loss is weighted by its IoU, and both losses are divided by the sum of those IoUs."""
        gt_index, iou = self.assigner.assign_batch(outputs.priors, outputs.logits, outputs.boxes, truth, valid)
        return Targets(gt_index, iou, valid, iou.sum())

    def _align(self, levels: Levels, boxes: Tensor, reduced: list[Tensor]) -> Tensor:
        contexts, scale_offsets = reduced, None
        if self.alignment == "3d":
            finer, coarser = neighbours(reduced)
            contexts = [torch.cat(three, 1) for three in zip(finer, reduced, coarser, strict=True)]
            scale_offsets = join([self.scale_offset(context) for context in contexts]).float()
        spatial_offsets = join([self.spatial_offset(context) for context in contexts]).float()
        return align_joined(levels, boxes, scale_offsets, spatial_offsets, self.padding)
