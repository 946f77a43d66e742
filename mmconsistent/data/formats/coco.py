"""COCO JSON, as the data set and as labelling tools write it."""

import re
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet, box_areas
from mmconsistent.data.formats.files import clean_name, coordinate, flag, objects_in, read_json
from mmconsistent.data.formats.locate import images_beside, locate_images, usual_folders
from mmconsistent.data.formats.records import stated_size
from mmconsistent.data.formats.shapes import around_turned, in_fractions, stated_rotation, to_pixels
from mmconsistent.data.formats.source import Findings, Reading
from mmconsistent.errors import UserError

Record = dict[str, Any]
Id = int | str

_PLACEHOLDER_NAMES = ("background", "ignore")
_AMBIGUOUS = -1  # the position of an id that several images claim


def read_coco(path: Path, images: Path | None = None) -> Reading:
    """The set's images are those of the file, in order."""
    document = read_json(path, _without_mask)
    if not isinstance(document, dict) or "images" not in document:
        raise UserError(f"{path}: not a COCO data set; it has no 'images' list. Export the labels as COCO JSON.")
    image_records, annotations, categories = (
        _records(document, key, path) for key in ("images", "annotations", "categories")
    )
    names = [_file_name(record, path) for record in image_records]
    image_ids = [as_id(record.get("id", name)) for record, name in zip(image_records, names, strict=True)]
    position_of: dict[Id, int] = {}
    for position, image_id in enumerate(image_ids):
        first = position_of.setdefault(image_id, position)
        if first != position and (first == _AMBIGUOUS or names[first] != names[position]):
            position_of[image_id] = _AMBIGUOUS
    class_of = _classes_by_id(categories, {as_id(record.get("category_id")) for record in annotations}, path)
    classes = list(dict.fromkeys(class_of.values()))
    label_of = {category_id: classes.index(name) for category_id, name in class_of.items()}

    rows, findings = array("d"), Findings()
    for number, record in enumerate(annotations, 1):
        try:
            rows.extend(_row(record, position_of, label_of))
        except ValueError as error:
            findings.fault(path, error, f"annotation {number} (id {record.get('id')})")
    table = np.array(rows, np.float64).reshape(-1, 9)
    owners, boxes = table[:, 0].astype(np.int64), np.hstack([table[:, 5:7], table[:, 5:7] + table[:, 7:]])
    paths = locate_images(names, images, _stated_folder(document, path) + usual_folders(path))
    stated = np.array([_size(record, path) for record in image_records], np.int64).reshape(-1, 2)
    are_fractions = in_fractions(boxes, owners)
    if _seem_centred(table[are_fractions, 5:]):
        findings.fault(path, "its boxes are in fractions and seem to give centres; write [left, top, width, height]")
    boxes, sizes = to_pixels(boxes, owners, are_fractions, paths, stated)
    for row in np.flatnonzero(table[:, 4]):
        boxes[row] = around_turned(boxes[row].tolist(), table[row, 4])
    first_id_of = {name: category_id for category_id, name in reversed(class_of.items())}
    result = DetectionSet.build(
        classes=classes,
        category_ids=_usable_ids([first_id_of[name] for name in classes]),
        paths=paths,
        image_ids=_usable_ids(image_ids),
        sizes=sizes,
        owners=owners,
        labels=table[:, 1],
        crowd=table[:, 2],
        areas=_plausible_areas(table[:, 3], boxes),
        boxes=boxes,
    )
    # Our own files hold a chosen part of their folder.
    neighbours = [] if _stated_folder(document, path) else images_beside(result.paths)
    is_cvats = any(
        isinstance(own := record.get("attributes"), dict) and "occluded" in own for record in annotations[:1]
    )
    states_sizes = np.array_equal(sizes, stated)
    return Reading(result, findings, [path], neighbours=neighbours, lists_unopened=is_cvats, states_sizes=states_sizes)


def as_id(value: Any) -> Id:
    """One spelling for 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    text = str(value).strip()
    return int(match[1]) if (match := re.fullmatch(r"(-?\d{1,30})(\.0*)?", text)) else text


def _without_mask(record: Record) -> Record:
    if record.get("bbox") and record.get("segmentation"):
        record["segmentation"] = True  # masks are most of a file; dropping them while parsing saves gigabytes
    return record


def _records(document: Record, key: str, path: Path) -> list[Record]:
    if key not in document and (misspelt := [other for other in document if other.strip().lower() in (key, key[:-1])]):
        raise UserError(f"{path}: COCO spells the key '{misspelt[0]}' as '{key}'.")
    try:
        return objects_in(document, key)
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None


def _file_name(record: Record, path: Path) -> str:
    name = record.get("file_name") or "/".join(str(record.get("coco_url") or "").split("/")[-2:])  # LVIS has only URLs
    if not name:
        raise UserError(f"{path}: the image with id {record.get('id')} has no 'file_name'.")
    return str(name)


def _size(record: Record, path: Path) -> tuple[int, int]:
    try:
        return stated_size(record.get("width"), record.get("height"))
    except ValueError as error:
        raise UserError(f"{path}: the size of the image with id {record.get('id')}: {error}.") from None


def _classes_by_id(categories: list[Record], used_ids: set[Id], path: Path) -> dict[Id, str]:
    """Class names by category id, without unused placeholders. Categories of one name become one class."""
    parents = Counter(str(record.get("supercategory")) for record in categories)
    class_of: dict[Id, str] = {}
    for record in categories:
        if record.get("id") is None or record.get("name") in (None, ""):
            raise UserError(f"{path}: every category needs an 'id' and a 'name', unlike {record!r:.100}.")
        category_id, name = as_id(record["id"]), clean_name(str(record["name"]))
        # Roboflow's category 0 is the parent of all the others.
        is_root = category_id == 0 and record.get("supercategory") == "none" and parents[name] > 0
        if category_id not in used_ids and (is_root or name.strip("_").lower() in _PLACEHOLDER_NAMES):
            continue
        if class_of.setdefault(category_id, name) != name:
            raise UserError(f"{path}: category id {category_id} is both '{class_of[category_id]}' and '{name}'.")
    return class_of


def _row(record: Record, position_of: dict[Id, int], label_of: dict[Id, int]) -> tuple[float, ...]:
    """Image position, label, crowd, stated area, rotation, x, y, width, height."""
    image_id, category_id = as_id(record.get("image_id")), as_id(record.get("category_id"))
    if image_id not in position_of:
        raise ValueError(f"its image_id {image_id} is not in 'images'")
    if position_of[image_id] == _AMBIGUOUS:
        raise ValueError(f"several images have its image_id {image_id}; give each image its own id")
    if category_id not in label_of:
        raise ValueError(f"its category_id {category_id} is not in 'categories'")
    box = record.get("bbox") or _box_around(record.get("segmentation"))
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError("its 'bbox' must be [x, y, width, height]")
    try:
        area = coordinate(record.get("area"))
    except ValueError:
        area = 0
    is_crowd = flag(record.get("iscrowd")) or flag(record.get("ignore"))  # converters write VOC's difficult as ignore
    # CVAT writes a rectangle as it was before it was turned. The box of a mask is final.
    attributes = record.get("attributes") if not record.get("segmentation") else None
    rotation = stated_rotation(attributes.get("rotation")) if isinstance(attributes, dict) else 0
    return position_of[image_id], label_of[category_id], is_crowd, area, rotation, *map(coordinate, box)


def _seem_centred(fractions: np.ndarray) -> bool:
    """Whether x, y, width, height (M, 4) leave the image from the top left, but fit it as YOLO's centres."""
    points, sides = fractions[:, :2], fractions[:, 2:]
    return bool((points + sides > 1.02).any() and (np.abs(points - 0.5) + sides / 2 < 0.51).all())


def _box_around(polygons: Any) -> list[float] | None:
    if not polygons or not isinstance(polygons, list) or not all(isinstance(part, list) and part for part in polygons):
        return None
    points = np.array([coordinate(value) for polygon in polygons for value in polygon]).reshape(-1, 2)
    return [*points.min(axis=0), *np.ptp(points, axis=0)]


def _plausible_areas(stated: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """A mask's area lies within its box, give or take a pixel all round. Up to 1, it is a stand-in or a fraction."""
    is_plausible = (stated > 1) & (stated <= box_areas(boxes + np.array([-1, -1, 1, 1])))
    return np.where(is_plausible, stated, box_areas(boxes))


def _usable_ids(ids: list[Id]) -> list[int]:
    """The ids themselves when they are distinct 64-bit integers, else 1, 2, 3, ..."""
    integers = [value for value in ids if isinstance(value, int) and abs(value) < 2**63]
    return integers if len(set(integers)) == len(ids) else list(range(1, len(ids) + 1))


def _stated_folder(document: Record, path: Path) -> list[Path]:
    """The image folder that our own files record, relative to themselves."""
    info = document.get("info")
    folder = info.get("image_root") if isinstance(info, dict) else None
    return [path.parent.resolve() / folder] if isinstance(folder, str) else []
