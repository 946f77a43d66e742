"""Whether a checkpoint can continue as the run that a config describes."""

from mmconsistent.engine.checkpoint import Checkpoint, Meta
from mmconsistent.engine.config import Change, changed_settings
from mmconsistent.engine.stages import Stage
from mmconsistent.errors import UserError

_FIXED = {
    "classes": "classes",
    "split_hash": "images or labels (split hash)",
    "seed": "seed",
    "global_batch": "global batch",
}


def check_resumable(checkpoint: Checkpoint, meta: Meta, stages: list[Stage]) -> list[Change]:
    """Refuse changes that would make it another run, and return the other changed settings."""
    saved = checkpoint.meta
    if checkpoint.updater is None:
        raise UserError("This checkpoint has no optimiser state. Resume from a step_*.pth, or start anew with --init.")
    problems = [
        f"the {name} changed: {getattr(saved, key)} -> {getattr(meta, key)}"
        for key, name in _FIXED.items()
        if getattr(saved, key) != getattr(meta, key)
    ]
    stage = next((stage for stage in stages if saved.step - 1 in stage.steps), None)
    if stage is None or (stage.name, stage.steps.start) != saved.stage:
        problems.append(f"it stopped at step {saved.step} in stage '{saved.stage[0]}', which this schedule lacks")
    if problems:
        raise UserError(f"Cannot resume: {'; '.join(problems)}. Repeat the first command's options.")
    return changed_settings(saved.config, meta.config)
