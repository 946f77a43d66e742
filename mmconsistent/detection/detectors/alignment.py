"""FAM-3D: each box coordinate is fetched from the pyramid level and the position that predict it best."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from mmconsistent.detection.detectors.levels import Levels, join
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
    levels = Levels(box_maps, strides)
    across_levels = None if scale_offsets is None else join(scale_offsets)
    aligned = align_joined(levels, join(box_maps) * levels.strides, across_levels, join(spatial_offsets), padding)
    return levels.split(aligned / levels.strides)


def align_joined(
    levels: Levels, boxes: Tensor, scale_offsets: Tensor | None, spatial_offsets: Tensor, padding: str
) -> Tensor:
    """``align_boxes`` on the cells of all levels in a row: (B, 4, N) boxes in pixels, and offsets to match."""
    if padding not in ("zeros", "border"):
        raise UserError(f"padding is 'zeros' or 'border', not '{padding}'.")
    blended = boxes if scale_offsets is None else blend_levels(levels, boxes, scale_offsets)
    return _resample(levels, blended, spatial_offsets, padding)


def blend_levels(levels: Levels, boxes: Tensor, offsets: Tensor) -> Tensor:
    finer, coarser = map(join, neighbours(levels.split(boxes)))
    return boxes + (-offsets).clamp(0, 1) * (finer - boxes) + offsets.clamp(0, 1) * (coarser - boxes)


def neighbours(maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's finer neighbour and its coarser one, at the level's own size. A missing neighbour is itself."""
    pairs = list(pairwise(maps))
    finer = [_resized_like(fine, coarse) for fine, coarse in pairs]
    coarser = [_resized_like(coarse, fine) for fine, coarse in pairs]
    return [maps[0], *finer], [*coarser, maps[-1]]


def _resized_like(maps: Tensor, reference: Tensor) -> Tensor:
    return interpolate(maps, size=reference.shape[2:], mode="bilinear", align_corners=False)


def _resample(levels: Levels, boxes: Tensor, offsets: Tensor, padding: str) -> Tensor:
    places = levels.cells + offsets.reshape(-1, 2, offsets.shape[2]).flip(1)  # (B * 4, 2, N) column and row
    grid = (2 * places + 1) / levels.extents() - 1  # grid_sample's -1 and 1 are the outer edges of the outer cells
    grid = grid.nan_to_num(0.0).clamp(-3, 3)  # its backward pass crashes on NaN; ±3 is outside any map
    grids = grid.transpose(1, 2)[:, None].contiguous().split(levels.sizes, 2)  # each (B * 4, 1, H * W, 2)
    sampled = [
        grid_sample(maps.flatten(0, 1)[:, None], own, padding_mode=padding, align_corners=False)
        for maps, own in zip(levels.split(boxes), grids, strict=True)
    ]
    return join(sampled).reshape_as(boxes)
