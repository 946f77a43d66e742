"""Endless sample orders that are functions of the position, so that any step's batch is found without replay."""

import zlib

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
    """Batches that are all landscape or all portrait, which saves padding.

    Each group gets batches in proportion to its size. Where a group cannot fill one batch, the two are merged.
    """

    def __init__(self, is_landscape: np.ndarray, batch_size: int, seed: int, key: str) -> None:
        landscape, portrait = np.flatnonzero(is_landscape), np.flatnonzero(~is_landscape)
        self._total = len(is_landscape)
        groups = [landscape, portrait] if min(len(landscape), len(portrait)) >= batch_size else [np.arange(self._total)]
        self._streams = [ShuffledStream(members, seed, key, index) for index, members in enumerate(groups)]
        self._batch_size = batch_size

    def batch(self, number: int) -> list[int]:
        first_size = len(self._streams[0].members)
        # Of the first n batches, floor(n * share) come from the first group.
        before, after = number * first_size // self._total, (number + 1) * first_size // self._total
        stream, turn = (self._streams[0], before) if after > before else (self._streams[1], number - before)
        return stream.take(turn * self._batch_size, self._batch_size)


def share_of(count: int, part: int, parts: int) -> range:
    """The positions, out of ``count``, that go to one of ``parts`` nearly equal consecutive parts."""
    return range(count * part // parts, count * (part + 1) // parts)
