"""CVAT's own XML, "for images" and "for video": one file for a task or a project."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from mmconsistent.data.formats.files import MAX_DOCUMENT_BYTES, clean_name, coordinate, flag, read_xml, split_named
from mmconsistent.data.formats.locate import locate_exported
from mmconsistent.data.formats.records import NO_AREA, Record, class_name, gather, stated_size
from mmconsistent.data.formats.shapes import Box, around_ellipse, around_points, around_turned
from mmconsistent.data.formats.source import Findings, Reading, Source, Sources, Task
from mmconsistent.errors import UserError

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def cvat_sources(path: Path) -> Sources:
    """A project's subsets are its splits. Tags are classes of whole images where nothing is drawn."""
    root = read_xml(path, MAX_DOCUMENT_BYTES)
    is_drawn = any(element.tag in _WITH_AREA for element in root.iter())
    task: Task = "classification" if not is_drawn and root.find("image/tag") is not None else "detection"
    splits = {_split(frame) for frame in _frames(root)}
    if not splits:
        raise UserError(f"{path}: it lists no images.")
    return {split: Source("cvat", path, split, task) for split in (splits if splits != {"train"} else [None])}


def read_cvat(source: Source, images: Path | None) -> Reading:
    root, findings, records = read_xml(source.path, MAX_DOCUMENT_BYTES), Findings(), []
    for frame in _frames(root):
        if source.split not in (None, _split(frame)):
            continue
        name = frame.get("name", "")
        try:
            size = stated_size(frame.get("width"), frame.get("height"))
            records.append(Record(source.path, "/".join(filter(None, [frame.get("subset"), name])), size))
            _add_shapes(records[-1], frame, findings)
        except ValueError as error:
            findings.fault(source.path, error, f"image '{name}'")
    is_drawn = source.task == "detection"
    types = ("any", "rectangle", *_WITH_AREA) if is_drawn else ("any", "tag")
    labels = [label for label in root.iterfind("meta/*/labels/label") if (label.findtext("type") or "any") in types]
    declared = filter(None, (clean_name(label.findtext("name") or "") for label in labels))
    used = sorted({name for record in records for name in (record.names if is_drawn else record.tags)})
    paths = locate_exported([record.image for record in records], images, source.path)
    return replace(gather(records, paths, findings, source.task, [*declared, *used]), lists_unopened=True)


def _split(frame: Element) -> str:
    return split_named(frame.get("subset", "")) or "train"


def _frames(root: Element) -> list[Element]:
    """The <image> elements. A video's tracks are cut up into such elements, one for each frame that has a shape."""
    frames: dict[tuple[str, str], Element] = {}
    tasks = {task.findtext("id"): task for task in root.iterfind("meta//task")}
    for track in root.iterfind("track"):
        task = tasks.get(track.get("task_id"), root)
        size = {side: task.findtext(f".//original_size/{side}") or "" for side in ("width", "height")}
        for shape in track:
            key = track.get("subset", ""), f"frame_{shape.get('frame', '').zfill(6)}"
            if "frame" in shape.attrib and shape.get("outside") != "1":
                frame = frames.setdefault(key, Element("image", {"subset": key[0], "name": key[1], **size}))
                frame.append(Element(shape.tag, {**shape.attrib, "label": track.get("label", "")}))
    return [*root.iterfind("image"), *(frames[key] for key in sorted(frames))]


def _add_shapes(record: Record, frame: Element, findings: Findings) -> None:
    for shape in frame:
        if shape.tag == "tag":
            record.tags.append(class_name(shape.get("label")))
        elif shape.tag not in _WITH_AREA:
            findings.warn(record.file, NO_AREA)
        elif not flag(shape.get("outside")):
            is_piece = shape.tag in ("polygon", "mask") and shape.get("group_id", "0") != "0"
            attributes = {entry.get("name"): entry.text for entry in shape.iterfind("attribute")}
            is_crowd = any(flag(attributes.get(name)) for name in ("is_crowd", "iscrowd", "difficult"))
            record.add(
                class_name(shape.get("label")), _box(shape), is_crowd, shape.get("group_id") if is_piece else None
            )


def _box(shape: Element) -> Box:
    def numbers(*names: str) -> list[float]:
        if absent := [name for name in names if name not in shape.attrib]:
            raise ValueError(f"a <{shape.tag}> has no '{absent[0]}'")
        return [coordinate(shape.get(name)) for name in names]

    degrees = coordinate(shape.get("rotation") or 0)
    if shape.tag == "box":
        return around_turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    return around_points([point.split(",") for point in shape.get("points", "").split(";")])
