"""Feature maps in a temporary file, by the pixels that they were computed from."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from functools import cache

import torch
from safetensors.torch import load, save
from torch import Tensor

MAX_BYTES = 4 * 2**30


class MapStore:
    """It takes at most ``MAX_BYTES``, and half of the free disk. Maps that do not fit are computed each time.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._room = min(MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._spans: dict[bytes, tuple[int, int]] = {}

    def get(self, image: Tensor, compute: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        """``compute(image)`` in float16, whether or not it was stored."""
        key = hashlib.sha256(image.permute(1, 2, 0).contiguous().numpy().data).digest() + repr(image.shape).encode()
        if key in self._spans:
            start, length = self._spans[key]
            self._file.seek(start)
            stored = load(self._file.read(length))
            return [stored[str(position)] for position in range(len(stored))]
        maps = [one.to(torch.float16).contiguous() for one in compute(image)]
        packed, end = save({str(position): one for position, one in enumerate(maps)}), self._file.seek(0, 2)
        if end + len(packed) <= self._room:
            self._spans[key] = end, self._file.write(packed)
        return maps


@cache
def shared_store(weights_hash: str) -> MapStore:
    """One for each set of weights, so that a student, its average and the labelled-only run all use the same."""
    return MapStore()
