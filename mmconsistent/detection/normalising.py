"""Losses that are divided by a sum over the global batch, however that batch is split over ranks and passes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmconsistent.engine.distributed import average_over_ranks
from mmconsistent.engine.interfaces import Step


class LossSums(NamedTuple):
    """One micro-batch's loss terms. Each is to be divided by max(1, the mean ``normaliser`` of all micro-batches)."""

    terms: dict[str, Tensor]
    normaliser: Tensor

    def scaled(self, factor: float) -> "LossSums":
        return LossSums({name: factor * term for name, term in self.terms.items()}, self.normaliser)

    def normalised(self) -> dict[str, Tensor]:
        """The losses, when each rank has one micro-batch."""
        normaliser = self.normaliser.detach().clone()
        average_over_ranks([normaliser])
        return {name: term / normaliser.clamp(min=1) for name, term in self.terms.items()}


def add_normalised_gradients(passes: Iterable[LossSums], parameters: Sequence[Tensor], step: Step) -> dict[str, Tensor]:
    """Add one branch's gradients to those already there, and return its losses and the normaliser.

    The normaliser is known only after the last forward pass. So each pass goes backward at once, freeing its
    activations, under the first pass's normaliser, and the gradients are corrected at the end.
    """
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None

    totals: dict[str, Tensor] = defaultdict(lambda: parameters[0].new_zeros(()))
    normalisers = []
    for terms, normaliser in passes:
        normalisers.append(normaliser.detach())
        step.backward(torch.stack(list(terms.values())).sum() * step.weight / normalisers[0].clamp(min=1))
        for name, term in terms.items():
            totals[name] += term.detach() * step.weight
    mean_normaliser = torch.stack(normalisers).sum() * step.weight
    average_over_ranks([mean_normaliser])
    divisor = mean_normaliser.clamp(min=1)

    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    torch._foreach_mul_(gradients, normalisers[0].clamp(min=1) / divisor)
    sums, addends = [], []
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if parameter.grad is None:
            parameter.grad = gradient
        elif gradient is not None:
            sums.append(parameter.grad)
            addends.append(gradient)
    if sums:
        torch._foreach_add_(sums, addends)
    return {name: total / divisor for name, total in totals.items()} | {"normaliser": mean_normaliser}
