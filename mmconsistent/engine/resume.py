"""Whether a checkpoint can continue as the run that a config describes."""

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
