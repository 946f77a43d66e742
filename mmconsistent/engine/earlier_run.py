"""Building a run's data in the light of the run that it resumes, starts from or scores."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.data.once import once
from mmconsistent.data.split_history import Purpose, SplitHistory
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint
from mmconsistent.engine.config import plain
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA, build
from mmconsistent.errors import UserError

_HASHES = "trained_images"  # in a checkpoint, so that a copy of it still knows what it was trained on


def training_data(config: Config, resumed: Checkpoint | None = None) -> TaskData:
    """The config's data, split as the resumed run had it, or with regard to the model that it starts from."""
    if resumed is not None:
        return data_after(resumed, "resume", config.data)
    load_from = config.get("load_from")
    try:
        earlier = load_checkpoint(load_from) if load_from else None
    except UserError:  # another library's model, or a fault that the model reports when it starts from the file
        earlier = None
    return build(DATA, config.data) if earlier is None else data_after(earlier, "init", config.data)


def data_after(checkpoint: Checkpoint, purpose: Purpose, settings: Mapping[str, Any]) -> TaskData:
    data = build(DATA, settings)
    if purpose != "init":
        data.pixel_range = checkpoint.meta.pixel_range
    if checkpoint.meta.split_hash:  # another library's model has none
        data.follow(_history(checkpoint, purpose, settings))
    elif purpose == "score":  # so nothing need be held out for it
        data.follow(SplitHistory(purpose, in_checkpoint=TrainedImages()))
    return data


def trained_images(checkpoint: Checkpoint) -> TrainedImages | None:
    """What a model and its ancestors were trained on; None where that was not recorded."""
    stored = _stored_beside(checkpoint)
    return _in_checkpoint(checkpoint) if stored is None else stored.trained


def store_split(data: TaskData, split_hash: str, folder: Path) -> dict[str, Any]:
    """Write the split into a run folder, and return what its checkpoints keep of it."""
    if (split := data.stored_split()) is None:
        return {}
    replace(split, split_hash=split_hash).save(folder)
    names = "digests", "places", "scored", "labelled"
    return {_HASHES: {name: torch.tensor(getattr(split.trained, name).view("<i8")) for name in names}}


def _history(checkpoint: Checkpoint, purpose: Purpose, settings: Mapping[str, Any]) -> SplitHistory:
    meta = checkpoint.meta
    history = SplitHistory(purpose, _stored_beside(checkpoint), _in_checkpoint(checkpoint), meta.stored_version == 1)
    if not history.is_format_1:
        return history
    saved_at = checkpoint.path.stat().st_mtime if checkpoint.path else inf
    # The data may have moved, be other data, or have gained photos.
    attempts = [(plain(settings), inf), (meta.config["data"], inf), (plain(settings), saved_at)]
    return replace(history, recover=partial(_recover, meta.split_hash, attempts))


def _in_checkpoint(checkpoint: Checkpoint) -> TrainedImages | None:
    arrays = {name: tensor.numpy().view("<u8") for name, tensor in checkpoint.extras.get(_HASHES, {}).items()}
    return TrainedImages(**arrays) if arrays else None


def _stored_beside(checkpoint: Checkpoint) -> StoredSplit | None:
    stored = StoredSplit.load(checkpoint.path.parent) if checkpoint.path else None
    return stored if stored and stored.split_hash == checkpoint.meta.split_hash else None


@once
def _recover(split_hash: str, attempts: list[tuple[Mapping[str, Any], float]]) -> StoredSplit | None:
    for settings, not_after in attempts:
        with suppress(UserError):
            data = build(DATA, settings)
            data.follow(SplitHistory(is_format_1=True, not_after=not_after))
            if data.split_hash() == split_hash:
                return data.stored_split()
    return None
