"""Where ``predict`` writes, and its outputs other than the labels."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from mmconsistent.data.images import PathList, readable_name
from mmconsistent.data.outputs import OUTPUT_MARK, make_output_folder
from mmconsistent.data.writers import fitting_stem, label_paths, refuse_existing, relative_to_file, write_csv
from mmconsistent.errors import UserError
from mmconsistent.inference.prediction import Prediction
from mmconsistent.workflows.inputs import VIDEO_SUFFIXES
from mmconsistent.workflows.journal import Journal


@dataclass(frozen=True)
class OutputPaths:
    """Extras go inside an output folder, and beside an output file, under its name."""

    labels: Path

    @property
    def is_folder(self) -> bool:
        return self.labels.suffix.lower() not in (".json", ".csv") and not self.is_video

    @property
    def is_video(self) -> bool:
        """Then the output is a drawn video with its table, and no labels."""
        return self.labels.suffix.lower() in VIDEO_SUFFIXES

    @property
    def ranking(self) -> Path:
        return self._extra("label_next.csv")

    @property
    def drawn(self) -> Path:
        return self._extra("drawn")

    @property
    def drawn_video(self) -> Path:
        return self._extra("drawn.mp4")

    @property
    def table(self) -> Path:
        return self.labels.with_suffix(".csv") if self.is_video else self._extra("by_frame.csv")

    @property
    def frames(self) -> Path:
        return self._beside("frames")

    @property
    def journal(self) -> Path:
        return self._extra("progress.unfinished")

    def extras(self, has_frames: bool, draws: bool) -> list[Path]:
        """What is written beside the labels and their ranking."""
        if self.is_video:
            return [self.table]
        if has_frames:
            return [self.frames, *([self.drawn_video, self.table] if draws else [])]
        return [self.drawn] if draws else []

    def _extra(self, name: str) -> Path:
        return self.labels / name if self.is_folder else self._beside(name)

    def _beside(self, name: str) -> Path:
        return self.labels.with_name(f"{self.labels.stem}_{name}")


def refuse_taken(outputs: OutputPaths, extras: Sequence[Path]) -> None:
    """Unless an interrupted run left them."""
    if not outputs.is_folder and outputs.labels.is_dir():
        raise UserError(f"{outputs.labels} is a folder. Choose another name.")
    if outputs.is_video or not os.path.lexists(outputs.journal):
        for path in (outputs.labels, *([] if outputs.is_video else [outputs.ranking]), *extras):
            refuse_existing(path)


@contextmanager
def claimed(outputs: OutputPaths, format: str, job: Mapping[str, Any], extras: Sequence[Path]) -> Iterator[Journal]:
    """The job's journal, new or left by an interrupted run, for this process alone. It goes once the job is done.

    ``extras`` are the further files and folders that the job writes.
    """
    journal = Journal(outputs.journal)
    refuse_taken(outputs, extras)
    with locked(outputs):
        if not journal.path.exists():
            journal.begin(job)
        elif changed := journal.differences(job):
            possible = journal.path, outputs.drawn, *outputs.extras(True, True), outputs.ranking
            begun = [path for path in possible if path.exists()]
            raise UserError(
                f"{outputs.labels} was begun with another {' and '.join(changed)}. Repeat that command to finish it, "
                f"choose another --out, or delete {', '.join(map(str, begun))}."
            )
        for path in label_paths(outputs.labels, format) if outputs.is_folder else [outputs.labels]:
            refuse_existing(path)
        if outputs.is_folder:
            make_output_folder(outputs.labels)
        try:
            yield journal
        except BaseException:
            if journal.is_empty and not any(path.exists() for path in extras):
                journal.path.unlink()
                if outputs.is_folder:
                    (outputs.labels / OUTPUT_MARK).unlink()
            raise
        journal.path.unlink()


@contextmanager
def locked(outputs: OutputPaths) -> Iterator[None]:
    path = outputs.journal.with_name(f".{outputs.journal.name}.lock")
    lock = FileLock(path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is writing to {outputs.labels}. Choose another --out.") from None
    except OSError as error:
        reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"{outputs.labels} cannot be written ({reason}). Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink()


def picture_paths(images: Sequence[str], root: Path, folder: Path) -> PathList:
    """Where each image's drawn picture goes: a.png to a.jpg, or to a.png.jpg if another image has its stem."""

    def key(path: Path) -> str:
        return readable_name(str(path)).casefold()

    def targets() -> Iterator[Path]:
        stems, taken = Counter(key(Path(image).with_suffix("")) for image in images), set()
        for image in map(Path, images):
            stem = fitting_stem(readable_name(image.stem if stems[key(image.with_suffix(""))] == 1 else image.name))
            parent = folder / image.parent.relative_to(root)
            numbered = (parent / (f"{stem}_{number}.jpg" if number > 1 else f"{stem}.jpg") for number in count(1))
            target = next(path for path in numbered if key(path) not in taken)
            taken.add(key(target))
            yield target

    return PathList(targets())


def write_ranking(predictions: Iterable[Prediction], images: Sequence[str], out: Path) -> None:
    """``images`` are the predictions' paths."""
    doubts = np.fromiter((prediction.uncertainty for prediction in predictions), np.float64)
    rows = ((relative_to_file(images[i], out), round(float(doubts[i]), 4)) for i in np.argsort(-doubts, kind="stable"))
    out.unlink(missing_ok=True)  # of this job, if it was interrupted as it wrote the labels
    write_csv(out, ("image", "uncertainty"), rows)
