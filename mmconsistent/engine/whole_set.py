"""Going through a whole set of images, as scoring does, or through a sample that tells how long that takes."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mmengine.dist import is_main_process

from mmconsistent.data.progress_bar import with_bar
from mmconsistent.engine.loading import Loaded, prefetch


@dataclass
class Sampling:
    skipped_seconds: float = 0.0  # what the batches that were left out would have taken


_sampling: ContextVar[Sampling | None] = ContextVar("sampling", default=None)
_has_own_bar: ContextVar[bool] = ContextVar("has_own_bar", default=True)


@contextmanager
def without_own_bar() -> Iterator[None]:
    """For a caller that shows a progress bar itself."""
    token = _has_own_bar.set(False)
    try:
        yield
    finally:
        _has_own_bar.reset(token)


@contextmanager
def first_batches_only() -> Iterator[Sampling]:
    """Inside, ``each_batch`` stops after one batch, so results are good for nothing but timing."""
    token = _sampling.set(sampling := Sampling())
    try:
        yield sampling
    finally:
        _sampling.reset(token)


def is_sampling() -> bool:
    return _sampling.get() is not None


def each_batch(load: Callable[[int], Loaded], numbers: Sequence[int], label: str) -> Generator[Loaded, None, None]:
    """``load(number)`` for each of the batches' numbers, with a progress bar on a terminal."""
    if sampling := _sampling.get():
        started = time.monotonic()
        yield from map(load, numbers[:1])
        sampling.skipped_seconds += len(numbers[1:]) * (time.monotonic() - started)
        return
    with closing(prefetch(load, numbers)) as loaded:
        yield from with_bar(loaded, label, len(numbers)) if is_main_process() and _has_own_bar.get() else loaded
