"""YOLO and Darknet labels: a text file per image with ``class cx cy w h`` as fractions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmconsistent.data.formats.class_lists import ClassList, ClassLists
from mmconsistent.data.formats.files import MAX_RECORD_BYTES, coordinate, read_text
from mmconsistent.data.formats.pairing import Pairing
from mmconsistent.data.formats.records import Record
from mmconsistent.data.formats.shapes import Box
from mmconsistent.data.formats.source import Findings, Reading, Source
from mmconsistent.errors import UserError

MAX_CLASSES = 100_000
_MAX_FRACTION = 2  # a box may overshoot its image, but larger numbers are pixels


def read_yolo(
    source: Source,
    images: Path | None,
    pieces: Sequence[Source] = (),
    declared: ClassList | None = None,
    has_keypoints: bool = False,
) -> Reading:
    """A data file gives the folders and lists of the part (``pieces``) and its classes (``declared``)."""
    findings = Findings()
    pairing = Pairing(pieces or [source], images, findings)
    if not pairing.files and (faults := [own for own in findings.problems if own.severity == "error"]):
        raise UserError(f"{faults[0]}. If the images are elsewhere, give --images.")
    if not pairing.files:
        raise UserError(f"{source.path}: no label files found. The labels of images/a.jpg belong in labels/a.txt.")
    lists = ClassLists(source, pairing.files, declared, findings)

    def parse(file: Path, findings: Findings) -> Record:
        return _parse(file, lists.names_for(file), has_keypoints, findings)

    records, paths = pairing.read(parse)
    rank = {image: position for position, image in enumerate(pairing.images)}
    order = sorted(range(len(paths)), key=lambda index: rank.get(paths[index], len(rank)))
    classes = lists.classes
    if not classes:
        classes = list(map(str, range(max((int(name) for r in records for name in r.names), default=-1) + 1)))
    reading = pairing.gather([records[index] for index in order], [paths[index] for index in order], classes)
    return replace(reading, files=[*reading.files, *lists.files], order=pairing.images)


def _parse(file: Path, names: Mapping[int, str], has_keypoints: bool, findings: Findings) -> Record:
    record = Record(file, are_fractions=True)
    for number, line in enumerate(read_text(file, MAX_RECORD_BYTES).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                box = _corners(fields[1:5] if has_keypoints else fields[1:])
                record.add(_class_name(fields[0], names), box)
            except ValueError as error:
                findings.fault(file, error, f"line {number}")
    return record


def _class_name(field: str, names: Mapping[int, str]) -> str:
    number = coordinate(field)
    if number.is_integer() and (int(number) in names if names else 0 <= number < MAX_CLASSES):
        return names.get(int(number), str(int(number)))
    raise ValueError(f"class {field} is not one of {min(names, default=0)} to {max(names, default=MAX_CLASSES - 1)}")


def _corners(fields: list[str]) -> Box:
    """From a box, a box and its confidence, or a polygon."""
    values = [coordinate(field) for field in fields]
    if len(values) < 4 or (len(values) > 5 and len(values) % 2):
        raise ValueError("expected 'class x_centre y_centre width height', separated by spaces")
    if max(map(abs, values)) > _MAX_FRACTION:
        raise ValueError("coordinates must be fractions of the image's width and height, not pixels")
    if len(values) > 5:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
