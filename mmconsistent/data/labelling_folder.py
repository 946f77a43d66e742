"""A folder of images with a model's suggestions, in the forms that labelling tools import."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.source import Task
from mmconsistent.data.formats.unchecked import EDITABLE, IMAGES, RECORDS
from mmconsistent.data.images import deep_extent, image_size, read_image
from mmconsistent.data.outputs import make_output_folder
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.writers import (
    ImageNames,
    write_csv,
    write_detections,
    write_in_tree,
    write_yolo_labels,
    write_yolo_settings,
    xml_text,
)

_SHOWN_BY_BROWSERS = {".jpg": b"\xff\xd8", ".jpeg": b"\xff\xd8", ".png": b"\x89PNG"}  # with how such a file begins


class Suggestion(NamedTuple):
    """What a model sees in an image: its objects, or its one class."""

    source: str
    names: Sequence[str]
    scores: np.ndarray  # (K,)
    boxes: np.ndarray | None  # (K, 4) x1, y1, x2, y2 in the upright image's pixels; None for a class
    uncertainty: float


class _Copy(NamedTuple):
    name: PurePosixPath
    size: tuple[int, int]
    suggestion: Suggestion


def write_labelling_folder(
    folder: Path, name: str, suggestions: Sequence[Suggestion], classes: Sequence[str], pixel_range: PixelRange = None
) -> None:
    """Fills an empty folder, which will be called ``name``. The suggestions are in the order in which to label them."""
    folder = folder.resolve()
    task: Task = "classification" if suggestions[0].boxes is None else "detection"
    make_output_folder(folder)
    copies = list(_copy_images(suggestions, folder / IMAGES, pixel_range))
    if task == "detection":
        _write_boxes(copies, classes, folder)
    else:
        rows = [
            (f"{IMAGES}/{copy.name}", copy.suggestion.names[0], _rounded(copy.suggestion.scores[0])) for copy in copies
        ]
        write_csv(folder / RECORDS[task], ("image", "label", "score"), rows)
        write_csv(folder / EDITABLE[task], ("image", "label"), (row[:2] for row in rows))
    ranking = ((f"{IMAGES}/{copy.name}", _rounded(copy.suggestion.uncertainty)) for copy in copies)
    write_csv(folder / "label_next.csv", ("image", "uncertainty"), ranking)

    tools = {
        "label-studio/tasks.json": json.dumps([_label_studio_task(copy, name) for copy in copies], indent=1),
        "label-studio/interface.xml": xml_text(_label_studio_interface(classes, task)),
        "cvat/annotations.xml": xml_text(_cvat_annotations(copies)),
        "cvat/labels.json": json.dumps([{"name": name, "attributes": []} for name in classes], indent=1),
    }
    for file, text in tools.items():
        make_output_folder((folder / file).parent)  # so that a search for labels passes them over
        write_in_tree(folder / file, text)


def _copy_images(suggestions: Sequence[Suggestion], folder: Path, pixel_range: PixelRange) -> Iterator[_Copy]:
    """A file that a browser cannot show is saved as the model saw it."""
    folder.mkdir()
    names = ImageNames()
    for suggestion in suggestions:
        path = Path(suggestion.source)
        with path.open("rb") as file:
            is_shown = file.read(4).startswith(_SHOWN_BY_BROWSERS.get(path.suffix.lower(), ()))
        if is_shown and deep_extent(path) is None:
            shutil.copyfile(path, folder / (name := names.take(path.name)))
        else:
            picture = Image.fromarray(read_image(path, pixel_range=pixel_range))
            picture.save(folder / (name := names.take(f"{path.stem}.png")), compress_level=1)
        yield _Copy(name, image_size(folder / name), suggestion)


def _write_boxes(copies: Sequence[_Copy], classes: Sequence[str], folder: Path) -> None:
    suggestions = [copy.suggestion for copy in copies]
    detections = DetectionSet.build(
        classes=classes,
        paths=[folder / IMAGES / copy.name for copy in copies],
        sizes=[copy.size for copy in copies],
        owners=np.repeat(np.arange(len(copies)), [len(one.names) for one in suggestions]),
        boxes=np.concatenate([one.boxes for one in suggestions if one.boxes is not None]),
        labels=[classes.index(name) for one in suggestions for name in one.names],
    )
    scores = np.concatenate([one.scores for one in suggestions])
    write_detections(detections, scores, folder / RECORDS["detection"], "coco", input_root=folder / IMAGES)
    write_yolo_labels(detections, (copy.name for copy in copies), folder)
    write_yolo_settings(classes, folder)
    write_in_tree(folder / "labels/classes.txt", "".join(f"{name}\n" for name in classes))  # for LabelImg


def _label_studio_task(copy: _Copy, folder_name: str) -> dict[str, Any]:
    """The image is served from a document root that holds the folder. Boxes are in percent of the image."""
    (width, height), (_, names, scores, boxes, uncertainty) = copy.size, copy.suggestion
    results: list[dict[str, Any]] = [{"type": "choices", "value": {"choices": names[:1]}}] if boxes is None else []
    for number, corners in enumerate(() if boxes is None else 100 * boxes / [width, height, width, height]):
        sides = map(_rounded, (*corners[:2], *(corners[2:] - corners[:2])))
        box = dict(zip(("x", "y", "width", "height"), sides, strict=True))
        results.append(
            {"id": f"box{number}", "type": "rectanglelabels", "original_width": width, "original_height": height}
            | {"value": box | {"rotation": 0, "rectanglelabels": [names[number]]}, "score": _rounded(scores[number])}
        )
    results = [{"from_name": "choice" if boxes is None else "label", "to_name": "image", **one} for one in results]
    address = quote(f"{folder_name}/{IMAGES}/{copy.name}", errors="surrogateescape")
    return {
        "data": {"image": f"/data/local-files/?d={address}"},
        "predictions": [{"model_version": "mmconsistent", "score": _rounded(1 - uncertainty), "result": results}],
    }


def _label_studio_interface(classes: Sequence[str], task: Task) -> Element:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    tag, name, option = (
        ("RectangleLabels", "label", "Label") if task == "detection" else ("Choices", "choice", "Choice")
    )
    control = SubElement(view, tag, name=name, toName="image")
    for name in classes:
        shown = name.replace("$", "$\N{ZERO WIDTH SPACE}")  # or it would begin a variable; annotations hold the alias
        SubElement(control, option, {"value": shown} | ({} if shown == name else {"alias": name}))
    return view


def _cvat_annotations(copies: Sequence[_Copy]) -> Element:
    """CVAT for images 1.1. A task's frames are sorted by name."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    for number, copy in enumerate(sorted(copies, key=lambda copy: str(copy.name))):
        (width, height), (_, names, _, boxes, _) = map(str, copy.size), copy.suggestion
        image = SubElement(root, "image", id=str(number), name=str(copy.name), width=width, height=height)
        if boxes is None:
            SubElement(image, "tag", label=names[0], source="auto")
        for name, box in zip(names, () if boxes is None else boxes, strict=False):
            corners = {side: f"{value:.2f}" for side, value in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)}
            SubElement(image, "box", corners, label=name, source="auto", occluded="0", z_order="0")
    return root


def _rounded(value: float) -> float:
    return round(float(value), 4)
