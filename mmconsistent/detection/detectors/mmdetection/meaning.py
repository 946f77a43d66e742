"""Whether weights that load into a stock detector would also mean the same. Its parts do not declare that."""

from collections.abc import Mapping
from typing import Any

from mmconsistent.detection.detectors.mmdetection.config import input_format
from mmconsistent.detection.detectors.mmdetection.parts import LIBRARIES
from mmconsistent.engine.config import changed_settings, nested_dicts, plain
from mmconsistent.engine.registry import MODELS, find_registered, is_registered
from mmconsistent.errors import UserError

# "style" is where a ResNet has its strides.
_MEANINGS = ("anchor_generator", "bbox_coder", "strides", "featmap_strides", "point_strides", "norm_on_bbox", "style")


def check_same_stock_meaning(earlier: Mapping[str, Any], own: Mapping[str, Any], source: str) -> None:
    """Parts of another type are passed over, since their weights will not fit."""
    before, after = _meanings(earlier), _meanings(own)
    shared = [name for name in before if name in after]
    if changes := changed_settings({name: before[name] for name in shared}, {name: after[name] for name in shared}):
        raise UserError(
            f"{source} was trained with other settings ({'; '.join(map(str, changes))}). Set them as they were, or "
            "give the config that it was trained with to --detector."
        )


def _meanings(detector: Mapping[str, Any]) -> dict[str, Any]:
    detector, found = plain(detector), {}
    for part in nested_dicts(detector):
        part.pop("_scope_", None)
        if "type" in part:
            part["type"] = str(part["type"]).removeprefix("mmdet.")
    for position, part in _stock_parts(detector):
        found[position] = {key: part[key] for key in _MEANINGS if part.get(key, "pytorch") != "pytorch"}
    if _is_stock(detector.get("backbone") or {}):  # ours bring their own normalisation
        form = input_format(detector)
        mean, std = ([round(float(value), 1) for value in values] for values in (form.mean, form.std))
        found["input"] = {"colours": "BGR" if form.bgr else "RGB", "mean": mean, "std": std}
    return found


def _stock_parts(detector: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """By type, numbered where a cascade repeats one."""
    parts = [part for part in nested_dicts(detector) if _is_stock(part)]
    types = [part["type"] for part in parts]
    return [(f"{name}[{types[:at].count(name)}]", parts[at]) for at, name in enumerate(types)]


def _is_stock(part: Mapping[str, Any]) -> bool:
    name = part.get("type")
    return is_registered(MODELS, name) and find_registered(MODELS, name).__module__.startswith(LIBRARIES)
