"""Gradient caching (Gao et al. 2021): the exact gradient of a loss over a batch that does not fit in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from mmconsistent.engine.interfaces import LogValues, Step

Chunk = TypeVar("Chunk")


def backward_in_chunks(
    chunks: Sequence[Chunk],
    embed: Callable[[Chunk], Tensor],
    loss_of: Callable[[Tensor], tuple[Tensor, LogValues]],
    network: nn.Module,
    step: Step,
) -> LogValues:
    """Backpropagate ``loss_of`` the joined embeddings of all chunks, holding the graph of one chunk at a time.

    All chunks but the last are embedded twice: without a graph for the loss, then with one, to pass on their share of
    its gradient. Both passes draw the same dropout, and batch norm counts each chunk once.

    Args:
        embed: A chunk -> its rows. It runs ``network`` and no collective.
        loss_of: All rows -> the loss and other values for the log. It is called once, so it may use collectives.
    """
    seeds = torch.randint(2**62, (len(chunks),)).tolist()

    def embed_chunk(index: int) -> Tensor:
        torch.manual_seed(seeds[index])
        return embed(chunks[index]).float()

    with torch.no_grad():
        saved = [(buffer, buffer.clone()) for buffer in network.buffers()] if len(chunks) > 1 else []
        cached = [embed_chunk(index) for index in range(len(chunks) - 1)]
        for buffer, before in saved:
            buffer.copy_(before)
    loss, values = loss_of(torch.cat([*(rows.requires_grad_() for rows in cached), embed_chunk(len(chunks) - 1)]))
    step.backward(loss)
    for index, rows in enumerate(cached):
        embed_chunk(index).backward(rows.grad)  # it already carries the loss scale
    return {"loss": loss.detach(), **values}
