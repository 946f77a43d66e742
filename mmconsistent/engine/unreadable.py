"""Unlabelled images that cannot be read: others take their place, unless they are many."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from mmengine.hooks import Hook

from mmconsistent.data.images import UnreadableImage
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.engine.runner import StepRunner

MAX_TRIES = 50

Read = TypeVar("Read")


def read_or_replace(
    read: Callable[[int], Read], index: int, count: int, rng: np.random.Generator, problems: list[str]
) -> Read:
    """``read(index)``, or else that of a random one of the ``count`` images. Each failure is added to ``problems``."""
    for _ in range(MAX_TRIES):
        try:
            return read(index)
        except UnreadableImage as error:
            problems.append(str(error))
            index = int(rng.integers(count))
    raise UserError(f"{MAX_TRIES} unlabelled images in a row could not be read. The last: {problems[-1]}")


class UnreadableImagesHook(Hook):
    """Names each unlabelled file that had to be skipped, once, and stops the run when they are many."""

    MIN_FILES = 20
    MAX_SHARE = 0.1

    def __init__(self) -> None:
        self._problems: set[str] = set()
        self._recent_share = 0.0

    def after_train_iter(self, runner: "StepRunner", **_: Any) -> None:
        problems = runner.train_loop.unreadable
        for problem in problems:
            if problem not in self._problems:
                self._problems.add(problem)
                runner.warn(f"Skipping an unlabelled image ({len(self._problems)} so far). {problem}")
        images = runner.train_loop.stage.source.global_batch
        self._recent_share += 0.02 * (len(problems) / images - self._recent_share)  # over about 50 steps
        if len(self._problems) >= self.MIN_FILES and self._recent_share > self.MAX_SHARE:
            raise UserError(
                f"{len(self._problems)} unlabelled images could not be read, over {self.MAX_SHARE:.0%} of the latest "
                "ones. Is the disk still mounted? `mmconsistent check` lists them; then run again with --resume."
            )
