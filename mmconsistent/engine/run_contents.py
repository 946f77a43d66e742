"""What a run folder holds, by the files' names alone. A command can ask before it imports torch."""

from pathlib import Path

from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import HISTORY_FILE, METRICS_FILE


def step_files(folder: Path) -> list[Path]:
    """Newest first."""
    numbered = [path for path in folder.glob("step_*.pth") if path.stem[5:].isdigit()]
    return sorted(numbered, key=lambda path: -int(path.stem[5:]))


def refuse_used(folder: Path, resume: bool) -> None:
    """Refuse a folder in which training would overwrite something."""
    finished = (folder / METRICS_FILE).exists()
    if resume and finished and not step_files(folder):
        problem = "holds a finished run with no step_*.pth to resume from. Choose"
    elif not resume and (finished or (folder / "best.pth").exists() or step_files(folder)):
        problem = "already holds a run. Add --resume to continue it, or choose"
    elif (folder / "config.py").exists() and not (folder / HISTORY_FILE).exists():
        problem = "holds a config.py that the run's own would overwrite. Rename it, or choose"
    else:
        return
    raise UserError(f"{folder} {problem} another --work-dir.")
