"""A second look at each box: a small network sees a crop around it, and places its four sides anew."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad
from torchvision.ops import roi_align

from mmconsistent.detection.boxes import generalised_iou
from mmconsistent.detection.detectors.pyramid import depthwise_block
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.engine.transfers import upload
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError

STRIDES = (4, 8, 16)
CONTEXT = 1.8  # a crop's sides over its box's
LEAST_SIDE = 2.0  # pixels
JITTER, MOST_JITTER = 0.24, 0.4  # of a side; each training box draws its standard deviation from 0 to the first
COLOUR_NOISE = 0.3
ACROSS, ALONG = 0.08, 0.3  # twice the variance of where a side is first looked for


@MODELS.register_module()
class BoxRefiner(nn.Module):
    """Every object has the same size and place in its crop, so a few hundred boxes teach what a dense head needs
    thousands for. It knows no classes.

    Each side is a weighted mean of the votes of the crop's cells. Within a crop, the given box spans -0.5 to 0.5.

    Args:
        backbone: A ``TimmBackbone`` with maps at strides 4, 8 and 16.
        crop_size: A multiple of 16.
        crops: How many moved copies of its boxes a training image gives.
    """

    votes: Tensor  # (4, G, G) each cell's place on the axis of each side
    prior: Tensor  # (4, G, G) logits

    def __init__(
        self,
        backbone: Mapping[str, Any],
        crop_size: Annotated[int, Unit.MEANING] = 48,
        width: int = 48,
        crops: int = 8,
    ) -> None:
        super().__init__()
        if crop_size < STRIDES[-1] or crop_size % STRIDES[-1]:
            raise UserError(f"A BoxRefiner's crop_size is a multiple of {STRIDES[-1]}, not {crop_size}.")
        self.crop_size, self.crops = crop_size, crops
        self.backbone = build(MODELS, backbone, strides=STRIDES)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, width, 1), nn.GroupNorm(1, width)) for channels in self.backbone.channels
        )
        self.positions = nn.Parameter(torch.zeros(width, crop_size // STRIDES[1], crop_size // STRIDES[1]))
        self.blocks = nn.ModuleList(depthwise_block(width) for _ in range(3))
        self.out = nn.Conv2d(width, 8, 1, bias=False)
        nn.init.normal_(self.out.weight, std=0.01)

        cells = crop_size // STRIDES[0]
        y, x = torch.meshgrid([CONTEXT * ((torch.arange(cells) + 0.5) / cells - 0.5)] * 2, indexing="ij")
        across, along = torch.stack([x + 0.5, y + 0.5, x - 0.5, y - 0.5]), torch.stack([y, x, y, x])
        self.register_buffer("votes", torch.stack([x, y, x, y]), persistent=False)
        self.register_buffer("prior", -(across**2) / ACROSS - along**2 / ALONG, persistent=False)

    def init_weights(self) -> None:
        self.backbone.init_weights()

    def forward(self, images: Tensor, owners: Tensor, boxes: Tensor) -> Tensor:
        """The better (K, 4) boxes, each in the image ``owners`` (K,). It is the mean for a crop and its mirror."""
        crops = self._cut(images, owners, boxes)
        sides, in_mirror = self._sides(torch.cat([crops, crops.flip(3)])).reshape(2, -1, 4).unbind()
        middles, sizes = _middles_and_sizes(boxes)
        return middles + sizes * (sides + _mirrored(in_mirror)) / 2

    def loss(self, images: Tensor, truth: Sequence[Tensor]) -> Tensor:
        """The mean GIoU loss of finding each image's boxes again, from randomly moved ones. 0 without boxes."""
        device, counts = images.device, torch.tensor([len(boxes) for boxes in truth])
        owners = counts.nonzero()[:, 0].repeat_interleave(self.crops)
        drawn = (counts.cumsum(0) - counts)[owners] + (torch.rand(len(owners)) * counts[owners]).long()
        wanted = torch.cat(list(truth))[upload(drawn, device)]
        moves = JITTER * torch.rand(len(owners), 1, device=device) * torch.randn_like(wanted)
        moved = wanted + _middles_and_sizes(wanted)[1] * moves.clamp(-MOST_JITTER, MOST_JITTER)
        crops = _recoloured(self._cut(images, upload(owners, device), moved))
        middles, sizes = _middles_and_sizes(moved)
        wanted = (wanted - middles) / sizes
        sides = self._sides(torch.cat([crops[::2], crops[1::2].flip(3)]))
        losses = 1 - generalised_iou(sides, torch.cat([wanted[::2], _mirrored(wanted[1::2])]))
        return losses.sum() / max(1, len(losses))

    def _cut(self, images: Tensor, owners: Tensor, boxes: Tensor) -> Tensor:
        middles, sizes = _middles_and_sizes(boxes)
        starts, ends = (middles - CONTEXT / 2 * sizes)[:, :2], (middles + CONTEXT / 2 * sizes)[:, :2]
        regions = torch.cat([owners[:, None].to(boxes.dtype), starts + 1, ends + 1], 1)
        framed = pad(images, (1, 1, 1, 1))  # roi_align repeats the outer pixels, which would hide where an image ends
        return roi_align(framed, regions, self.crop_size, sampling_ratio=2, aligned=True)

    def _sides(self, crops: Tensor) -> Tensor:
        maps = self.backbone(crops.contiguous(memory_format=torch.channels_last) if crops.is_cpu else crops)
        fine, middle, coarse = (lateral(one) for lateral, one in zip(self.laterals, maps, strict=True))
        hidden = middle + interpolate(coarse, scale_factor=2.0) + self.positions
        for block in self.blocks[:-1]:
            hidden = hidden + block(hidden)
        hidden = fine + interpolate(hidden, scale_factor=2.0)
        logits, shifts = self.out(hidden + self.blocks[-1](hidden)).float().split(4, 1)
        return ((logits + self.prior).flatten(2).softmax(2) * (self.votes + 0.1 * shifts).flatten(2)).sum(2)


def _middles_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each (K, 4), as x, y, x, y."""
    starts, ends = boxes.split(2, 1)
    return ((starts + ends) / 2).repeat(1, 2), (ends - starts).clamp(min=LEAST_SIDE).repeat(1, 2)


def _mirrored(sides: Tensor) -> Tensor:
    left, top, right, bottom = sides.unbind(1)
    return torch.stack([-right, top, -left, bottom], 1)


def _recoloured(crops: Tensor) -> Tensor:
    """Another contrast and tint, and for a quarter of them other colours altogether: an edge is an edge."""
    gains, tints = (COLOUR_NOISE * torch.randn_like(crops[:, :count, :1, :1]) for count in (1, 3))
    swapped = crops[:, upload(torch.randperm(3), crops.device)]
    return torch.where(torch.rand_like(gains) < 0.25, swapped, crops) * gains.exp() + tints
