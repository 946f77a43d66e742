"""Reading what MMDetection saved, as data."""

import ast
import math
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmconsistent.engine.checkpoint import load_plain_data
from mmconsistent.errors import UserError


class _Skipped:
    """Takes the place of an object that a file asks for, and does nothing."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


# MMEngine pickles its log's history and its scores beside the weights.
_STAND_INS: list[Any] = [
    (_Skipped, name)
    for name in (
        *("mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr", "numpy.ndarray", "numpy.dtype"),
        *(f"numpy.{core}.multiarray.{maker}" for core in ("core", "_core") for maker in ("_reconstruct", "scalar")),
        *(f"mmengine.logging.history_buffer.HistoryBuffer.{name}" for name in ("min", "max", "mean", "current")),
    )
] + [(OrderedDict, "mmengine.config.config.ConfigDict")]


class Stored(NamedTuple):
    tensors: dict[str, Tensor]  # where an EMAHook ran, these are its average
    meta: Mapping[str, Any]
    is_ours: bool = False

    @property
    def class_names(self) -> list[str]:
        """MMDetection 3's, or MMDetection 2's. Published files may have none."""
        about = self.meta.get("dataset_meta")
        about = about if isinstance(about, Mapping) else {}
        names = about.get("classes") or about.get("CLASSES") or self.meta.get("CLASSES")
        names = [names] if isinstance(names, str) else names  # ("cat") for ("cat",)
        return list(map(str, names)) if isinstance(names, list | tuple) else []


def read_stored(path: Path) -> Stored:
    with torch.serialization.safe_globals(_STAND_INS):
        content = load_plain_data(path)
    content = content if isinstance(content, dict) else {}
    state = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
    tensors = {str(key).removeprefix("module."): value for key, value in state.items() if isinstance(value, Tensor)}
    meta = content.get("meta")
    return Stored(tensors, meta if isinstance(meta, Mapping) else {}, "format_version" in content)


def below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def literal_settings(text: Any) -> dict[str, Any]:
    """The settings of a dumped config that are plain values. The text is parsed, and never run."""
    settings = {}
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    with suppress(ValueError):
                        settings[name] = _literal(value)
    return settings


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(each.arg for each in keywords):
            return {each.arg: _literal(each.value) for each in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[ast.Dict() as inner], keywords=[]):
            return _literal(inner)
        case ast.Dict(keys=keys, values=values):
            return {_literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Name(id="inf"):
            return math.inf
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise UserError("This is not a plain value.")
