"""Loading batches ahead of their use, in worker processes where that pays."""

import ctypes
import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import Any, Generic, TypeVar

import cv2
import torch
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader, Dataset, get_worker_info

from mmconsistent.data.samplers import share_of
from mmconsistent.engine.handover import Handover, Parcel
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.stopping import STOP_SIGNALS
from mmconsistent.errors import UserError

Loaded = TypeVar("Loaded")


_chosen_workers: ContextVar[int | None] = ContextVar("workers", default=None)


@contextmanager
def using_workers(workers: int | None) -> Iterator[None]:
    """Make a config's ``train_cfg.workers`` the default of all loading inside, such as an evaluator's."""
    token = _chosen_workers.set(workers)
    try:
        yield
    finally:
        _chosen_workers.reset(token)


def default_workers() -> int:
    """The config's, or ``MMCONSISTENT_WORKERS``. Otherwise none on a CPU, where the network needs every core."""
    if (workers := _chosen_workers.get()) is not None:
        return workers
    if (chosen := os.environ.get("MMCONSISTENT_WORKERS", "")).isdigit():
        return int(chosen)
    return max(1, min(8, _own_cores() - 1)) if torch.cuda.is_available() else 0


def _own_cores() -> int:
    """This rank's share of the cores that it may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun's ranks share them
        return allowed // int(os.environ["LOCAL_WORLD_SIZE"])
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK", allowed)))


def prefetch(
    load: Callable[[int], Loaded],
    numbers: Sequence[int],
    workers: int | None = None,
    ahead: int = 1,
    pin_memory: bool = False,
) -> Generator[Loaded, None, None]:
    """Yield ``load(number)`` for each number in order, with at least ``ahead`` results kept ready by the workers.

    ``load`` must pickle, for systems that spawn their workers: a function of a module, a ``partial`` or a method.
    """
    workers = default_workers() if workers is None else workers
    pin_memory = pin_memory and workers > 0 and torch.cuda.is_available()
    loader = DataLoader(
        _Calls(load, pin_memory),
        sampler=numbers,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=max(2, -(-ahead // workers)) if workers else None,
        pin_memory=pin_memory,  # for its thread, which then receives the results
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    results: Any = iter(loader)
    try:
        for parcel in results:
            if isinstance(parcel, UserError):
                raise parcel
            yield parcel.result
    finally:
        if workers:  # they ignore SIGTERM, so Python would wait for them for ever at exit
            results._shutdown_workers()


class StepBatches:
    """This rank's micro-batches for each step of a stage."""

    def __init__(self, source: BatchSource) -> None:
        rank, ranks = get_dist_info()
        self.source = source
        self.parts = max(source.micro_batches, ranks)
        if self.parts > source.max_parts:
            raise UserError(
                f"A step of {source.describe()} cannot be split into {self.parts} parts. "
                f"Use at most {source.max_parts} ranks and micro-batches, or a larger batch."
            )
        self.own_parts = share_of(self.parts, rank, ranks)

    def iterate(
        self, steps: range, workers: int | None, pin_memory: bool = False
    ) -> Generator[list[MicroBatch], None, None]:
        count = len(self.own_parts)
        numbers = range(steps.start * count, steps.stop * count)
        try:
            with closing(prefetch(self._load, numbers, workers, count, pin_memory)) as loaded:
                for _ in steps:
                    yield list(islice(loaded, count))
        finally:
            self.source.release()

    def _load(self, number: int) -> MicroBatch:
        step, own_part = divmod(number, len(self.own_parts))
        return self.source.load(step, self.own_parts[own_part], self.parts)


class _Calls(Dataset, Generic[Loaded]):
    def __init__(self, load: Callable[[int], Loaded], pin_memory: bool) -> None:
        self.load, self.pin_memory = load, pin_memory

    def __getitem__(self, number: int) -> Parcel | Handover | UserError:
        try:
            result = self.load(number)
        except UserError as error:  # DataLoader would wrap the message in the worker's traceback
            return UserError(str(error))
        return Parcel(result) if get_worker_info() is None else Handover(result, self.pin_memory)


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(_worker: int) -> None:
    cv2.setNumThreads(0)
    _keep_freed_memory()
    # The training process decides when to stop, and needs its workers until it has saved.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)


def _keep_freed_memory() -> None:
    """glibc gives a freed image back to the system, and the next one then pays a fault for each of its pages."""
    trim_threshold, mmap_threshold = -1, -3  # as in malloc.h
    with suppress(AttributeError, OSError, TypeError):  # another C library
        set_option = ctypes.CDLL(None).mallopt
        set_option(trim_threshold, 256 << 20)
        set_option(mmap_threshold, 32 << 20)
