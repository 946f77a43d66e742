"""``predict --select``: choosing the images to label next, and writing them for a labelling tool."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmconsistent.data.choosing import by_worth, sketch
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.unchecked import EDITABLE
from mmconsistent.data.images import PathList, StrPath, is_image_name
from mmconsistent.data.labelling_folder import Suggestion, write_labelling_folder
from mmconsistent.data.outputs import folder_written_atomically
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.engine.opening import check_named, open_model
from mmconsistent.errors import UserError
from mmconsistent.inference.exported import is_exported
from mmconsistent.inference.prediction import Prediction
from mmconsistent.workflows.inputs import check_counts, is_video, list_images
from mmconsistent.workflows.journal import Journal, stamp_of
from mmconsistent.workflows.models import Model
from mmconsistent.workflows.opening import load
from mmconsistent.workflows.predicting import fill_journal
from mmconsistent.workflows.prediction_files import OutputPaths, claimed, refuse_taken

if TYPE_CHECKING:
    from mmconsistent.engine.checkpoint import Checkpoint


class Selection(NamedTuple):
    out: Path
    chosen: int
    images: int
    passed_over: int  # they have labels, are excluded, or repeat another file

    def __str__(self) -> str:
        reason = f" (labelled already, excluded or copies: {self.passed_over:,})" if self.passed_over else ""
        return (
            f"Chose {self.chosen:,} of {self.images:,} images{reason}: {self.out}\n"
            "Correct them in Label Studio, in CVAT or in place, as docs/labelling.md describes. Then give `fit` this "
            "folder beside your other labels, and your model as --init."
        )


class _Labelled(NamedTuple):
    """The images that must not be chosen."""

    records: list[TrainedImages]  # they know a file by its bytes, wherever it is now
    paths: PathList  # those files that can still be read, by which copies and like images are known too


def select(
    models: Sequence[StrPath],
    source: StrPath,
    out: StrPath,
    count: int,
    exclude: Sequence[StrPath] = (),
    every: int = 1,
    batch_size: int = 8,
    **options: Any,
) -> Selection:
    """The arguments are those of ``mmconsistent predict --select``; ``models`` and ``options`` go to ``load``."""
    source, outputs = absolute(source), OutputPaths(absolute(out))
    check_counts(every, batch_size)
    if count < 1:
        raise UserError(f"--select must be at least 1, not {count}.")
    if not outputs.is_folder:
        raise UserError(f"--select writes a folder, so --out cannot be {outputs.labels.name}.")
    video = source if is_video(source) else None
    refuse_taken(outputs, extras := outputs.extras(bool(video), draws=False))
    images = PathList() if video else list_images(source)
    examples = options.get("examples")
    labelled = _labelled_images([] if examples else models, [*exclude, *filter(None, [examples])])
    model = load(*models, **options)
    if unfit := next((name for name in model.classes if not name.isprintable()), None):
        raise UserError(f"Labelling tools cannot hold the class name {unfit!r}.")

    job = {**model.identity, "--select": True, "--every": video and every}
    job["input"] = [str(source), video and stamp_of(video)]
    damage = None
    with claimed(outputs, "yolo", job, extras) as journal:
        if video:
            from mmconsistent.data.videos import extract_frames  # only videos need FFmpeg

            damage = extract_frames(video, outputs.frames, every)
            images = list_images(outputs.frames)
        suggestions, passed_over = _choose(model, images, labelled, count, journal, batch_size)
        if suggestions:
            with folder_written_atomically(outputs.labels, last=("labels", *EDITABLE.values())) as folder:
                write_labelling_folder(folder, outputs.labels.name, suggestions, model.classes, model.pixel_ranges[0])
        if video:
            shutil.rmtree(outputs.frames)
    if not suggestions:
        raise UserError(f"Every image of {source} has labels already, or is excluded. Give images that have none.")
    if damage:
        raise UserError(f"{damage} The {len(suggestions):,} frames that were chosen among those are in {out}.")
    return Selection(Path(out), len(suggestions), len(images), passed_over)


def _labelled_images(models: Sequence[StrPath], exclude: Sequence[StrPath]) -> _Labelled:
    for file in filter(Path.is_file, map(Path, exclude)):
        if not is_image_name(file.name):
            raise UserError(f"--exclude takes images or their folders, which {file} is not.")
    records, paths = [], [path for folder in exclude for path in list_images(absolute(folder))]
    for model in models:
        check_named(model)
        if own := None if is_exported(model) else _known_to(open_model(str(model))):
            records += own.records
            paths += own.paths
        elif not exclude:
            raise UserError(
                f"{model} does not say which images have labels. Give its run folder, or their folder with --exclude."
            )
    return _Labelled(records, PathList(dict.fromkeys(paths)))


def _known_to(checkpoint: "Checkpoint") -> _Labelled | None:
    from mmconsistent.engine.earlier_run import data_after, trained_images  # they need torch

    if not checkpoint.meta.split_hash:  # another library's model, which has none of the user's labels
        return _Labelled([], PathList())
    paths = []
    with suppress(UserError):  # the data is on another machine
        if split := data_after(checkpoint, "score", checkpoint.meta.config["data"]).history.split:
            paths = [path for rows in split.labelled.values() for path, _ in rows if Path(path).is_file()]
    records = [record] if (record := trained_images(checkpoint)) and len(record.labelled) else []
    return _Labelled(records, PathList(paths)) if records or paths else None


def _choose(
    model: Model, images: PathList, labelled: _Labelled, count: int, journal: Journal, batch_size: int
) -> tuple[list[Suggestion], int]:
    """The best ``count`` images, and how many were passed over. The predictions stay on disk, in the journal."""
    (digests, sketches), (known, known_sketches) = sketch(images), sketch(labelled.paths)
    is_open = np.zeros(len(images), bool)
    is_open[np.unique(digests, return_index=True)[1]] = True
    is_open &= ~np.isin(digests, known)
    for record in labelled.records:
        is_open &= ~record.had_labels(images, digests)
    is_open |= digests == 0  # predicting names the unreadable ones
    if not is_open.any():
        return [], len(images)
    pool = images.subset(is_open)
    journal.recover(pool)
    fill_journal(journal, model, pool, Path(), None, batch_size)
    sketches, pool = sketches[np.flatnonzero(is_open)[journal.done]], pool.subset(journal.done)

    doubts = np.fromiter((prediction.uncertainty for prediction in journal), np.float64)
    order = by_worth(doubts, sketches, known_sketches[known > 0])
    chosen, copies = _without_copies(order, pool, labelled.paths, count)
    wanted = set(chosen)
    predictions = {row: _as_suggestion(one) for row, one in enumerate(journal) if row in wanted}
    return [predictions[row] for row in chosen], int((~is_open).sum()) + copies


def _without_copies(order: Iterator[int], pool: PathList, labelled: PathList, count: int) -> tuple[list[int], int]:
    """A labelled photo in another file is worth next to nothing, so only the chosen need the close comparison."""
    chosen: list[int] = []
    copies = 0
    while rows := list(islice(order, count - len(chosen))):
        is_copy = find_copies(pool.subset(rows), labelled)
        chosen += np.array(rows)[~is_copy].tolist()
        copies += int(is_copy.sum())
    return chosen, copies


def _as_suggestion(prediction: Prediction) -> Suggestion:
    kept = slice(1 if prediction.boxes is None else None)
    return Suggestion(
        prediction.path, prediction.names[kept], prediction.scores[kept], prediction.boxes, prediction.uncertainty
    )
