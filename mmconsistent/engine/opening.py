"""Whatever a user names as a model, as a checkpoint."""

from pathlib import Path

from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, screen_settings
from mmconsistent.engine.tasks import find_task
from mmconsistent.errors import UserError


def open_model(name: str | Path) -> Checkpoint:
    """A run folder's best.pth, one of our checkpoints, or another library's model that a task knows how to open."""
    try:
        return load_checkpoint(name)
    except UserError:
        if Path(name).exists() or ":" in str(name):  # a mistyped path need not wait for every task to be imported
            for task_file in sorted(Path(__file__).parents[1].glob("*/task.py")):
                if checkpoint := find_task(task_file.parent.name).open_foreign(str(name)):
                    screen_settings(checkpoint.meta, Path(name))
                    return checkpoint
        raise
