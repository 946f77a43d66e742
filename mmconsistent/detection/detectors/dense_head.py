"""What the one-stage heads share: two towers, the loss, and the way from cells to detections."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmcv.cnn import Scale
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmconsistent.detection.boxes import generalised_iou, padded_truth
from mmconsistent.detection.detectors.asa import inside_any_box
from mmconsistent.detection.detectors.focal import focal_loss_sum
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.registry import call_with_settings
from mmconsistent.engine.transfers import upload
from mmconsistent.errors import UserError

BOX_LOSS_WEIGHT = 2.0


class DenseOutputs(NamedTuple):
    """Predictions for N anchors, ordered by level, row, column and anchor. All float32."""

    logits: Tensor  # (B, N, C)
    boxes: Tensor  # (B, N, 4) in pixels
    priors: Tensor  # (N, 3) x, y, stride
    level_sizes: list[int]


class Targets(NamedTuple):
    """Each (B, N), but for the normaliser."""

    gt_index: Tensor  # -1 for background
    box_weights: Tensor
    counted: Tensor  # whether the class loss counts
    normaliser: Tensor


class DenseHead(nn.Module, ABC):
    """Group-norm towers, shared by all levels. It has the interface of MMDetection's dense heads."""

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        feat_channels: int,
        stacked_convs: int,
        norm_groups: int,
        strides: Sequence[int],
        anchors_per_cell: int,
        test_cfg: Mapping[str, Any] | None,
        tower_std: float = 0.01,
    ) -> None:
        super().__init__()
        self.num_classes, self.strides = num_classes, tuple(strides)
        self.cls_tower = _tower(in_channels, feat_channels, stacked_convs, norm_groups, tower_std)
        self.reg_tower = _tower(in_channels, feat_channels, stacked_convs, norm_groups, tower_std)
        self.cls_out = normal_conv(feat_channels, anchors_per_cell * num_classes, 3, std=0.01, bias=-math.log(99))
        self.reg_out = normal_conv(feat_channels, anchors_per_cell * 4, 3, std=0.01)
        self.level_scale = nn.ModuleList(Scale(1.0) for _ in strides)
        self.post_processor = call_with_settings(PostProcessor, test_cfg or {}, "test_cfg")

    @abstractmethod
    def forward(self, features: Sequence[Tensor]) -> DenseOutputs: ...

    @abstractmethod
    def targets(self, outputs: DenseOutputs, truth: Sequence[InstanceData], valid: Tensor) -> Targets: ...

    def run_towers(self, feature: Tensor, level: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """One level's class logits, box deltas, and the output of every tower layer."""
        layers = []
        for tower in (self.cls_tower, self.reg_tower):
            hidden = feature
            for layer in tower:
                hidden = layer(hidden)
                layers.append(hidden)
        deltas = self.level_scale[level](self.reg_out(layers[-1]).float())
        return self.cls_out(layers[len(self.cls_tower) - 1]).float(), deltas, layers

    def loss_sums(self, outputs: DenseOutputs, samples: Sequence[DetDataSample]) -> LossSums:
        """The focal and GIoU losses, before they are divided by a sum over the global batch.

        Cells inside a sample's ``ignored_instances`` are not trained as background.
        """
        truth = [sample.gt_instances for sample in samples]
        # An image's own cells, without those that only pad it to the batch's size.
        x, y, strides = outputs.priors.unbind(1)
        limits = upload(torch.tensor([sample.pad_shape[:2] for sample in samples], dtype=x.dtype), x.device)
        valid = (y < limits[:, :1]) & (x < limits[:, 1:])
        targets = self.targets(outputs, truth, valid)

        counted = targets.counted.clone()
        for image, sample in enumerate(samples):
            if "ignored_instances" in sample:
                ignored = inside_any_box(outputs.priors, sample.ignored_instances.bboxes)
                counted[image] &= ~ignored | (targets.gt_index[image] >= 0)

        # Background's index, -1, picks a padding row. Selecting the positives instead would make a GPU wait.
        owned = torch.arange(len(truth), device=x.device)[:, None], targets.gt_index
        all_boxes, all_labels = padded_truth([own.bboxes for own in truth], [own.labels for own in truth])
        gt_boxes, labels = all_boxes[owned], all_labels[owned]
        giou = generalised_iou(outputs.boxes / strides[:, None], gt_boxes / strides[:, None])
        terms = {
            "loss_cls": focal_loss_sum(outputs.logits, labels, counted),
            "loss_bbox": BOX_LOSS_WEIGHT * (targets.box_weights * (1 - giou)).sum(),
        }
        return LossSums(terms, targets.normaliser)

    def loss(self, features: Sequence[Tensor], samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        return self.loss_sums(self(features), samples).normalised()

    def predict(
        self, features: Sequence[Tensor], samples: Sequence[DetDataSample], rescale: bool = False
    ) -> list[InstanceData]:
        outputs = self(features)
        found = self.post_processor(outputs.logits, outputs.boxes, outputs.level_sizes, samples if rescale else None)
        return [instances.to(outputs.boxes.device) for instances in found]

    def check_levels(self, features: Sequence[Tensor]) -> None:
        if len(features) != len(self.strides):
            raise UserError(f"The head has strides {self.strides}, but the neck gives {len(features)} levels.")


def flatten_levels(maps: Sequence[Tensor], values_per_anchor: int) -> Tensor:
    """(B, anchors × values, H, W) for each level -> (B, N, values)."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, values_per_anchor) for level in maps], 1)


def normal_conv(in_channels: int, out_channels: int, size: int, std: float, bias: float | None = 0.0) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=bias is not None)
    nn.init.normal_(conv.weight, std=std)
    if conv.bias is not None and bias is not None:
        nn.init.constant_(conv.bias, bias)
    return conv


def _tower(in_channels: int, channels: int, depth: int, norm_groups: int, std: float) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(
            OrderedDict(
                conv=normal_conv(channels if index else in_channels, channels, 3, std=std, bias=None),
                gn=nn.GroupNorm(norm_groups, channels),
                relu=nn.ReLU(inplace=True),
            )
        )
        for index in range(depth)
    )
