"""FAM-3D: each box coordinate is fetched from the pyramid level and the position that predict it best."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from mmconsistent.errors import UserError


def align_boxes(
    box_maps: Sequence[Tensor],
    scale_offsets: Sequence[Tensor] | None,
    spatial_offsets: Sequence[Tensor],
    strides: Sequence[int],
    *,
    padding: str = "zeros",
) -> list[Tensor]:
    """Blend each level with its neighbours, then resample it in the image plane. Lists run from the finest level.

    Args:
        box_maps: (B, 4, H, W) x1, y1, x2, y2, divided by the level's stride. The result is in the same form.
        scale_offsets: (B, 4, H, W), positive towards the coarser level. None skips the blend, which is FAM-2D.
        spatial_offsets: (B, 8, H, W) in cells: the row offset, then the column offset, of each coordinate.
        padding: What lies outside a map. "zeros", as published, pulls boxes at the border towards the origin;
            "border" repeats the edge.
    """
    if padding not in ("zeros", "border"):
        raise UserError(f"padding is 'zeros' or 'border', not '{padding}'.")
    blended = box_maps if scale_offsets is None else blend_levels(box_maps, scale_offsets, strides)
    return [_resample(boxes, offsets, padding) for boxes, offsets in zip(blended, spatial_offsets, strict=True)]


def blend_levels(box_maps: Sequence[Tensor], scale_offsets: Sequence[Tensor], strides: Sequence[int]) -> list[Tensor]:
    blended = []
    for level, (own, offsets) in enumerate(zip(box_maps, scale_offsets, strict=True)):
        mixed = own
        for neighbour, towards in ((level - 1, -offsets), (level + 1, offsets)):
            if 0 <= neighbour < len(box_maps):
                other = resize_like(box_maps[neighbour], own) * (strides[neighbour] / strides[level])
                mixed = mixed + towards.clamp(0, 1) * (other - own)
        blended.append(mixed)
    return blended


def resize_like(maps: Tensor, reference: Tensor) -> Tensor:
    return interpolate(maps, size=reference.shape[2:], mode="bilinear", align_corners=False)


def cell_grid(maps: Tensor) -> Tensor:
    """(2, H, W) float32 column and row of each cell of (B, C, H, W) maps."""
    rows, columns = (torch.arange(size, device=maps.device).float() for size in maps.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1])


def _resample(boxes: Tensor, offsets: Tensor, padding: str) -> Tensor:
    height, width = boxes.shape[2:]
    columns, rows = cell_grid(boxes).unbind()
    row_offsets, column_offsets = offsets.reshape(-1, 2, height, width).unbind(1)  # each (B * 4, H, W)
    # grid_sample's -1 and 1 are the outer edges of the outer cells.
    grid = torch.stack(
        [(2 * (columns + column_offsets) + 1) / width - 1, (2 * (rows + row_offsets) + 1) / height - 1], 3
    )
    grid = grid.nan_to_num(0.0).clamp(-3, 3)  # grid_sample's backward pass crashes on NaN; ±3 is outside any map
    sampled = grid_sample(boxes.reshape(-1, 1, height, width), grid, padding_mode=padding, align_corners=False)
    return sampled.reshape(-1, 4, height, width)
