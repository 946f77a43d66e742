"""A video with the predictions drawn in, and their table."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmconsistent.data.images import as_rgb
from mmconsistent.data.videos import Video, frame_number, video_written
from mmconsistent.data.writers import write_csv
from mmconsistent.inference.prediction import CORNERS, Prediction


def write_drawn_video(
    predictions: Iterable[Prediction], video: Video, every: int, finds_boxes: bool, out: Path, table: Path
) -> None:
    """The table has a row for each box, or for a frame's likeliest class. A frame without boxes has an empty one."""
    header = ("frame", "time", "label", "class_id", "score", *(CORNERS if finds_boxes else ()))

    def rows() -> Generator[list[Any], None, None]:
        with video_written(out, video.rate / every) as add:
            for prediction in predictions:
                add(prediction.draw(), prediction.time or 0)
                for row in prediction.to_table()[: None if finds_boxes else 1] or [prediction.to_dict()]:
                    yield [row.get(column) for column in header]

    with closing(rows()) as made:
        write_csv(table, header, made)


def with_frames(predictions: Iterable[Prediction], video: Video, every: int) -> Iterator[Prediction]:
    """Predictions for the files of ``extract_frames``, in order, as those for the video's own frames."""
    with closing(video.frames(every)) as frames:
        for found in predictions:
            if frame := next((frame for frame in frames if frame.number == frame_number(found.path)), None):
                pixels = as_rgb(frame.pixels, found.pixel_range)
                yield replace(found, frame=frame.number, time=frame.seconds, pixels=pixels)
