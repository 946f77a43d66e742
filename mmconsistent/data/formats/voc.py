"""Pascal VOC XML.

Coordinates are taken as written. The VOC challenge counted pixels from 1, but today's tools count from 0, and a file
does not say which it does.
"""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from mmconsistent.data.formats.files import MAX_RECORD_BYTES, clean_name, coordinate, flag, read_xml
from mmconsistent.data.formats.records import Record, stated_size
from mmconsistent.data.formats.shapes import Box, around_turned, stated_rotation
from mmconsistent.data.formats.source import Findings

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse_voc(file: Path, findings: Findings) -> Record:
    annotation = read_xml(file, MAX_RECORD_BYTES)
    if annotation.tag != "annotation":
        raise ValueError(f"not Pascal VOC; its root is <{annotation.tag}>, not <annotation>")
    name, path = _text(annotation, "filename") or file.stem, _text(annotation, "path")
    size = stated_size(_text(annotation, "size/width"), _text(annotation, "size/height"))
    record = Record(file, path if path.endswith(f"/{name}") and path.startswith("/") else name, size)
    for number, item in enumerate(annotation.iter("object"), 1):
        try:
            if not (class_name := _text(item, "name")):
                raise ValueError("it has no <name>")
            record.add(clean_name(class_name), _box(item), flag(_text(item, "difficult")))
        except ValueError as error:
            findings.fault(file, error, f"object {number}")
    return record


def _box(item: Element) -> Box:
    if item.find("robndbox") is not None:  # roLabelImg
        x, y, w, h, angle = (coordinate(_text(item, f"robndbox/{tag}")) for tag in ("cx", "cy", "w", "h", "angle"))
        return around_turned((x - w / 2, y - h / 2, x + w / 2, y + h / 2), math.degrees(angle))
    corners = [_text(item, f"bndbox/{corner}") for corner in _CORNERS]
    if not all(corners) or len(item.findall("bndbox")) > 1:
        raise ValueError("it needs one <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>")
    # CVAT writes the box as it was before it was turned.
    attributes = {_text(entry, "name"): _text(entry, "value") for entry in item.iterfind("attributes/attribute")}
    return around_turned([coordinate(corner) for corner in corners], stated_rotation(attributes.get("rotation")))


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()
