"""Writing boxes as labels that ``read_detection`` reads back."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml
from numpy.typing import ArrayLike

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.table import escape_cell
from mmconsistent.data.images import StrPath, is_hidden, is_image_name
from mmconsistent.errors import UserError, suggest

FORMATS = ("coco", "yolo", "voc", "csv")
_FILE_SUFFIXES = {"coco": ".json", "csv": ".csv"}
_LABEL_SUFFIXES = (".json", ".csv", ".xml", ".txt", ".yaml", ".yml")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def refuse_existing(out: StrPath, format: str | None = None) -> None:
    """Raises unless ``out`` is free or an empty folder and, where a format is given, has a name that suits it."""
    path = Path(out)
    if any(path.iterdir()) if path.is_dir() else os.path.lexists(path):
        raise UserError(f"{out} exists already and is never overwritten. Choose another name, or delete it.")
    if format is None:
        return
    if format not in FORMATS:
        raise UserError(f"There is no format '{format}'. {suggest(format, FORMATS)}")
    if (suffix := path.suffix.lower()) in _LABEL_SUFFIXES and suffix != _FILE_SUFFIXES.get(format):
        wanted = f"a {_FILE_SUFFIXES[format]} file or a folder" if format in _FILE_SUFFIXES else "a folder"
        raise UserError(f"{out}: the {format} format is written to {wanted}.")


def write_detections(
    detection_set: DetectionSet, scores: ArrayLike | None, out: StrPath, format: str, *, input_root: StrPath
) -> Path:
    """Writes the set, with ``scores`` (M,) where the format has room for them, and returns the file or folder.

    COCO and CSV go to the file ``out``, or to ``annotations.json`` or ``.csv`` in the folder ``out``. YOLO and VOC
    go to a folder, in their standard trees, with links to the images. Images keep their names below ``input_root``.
    """
    refuse_existing(out, format)
    out, root = absolute(out), absolute(input_root)
    root = root.parent if root.is_file() else root
    rounded = None if scores is None else np.asarray(scores, np.float64).round(5).tolist()
    if rounded is not None and len(rounded) != len(detection_set.boxes):
        raise ValueError(f"{len(rounded)} scores for {len(detection_set.boxes)} boxes")
    if format in _FILE_SUFFIXES and (out.is_dir() or out.suffix.lower() != _FILE_SUFFIXES[format]):
        out /= f"annotations{_FILE_SUFFIXES[format]}"
    if format == "coco":
        write_json(out, coco_document(detection_set, rounded, out, root))
    elif format == "csv":
        header = ("image", "width", "height", "label", "xmin", "ymin", "xmax", "ymax", "score", "iscrowd")
        write_csv(out, header, _csv_rows(detection_set, rounded, out))
    elif format == "voc":
        _write_voc(detection_set, rounded, out, root)
    else:
        _write_yolo(detection_set if detection_set.sizes.all() else detection_set.upright(), out, root)
    return out


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes a new file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in (header, *rows):
        writer.writerow([escape_cell(cell) if isinstance(cell, str) else cell for cell in row])
    _write_new(Path(path), text.getvalue())


def write_json(path: StrPath, document: Any) -> None:
    """Writes a new file."""
    _write_new(Path(path), json.dumps(document))


def coco_document(detections: DetectionSet, scores: list[float] | None, out: Path, root: Path) -> dict[str, Any]:
    """File names are relative to ``root``, which ``info.image_root`` gives relative to the file ``out``."""
    document = detections.to_coco()
    document["info"]["image_root"] = relative_to_file(root, out)
    for record in document["images"]:
        if (image := Path(record["file_name"])).is_relative_to(root):
            record["file_name"] = image.relative_to(root).as_posix()
    for record, score in zip(document["annotations"], scores or (), strict=False):
        record["score"] = score
    return document


def relative_to_file(path: StrPath, file: Path) -> str:
    """How a file refers to a path, so that both can move together."""
    return Path(os.path.relpath(path, file.parent.resolve())).as_posix()


def _write_new(path: Path, text: str) -> None:
    try:
        content = text.encode()
    except UnicodeEncodeError as error:
        around = text[max(error.start - 30, 0) : error.end + 10]
        raise UserError(f"{path}: the name in {around!r} is not valid UTF-8; rename that file.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise UserError(f"{path} exists already and is never overwritten. Choose another name, or delete it.") from None


def _objects(
    detections: DetectionSet, scores: list[float] | None, index: int
) -> Iterator[tuple[str, list[float], float | None, int]]:
    """Class name, corners, score and crowd flag of each box of an image."""
    for row in range(len(detections.boxes))[detections.span(index)]:
        corners = [round(value, 2) for value in detections.boxes[row].tolist()]
        score = None if scores is None else scores[row]
        yield detections.classes[detections.labels[row]], corners, score, int(detections.crowd[row])


def _csv_rows(detections: DetectionSet, scores: list[float] | None, out: Path) -> Iterator[list[Any]]:
    for index, path in enumerate(detections.paths):
        image = [relative_to_file(path, out), *detections.sizes[index].tolist()]
        objects = _objects(detections, scores, index)
        rows = [[*image, name, *corners, score, crowd] for name, corners, score, crowd in objects]
        yield from rows or [image + [None] * 7]


def _write_voc(detections: DetectionSet, scores: list[float] | None, out: Path, root: Path) -> None:
    if unfit := [name for name in detections.classes if _NOT_IN_XML.search(name)]:
        raise UserError(f"XML cannot hold the class name {unfit[0]!r}. Use the coco format.")
    names = _link_images(detections.paths, root, out / "JPEGImages")
    for index, name in enumerate(names):
        annotation = ElementTree.Element("annotation")
        width, height = detections.sizes[index].tolist()
        _add_children(annotation, filename=name.name, size={"width": width, "height": height, "depth": 3})
        for class_name, corners, score, crowd in _objects(detections, scores, index):
            box = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
            _add_children(annotation, object={"name": class_name, "difficult": crowd, "score": score, "bndbox": box})
        ElementTree.indent(annotation)
        _write_new(out / "Annotations" / name.with_suffix(".xml"), ElementTree.tostring(annotation, "unicode") + "\n")
    _write_new(out / "ImageSets/Main/train.txt", "".join(f"{name.with_suffix('')}\n" for name in names))


def _add_children(parent: ElementTree.Element, /, **children: Any) -> None:
    for tag, value in children.items():
        if isinstance(value, dict):
            _add_children(ElementTree.SubElement(parent, tag), **value)
        elif value is not None:
            ElementTree.SubElement(parent, tag).text = str(value)


def _write_yolo(detections: DetectionSet, out: Path, root: Path) -> None:
    """Without scores: YOLO's trainers refuse a sixth column."""
    corners = detections.boxes / np.tile(detections.sizes[detections.owners], 2)
    fractions = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    for index, name in enumerate(_link_images(detections.paths, root, out / "images")):
        span = detections.span(index)
        rows = zip(detections.labels[span], fractions[span], strict=True)
        lines = (f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
        _write_new(out / "labels" / name.with_suffix(".txt"), "".join(lines))
    settings = {"train": "images", "names": dict(enumerate(detections.classes))}
    _write_new(out / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def _link_images(paths: Sequence[str], root: Path, folder: Path) -> list[PurePosixPath]:
    """Links each image into a folder, under a name whose stem no other has in any letter case."""
    names, taken = [], {"classes"}  # labels/classes.txt would be read as a list of names
    for path in map(Path, paths):
        parts = path.relative_to(root).parts if path.is_relative_to(root) else (path.name,)
        wanted = PurePosixPath(*map(_plain_name, parts))
        wanted = wanted if is_image_name(wanted.name) else wanted.with_name(f"{wanted.name}.jpg")
        numbered = (wanted.with_stem(f"{wanted.stem}_{number}") if number > 1 else wanted for number in count(1))
        name = next(name for name in numbered if str(name.with_suffix("")).casefold() not in taken)
        taken.add(str(name.with_suffix("")).casefold())
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (folder / name).symlink_to(path)
        except OSError:  # some file systems have no links
            with path.open("rb") as source, (folder / name).open("xb") as copy:
                shutil.copyfileobj(source, copy)
        names.append(name)
    return names


def _plain_name(part: str) -> str:
    """A name that fits on a line of a list and is not skipped as hidden."""
    part = "".join(character if character.isprintable() and character != "\\" else "_" for character in part)
    part = re.sub(r"^\s|\s(?=\.[^.]*$)", "_", part)
    return f"_{part}" if is_hidden(part) else part
