"""Handing what a worker loaded to the training process, also when shared memory runs out.

A DataLoader worker pickles its result in a background thread. Where that fails, the result is dropped and the loader
waits for ever. So all that can fail is done here, in the worker's main thread.
"""

import io
import pickle
import warnings
from typing import Any

from torch import Tensor


class Handover:
    """Unpickles as ``result`` itself. Its tensors travel through shared memory, or else through the pipe."""

    def __init__(self, result: Any) -> None:
        self.tensors: list[Tensor] | bytes
        file = io.BytesIO()
        pickler = _PicklerWithoutTensors(file)
        pickler.dump(result)
        self.rest = file.getvalue()
        try:
            self.tensors = [tensor.share_memory_() for tensor in pickler.tensors]
        except RuntimeError:
            self.tensors = pickle.dumps(pickler.tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.rest, self.tensors)


class _PicklerWithoutTensors(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, Tensor):
            return None
        self.tensors.append(obj)
        return len(self.tensors) - 1


class _UnpicklerWithTensors(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, pid: int) -> Tensor:
        return self.tensors[pid]


def _rebuild(rest: bytes, tensors: list[Tensor] | bytes) -> Any:
    unpickler = _UnpicklerWithTensors(io.BytesIO(rest))
    if isinstance(tensors, bytes):
        warnings.warn("/dev/shm is full, so images load more slowly. In Docker, add --shm-size=8g.", stacklevel=1)
    unpickler.tensors = pickle.loads(tensors) if isinstance(tensors, bytes) else tensors
    return unpickler.load()
