"""Whether a checkpoint can continue as, or be the start of, the run that a config describes."""

from collections.abc import Mapping
from typing import Any

from mmconsistent.engine.config import changed_settings
from mmconsistent.engine.stages import Stage
from mmconsistent.errors import UserError

_FIXED = {
    "classes": "classes",
    "split_hash": "images or labels (split hash)",
    "seed": "seed",
    "global_batch": "global batch",
}

# Settings that change what the weights mean without changing their shapes.
_MEANING_KEYS = ("anchor_scale", "strides", "padding", "mean", "std")


def check_same_meaning(earlier: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
    """Refuse to start from a model, given by its ``meta``, whose weights would load and then mean something else."""
    if (earlier["task"] == "detection") != (meta["task"] == "detection"):
        raise UserError(f"The earlier model is a {earlier['task']} model. Use --backbone for its backbone.")
    changes = changed_settings(earlier["config"]["model"], meta["config"]["model"], "model.")
    if clashes := [line for line in changes if line.partition(":")[0].rpartition(".")[2] in _MEANING_KEYS]:
        raise UserError(
            f"The earlier model was trained with other settings ({'; '.join(clashes)}). Set them as they were, or use "
            "`fit --init`, which does."
        )


def check_resumable(checkpoint: Mapping[str, Any], meta: Mapping[str, Any], stages: list[Stage]) -> list[str]:
    """Refuse changes that would make it another run, and return the other changed settings."""
    saved = checkpoint["meta"]
    if "updater" not in checkpoint:
        raise UserError("This checkpoint has no optimiser state. Resume from a step_*.pth, or start anew with --init.")
    problems = [
        f"the {name} changed: {saved[key]} -> {meta[key]}" for key, name in _FIXED.items() if saved[key] != meta[key]
    ]
    stage = next((stage for stage in stages if saved["step"] - 1 in stage.steps), None)
    if stage is None or [stage.name, stage.steps.start] != saved["stage"]:
        problems.append(f"it stopped at step {saved['step']} in stage '{saved['stage'][0]}', which this schedule lacks")
    if problems:
        raise UserError(f"Cannot resume: {'; '.join(problems)}. Repeat the first command's options.")
    return changed_settings(saved["config"], meta["config"])
