"""The cells of all a pyramid's levels in one row, so that arithmetic on them is one operation, not one a level."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Levels:
    """The N cells of (B, any, H, W) maps, ordered by level, row and column."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self._grids = [cell_grid(level) for level in maps]
        self.sizes = [grid.shape[1] * grid.shape[2] for grid in self._grids]
        self.cells = join(self._grids)  # (2, N) column and row
        filled = [torch.full_like(grid[0], stride) for grid, stride in zip(self._grids, strides, strict=True)]
        self.strides = join(filled)  # (N,)

    def priors(self) -> Tensor:
        """(N, 3) x, y and stride in pixels."""
        return torch.cat([self.cells * self.strides, self.strides[None]]).T.contiguous()

    def extents(self) -> Tensor:
        """(2, N) the columns and rows of each cell's level."""
        return join([grid[:, -1:, -1:].expand_as(grid) for grid in self._grids]) + 1

    def split(self, joined: Tensor) -> list[Tensor]:
        """(B, C, N) -> (B, C, H, W) for each level."""
        parts = zip(joined.split(self.sizes, 2), self._grids, strict=True)
        return [part.reshape(-1, joined.shape[1], grid.shape[1], grid.shape[2]) for part, grid in parts]


def join(maps: Sequence[Tensor]) -> Tensor:
    """(..., H, W) for each level -> (..., N)."""
    return torch.cat([level.flatten(level.ndim - 2) for level in maps], -1)


def cell_grid(maps: Tensor) -> Tensor:
    """(2, H, W) float32 column and row of each cell of (B, C, H, W) maps."""
    rows, columns = (torch.arange(size, dtype=torch.float32, device=maps.device) for size in maps.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1])
