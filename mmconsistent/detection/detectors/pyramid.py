"""A simple feature pyramid for a plain vision transformer, after ViTDet (Li et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmconsistent.backbones.timm_backbone import PLAIN_STRIDE
from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError


@MODELS.register_module()
class ViTPyramid(nn.Module):
    """Joins a ViT's maps, which all have stride 16, and resamples them to ``out_channels`` at each of ``strides``.

    Args:
        width: The channels of the joined map. None takes ``out_channels``.
        blocks: Residual 5 × 5 depthwise blocks on the joined map, which give a frozen ViT's tokens their context.
        dropout: The share of the ViT's channels that is dropped in training.
        detail_strides: The strides of the last inputs, if those are a convolutional network's early maps. They are
            added to the finest level, since a patch of 16 pixels places a box's edges poorly.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        strides: Sequence[int] = (8, 16, 32),
        width: int | None = None,
        blocks: int = 0,
        dropout: float = 0.0,
        detail_strides: Sequence[int] = (),
    ) -> None:
        super().__init__()
        width = width or out_channels
        self.vit_maps = len(in_channels) - len(detail_strides)
        self.join = _projection(sum(in_channels[: self.vit_maps]), width, 1, dropout, bool(detail_strides))
        self.blocks = nn.ModuleList(depthwise_block(width) for _ in range(blocks))
        self.levels = nn.ModuleList(_resampler(width, out_channels, stride) for stride in strides)
        self.details = nn.ModuleList(
            _projection(channels, out_channels, strides[0] // stride, 0.0, True)
            for channels, stride in zip(in_channels[self.vit_maps :], detail_strides, strict=True)
        )
        self.blend = depthwise_block(out_channels) if detail_strides else None

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        joined = self.join(torch.cat(list(maps[: self.vit_maps]), 1))
        for block in self.blocks:
            joined = joined + block(joined)
        finest, *coarser = (level(joined) for level in self.levels)
        for project, detail in zip(self.details, maps[self.vit_maps :], strict=True):
            finest = finest + project(detail)
        return (finest if self.blend is None else finest + self.blend(finest), *coarser)


def _projection(in_channels: int, channels: int, stride: int, dropout: float, standardise: bool) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(in_channels).requires_grad_(False) if standardise else nn.Identity(),
        nn.Dropout2d(dropout),
        nn.Conv2d(in_channels, channels, stride, stride),
        nn.GroupNorm(1, channels),
    )


def depthwise_block(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(width, width, 5, padding=2, groups=width),
        nn.GroupNorm(1, width),
        nn.Conv2d(width, 2 * width, 1),
        nn.GELU(),
        nn.Conv2d(2 * width, width, 1),
    )


def _resampler(width: int, channels: int, stride: int) -> nn.Module:
    if stride < 1 or stride & (stride - 1):
        raise UserError(f"A pyramid's strides are powers of two, which {stride} is not.")
    if stride <= PLAIN_STRIDE:
        factor = PLAIN_STRIDE // stride
        return nn.Sequential(nn.Conv2d(width, channels * factor**2, 1), nn.PixelShuffle(factor))
    return nn.Sequential(nn.MaxPool2d(stride // PLAIN_STRIDE, ceil_mode=True), nn.Conv2d(width, channels, 1))
