"""Clocks and memory gauges."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turn(ours: Callable[[], object], stock: Callable[[], object], rounds: int) -> dict[str, float]:
    """The medians of alternating calls, after one of each to warm up."""
    _, *timed = [(seconds(ours), seconds(stock)) for _ in range(rounds + 1)]
    own, other = map(median, zip(*timed, strict=True))
    return {"ours_ms": 1000 * own, "stock_ms": 1000 * other, "speed_up": other / own}


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def private_megabytes() -> float:
    """The memory that this process has written and shares with no other. Linux only."""
    return int(re.findall(r"Private_Dirty:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) / 1000


def peak_tensor_megabytes(work: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]).cumsum(0)
    return held.max().item() / 1e6
