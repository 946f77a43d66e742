"""The labels that a backbone was pre-trained on, so that no run which hides them gets them through its backbone."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from mmconsistent.engine.checkpoint import Meta, load_checkpoint
from mmconsistent.engine.registry import DATA, build
from mmconsistent.errors import UserError

FOLD_KEY = "labelled_fold"  # in an exported file's metadata


class LabelledFold(NamedTuple):
    percent: float
    fold: int
    classes: list[str]  # they tell one data set from another, wherever it lies


def fold_of_run(meta: Meta) -> LabelledFold | None:
    """None unless the run is a pre-training on a share of a detection set."""
    data = meta.config["data"]
    if "percent" not in data or "detector" in meta.config["model"]:
        return None
    return LabelledFold(data["percent"], data.get("fold", 1), list(meta.classes))


def refuse_hidden_labels(weights: Path, data: Mapping[str, Any]) -> None:
    """Raises if the backbone has learnt labels of this data set that the settings ``data`` hide."""
    percent, fold = data.get("percent", 100), data.get("fold", 1)
    seen = None if percent == 100 else _fold_in(weights)
    if seen is None or (seen.percent, seen.fold) == (percent, fold):
        return
    classes = None
    with suppress(UserError):  # a table may be made away from the data, and a run reports the fault itself
        classes = sorted(build(DATA, data).classes)
    if classes == sorted(seen.classes):
        raise UserError(
            f"{weights} has learnt the labels of data.percent={seen.percent:g} data.fold={seen.fold}, but this run has "
            f"data.percent={percent:g} data.fold={fold} and hides others. Give both the same values. A sweep takes a "
            "file for each fold, as in --backbones 'supcon_{percent}_{fold}.safetensors'."
        )


def _fold_in(weights: Path) -> LabelledFold | None:
    if weights.suffix.lower() == ".safetensors" and weights.is_file():
        with safe_open(weights, "pt") as file:
            text = (file.metadata() or {}).get(FOLD_KEY)
        try:
            return None if text is None else LabelledFold(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise UserError(f"The metadata of {weights} is damaged ({error!r}). Export it again.") from error
    with suppress(UserError):  # timm's own weights, or another tool's file
        return fold_of_run(load_checkpoint(weights).meta)
    return None
