"""Running a trained model over a user's images, and writing the results as labels."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from mmconsistent.data.formats.files import absolute
from mmconsistent.data.images import PathList, StrPath, UnreadableImage, deep_extent, image_size, readable_name
from mmconsistent.data.outputs import make_output_folder, save_picture
from mmconsistent.engine.loading import prefetch
from mmconsistent.errors import UserError
from mmconsistent.workflows.inputs import is_video, list_images
from mmconsistent.workflows.journal import Journal, Stamp, stamp_of
from mmconsistent.workflows.models import Model, Prediction
from mmconsistent.workflows.opening import load
from mmconsistent.workflows.prediction_files import OutputPaths, claimed, picture_paths, write_ranking

RANGE_PROBES = 20  # images that are compared with a model's range of deep values


class Totals(NamedTuple):
    images: int
    boxes: int


def predict(
    model: Model | StrPath,
    source: StrPath,
    out: StrPath | None = None,
    *,
    format: str | None = None,
    draw: bool = False,
    every: int = 1,
    batch_size: int = 8,
) -> list[Prediction]:
    """Predict on an image, a folder or a video. The arguments are those of ``mmconsistent predict``.

    Nothing is written without ``out``, and nothing is ever overwritten. An unreadable image is named and left out.
    """
    loaded = model if isinstance(model, Model) else load(model)
    predictions: list[Prediction] = []
    if out is not None:
        predict_to_files(loaded, source, out, format, draw, every, batch_size, predictions.append)
        return predictions
    if draw or is_video(Path(source)):
        raise UserError("Drawn pictures and a video's frames are written to disk, so they need `out`.")
    _check_counts(every, batch_size)
    images = list_images(Path(source))
    predictions += (found for _, found, _ in _predictions(loaded, images, np.arange(len(images)), batch_size))
    if not predictions:
        raise _none_readable(images)
    return predictions


def predict_to_files(
    model: Model,
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    draw: bool = False,
    every: int = 1,
    batch_size: int = 8,
    receive: Callable[[Prediction], None] = lambda prediction: None,
) -> Totals:
    """``predict``, without keeping the predictions in memory: each goes to ``receive`` once all are written."""
    _check_counts(every, batch_size)
    source, outputs = absolute(source), OutputPaths(absolute(out))
    video = source if is_video(source) else None
    images = PathList() if video else list_images(source)
    format = model.choose_format(outputs.labels, format, images)
    job = {**model.identity, "--format": format, "--draw": draw, "--every": video and every}
    job["input"] = [str(source), video and stamp_of(video)]
    folders = [folder for folder, is_wanted in ((outputs.drawn, draw), (outputs.frames, video)) if is_wanted]
    damage, boxes = None, 0
    with claimed(outputs, format, job, folders) as journal:
        if video:
            from mmconsistent.data.videos import extract_frames  # only videos need FFmpeg

            damage = extract_frames(video, outputs.frames, every)
            source, images = outputs.frames, list_images(outputs.frames)
        root = source if source.is_dir() else source.parent
        journal.recover(images)
        try:
            _fill(journal, model, images, root, outputs.drawn if draw else None, batch_size)
            write_ranking(journal, images.subset(journal.done), outputs.ranking)
            model.write(journal, outputs.labels, format, root)
        except BaseException:
            if journal.done.any():
                _say(f"{journal.done.sum():,} of {len(images):,} images are done. Run the same command to continue.")
            raise
        for prediction in journal:
            boxes += 0 if prediction.boxes is None else len(prediction.boxes)
            receive(prediction)
    totals = Totals(int(journal.done.sum()), boxes)
    if damage:
        raise UserError(f"{damage} The predictions for {totals.images:,} frames are in {outputs.labels}.")
    return totals


def _fill(journal: Journal, model: Model, images: PathList, root: Path, drawn: Path | None, batch_size: int) -> None:
    """Predict on the images that the journal lacks, and draw them. An image is done once its picture is whole."""
    done = journal.done
    if drawn:
        pictures = picture_paths(images, root, drawn)
        done &= [Path(picture).exists() for picture in pictures]
    if done.any():
        _say(f"Continuing: {done.sum():,} of {len(images):,} images are done.")
    with closing(_predictions(model, images, np.flatnonzero(~done), batch_size)) as predictions:
        for position, prediction, stamp in predictions:
            if drawn:
                make_output_folder(drawn)
                (target := Path(pictures[position])).parent.mkdir(parents=True, exist_ok=True)
                save_picture(model.draw(prediction), target, quality=90)
            journal.add(position, prediction, stamp)
    if not journal.done.any():
        raise _none_readable(images)


@dataclass(frozen=True)
class _Batches:
    """Reads the images at ``positions``. It may run in a worker process."""

    read: Callable[[str], Any]
    images: PathList
    positions: np.ndarray
    size: int

    def __call__(self, start: int) -> tuple[dict[str, Any], list[tuple[int, tuple[int, int], Stamp]], list[str]]:
        prepared, about, problems = {}, [], []
        for position in self.positions[start : start + self.size].tolist():
            path = self.images[position]
            try:
                stamp, size, prepared[path] = stamp_of(path), image_size(path), self.read(path)
                about.append((position, size, stamp))
            except UnreadableImage as error:
                problems.append(str(error))
        return prepared, about, problems


def _predictions(
    model: Model, images: PathList, positions: np.ndarray, batch_size: int
) -> Generator[tuple[int, Prediction, Stamp], None, None]:
    _warn_of_other_ranges(model, images)
    starts = range(0, len(positions), batch_size)
    with closing(prefetch(_Batches(model.read, images, positions, batch_size), starts)) as batches:
        for prepared, about, problems in track(batches, "Predicting", len(starts), console=Console(stderr=True)):
            for problem in problems:
                _say(f"warning: left out {problem}")
            found = model.predict_prepared(prepared) if prepared else []
            for prediction, (position, size, stamp) in zip(found, about, strict=True):
                yield position, replace(prediction, size=size), stamp


def _warn_of_other_ranges(model: Model, images: Sequence[str]) -> None:
    values = model.pixel_ranges[0]
    if values is None or isinstance(values, str):
        return
    for image in images[:: -(-len(images) // RANGE_PROBES)]:
        if (extent := deep_extent(image)) and (extent.high < values[0] or extent.low > values[-1]):
            _say(
                f"warning: {image} spans {extent.low:g} to {extent.high:g}, and the training images {values[0]:g} to "
                f"{values[-1]:g}, so the model sees a blank picture. Is it from another camera, or in other units?"
            )
            return


def _check_counts(every: int, batch_size: int) -> None:
    for option, value in (("--every", every), ("--batch-size", batch_size)):
        if value < 1:
            raise UserError(f"{option} must be at least 1, not {value}.")


def _none_readable(images: Sequence[str]) -> UserError:
    return UserError(f"None of the {len(images)} images could be read.")


def _say(message: str) -> None:
    print(readable_name(message), file=sys.stderr)
