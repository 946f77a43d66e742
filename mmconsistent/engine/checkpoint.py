"""Checkpoints: tensors and plain values only, written atomically, and opened without running anything in them."""

import importlib
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor, nn

from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.interfaces import TrainableModel
from mmconsistent.engine.registry import MODELS, build, is_registered
from mmconsistent.errors import UserError

FORMAT_VERSION = 1
TASKS = ("detection", "classification", "contrastive", "openworld")
# Through these keys MMEngine and MMDetection import modules or read other files.
_ACTIVE_KEYS = {"_scope_", "init_cfg", "pretrained", "batch_augments"}


class DamagedCheckpoint(UserError):
    """The file is cut off, or is no checkpoint at all."""


@contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of ``path`` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_checkpoint(path: Path, meta: Mapping[str, Any], weights: Mapping[str, Tensor], **more: Any) -> None:
    try:
        with written_atomically(path) as file:
            torch.save(
                {"format_version": FORMAT_VERSION, "meta": dict(meta), "state_dict": dict(weights), **more}, file
            )
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise UserError(
            f"Could not write {path} ({error}). Is the disk full? Earlier checkpoints are whole: "
            "free some space and run again with --resume."
        ) from error


def load_checkpoint(model: str | Path) -> dict[str, Any]:
    """Open a checkpoint, or a run folder's best.pth."""
    path = Path(model) / "best.pth" if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}.")
    checkpoint = load_plain_data(path)
    if not isinstance(checkpoint, dict) or not {"format_version", "meta", "state_dict"} <= checkpoint.keys():
        raise UserError(f"{path} is not an mmconsistent checkpoint. For backbone weights, use --backbone.")
    if checkpoint["format_version"] != FORMAT_VERSION:
        raise UserError(f"{path} has format version {checkpoint['format_version']}. Upgrade mmconsistent to open it.")
    _screen_settings(checkpoint["meta"], path)
    return checkpoint


def _screen_settings(meta: Any, path: Path) -> None:
    """Refuse settings from which MMEngine would import anything, and drop those through which it would read files."""
    config = meta.get("config") if isinstance(meta, dict) else None
    if not isinstance(config, dict) or not isinstance(config.get("model"), dict):
        raise UserError(f"{path} is refused: its settings are not plain values. Config text in it is never run.")
    if meta.get("task") not in TASKS:
        raise UserError(f"{path} is for the unknown task {meta.get('task')!r}. Upgrade mmconsistent to open it.")
    importlib.import_module(f"mmconsistent.{meta['task']}")
    for part in nested_dicts(config["model"]):
        name = part.get("type", "nms")
        if name != "nms" and not is_registered(TASK_UTILS, name) and not is_registered(MODELS, name):
            raise UserError(
                f"{path} is refused: '{name}' is not a registered type. Import its module first, if you trust it."
            )
        for key in _ACTIVE_KEYS & part.keys():
            del part[key]


def load_plain_data(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is refused: it holds something other than tensors and plain values.") from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is cut off or damaged.") from error


def restore_model(checkpoint: Mapping[str, Any], settings: Mapping[str, Any] | None = None) -> TrainableModel:
    """A loaded checkpoint's model in eval mode, on the CPU. ``settings`` replaces the stored model settings."""
    meta = checkpoint["meta"]
    model = build(MODELS, settings or meta["config"]["model"], classes=tuple(meta["classes"]))
    load_weights(model, checkpoint["state_dict"], "The checkpoint")
    return model.eval()


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load all of ``weights`` into all of ``module``, or raise an error that says what does not fit."""
    own = module.state_dict()
    misfits = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [
            f"{key} is {tuple(weights[key].shape)}, not {tuple(own[key].shape)}"
            for key in own
            if key in weights and weights[key].shape != own[key].shape
        ],
    }
    if reasons := [f"{len(keys)} tensors {kind} (first: {keys[0]})" for kind, keys in misfits.items() if keys]:
        raise UserError(f"{source} does not fit this model: {'; '.join(reasons)}.")
    module.load_state_dict(weights)
