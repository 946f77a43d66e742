"""Pascal VOC XML.

Coordinates are taken as written. The VOC challenge counted pixels from 1, but today's tools count from 0, and a file
does not say which it does.
"""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import (
    MAX_RECORD_BYTES,
    children,
    clean_name,
    coordinate,
    flag,
    read_bytes,
    read_lines,
    split_named,
    subfolder,
)
from mmconsistent.data.formats.locate import ImageFinder, locate_images, usual_folders
from mmconsistent.data.formats.rows import BoxRows
from mmconsistent.data.images import walk_files
from mmconsistent.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def xml_files(folder: Path) -> list[Path]:
    return [Path(path) for path in sorted(walk_files(folder)) if path.lower().endswith(".xml")]


def looks_like_voc(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotation" in file.read(4096).lower()


def image_sets(tree: Path) -> dict[str, Path]:
    """The list file of each split. ``trainval.txt`` is the training part only where there is no ``train.txt``."""
    folder = subfolder(tree, "imagesets")
    files = children(subfolder(folder, "main") or folder, ".txt") if folder else []
    return {split: file for file in reversed(files) if (split := split_named(file.stem)) and read_lines(file)}


def read_voc(path: Path, images: Path | None = None) -> DetectionSet:
    """Reads one XML file, all those below a folder, or those that a list under ``ImageSets`` names."""
    rows = BoxRows()
    if path.is_dir():
        folder, files = path, xml_files(path)
    elif path.suffix.lower() == ".xml":
        folder, files = path.parent, [path]
    else:
        folder, files = _listed_files(path, rows)
    folders = [images] if images else _image_folders(folder)
    finder = ImageFinder()
    names: list[str] = []
    sizes = []
    for file in files:
        try:
            annotation = _parse(file)
            size = _size(annotation)
        except ValueError as error:
            rows.fault(file, error)
            continue
        for number, item in enumerate(annotation.iter("object"), 1):
            try:
                rows.add(len(names), *_object(item))
            except ValueError as error:
                rows.fault(file, error, f"object {number}")
        names.append(_image_name(annotation, file.relative_to(folder), folders, finder))
        sizes.append(size)
    return rows.finish(locate_images(names, images, folders), sizes)


def _listed_files(image_set: Path, rows: BoxRows) -> tuple[Path, list[Path]]:
    tree = next(parent.parent for parent in image_set.parents if parent.name.lower() == "imagesets")
    folder = subfolder(tree, "annotations")
    if folder is None:
        raise UserError(f"{tree}: there is no Annotations folder beside ImageSets.")
    by_id = {file.relative_to(folder).with_suffix("").as_posix(): file for file in xml_files(folder)}
    files = []
    for line in read_lines(image_set):
        name = line.replace("\\", "/")
        # An entry may be an image's name or path, and the lists of single classes add a column.
        spellings = (name, name.rpartition(".")[0], Path(name).stem, name.split()[0])
        if file := next((by_id[spelling] for spelling in spellings if spelling in by_id), None):
            files.append(file)
        else:
            rows.fault(image_set, ValueError(f"it lists '{line}', which has no XML file in {folder}"))
    return folder, list(dict.fromkeys(files))


def _image_folders(folder: Path) -> list[Path]:
    split = split_named(folder.name)
    if split:  # annotations/train goes with images/train
        return [folder, *usual_folders(folder.parent / "labels.xml", split)]
    beside = subfolder(folder.parent, "jpegimages", "images")
    usual = usual_folders(folder / "labels.xml")
    if beside is None:
        return usual
    return [beside, *usual] if folder.name.lower() == "annotations" else [*usual, beside]


def _parse(file: Path) -> Element:
    content = read_bytes(file, MAX_RECORD_BYTES)
    try:
        root = fromstring(content)
    except DefusedXmlException:
        raise ValueError("XML entity declarations are refused; remove the <!DOCTYPE> part") from None
    except (ParseError, LookupError, ValueError) as error:
        raise ValueError(f"not valid XML in UTF-8 or a declared encoding ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag == "annotations":
        raise ValueError("this is CVAT's own XML. In CVAT, export the task as 'COCO 1.0' or 'PASCAL VOC 1.1'")
    if root.tag != "annotation":
        raise ValueError(f"not Pascal VOC; its root is <{root.tag}>, not <annotation>")
    return root


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _size(annotation: Element) -> tuple[int, int]:
    width, height = (round(coordinate(_text(annotation, f"size/{side}") or 0)) for side in ("width", "height"))
    return (width, height) if min(width, height) > 0 else (0, 0)


def _object(item: Element) -> tuple[str, list[float], bool]:
    if not (name := _text(item, "name")):
        raise ValueError("it has no <name>")
    corners = [_text(item, f"bndbox/{corner}") for corner in _CORNERS]
    if not all(corners) or len(item.findall("bndbox")) > 1:
        raise ValueError("it needs one <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>")
    return clean_name(name), [coordinate(corner) for corner in corners], flag(_text(item, "difficult"))


def _image_name(annotation: Element, file: Path, folders: Sequence[Path], finder: ImageFinder) -> str:
    """The XML file's own name comes first: renaming a pair of files leaves a stale <filename> inside."""
    own = file.with_suffix("").as_posix()
    stated = _text(annotation, "filename") or file.stem
    if file.parent.name:
        stated = posixpath.join(file.parent.as_posix(), posixpath.basename(stated.replace("\\", "/")))
    if stated.rpartition(".")[0] == own and any(finder.find(folder, stated) for folder in folders):
        return stated  # it tells a.jpg from a.png
    candidates = filter(None, (own, stated, _text(annotation, "path")))
    return next((name for name in candidates if any(finder.find(folder, name) for folder in folders)), stated)
