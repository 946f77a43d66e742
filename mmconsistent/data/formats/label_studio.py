"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with regions in percent of the image."""

from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from mmconsistent.data.formats.files import coordinate, objects_in, read_json
from mmconsistent.data.formats.locate import locate_exported
from mmconsistent.data.formats.records import NO_AREA, Record, class_name, gather, stated_size
from mmconsistent.data.formats.shapes import Box, around_ellipse, around_points, around_turned
from mmconsistent.data.formats.source import Findings, Reading, Source, Sources
from mmconsistent.data.images import is_image_name
from mmconsistent.errors import UserError

Object = dict[str, Any]

_NAME_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_ONLY_CLASS = "object"  # for a project whose rectangles have no labels


def label_studio_sources(path: Path) -> Sources:
    """Nothing where no task is annotated. Choices are classes of whole images where nothing is drawn."""
    findings = Findings()
    records = [record for record in _records(path, findings) if record.is_labelled]
    if not records and not findings.problems:
        return {}
    has_classes = any(record.tags for record in records) and not any(record.boxes for record in records)
    return {None: Source("label studio", path, task="classification" if has_classes else "detection")}


def read_label_studio(source: Source, images: Path | None) -> Reading:
    records = _records(source.path, findings := Findings())
    paths = locate_exported([record.image for record in records], images, source.path)
    return gather(records, paths, findings, source.task)


def _records(path: Path, findings: Findings) -> list[Record]:
    tasks = read_json(path)
    if not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        raise UserError(f"{path}: not a Label Studio export, which is a list of tasks. Export the project as JSON.")
    annotations_of: dict[str, list[Object]] = {}  # by image: one that was imported twice has two tasks
    for number, task in enumerate(tasks, 1):
        try:
            is_full = isinstance(task.get("data"), dict)
            annotations = _annotations(task) if is_full else _minimal_annotations(task)
            annotations_of.setdefault(_image_name(task["data"] if is_full else task), []).extend(annotations)
        except ValueError as error:
            findings.fault(path, error, f"task {task.get('id', number)}")
    records = []
    for image, annotations in annotations_of.items():
        records.append(record := Record(path, image, is_labelled=bool(annotations)))
        if len(annotations) > 1 and not any(annotation.get("ground_truth") for annotation in annotations):
            findings.warn(path, "some images have several annotations and none is the ground truth; the latest is read")
        try:
            if annotations:
                _add_regions(record, max(reversed(annotations), key=_precedence), findings)
        except ValueError as error:
            findings.fault(path, error, f"image '{image}'")
    if len(names := {name for record in records for name in record.names}) > 1 and "" in names:
        unnamed = next(record.image for record in records if "" in record.names)
        findings.fault(path, "a region has no label; give it one", f"image '{unnamed}'")
    for record in records:
        record.names = [name or _ONLY_CLASS for name in record.names]
    return records


def _annotations(task: Object) -> list[Object]:
    """Those that were submitted. A skipped task has a cancelled one; drafts and predictions have other keys."""
    annotations = objects_in(task, "annotations") or objects_in(task, "completions")
    return [entry for entry in annotations if not entry.get("was_cancelled") and not entry.get("skipped")]


def _minimal_annotations(task: Object) -> list[Object]:
    """JSON-MIN has an entry per annotation, with each control's regions under the control's name."""
    lists = [value for value in task.values() if isinstance(value, list)]
    results = [{"value": region, **region} for regions in lists for region in regions if isinstance(region, dict)]
    if (choice := task.get("choice")) is not None:
        results.append({"value": choice if isinstance(choice, dict) else {"choices": [choice]}})
    is_annotated = results or task.get("annotation_id") not in (None, "")
    return [{**task, "result": results}] if is_annotated and not task.get("was_cancelled") else []


def _precedence(annotation: Object) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _image_name(data: Object) -> str:
    """The path in a task's address: an upload, a file in local storage (``?d=``) or in a bucket, or a plain name."""
    names = {}
    for key, value in data.items():
        if isinstance(value, str) and (value.startswith("/data/") or "://" in value):
            address = urlsplit(value)
            names[key] = parse_qs(address.query).get("d", [unquote(address.path)])[0].lstrip("/")
        elif isinstance(value, str):
            names[key] = value
    if not (name := names.get("image") or next(filter(is_image_name, names.values()), "")):
        raise ValueError("it names no image")
    return name


def _add_regions(record: Record, annotation: Object, findings: Findings) -> None:
    regions: dict[str | int, Object] = {}  # a shape and its label may be two results with one id
    for number, result in enumerate(objects_in(annotation, "result")):
        if isinstance(value := result.get("value"), dict):  # relations have none
            regions.setdefault(str(result["id"]) if result.get("id") else number, {}).update(value)
            size = stated_size(result.get("original_width"), result.get("original_height"))
            record.size = size if all(size) else record.size
    record.are_fractions = not all(record.size)
    for region in regions.values():
        if "rle" in region:
            raise ValueError("brush masks cannot be read; draw rectangles or polygons")
        if "points" in region or "radiusX" in region or "height" in region:
            names = next((_as_list(region[key]) for key in _NAME_KEYS if region.get(key)), [])
            if len(names) > 1:
                raise ValueError(f"a region has several labels ({', '.join(map(str, names))}); keep one")
            record.add(class_name(names[0]) if names else "", _box(region, record.size))
        elif "x" in region:
            findings.warn(record.file, NO_AREA)
        else:
            record.tags += map(class_name, _as_list(region.get("choices") or []))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _box(region: Object, size: tuple[int, int]) -> Box:
    """In pixels, or in fractions where the size is unknown. Turning the view (``image_rotation``) moves no region."""
    degrees = coordinate(region.get("rotation") or 0)
    if degrees and not all(size):
        raise ValueError("a turned region needs 'original_width' and 'original_height'")
    scale_x, scale_y = (max(side, 1) / 100 for side in size)
    if "points" in region:
        x1, y1, x2, y2 = around_points(region["points"])
        return x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
    keys = ("radiusX", "radiusY") if "radiusX" in region else ("width", "height")
    x, width = (coordinate(region.get(key)) * scale_x for key in ("x", keys[0]))
    y, height = (coordinate(region.get(key)) * scale_y for key in ("y", keys[1]))
    if "radiusX" in region:
        return around_ellipse(x, y, width, height, degrees)
    return around_turned((x, y, x + width, y + height), degrees, pivot=(x, y))
