"""Writing boxes as labels that ``read_detection`` reads back."""

import codecs
import csv
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import yaml
from numpy.typing import ArrayLike

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.table import escape_cell
from mmconsistent.data.images import StrPath, is_hidden, is_image_name, readable_name
from mmconsistent.data.outputs import OUTPUT_MARK, folder_written_atomically, is_leftover, written_atomically
from mmconsistent.errors import UserError, suggest

FORMATS = ("coco", "yolo", "voc", "csv")
GENERATOR = "mmconsistent predict"  # in the ``info`` of a COCO file of predictions
_FILE_SUFFIXES = {"coco": ".json", "csv": ".csv"}
_LABEL_SUFFIXES = (".json", ".csv", ".xml", ".txt", ".yaml", ".yml")
_TREES = {"voc": ("JPEGImages", "ImageSets", "Annotations"), "yolo": ("images", "data.yaml", "labels")}  # labels last
_NOT_IN_UTF8 = re.compile("[\ud800-\udfff]")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_MAX_STEM_BYTES = 240  # file systems take 255

Part = tuple[DetectionSet, ArrayLike | None]  # some of the images, and their boxes' scores (M,)
_Rounded = tuple[DetectionSet, list[float] | None]


def refuse_existing(out: StrPath, format: str | None = None) -> None:
    """Raises unless ``out`` is free or an empty folder and, where a format is given, has a name that suits it."""
    path = Path(out)
    if os.path.lexists(path) and not (path.is_dir() and all(is_leftover(entry.name) for entry in path.iterdir())):
        raise UserError(f"{out} exists already and is never overwritten. Choose another name, or delete it.")
    if format is not None:
        refuse_unfit(out, format, (), ())


def refuse_unfit(out: StrPath, format: str, classes: Sequence[str], images: Sequence[str]) -> None:
    """Raises unless the format suits the name ``out``, and can hold the names of these classes and images."""
    if format not in FORMATS:
        raise UserError(f"There is no format '{format}'. {suggest(format, FORMATS)}")
    if (suffix := Path(out).suffix.lower()) in _LABEL_SUFFIXES and suffix != _FILE_SUFFIXES.get(format):
        wanted = f"a {_FILE_SUFFIXES[format]} file or a folder" if format in _FILE_SUFFIXES else "a folder"
        raise UserError(f"{out}: the {format} format is written to {wanted}.")
    unfit = {"voc": _NOT_IN_XML, "yolo": _NOT_IN_UTF8}.get(format)
    if unfit and (name := next(filter(unfit.search, classes), None)):
        raise UserError(f"The {format} format cannot hold the class name {name!r}. Use the coco format.")
    respelled = (readable for image in images if (readable := readable_name(image)) != image)
    if format == "csv" and (twin := next(filter(os.path.lexists, respelled), None)):
        raise UserError(
            f"Two files are named {twin}, in UTF-8 and in Latin-1. A CSV cannot tell them apart: rename one."
        )


def write_detections(
    detection_set: DetectionSet, scores: ArrayLike | None, out: StrPath, format: str, *, input_root: StrPath
) -> Path:
    """Writes the set, with ``scores`` (M,) where the format has room for them, and returns the file or folder.

    COCO and CSV go to the file ``out``, or to ``annotations.json`` or ``.csv`` in the folder ``out``. YOLO and VOC
    go to a folder, in their standard trees, with links to the images. Images keep their names below ``input_root``.
    With scores they are predictions, and are marked so that a search for labels passes them over.
    """
    refuse_existing(out)
    refuse_unfit(out, format, detection_set.classes, detection_set.paths)
    return write_in_parts(lambda: [(detection_set, scores)], out, format, input_root=input_root)


def write_in_parts(parts: Callable[[], Iterable[Part]], out: StrPath, format: str, *, input_root: StrPath) -> Path:
    """``write_detections`` with one part in memory at a time. There is at least one, and their image ids differ."""
    out, root = absolute(out), absolute(input_root)
    root = root.parent if root.is_file() else root
    if format in _TREES:
        with folder_written_atomically(out, last=_TREES[format][-1:]) as folder:
            (_write_voc if format == "voc" else _write_yolo)(_rounded(parts()), folder, root)
            if next(iter(parts()))[1] is not None:
                (folder / OUTPUT_MARK).touch()
        return out
    (out,) = label_paths(out, format)
    if format == "coco":
        with _new_file(out) as file:
            file.writelines(text.encode() for text in _coco_text(parts, out, root))
    else:
        header = ("image", "width", "height", "label", "xmin", "ymin", "xmax", "ymax", "score", "iscrowd")
        write_csv(out, header, (row for part in _rounded(parts()) for row in _csv_rows(*part, out)))
    return out


def label_paths(out: Path, format: str) -> list[Path]:
    """The files and folders that ``write_detections`` makes."""
    if format in _TREES:
        return [out / name for name in _TREES[format]]
    is_file = out.suffix.lower() == _FILE_SUFFIXES[format] and not out.is_dir()
    return [out if is_file else out / f"annotations{_FILE_SUFFIXES[format]}"]


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes a new UTF-8 file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with _new_file(Path(path)) as file:
        csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace")).writerows(
            [escape_cell(readable_name(cell)) if isinstance(cell, str) else cell for cell in row]
            for row in chain([header], rows)
        )


def write_json(path: StrPath, document: Any) -> None:
    """Writes a new file."""
    with _new_file(Path(path)) as file:
        file.write(json.dumps(document).encode())


def coco_document(detections: DetectionSet, scores: list[float] | None, out: Path, root: Path) -> dict[str, Any]:
    """File names are relative to ``root``, which ``info.image_root`` gives relative to the file ``out``."""
    document = detections.to_coco()
    if scores is not None:
        document["info"]["generator"] = GENERATOR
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


def fitting_stem(stem: str) -> str:
    """Cut so that a file system takes it with a number and a suffix."""
    return stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(path) as file:
        yield file
        refuse_existing(path)


def write_in_tree(path: Path, text: str) -> None:
    """The tree as a whole is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def xml_text(root: ElementTree.Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def _rounded(parts: Iterable[Part]) -> Iterator[_Rounded]:
    for detections, scores in parts:
        rounded = None if scores is None else np.asarray(scores, np.float64).round(5).tolist()
        if rounded is not None and len(rounded) != len(detections.boxes):
            raise ValueError(f"{len(rounded)} scores for {len(detections.boxes)} boxes")
        yield detections, rounded


def _coco_text(parts: Callable[[], Iterable[Part]], out: Path, root: Path) -> Iterator[str]:
    def documents() -> Iterator[dict[str, Any]]:
        return (coco_document(*part, out, root) for part in _rounded(parts()))

    first = next(documents())
    yield f'{{"info": {json.dumps(first["info"])}, "images": ['
    for number, record in enumerate(record for document in documents() for record in document["images"]):
        yield (", " if number else "") + json.dumps(record)
    yield '], "annotations": ['
    for number, record in enumerate(record for document in documents() for record in document["annotations"]):
        yield (", " if number else "") + json.dumps(record | {"id": number + 1})
    yield f'], "categories": {json.dumps(first["categories"])}}}'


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


def _write_voc(parts: Iterable[_Rounded], out: Path, root: Path) -> None:
    links, stems = _Links(root, out / "JPEGImages"), []
    for detections, scores in parts:
        for index, name in enumerate(map(links.add, detections.paths)):
            annotation = ElementTree.Element("annotation")
            width, height = detections.sizes[index].tolist()
            _add_children(annotation, filename=name.name, size={"width": width, "height": height, "depth": 3})
            for label, corners, score, crowd in _objects(detections, scores, index):
                box = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
                _add_children(annotation, object={"name": label, "difficult": crowd, "score": score, "bndbox": box})
            write_in_tree(out / "Annotations" / name.with_suffix(".xml"), xml_text(annotation))
            stems.append(f"{name.with_suffix('')}\n")
    write_in_tree(out / "ImageSets/Main/train.txt", "".join(stems))


def _add_children(parent: ElementTree.Element, /, **children: Any) -> None:
    for tag, value in children.items():
        if isinstance(value, dict):
            _add_children(ElementTree.SubElement(parent, tag), **value)
        elif value is not None:
            ElementTree.SubElement(parent, tag).text = str(value)


def _write_yolo(parts: Iterable[_Rounded], out: Path, root: Path) -> None:
    links = _Links(root, out / "images")
    for detections, _ in parts:
        write_yolo_labels(detections, map(links.add, detections.paths), out)
    write_yolo_settings(detections.classes, out)


def write_yolo_labels(detections: DetectionSet, names: Iterable[PurePosixPath], out: Path) -> None:
    """``names`` are the images' below ``out/images``. There are no scores: YOLO's trainers refuse a sixth column."""
    detections = detections if detections.sizes.all() else detections.upright()
    corners = detections.boxes / np.tile(detections.sizes[detections.owners], 2)
    fractions = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    for index, name in enumerate(names):
        span = detections.span(index)
        rows = zip(detections.labels[span], fractions[span], strict=True)
        lines = (f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
        write_in_tree(out / "labels" / name.with_suffix(".txt"), "".join(lines))


def write_yolo_settings(classes: Sequence[str], out: Path) -> None:
    settings = {"train": "images", "names": dict(enumerate(classes))}
    write_in_tree(out / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


class ImageNames:
    """Gives each image a name whose stem no other has in any letter case."""

    def __init__(self) -> None:
        self._taken = {"classes"}  # labels/classes.txt would be read as a list of names

    def take(self, *parts: str) -> PurePosixPath:
        wanted = PurePosixPath(*map(_plain_name, parts))
        wanted = wanted if is_image_name(wanted.name) else wanted.with_name(f"{wanted.name}.jpg")
        stem = fitting_stem(wanted.stem)
        numbered = (wanted.with_stem(f"{stem}_{number}" if number > 1 else stem) for number in count(1))
        name = next(name for name in numbered if str(name.with_suffix("")).casefold() not in self._taken)
        self._taken.add(str(name.with_suffix("")).casefold())
        return name


class _Links:
    """Links images into a folder."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.root, self.folder, self._names = root, folder, ImageNames()

    def add(self, image: str) -> PurePosixPath:
        path = Path(image)
        name = self._names.take(*path.relative_to(self.root).parts if path.is_relative_to(self.root) else [path.name])
        link = self.folder / name
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.symlink_to(path)
        except OSError:  # some file systems have no links
            with path.open("rb") as source, link.open("xb") as copy:
                shutil.copyfileobj(source, copy)
        return name


def _plain_name(part: str) -> str:
    """A name that fits on a line of a list and is not skipped as hidden."""
    part = "".join(letter if letter.isprintable() and letter != "\\" else "_" for letter in readable_name(part))
    part = re.sub(r"^\s|\s(?=\.[^.]*$)", "_", part)
    return f"_{part}" if is_hidden(part) else part
