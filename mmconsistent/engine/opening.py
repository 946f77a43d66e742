"""Whatever a user names as a model, as a checkpoint. torch is imported only once there is something to open."""

from pathlib import Path
from typing import TYPE_CHECKING

from mmconsistent.data.images import StrPath
from mmconsistent.errors import UserError
from mmconsistent.inference.exported import is_exported

if TYPE_CHECKING:
    from mmconsistent.engine.checkpoint import Checkpoint


def check_named(name: StrPath) -> None:
    """Refuse a mistyped path. A name with a colon is a library's to judge."""
    if not Path(name).exists() and ":" not in str(name):
        raise UserError(
            f"There is no {Path(name)}." if is_exported(name) else f"There is no checkpoint at {Path(name)}."
        )


def open_model(name: str | Path) -> "Checkpoint":
    """A run folder's best.pth, one of our checkpoints, or another library's model that a task knows how to open."""
    check_named(name)
    if is_exported(name):
        raise UserError(f"{name} is an exported file. This needs the run folder or checkpoint that it was made from.")

    from mmconsistent.engine.checkpoint import load_checkpoint, screen_settings
    from mmconsistent.engine.tasks import find_task

    try:
        return load_checkpoint(name)
    except UserError:
        for task_file in sorted(Path(__file__).parents[1].glob("*/task.py")):
            if checkpoint := find_task(task_file.parent.name).open_foreign(str(name)):
                screen_settings(checkpoint.meta, Path(name))
                return checkpoint
        raise
