"""A vision transformer's table of position embeddings."""

from collections.abc import Sequence

from timm.layers import resample_abs_pos_embed
from torch import Tensor


def resize_position_table(table: Tensor, old_grid: Sequence[int], new_grid: Sequence[int]) -> Tensor:
    """(1, P + h·w, D) -> (1, P + H·W, D), bicubically. The P prefix tokens stay as they are."""
    prefix_tokens = table.shape[1] - old_grid[0] * old_grid[1]
    return resample_abs_pos_embed(table, list(new_grid), list(old_grid), prefix_tokens).contiguous()
