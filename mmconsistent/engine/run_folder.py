"""The files of a run: its lock, checkpoints, history, figures and metrics."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import Timeout
from mmengine.dist import is_main_process
from PIL import Image

from mmconsistent.data.outputs import save_picture
from mmconsistent.engine.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    load_checkpoint,
    save_checkpoint,
    written_atomically,
)
from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.folder_lock import folder_lock
from mmconsistent.engine.run_contents import refuse_used, step_files
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import HISTORY_FILE, METRICS_FILE, read_history


class RunFolder:
    """Only rank 0 writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.best = self.path / "best.pth"
        self._lock: Any = None

    def check_free(self, resume: bool) -> None:
        refuse_used(self.path, resume)

    def claim(self, resume: bool) -> None:
        """Take the folder for this process, until ``release`` or the process's end."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = folder_lock(self.path)
        try:
            self._lock.acquire()
            self.check_free(resume)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Choose another --work-dir.") from None
        except UserError:
            self.release()
            raise

    def claim_for_all_ranks(self, resume: bool) -> None:
        """Rank 0 claims it, and every rank hears of a refusal."""
        refusals = []
        if is_main_process():
            try:
                self.claim(resume)
            except UserError as error:
                refusals.append(str(error))
        if refusals := gather_lists(refusals):
            raise UserError(refusals[0])

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def checkpoints(self) -> list[Path]:
        return step_files(self.path)

    def latest_checkpoint(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole; None if the run has saved none yet."""
        paths = self.checkpoints()
        for path in paths:
            try:
                return load_checkpoint(path)
            except DamagedCheckpoint as error:
                warn(f"{error} Using the checkpoint before it.")
        if paths:
            raise UserError(f"Every checkpoint in {self.path} is damaged. Start again in another --work-dir.")
        return None

    def delivered(self) -> dict[str, Any]:
        """The step, scores and details of best.pth, for metrics.json."""
        meta = load_checkpoint(self.best).meta
        return {"step": meta.step, **meta.scores, **meta.details}

    def save_step(self, checkpoint: Checkpoint, keep: int) -> None:
        path = self.path / f"step_{checkpoint.meta.step}.pth"
        save_checkpoint(path, checkpoint)
        self.write_text("last_checkpoint", str(path))
        saved = self.checkpoints()
        for old in saved[saved.index(path) + keep :]:
            old.unlink()

    def write_text(self, name: str, text: str) -> None:
        with written_atomically(self.path / name) as file:
            file.write(text.encode())

    def append_history(self, record: Mapping[str, Any]) -> None:
        with (self.path / HISTORY_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def rewind_history(self, step: int, validation_due: bool = False) -> None:
        """Forget the steps that a resumed run is about to take again, and a validation that it will repeat."""
        kept = [record for record in read_history(self.path) if record["step"] <= step]
        if validation_due:
            kept = [record for record in kept if record["step"] < step or "val" not in record]
        self.write_text(HISTORY_FILE, "".join(json.dumps(record) + "\n" for record in kept))

    def write_metrics(self, metrics: Mapping[str, Any], figures: Mapping[str, Image.Image]) -> None:
        (self.path / "figures").mkdir(exist_ok=True)
        files = {title: f"figures/{number}.jpg" for number, title in enumerate(figures, 1)}
        for title, figure in figures.items():
            save_picture(figure.convert("RGB"), self.path / files[title], quality=90)
        self.write_text(METRICS_FILE, json.dumps({**metrics, "figures": files}, indent=2, ensure_ascii=False) + "\n")
