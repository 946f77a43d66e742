"""Pixels that are costly to make and asked for again, in a bounded amount of memory."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

MAX_BYTES = 640 * 2**20  # for all of a loader's workers

Item = TypeVar("Item")


class Kept:
    """The first items stay: draws are even, so an item that replaced another would be asked for no more often."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], Item], bytes_of: Callable[[Item], int]) -> Item:
        if key in self._items:
            return self._items[key]
        item, worker = make(), get_worker_info()
        if (total := self._bytes + bytes_of(item)) <= MAX_BYTES // (worker.num_workers if worker else 1):
            self._items[key], self._bytes = item, total
        return item
