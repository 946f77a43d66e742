"""Handing what a worker loaded to the training process, also when shared memory runs out.

A DataLoader worker pickles its result in a background thread. Where that fails, the result is dropped and the loader
waits for ever. So all that can fail is done here, in the worker's main thread.

The tensors are written to a nameless file in shared memory, and read straight into their place, pinned or not. The
file is then used again. torch maps new memory for each tensor, and new pages cost several times the copy.
"""

import io
import os
import pickle
import tempfile
import warnings
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

SHARED_MEMORY = Path("/dev/shm")
_UNREAD, _READ = b"u", b"r"  # a file's first byte; only the receiver writes the second
_files: list[IO[bytes]] = []  # this worker's

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a tensor's shape, strides and type


@dataclass
class Parcel:
    """DataLoader does not look inside. Where it pins, some versions would turn every tuple into a list."""

    result: Any


class Handover:
    """Unpickles as a ``Parcel``. The tensors travel through shared memory, or else through the pipe."""

    def __init__(self, result: Any, pin_memory: bool = False) -> None:
        pickler = _PicklerWithoutTensors(rest := io.BytesIO())
        pickler.dump(result)
        self.arguments = rest.getvalue(), _send([_memory_of(tensor) for tensor in pickler.tensors]), pin_memory

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.arguments


class _PicklerWithoutTensors(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, obj: Any) -> Layout | None:
        if not isinstance(obj, Tensor):
            return None
        has_gaps = obj.stride() != torch.empty_like(obj, device="meta").stride()
        self.tensors.append(tensor := obj.detach().clone() if has_gaps else obj.detach())
        return tuple(tensor.shape), tensor.stride(), tensor.dtype


class _UnpicklerWithTensors(pickle.Unpickler):
    def __init__(self, rest: bytes, values: io.BufferedIOBase, pin_memory: bool) -> None:
        super().__init__(io.BytesIO(rest))
        self.values, self.pin_memory = values, pin_memory

    def persistent_load(self, pid: Layout) -> Tensor:
        shape, strides, dtype = pid
        tensor = torch.empty_strided(shape, strides, dtype=dtype, pin_memory=self.pin_memory)
        self.values.readinto(_memory_of(tensor))
        return tensor


def _memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a tensor without gaps, in the order in which they lie."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _send(values: list[memoryview]) -> Any:
    """A handle to a file with the values, or else the values."""
    file = next((own for own in _files if os.pread(own.fileno(), 1, 0) == _READ), None)
    try:
        if file is None:
            _files.append(file := tempfile.TemporaryFile(dir=SHARED_MEMORY if SHARED_MEMORY.is_dir() else None))  # noqa: SIM115
        with os.fdopen(file.fileno(), "wb", closefd=False) as writer:  # a new one, as the receiver moves the offset
            writer.seek(0)
            writer.writelines([_UNREAD, *values])
        return DupFd(file.fileno())
    except OSError:
        if file is not None:
            _files.remove(file)
            file.close()
        return b"".join(values)


def _receive(rest: bytes, sent: Any, pin_memory: bool) -> Parcel:
    if isinstance(sent, bytes):
        warnings.warn("/dev/shm is full, so images load more slowly. In Docker, add --shm-size=8g.", stacklevel=1)
        return Parcel(_UnpicklerWithTensors(rest, io.BytesIO(sent), pin_memory).load())
    with os.fdopen(sent.detach(), "rb") as file:
        file.seek(len(_UNREAD))
        result = _UnpicklerWithTensors(rest, file, pin_memory).load()
        os.pwrite(file.fileno(), _READ, 0)
    return Parcel(result)
