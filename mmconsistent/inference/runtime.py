"""An exported network, in the library that runs it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.errors import UserError


class Runtime(ABC):
    """Made from the file's path, on a device.

    Attributes:
        facts: What ``export`` wrote into the file's metadata.
        fixed_side: Of the one square that the network takes; None if it takes any size.
    """

    name: str
    path: Path
    facts: dict[str, Any]
    fixed_side: int | None

    @abstractmethod
    def to(self, device: str | int | None) -> None:
        """None is the CPU."""

    @abstractmethod
    def run(self, image: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        """The named outputs for one RGB image, (3, H, W) from 0 to 255. On a CPU, batches are no faster."""

    def _set_facts(self, facts: dict[str, Any]) -> None:
        self.facts = facts
        needed = {"detection": {"thresholds", "long_side", "short_side"}, "classification": {"image_size"}}
        if not {"classes", *needed.get(str(self.facts.get("task")), {""})} <= self.facts.keys():
            raise UserError(
                f"{self.path} lacks the classes and sizes that `mmconsistent export` writes into its files. "
                "For another library's detector, give that library's own file."
            )


def as_batch(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image[None], np.float32)


def chosen_threads() -> int:
    """``OMP_NUM_THREADS``, which torch follows too. 0 leaves it to the runtime."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() else 0


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
