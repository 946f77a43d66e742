"""What a backbone's maps say about the surroundings of each box, on a small grid that is laid over the box."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

CORE = 0.3  # how far from its middle, in sides, a box surely covers its object
LIKENESS_GAIN = 3.0  # brings cosines to the spread of the other channels


class Described(NamedTuple):
    learnt: Tensor  # (B, L, H, W)
    directions: list[Tensor]  # for each map, (B, H × W, C) its cells as unit vectors from their mean


class BoxContext(nn.Module):
    """A few learnt channels of the maps and, for each map, how alike each cell is to the box's core.

    The likeness needs no labels, and it outlines a large object that a crop's pixels would not set apart.

    Args:
        channels: Those of each map. The maps all have one size.
        places: (G,) the grid's centres along either axis, where a box spans -0.5 to 0.5.
    """

    places: Tensor

    def __init__(self, channels: Sequence[int], places: Tensor, learnt: int = 32, dropout: float = 0.3) -> None:
        super().__init__()
        self.out_channels, self.step = learnt + len(channels), float(places[1] - places[0])
        self.project = nn.Sequential(
            nn.Dropout2d(dropout), nn.Conv2d(sum(channels), learnt, 1), nn.GroupNorm(1, learnt)
        )
        self.register_buffer("places", places, persistent=False)

    def describe(self, maps: Sequence[Tensor]) -> Described:
        cells = [one.detach().flatten(2).transpose(1, 2) for one in maps]
        directions = [normalize(one - one.mean(1, keepdim=True), dim=2) for one in cells]
        return Described(self.project(torch.cat(list(maps), 1)), directions)

    def forward(self, described: Described, middles: Tensor, sizes: Tensor) -> Tensor:
        """(B, K, out_channels, G, G) for boxes whose (B, K, 2) middles and sizes are x and y in the maps' cells."""
        learnt, directions = described
        rows, columns = (
            self._weights(middles[..., axis], sizes[..., axis], learnt.shape[3 - axis]).to(learnt.dtype)
            for axis in (1, 0)
        )
        in_core = (self.places.abs() < CORE).to(learnt.dtype)
        core = ((in_core @ rows)[..., None] * (in_core @ columns)[..., None, :]).flatten(2)  # (B, K, H × W)
        cosines = [normalize(core @ cells, dim=2) @ cells.transpose(1, 2) for cells in directions]
        likeness = LIKENESS_GAIN * torch.stack(cosines, 2).reshape(*core.shape[:2], -1, *learnt.shape[2:])
        own = torch.einsum("bkih,bchw->bkciw", rows, learnt), torch.einsum("bkih,bkchw->bkciw", rows, likeness)
        return torch.einsum("bkciw,bkjw->bkcij", torch.cat(own, 2), columns)

    def _weights(self, middles: Tensor, sizes: Tensor, cells: int) -> Tensor:
        """(B, K, G, cells) tents that are as wide as the grid's steps, so that a large box skips no cell."""
        centres = middles[..., None] + sizes[..., None] * self.places - 0.5
        reach = (self.step * sizes).clamp(min=1)[..., None, None]
        distances = (centres[..., None] - torch.arange(cells, device=centres.device)).abs()
        return (1 - distances / reach).clamp(min=0) / reach
