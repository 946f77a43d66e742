"""Running a trained model over a user's images, and writing the results as labels or as a video."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmconsistent.data.formats.files import absolute
from mmconsistent.data.images import PathList, StrPath
from mmconsistent.data.outputs import make_output_folder, save_picture
from mmconsistent.data.progress_bar import with_bar
from mmconsistent.data.writers import FORMATS, refuse_unfit
from mmconsistent.errors import UserError
from mmconsistent.inference.prediction import Prediction
from mmconsistent.workflows.inputs import check_counts, check_source, is_video, list_images
from mmconsistent.workflows.journal import Journal, stamp_of
from mmconsistent.workflows.models import DetectionModel, Model
from mmconsistent.workflows.opening import load
from mmconsistent.workflows.prediction_files import (
    OutputPaths,
    claimed,
    locked,
    picture_paths,
    refuse_taken,
    write_ranking,
)
from mmconsistent.workflows.streaming import from_files, from_video, none_readable, say

Receive = Callable[[Prediction], None]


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
    The list does not keep a video's pixels.
    """
    check_request(source, out, format, draw, every, batch_size)
    loaded = model if isinstance(model, Model) else load(model)
    if out is None:
        found = loaded.stream(source, every=every, batch_size=batch_size)
        return [replace(prediction, pixels=None) for prediction in with_bar(found, "Predicting", stays=True)]
    predictions: list[Prediction] = []
    predict_to_files(loaded, source, out, format, draw, every, batch_size, predictions.append)
    return predictions


def check_request(
    source: StrPath, out: StrPath | None, format: str | None, draw: bool, every: int, batch_size: int
) -> None:
    """Refuse what can be refused without the model, which takes seconds to open."""
    check_counts(every, batch_size)
    check_source(Path(source))
    if out is None:
        if draw or format:
            raise UserError("`draw` and `format` are for files, so they need `out`. A prediction has its own draw().")
        return
    outputs, has_frames = OutputPaths(absolute(out)), is_video(Path(source))
    if outputs.is_video and (not has_frames or format or outputs.labels.suffix.lower() != ".mp4"):
        raise UserError(f"{out}: a video is written as .mp4, from a video, and takes no --format.")
    if format in FORMATS:
        refuse_unfit(out, format, (), ())
    refuse_taken(outputs, outputs.extras(has_frames, draw))


def predict_to_files(
    model: Model,
    source: StrPath,
    out: StrPath,
    format: str | None = None,
    draw: bool = False,
    every: int = 1,
    batch_size: int = 8,
    receive: Receive = lambda prediction: None,
) -> Totals:
    """``predict``, after ``check_request``. The predictions are not kept in memory: each goes to ``receive``."""
    source, outputs = absolute(source), OutputPaths(absolute(out))
    images = boxes = 0

    def count(prediction: Prediction) -> None:
        nonlocal images, boxes
        images, boxes = images + 1, boxes + (0 if prediction.boxes is None else len(prediction.boxes))
        receive(prediction)

    if outputs.is_video:
        damage = _to_video(model, source, outputs, every, batch_size, count)
    else:
        damage = _to_labels(model, source, outputs, format, draw, every, batch_size, count)
    if damage:
        raise UserError(f"{damage} The predictions for {images:,} frames are in {outputs.labels}.")
    return Totals(images, boxes)


def _to_video(
    model: Model, source: Path, outputs: OutputPaths, every: int, batch_size: int, receive: Receive
) -> str | None:
    """Returns the video's damage. No frame is saved."""
    from mmconsistent.data.videos import Video  # only videos need FFmpeg
    from mmconsistent.workflows.drawn_videos import write_drawn_video

    def predictions() -> Iterator[Prediction]:
        frames = -(-video.stated // every) or None
        for prediction in with_bar(from_video(model, video, every, batch_size), "Predicting", frames, stays=True):
            receive(replace(prediction, pixels=None))
            yield prediction

    video = Video(source)
    with locked(outputs):
        refuse_taken(outputs, [outputs.table])
        write_drawn_video(predictions(), video, every, isinstance(model, DetectionModel), outputs.labels, outputs.table)
    return video.damage


def _to_labels(
    model: Model,
    source: Path,
    outputs: OutputPaths,
    format: str | None,
    draw: bool,
    every: int,
    batch_size: int,
    receive: Receive,
) -> str | None:
    """Returns a video's damage."""
    video = source if is_video(source) else None
    images = PathList() if video else list_images(source)
    format = model.choose_format(outputs.labels, format, images)
    job = {**model.identity, "--format": format, "--draw": draw, "--every": video and every}
    job["input"] = [str(source), video and stamp_of(video)]
    damage = None
    with claimed(outputs, format, job, outputs.extras(bool(video), draw)) as journal:
        if video:
            from mmconsistent.data.videos import extract_frames, frame_number  # only videos need FFmpeg

            damage = extract_frames(video, outputs.frames, every)
            source, images = outputs.frames, PathList(sorted(list_images(outputs.frames), key=frame_number))
        root = source if source.is_dir() else source.parent
        journal.recover(images)
        try:
            fill_journal(journal, model, images, root, outputs.drawn if draw and not video else None, batch_size)
            if video and draw:
                _draw_frames(journal, model, video, outputs, every)
            write_ranking(journal, images.subset(journal.done), outputs.ranking)
            model.write(journal, outputs.labels, format, root)
        except BaseException:
            if journal.done.any():
                say(f"{journal.done.sum():,} of {len(images):,} images are done. Run the same command to continue.")
            raise
        for prediction in journal:
            receive(prediction)
    return damage


def fill_journal(
    journal: Journal, model: Model, images: PathList, root: Path, drawn: Path | None, batch_size: int
) -> None:
    """Predict on the images that the journal lacks, and draw them. An image is done once its picture is whole."""
    done = journal.done
    if drawn:
        pictures = picture_paths(images, root, drawn)
        done &= [Path(picture).exists() for picture in pictures]
    if done.any():
        say(f"Continuing: {done.sum():,} of {len(images):,} images are done.")
    missing = np.flatnonzero(~done)
    with closing(from_files(model, images, missing, batch_size)) as predictions:
        for position, prediction, stamp in with_bar(predictions, "Predicting", len(missing), stays=True):
            if drawn:
                make_output_folder(drawn)
                (target := Path(pictures[position])).parent.mkdir(parents=True, exist_ok=True)
                save_picture(prediction.draw(), target, quality=90)
            journal.add(position, prediction, stamp)
    if not journal.done.any():
        raise none_readable(images)


def _draw_frames(journal: Journal, model: Model, source: Path, outputs: OutputPaths, every: int) -> None:
    from mmconsistent.data.videos import Video
    from mmconsistent.workflows.drawn_videos import with_frames, write_drawn_video

    video, files = Video(source), (outputs.drawn_video, outputs.table)
    for path in files:
        path.unlink(missing_ok=True)  # of this job, if it was interrupted later
    predictions = with_bar(with_frames(journal, video, every), "Drawing", int(journal.done.sum()), stays=True)
    write_drawn_video(predictions, video, every, isinstance(model, DetectionModel), *files)
