"""Shortening a command's start and end. The command owns its process, so the Python interface does none of this."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from typing import Any

_YOUNG_PASSES_PER_FULL_ONE = 200  # at Python's 10, the collector goes through torch's objects again and again
_TRAINING_ONLY = ("transformers", "sklearn")  # for an optimiser, PAA's loss, language models and tracking
_OPTIONAL_FOR = ("mmdet.", "mmengine.")  # at the pinned versions, each of their imports of those is in a `try`


@contextmanager
def started_quickly(trains: bool) -> Iterator[None]:
    thresholds, finder = gc.get_threshold(), _WithoutTrainingLibraries()
    gc.set_threshold(*thresholds[:2], _YOUNG_PASSES_PER_FULL_ONE)
    if not trains:
        sys.meta_path.insert(0, finder)
        atexit.register(gc.freeze)  # after training, a user's hook may still have a file for the collector to close
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if not trains:
            sys.meta_path.remove(finder)


class _WithoutTrainingLibraries(MetaPathFinder):
    """MMDetection and MMEngine import these if they are installed, which takes seconds. Any other module gets them."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        if fullname in _TRAINING_ONLY and _importer().startswith(_OPTIONAL_FOR):
            raise ModuleNotFoundError(f"{fullname} is left out of this command.", name=fullname)


def _importer() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
