"""Carrying an output layer over to another class list."""

from collections.abc import Sequence

import torch
from torch import Tensor


def with_earlier_class_rows(
    own: Tensor,
    classes: Sequence[str],
    earlier: Tensor,
    earlier_classes: Sequence[str],
    trailing: int = 0,
    per_class: int = 1,
) -> Tensor:
    """A copy of ``own`` in which each class that ``earlier`` has, by name, takes its rows from there.

    The first axis of both is anchors × classes × ``per_class``, and then ``trailing`` rows, such as the background's,
    which are always taken. Where the two differ in anything but their classes, this returns ``earlier``, so that
    loading it says what does not fit.
    """
    rows, earlier_rows = len(own) - trailing, len(earlier) - trailing
    if own.shape[1:] != earlier.shape[1:] or rows * len(earlier_classes) != earlier_rows * len(classes):
        return earlier
    taken = earlier.detach().to(own)
    merged = own.detach()[:rows].clone().unflatten(0, (-1, len(classes), per_class))
    source = taken[:earlier_rows].unflatten(0, (-1, len(earlier_classes), per_class))
    label_of = {name: label for label, name in enumerate(earlier_classes)}
    shared = [label for label, name in enumerate(classes) if name in label_of]
    merged[:, shared] = source[:, [label_of[classes[label]] for label in shared]]
    return torch.cat([merged.flatten(0, 2), taken[earlier_rows:]])
