"""Checkpoints: tensors and plain values only, written atomically, and opened without running anything in them."""

import pickle
import shlex
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor, nn

from mmconsistent.data.outputs import written_atomically
from mmconsistent.data.pixel_range import BY_DEPTH, PixelRange
from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.registry import MODELS, build, is_registered
from mmconsistent.engine.tasks import find_task
from mmconsistent.errors import UnknownType, UserError

if TYPE_CHECKING:
    from mmconsistent.engine.interfaces import TrainableModel

FORMAT_VERSION = 2
# Through these keys MMEngine and MMDetection import modules or read other files.
_ACTIVE_KEYS = {"_scope_", "init_cfg", "pretrained", "batch_augments"}
# While it is set, every weight is about to be replaced, so a model need not draw its random numbers as a new run does.
RESTORING = ContextVar("restoring", default=False)


class DamagedCheckpoint(UserError):
    """The file is cut off, or is no checkpoint at all."""


@dataclass
class Meta:
    """What a checkpoint says about its model and its run."""

    task: str
    classes: tuple[str, ...]
    config: dict[str, Any]
    step: int = 0
    stage: tuple[str, int] = ("train", 0)  # its name and first step
    seed: int = 0
    split_hash: str = ""
    global_batch: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # of the latest validation, as are the details
    details: dict[str, Any] = field(default_factory=dict)
    best: dict[str, float] | None = None  # the step and main score of best.pth
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # the model's own
    pixel_range: PixelRange = None  # black and white in the training set's deep images
    validation_due: bool = False  # saved before the validation of its step, which a resumed run makes up for
    stopped_early: bool = False  # a hook finished the run at this step
    stored_version: int = FORMAT_VERSION  # the format of the file that it was read from


@dataclass
class Checkpoint:
    meta: Meta
    weights: dict[str, Tensor]
    updater: dict[str, Any] | None = None  # only where a run can be resumed from it
    extras: dict[str, Any] = field(default_factory=dict)  # what hooks added; under "meta", what they added to that
    path: Path | None = None  # the file that it was read from

    def as_stored(self) -> dict[str, Any]:
        """The dict in the file, which is also what hooks see."""
        meta = self.extras.get("meta", {}) | vars(self.meta)
        del meta["stored_version"]
        classes = list(self.meta.classes)
        meta |= {"classes": classes, "stage": list(self.meta.stage)}
        meta["dataset_meta"] = {"classes": classes}  # where MMDetection looks for them
        stored = {**self.extras, "format_version": FORMAT_VERSION, "meta": meta, "state_dict": dict(self.weights)}
        return stored if self.updater is None else stored | {"updater": self.updater}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Checkpoint":
        """The fields that version 1 lacks take their defaults, but for ``pixel_range``."""
        extras = dict(stored)
        values = {**extras.pop("meta"), "stored_version": extras.pop("format_version")}
        values |= {"classes": tuple(values["classes"]), "stage": tuple(values["stage"])}
        meta = Meta(**{name: values.pop(name) for name in Meta.__dataclass_fields__ if name in values})
        if meta.stored_version == 1:
            meta.pixel_range = BY_DEPTH
        return cls(meta, extras.pop("state_dict"), extras.pop("updater", None), extras | {"meta": values})


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    stored = _portable(checkpoint.as_stored())
    try:
        with written_atomically(path) as file:
            torch.save(stored, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise UserError(
            f"Could not write {path} ({error}). Is the disk full? Earlier checkpoints are whole: "
            "free some space and run again with --resume."
        ) from error


def _portable(value: Any) -> Any:
    """The value with its tensors on the CPU, so that ``torch.load(weights_only=True)`` opens it on any machine."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_portable, value))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise UserError(f"A checkpoint holds tensors and plain values only, but was given a {type(value).__name__}.")


def load_checkpoint(model: str | Path) -> Checkpoint:
    """Open a checkpoint, or a run folder's best.pth."""
    path = Path(model) / "best.pth" if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}.")
    stored = load_plain_data(path)
    if not isinstance(stored, dict) or not {"format_version", "meta", "state_dict"} <= stored.keys():
        raise UserError(f"{path} is not an mmconsistent checkpoint. For backbone weights, use --backbone.")
    if stored["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path} has format version {stored['format_version']}. Upgrade mmconsistent to open it.")
    try:
        checkpoint = Checkpoint.from_stored(stored)
    except (KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: its meta is incomplete.") from error
    screen_settings(checkpoint.meta, path)
    checkpoint.path = path
    return checkpoint


def screen_settings(meta: Meta, path: Path) -> None:
    """Refuse settings from which MMEngine would import anything, and drop those through which it would read files."""
    if not isinstance(meta.config, dict) or not isinstance(meta.config.get("model"), dict):
        raise UserError(f"{path} is refused: its settings are not plain values. Config text in it is never run.")
    task = find_task(meta.task)
    try:
        task.screen(meta.config["model"])
        task.migrate(meta)
        for part in nested_dicts(meta.config["model"]):
            name = part.get("type")
            is_known = name in task.plain_types or is_registered(TASK_UTILS, name) or is_registered(MODELS, name)
            if "type" in part and not is_known:
                raise UnknownType(f"'{name}' is not a registered type.")
            for key in _ACTIVE_KEYS & part.keys():
                del part[key]
    except UnknownType as error:
        raise UserError(f"{path} is refused: {error} {_how_to_import(meta.config)}") from None


def _how_to_import(config: Mapping[str, Any]) -> str:
    custom_imports = config.get("custom_imports")
    named = custom_imports.get("imports") if isinstance(custom_imports, dict) else None
    modules = [str(name) for name in (named if isinstance(named, list) else [named] if named else [])]
    options = [f"--import {shlex.quote(name)}" for name in modules if name.partition(".")[0] != "mmconsistent"]
    return (
        "A checkpoint imports nothing by itself. If you trust the module that registers this type, add "
        f"{' '.join(options) or '--import MODULE'}, or in Python import it first."
    )


def load_plain_data(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is refused: it holds something other than tensors and plain values.") from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is cut off or damaged.") from error


def restore_model(checkpoint: Checkpoint, settings: Mapping[str, Any] | None = None) -> "TrainableModel":
    """A loaded checkpoint's model in eval mode, on the CPU. ``settings`` replaces the stored model settings."""
    token = RESTORING.set(True)
    try:
        model = build(MODELS, settings or checkpoint.meta.config["model"], classes=checkpoint.meta.classes)
    finally:
        RESTORING.reset(token)
    load_weights(model, checkpoint.weights, "The checkpoint")
    model.load_facts(checkpoint.meta.facts)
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
    own.update(weights)  # which keeps its layers' versions; without them some of MMDetection's rename their tensors
    module.load_state_dict(own)
