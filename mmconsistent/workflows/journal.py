"""The predictions of an unfinished ``predict``, kept on disk as they are made."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.outputs import naming_errors, write_text
from mmconsistent.inference.prediction import Prediction

Stamp = list[int] | None  # a file's size and time of change


def stamp_of(path: str | Path) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


class Journal:
    """A line of JSON with the job's model and options, then one for each image. Memory holds only where each lies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets = np.zeros(0, np.int64)  # by the image's position; 0 until it is done

    def begin(self, job: Mapping[str, Any]) -> None:
        write_text(self.path, json.dumps(job) + "\n")

    def differences(self, job: Mapping[str, Any]) -> list[str]:
        """The parts of the job that are not those with which the file was begun."""
        with self.path.open("rb") as file:
            begun = _parsed(file.readline()) or {}
        return [name for name, value in json.loads(json.dumps(job)).items() if begun.get(name) != value]

    def recover(self, images: Sequence[str]) -> None:
        """Takes over the predictions for those of the images that have not changed, and drops a line that was cut."""
        found = {}
        with self.path.open("r+b") as file:
            end = len(file.readline())
            while record := _parsed(line := file.readline()):
                if record["stamp"] == stamp_of(record["path"]):
                    found[record["path"]] = end
                end += len(line)
            file.truncate(end)
        self._offsets = np.fromiter((found.get(image, 0) for image in images), np.int64, len(images))

    @property
    def done(self) -> np.ndarray:
        """(N,) bool."""
        return self._offsets > 0

    @property
    def is_empty(self) -> bool:
        with self.path.open("rb") as file:
            file.readline()
            return not file.readline().endswith(b"\n")

    def add(self, position: int, prediction: Prediction, stamp: Stamp) -> None:
        line = json.dumps({**vars(prediction), "stamp": stamp}, default=np.ndarray.tolist)
        with naming_errors(self.path), self.path.open("ab") as file:
            offset = file.tell()
            file.write(f"{line}\n".encode())
        self._offsets[position] = offset

    def __iter__(self) -> Iterator[Prediction]:
        """In the order of the images."""
        with self.path.open("rb") as file:
            for offset in self._offsets[self.done]:
                file.seek(offset)
                record = json.loads(file.readline())
                del record["stamp"]
                boxes = None if record["boxes"] is None else np.array(record["boxes"], np.float32).reshape(-1, 4)
                scores, ids = np.array(record["scores"], np.float32), np.array(record["class_ids"], np.int64)
                size = tuple(record["size"])
                yield Prediction(**record | {"boxes": boxes, "scores": scores, "class_ids": ids, "size": size})


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
