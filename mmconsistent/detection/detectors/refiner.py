"""A second look at each box: a small network sees a crop around it, places its four sides anew, and scores it."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, binary_cross_entropy_with_logits, interpolate, pad
from torchvision.ops import roi_align

from mmconsistent.detection.boxes import generalised_iou, padded_truth
from mmconsistent.detection.detectors.box_context import BoxContext, Described
from mmconsistent.detection.detectors.pyramid import depthwise_block
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.engine.transfers import upload
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError

STRIDES = (4, 8, 16)
CONTEXT = 1.9  # a crop's sides over its box's
LEAST_SIDE = 2.0  # pixels
MOST_SHIFT, MOST_STRETCH = 0.28, 0.56  # standard deviations, of a side and of its logarithm
STRAY_SHARE = 0.125  # of the training boxes, which are put anywhere, to show what is no object
WRONG_IOU, RIGHT_IOU = 0.3, 0.9  # a box's score should rise from 0 to 1 between these
PLACING_WEIGHT, SCORING_WEIGHT = 3.0, 0.5
COLOUR_NOISE = 0.3
PASS_STEP, PASS_CROPS = 8, 32
ACROSS, ALONG = 0.12, 0.45  # twice the variance of where a side is first looked for

Places = tuple[Tensor, ...]  # (n,) images and (n,) rows


@MODELS.register_module()
class BoxRefiner(nn.Module):
    """Every object has the same size and place in its crop, so a few hundred boxes teach what a dense head needs
    thousands for. The crop's pixels place small objects, and the detector's maps (``BoxContext``) large ones.

    Each side is a weighted mean of the votes of the crop's cells. Within a crop, the given box spans -0.5 to 0.5.

    Args:
        backbone: A ``TimmBackbone`` with maps at strides 4, 8 and 16.
        map_channels: Those of the detector's deepest maps, which all have one size.
        crop_size: A multiple of 16.
        crops: How many moved copies of its boxes a training image gives.
    """

    LOSSES = ("loss_refine", "loss_rescore")
    votes: Tensor  # (4, G, G) each cell's place on the axis of each side
    prior: Tensor  # (4, G, G) logits

    def __init__(
        self,
        backbone: Mapping[str, Any],
        num_classes: int,
        map_channels: Sequence[int],
        crop_size: Annotated[int, Unit.MEANING] = 48,
        width: int = 48,
        crops: int = 8,
    ) -> None:
        super().__init__()
        if crop_size < STRIDES[-1] or crop_size % STRIDES[-1]:
            raise UserError(f"A BoxRefiner's crop_size is a multiple of {STRIDES[-1]}, not {crop_size}.")
        self.crop_size, self.crops, cells = crop_size, crops, crop_size // STRIDES[0]
        places = CONTEXT * ((torch.arange(cells) + 0.5) / cells - 0.5)
        self.backbone = build(MODELS, backbone, strides=STRIDES)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, width, 1), nn.GroupNorm(1, width)) for channels in self.backbone.channels
        )
        self.context = BoxContext(map_channels, places)
        self.context_lateral = nn.Conv2d(self.context.out_channels, width, 3, padding=1)
        self.positions = nn.ParameterList(0.1 * torch.randn(width, side, side) for side in (cells // 2, cells))
        self.blocks = nn.ModuleList(depthwise_block(width) for _ in range(4))
        self.sides_out = nn.Conv2d(width, 8, 1, bias=False)
        nn.init.normal_(self.sides_out.weight, std=0.01)
        self.summary = nn.Sequential(
            nn.GroupNorm(1, width), nn.Conv2d(width, width, 1), nn.GELU(), nn.AvgPool2d(2), nn.Flatten()
        )
        self.cls_out = nn.Linear(width * (cells // 2) ** 2, num_classes)
        nn.init.constant_(self.cls_out.bias, -math.log(num_classes))

        y, x = torch.meshgrid(places, places, indexing="ij")
        across, along = torch.stack([x + 0.5, y + 0.5, x - 0.5, y - 0.5]), torch.stack([y, x, y, x])
        self.register_buffer("votes", torch.stack([x, y, x, y]), persistent=False)
        self.register_buffer("prior", -(across**2) / ACROSS - along**2 / ALONG, persistent=False)

    def init_weights(self) -> None:
        self.backbone.init_weights()

    def forward(self, images: Tensor, maps: Sequence[Tensor], boxes: Tensor, at: Places) -> tuple[Tensor, Tensor]:
        """The (B, K, 4) boxes with the n of them ``at`` these places moved onto their objects, and their (n, C) logits.

        It looks twice, the second time in a mirror and at the first look's box, which is the one that it scores.
        """
        described, is_exported = self.context.describe(maps), torch.jit.is_tracing()
        used = None if is_exported else _rounded_up(int(at[1].max()) + 1)  # a crowded set has many rows, mostly idle
        judge = self._judge_in_passes if images.is_cpu and not is_exported else self._judge
        for mirror in (False, True):
            crops, context = self._cut(images, described, boxes[:, :used], at)
            sides, logits = judge(*(one.flip(3) if mirror else one for one in (crops, context)))
            middles, sizes = _middles_and_sizes(boxes[at])
            boxes = boxes.index_put(at, middles + sizes * (_mirrored(sides) if mirror else sides))
        return boxes, logits

    def losses(self, images: Tensor, maps: Sequence[Tensor], truth: Sequence[InstanceData]) -> dict[str, Tensor]:
        """For finding each image's boxes again from randomly moved ones, and for telling how far those are off."""
        all_boxes, all_labels = padded_truth([own.bboxes for own in truth], [own.labels for own in truth])
        counts = upload(torch.tensor([len(own) for own in truth]), images.device)[:, None]
        moved = self._moved(all_boxes, counts, images)  # (B, K, 4)
        overlaps, nearest = generalised_iou(moved[:, :, None], all_boxes[:, None]).flatten(0, 1).max(1)
        positions = torch.arange(len(overlaps), device=images.device)
        owners, rows = positions // self.crops, positions % self.crops
        owned = owners, nearest

        crops, context = self._cut(images, self.context.describe(maps), moved, (owners, rows))
        middles, sizes = _middles_and_sizes(moved.flatten(0, 1))
        wanted, mirror = (all_boxes[owned] - middles) / sizes, torch.rand_like(overlaps) < 0.5
        crops, context = (one.where(~mirror.view(-1, 1, 1, 1), one.flip(3)) for one in (_recoloured(crops), context))
        sides, logits = self._judge(crops, context)

        weights = overlaps * (overlaps > WRONG_IOU)
        misses = 1 - generalised_iou(sides, wanted.where(~mirror[:, None], _mirrored(wanted)))
        rightness = ((overlaps - WRONG_IOU) / (RIGHT_IOU - WRONG_IOU)).clamp(0, 1)
        scores = rightness[:, None] * (all_labels[owned][:, None] == torch.arange(logits.shape[1], device=rows.device))
        placing = (weights * misses).sum() / weights.sum().clamp(min=1)
        scoring = binary_cross_entropy_with_logits(logits, scores, reduction="sum") / len(logits)
        return dict(zip(self.LOSSES, (PLACING_WEIGHT * placing, SCORING_WEIGHT * scoring), strict=True))

    def _moved(self, boxes: Tensor, counts: Tensor, images: Tensor) -> Tensor:
        """(B, K, 4) near the first ``counts`` of each image's boxes. Strays have the size of any box in the batch."""
        shape, device = (len(boxes), self.crops), boxes.device
        drawn = (torch.rand(shape, device=device) * counts).long()
        middles, sizes = (one[..., :2] for one in _middles_and_sizes(boxes.take_along_dim(drawn[..., None], 1)))
        is_stray = ((torch.rand(shape, device=device) < STRAY_SHARE) | (counts == 0))[..., None]
        anywhere = torch.stack([side * torch.rand(shape, device=device) for side in images.shape[:1:-1]], 2)
        middles, sizes = anywhere.where(is_stray, middles), sizes[counts.argmax(0)].where(counts[..., None] == 0, sizes)
        noise = torch.rand(*shape, 1, device=device) * torch.randn(*shape, 4, device=device)
        middles = middles + sizes * MOST_SHIFT * noise[..., :2]
        halves = sizes * (MOST_STRETCH * noise[..., 2:]).exp() / 2
        return torch.cat([middles - halves, middles + halves], 2)

    def _cut(self, images: Tensor, described: Described, boxes: Tensor, at: Places) -> tuple[Tensor, Tensor]:
        """The pixels and the context of the (B, K, 4) boxes ``at`` these places."""
        middles, sizes = (one[..., :2] for one in _middles_and_sizes(boxes))
        stride = images.shape[2] / described.learnt.shape[2]
        context = self.context(described, middles / stride, sizes / stride)[at]
        middles, reach = middles[at] + 1, CONTEXT / 2 * sizes[at]
        regions = torch.cat([at[0][:, None].to(boxes.dtype), middles - reach, middles + reach], 1)
        framed = pad(images, (1, 1, 1, 1))  # roi_align repeats the outer pixels, which would hide where an image ends
        return roi_align(framed, regions, self.crop_size, sampling_ratio=2, aligned=True), context

    def _judge_in_passes(self, crops: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """In passes of a few fixed sizes: on a CPU, PyTorch keeps kernels in memory for each size that it meets."""
        rows = torch.arange(_rounded_up(len(crops))) % len(crops)
        sides, logits = zip(*(self._judge(crops[part], context[part]) for part in rows.split(PASS_CROPS)), strict=True)
        return torch.cat(sides)[: len(crops)], torch.cat(logits)[: len(crops)]

    def _judge(self, crops: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Each crop's (n, 4) sides and (n, C) logits."""
        if crops.is_cpu:
            crops, context = (one.contiguous(memory_format=torch.channels_last) for one in (crops, context))
        fine, middle, coarse = (lateral(one) for lateral, one in zip(self.laterals, self.backbone(crops), strict=True))
        context = self.context_lateral(context)
        hidden = middle + interpolate(coarse, scale_factor=2.0) + avg_pool2d(context, 2) + self.positions[0]
        for block in self.blocks[:2]:
            hidden = hidden + block(hidden)
        hidden = fine + interpolate(hidden, scale_factor=2.0) + context + self.positions[1]
        for block in self.blocks[2:]:
            hidden = hidden + block(hidden)
        logits, shifts = self.sides_out(hidden).float().split(4, 1)
        sides = ((logits + self.prior).flatten(2).softmax(2) * (self.votes + 0.1 * shifts).flatten(2)).sum(2)
        return sides, self.cls_out(self.summary(hidden)).float()


def _rounded_up(count: int) -> int:
    return PASS_STEP * math.ceil(count / PASS_STEP)


def _middles_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each (..., 4), as x, y, x, y."""
    starts, ends = boxes.split(2, -1)
    middles, sizes = (starts + ends) / 2, (ends - starts).clamp(min=LEAST_SIDE)
    return torch.cat([middles, middles], -1), torch.cat([sizes, sizes], -1)


def _mirrored(sides: Tensor) -> Tensor:
    left, top, right, bottom = sides.unbind(1)
    return torch.stack([-right, top, -left, bottom], 1)


def _recoloured(crops: Tensor) -> Tensor:
    """Another contrast and tint, and for a quarter of them other colours altogether: an edge is an edge."""
    gains, tints = (COLOUR_NOISE * torch.randn_like(crops[:, :count, :1, :1]) for count in (1, 3))
    swapped = crops[:, upload(torch.randperm(3), crops.device)]
    return torch.where(torch.rand_like(gains) < 0.25, swapped, crops) * gains.exp() + tints
