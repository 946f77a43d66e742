"""LabelMe, and the tools that write its format: a JSON file per image, with shapes in pixels."""

import math
from pathlib import Path
from typing import Any

from mmconsistent.data.formats.files import MAX_DOCUMENT_BYTES, coordinate, objects_in, read_json
from mmconsistent.data.formats.records import NO_AREA, Record, class_name, stated_size
from mmconsistent.data.formats.shapes import Box, around_ellipse, around_points
from mmconsistent.data.formats.source import Findings

_WITHOUT_AREA = ("point", "points", "line", "linestrip", "line_strip")
_NO_CLASSES = ("__ignore__", "_background_")


def parse_labelme(file: Path, findings: Findings) -> Record:
    document = read_json(file, limit=MAX_DOCUMENT_BYTES)  # it may hold a copy of the image
    if not isinstance(document, dict) or "shapes" not in document:
        raise ValueError("not a LabelMe file; it has no 'shapes' list")
    size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
    record = Record(file, str(document.get("imagePath") or file.stem), size)
    if isinstance(flags := document.get("flags"), dict):
        record.tags = [class_name(name) for name, is_set in flags.items() if is_set and name not in _NO_CLASSES]
    for number, shape in enumerate(objects_in(document, "shapes"), 1):
        kind = shape.get("shape_type") or "polygon"
        try:
            if kind in _WITHOUT_AREA:
                findings.warn(file, NO_AREA)
            elif (name := class_name(shape.get("label"))) not in _NO_CLASSES:
                group = shape.get("group_id") if kind in ("polygon", "mask") else None
                record.add(name, _box(kind, shape.get("points")), group=None if group is None else str(group))
        except ValueError as error:
            findings.fault(file, error, f"shape {number}")
    return record


def _box(kind: str, points: Any) -> Box:
    box = around_points(points)
    if len(points) < 2 or (kind == "circle" and len(points) > 2):
        raise ValueError(f"a {kind} cannot have {len(points)} points")
    if kind != "circle":
        return box
    radius = math.hypot(box[2] - box[0], box[3] - box[1])  # the points are the centre and one on the rim
    return around_ellipse(coordinate(points[0][0]), coordinate(points[0][1]), radius, radius)
