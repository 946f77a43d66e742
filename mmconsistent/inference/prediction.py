"""One image's result."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from mmconsistent.data.drawing import draw_boxes
from mmconsistent.data.images import read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.errors import UserError

DRAWN_LONG_SIDE = 1600
CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class Prediction:
    """One image's objects, or its classes, best first."""

    path: str  # of the image or the video; empty for an image in memory
    names: list[str]
    scores: np.ndarray  # (K,)
    boxes: np.ndarray | None  # (K, 4) x1, y1, x2, y2 in the upright image's pixels; None from a classifier
    uncertainty: float  # from 0 to 1; the higher, the more the image is worth labelling
    size: tuple[int, ...] = ()  # the upright image's width and height
    class_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # (K,) positions in model.classes
    frame: int | None = None  # in a video, from 0
    time: float | None = None  # in a video, in seconds
    pixels: np.ndarray | None = field(default=None, repr=False)  # for ``draw``, where no image file has them
    pixel_range: PixelRange = field(default=None, repr=False)  # under which the file was read

    def draw(self) -> Image.Image:
        """The image with its boxes, or framed with its likeliest class, at most 1600 pixels long."""
        picture = Image.fromarray(self._pixels())
        picture.thumbnail((DRAWN_LONG_SIDE, DRAWN_LONG_SIDE))
        if self.boxes is None:
            boxes = np.array([[0, 0, *picture.size]])
        else:
            boxes = self.boxes * np.tile(np.divide(picture.size, self.size), 2)
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names[: len(boxes)], self.scores, strict=False)]
        return draw_boxes(picture, boxes, captions, self.class_ids[: len(boxes)])

    def to_table(self) -> list[dict[str, Any]]:
        """A row of plain values for each box or class, as ``pandas.DataFrame`` and ``csv.DictWriter`` take them."""
        return [self._source() | row for row in self._rows()]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with the rows under "objects" or "classes"."""
        about = dict(zip(("width", "height"), self.size, strict=False)) | {"uncertainty": round(self.uncertainty, 4)}
        return self._source() | about | {"classes" if self.boxes is None else "objects": self._rows()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def _repr_jpeg_(self) -> bytes | None:
        """How a notebook shows it."""
        file = io.BytesIO()
        try:
            self.draw().save(file, "JPEG", quality=90)
        except UserError:  # the image is gone, and the text is shown instead
            return None
        return file.getvalue()

    def _source(self) -> dict[str, Any]:
        return {"image": self.path} | ({} if self.frame is None else {"frame": self.frame, "time": self.time})

    def _rows(self) -> list[dict[str, Any]]:
        boxes = [()] * len(self.names) if self.boxes is None else self.boxes.astype(float).round(2).tolist()
        columns = zip(self.names, self.class_ids.tolist(), self.scores.tolist(), boxes, strict=True)
        return [
            {"label": name, "class_id": class_id, "score": round(score, 5), **dict(zip(CORNERS, box, strict=False))}
            for name, class_id, score, box in columns
        ]

    def _pixels(self) -> np.ndarray:
        if self.pixels is not None:
            return self.pixels
        if self.frame is not None:
            raise UserError("This frame was not kept. Draw a video's frames as they come, from model.stream(video).")
        return read_image(self.path, min_long_side=DRAWN_LONG_SIDE, pixel_range=self.pixel_range)
