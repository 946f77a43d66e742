"""Endless sample orders that are functions of the position, so that any step's batch is found without replay."""

import zlib
from typing import NamedTuple

import numpy as np


def keyed_rng(seed: int, *keys: int | str) -> np.random.Generator:
    """An independent generator for each (seed, keys)."""
    numbers = [zlib.crc32(key.encode()) if isinstance(key, str) else int(key) for key in keys]
    return np.random.default_rng([seed, len(numbers), *numbers])


class ShuffledStream:
    """``members`` in a random order, drawn without replacement and reshuffled whenever they are used up."""

    def __init__(self, members: np.ndarray, seed: int, *keys: int | str) -> None:
        if len(members) == 0:
            raise ValueError("A stream needs at least one member.")
        self.members = members
        self._seed = seed
        self._keys = keys
        self._epoch = -1
        self._order = members

    def take(self, start: int, count: int) -> list[int]:
        """The members at positions ``start`` to ``start + count - 1``."""
        taken = []
        for position in range(start, start + count):
            epoch, offset = divmod(position, len(self.members))
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = keyed_rng(self._seed, *self._keys, epoch).permutation(self.members)
            taken.append(int(self._order[offset]))
        return taken


class GroupedBatches:
    """Batches of images of a like shape, which saves padding. Every image is drawn equally often.

    Landscape and portrait images are kept apart, unless one kind cannot fill a batch.

    Args:
        sizes: (N, 2) widths and heights; 0 where unknown.
        halvings: How often each group is split again at its median shape, while both halves stay large.
    """

    MIN_BATCHES = 8  # in a half, so that an image's companions still vary

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int, key: str, halvings: int = 0) -> None:
        self._batch_size, shapes = batch_size, sizes[:, 0] / sizes[:, 1].clip(min=1)

        def arrange(members: np.ndarray, keys: tuple[int, ...]) -> _Group:
            if not keys:
                first, least = shapes[members] > 1, batch_size
            else:
                first, least = shapes[members] > np.median(shapes[members]), self.MIN_BATCHES * batch_size
            if len(keys) <= halvings and min(first.sum(), (~first).sum()) >= least:
                return _Split(
                    arrange(members[first], (*keys, 0)), arrange(members[~first], (*keys, 1)), first.sum(), len(members)
                )
            return ShuffledStream(members, seed, key, *keys) if keys else arrange(members, (0,))

        self._root = arrange(np.arange(len(sizes)), ())

    def batch(self, number: int) -> list[int]:
        group = self._root
        while isinstance(group, _Split):
            # Of a group's first n batches, floor(n * share) come from its first part.
            before, after = (int(count * group.first_size // group.size) for count in (number, number + 1))
            group, number = (group.first, before) if after > before else (group.second, number - before)
        return group.take(number * self._batch_size, self._batch_size)


class _Split(NamedTuple):
    first: "_Group"
    second: "_Group"
    first_size: int
    size: int


_Group = ShuffledStream | _Split


def share_of(count: int, part: int, parts: int) -> range:
    """The positions, out of ``count``, that go to one of ``parts`` nearly equal consecutive parts."""
    return range(count * part // parts, count * (part + 1) // parts)
