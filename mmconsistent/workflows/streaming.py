"""Predictions one after another, with no more than a batch of images in memory."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmconsistent.data.images import (
    PathList,
    UnreadableImage,
    as_rgb,
    deep_extent,
    image_size,
    readable_name,
    upright_pixels,
)
from mmconsistent.errors import UserError
from mmconsistent.inference.prediction import Prediction
from mmconsistent.workflows.inputs import is_stream, is_video, list_images
from mmconsistent.workflows.journal import Stamp, stamp_of

if TYPE_CHECKING:
    from mmconsistent.data.videos import Video
    from mmconsistent.workflows.models import Model

RANGE_PROBES = 20  # images that are compared with a model's range of deep values


def stream(model: "Model", source: Any, every: int, batch_size: int) -> Iterator[Prediction]:
    """See ``Model.stream``. A source that does not exist is refused at once, and not at the first result."""
    if isinstance(source, str | os.PathLike):
        if is_video(path := Path(source)):
            from mmconsistent.data.videos import Video  # only videos need FFmpeg

            return _whole_video(model, Video(path), every, batch_size)
        if path.is_dir():
            return _folder(model, list_images(path), batch_size)
    if is_one_image(source):
        return _images(model, [source], 1)
    # A camera may fill the same array again, and its next frame is not worth waiting for.
    return _images(model, source, batch_size if isinstance(source, Sequence | np.ndarray) else 1)


def is_one_image(source: Any) -> bool:
    """What is no collection counts as one, and is refused if it is no image."""
    if isinstance(source, str | os.PathLike):
        return not is_stream(Path(source))
    if isinstance(source, np.ndarray):
        return source.ndim != 4
    return isinstance(source, bytes | Image.Image) or hasattr(source, "shape") or not isinstance(source, Iterable)


def from_video(model: "Model", video: "Video", every: int, batch_size: int) -> Iterator[Prediction]:
    with closing(video.frames(every)) as frames:
        for batch in _in_batches(frames, batch_size):
            for frame, found in zip(batch, _images(model, [frame.pixels for frame in batch], batch_size), strict=True):
                yield replace(found, path=str(video.path), frame=frame.number, time=frame.seconds)


def from_files(
    model: "Model", images: PathList, positions: np.ndarray, batch_size: int
) -> Generator[tuple[int, Prediction, Stamp], None, None]:
    """The images at ``positions``, each with its position and its file's stamp. An unreadable one is named."""
    _warn_of_other_ranges(model, images)
    read, starts = _Batches(model.read, images, positions, batch_size), range(0, len(positions), batch_size)
    with closing(_read_ahead(read, starts) if model.runs_in_torch else (read(start) for start in starts)) as batches:
        for prepared, about, problems in batches:
            for problem in problems:
                say(f"warning: left out {problem}")
            found = model.predict_prepared(prepared) if prepared else []
            for prediction, (position, size, stamp) in zip(found, about, strict=True):
                yield position, replace(prediction, size=size), stamp


def none_readable(images: Sequence[str]) -> UserError:
    return UserError(f"None of the {len(images)} images could be read.")


def say(message: str) -> None:
    print(readable_name(message), file=sys.stderr)


def _folder(model: "Model", images: PathList, batch_size: int) -> Iterator[Prediction]:
    prediction = None
    with closing(from_files(model, images, np.arange(len(images)), batch_size)) as predictions:
        for _, prediction, _ in predictions:
            yield prediction
    if prediction is None:
        raise none_readable(images)


def _whole_video(model: "Model", video: "Video", every: int, batch_size: int) -> Iterator[Prediction]:
    yield from from_video(model, video, every, batch_size)
    if video.damage:
        raise UserError(video.damage)


def _images(model: "Model", images: Iterable[Any], batch_size: int) -> Iterator[Prediction]:
    for batch in _in_batches(images, batch_size):
        prepared, about = zip(*(_prepared(model, image) for image in batch), strict=True)
        found = model.predict_prepared({str(number): one for number, one in enumerate(prepared)})
        yield from (replace(prediction, **own) for prediction, own in zip(found, about, strict=True))


def _prepared(model: "Model", image: Any) -> tuple[Any, dict[str, Any]]:
    """What the network takes, and the prediction's fields that describe the image."""
    if isinstance(image, str | os.PathLike):
        if is_stream(Path(image)):
            raise UserError(f"A list holds single images, which {image} is not. Give a folder or a video by itself.")
        _warn_of_other_ranges(model, paths := PathList([image]))
        return model.read(paths[0]), {"path": paths[0], "size": image_size(image)}
    if isinstance(image, Image.Image):
        versions = [upright_pixels(image, pixel_range=values) for values in model.pixel_ranges]
    else:
        _check_array(model, image)
        versions = [as_rgb(image, values) for values in model.pixel_ranges]
    return model.prepare_pixels(*versions), {"path": "", "size": versions[0].shape[1::-1], "pixels": versions[0]}


def _check_array(model: "Model", image: Any) -> None:
    if not isinstance(image, np.ndarray):
        raise UserError(f"A model takes a path, a PIL image, a NumPy array or a list of them, not a {type(image)}.")
    has_range = all(isinstance(values, list | tuple) for values in model.pixel_ranges)
    has_type = image.dtype in (np.uint8, np.uint16) or (has_range and image.dtype.kind in "uif")
    if not (has_type and image.size and image.ndim > 1 and image.shape[2:] in ((), (1,), (3,))):
        raise UserError(
            "A model takes a uint8 or uint16 array of shape (H, W, 3), in RGB, or (H, W); and other numbers only if it "
            f"was trained on deep images. This one is {image.dtype}, of shape {image.shape}."
        )


def _in_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _read_ahead(read: "_Batches", starts: range) -> Generator[Any, None, None]:
    from mmconsistent.engine.loading import prefetch  # it needs torch

    return prefetch(read, starts)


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


def _warn_of_other_ranges(model: "Model", images: Sequence[str]) -> None:
    values = model.pixel_ranges[0]
    if values is None or isinstance(values, str):
        return
    for image in images[:: -(-len(images) // RANGE_PROBES)]:
        if (extent := deep_extent(image)) and (extent.high < values[0] or extent.low > values[-1]):
            say(
                f"warning: {image} spans {extent.low:g} to {extent.high:g}, and the training images {values[0]:g} to "
                f"{values[-1]:g}, so the model sees a blank picture. Is it from another camera, or in other units?"
            )
            return
