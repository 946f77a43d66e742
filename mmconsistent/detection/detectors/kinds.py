"""Finding the kind of detector that takes some settings, a name or a file."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mmconsistent.detection.detectors.base import Detector, DetectorChoice, ForeignModel
from mmconsistent.errors import UnknownType, UserError


def kinds() -> list[type[Detector]]:
    """The subclasses of ``Detector`` in this folder and in users' modules, each before those that it derives from."""
    _import_this_folder()
    return list(_subclasses(Detector))


def kind_of(settings: Mapping[str, Any]) -> type[Detector]:
    if kind := next((kind for kind in kinds() if kind.builds(settings)), None):
        return kind
    raise UnknownType(f"'{settings.get('type')}' is not a registered type of detector.")


def build_detector(settings: Mapping[str, Any], classes: Sequence[str]) -> Detector:
    return kind_of(settings)(settings, classes)


def choose_detector(name: str, batch_size: int) -> DetectorChoice:
    for kind in kinds():
        if choice := kind.choose(name, batch_size):
            return choice
    raise UserError(
        f"--detector takes an MMDetection config (a file, or a name that mmdet ships), hf:NAME_OR_FOLDER, or an "
        f"Ultralytics file. '{name}' is none of these."
    )


def open_foreign(name: str) -> ForeignModel | None:
    """A model that another library saved, or None if no kind knows it."""
    return next((model for kind in kinds() if (model := kind.open(name))), None)


@cache
def _import_this_folder() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")


def _subclasses(parent: Any) -> Iterator[type[Detector]]:
    for child in parent.__subclasses__():
        yield from _subclasses(child)
        yield child
