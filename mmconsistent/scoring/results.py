"""Detections as a COCO results file, in the terms of the labels that they were scored against."""

from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.files import clean_name, read_json
from mmconsistent.data.formats.reading import read_source
from mmconsistent.data.formats.source import Source
from mmconsistent.data.frames import boxes_to_upright
from mmconsistent.data.images import read_header
from mmconsistent.data.writers import write_json
from mmconsistent.engine.evaluation import labels_beside

_PROBES = np.array([[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]], np.float64)  # three points, as boxes


def write_results(
    truth: DetectionSet, detections: np.ndarray, out: Path, source: Source | None, images: Path | None = None
) -> dict[str, str]:
    """Writes ``out``, and returns its name and that of the COCO labels that go with it.

    Those are ``source``, if it is a COCO file of just these images and boxes. Other labels are written beside ``out``.
    """
    if source and (as_written := _as_written(source, images, truth)):
        labels_file, (labelled, document) = source.path, as_written
        detections = _in_frames_of(labelled, detections)
        image_ids = [record["id"] for record in document["images"]]
        category_ids = _own_category_ids(truth, document)
    else:
        labels_file, document = labels_beside(out), truth.to_coco()
        document["info"]["generator"] = "mmconsistent predict"  # so that it is never taken for the user's labels
        for category in document["categories"]:
            category["supercategory"] = category["name"]  # MMDetection's error analysis needs one
        image_ids, category_ids = ([record["id"] for record in document[key]] for key in ("images", "categories"))
        write_json(labels_file, document)
    results = [
        {
            "image_id": image_ids[int(image)],
            "category_id": category_ids[int(label)],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for image, x1, y1, x2, y2, score, label in detections.tolist()
        if category_ids[int(label)] is not None
    ]
    write_json(out, results)
    return {"results": str(out), "results_labels": str(labels_file)}


def _as_written(source: Source, images: Path | None, truth: DetectionSet) -> tuple[DetectionSet, dict[str, Any]] | None:
    """The set in the labels' own frames, and its document. None if COCO's tools would read other boxes there."""
    if source.kind != "coco":
        return None
    labelled, document = read_source(source, images).labelled, read_json(source.path)
    assert isinstance(labelled, DetectionSet)
    stated_widths = sorted(float((record.get("bbox") or [0] * 4)[2]) for record in document["annotations"])
    is_plain = np.allclose(stated_widths, np.sort(labelled.boxes[:, 2] - labelled.boxes[:, 0]), atol=0.01)
    has_ids = len({record.get("id") for record in document["images"]} - {None}) == len(truth)
    return (labelled, document) if is_plain and has_ids and list(labelled.paths) == list(truth.paths) else None


def _own_category_ids(truth: DetectionSet, document: dict[str, Any]) -> list[Any]:
    """None for a class that the file lacks. Of categories with one name, the first that is used stands for all."""
    used = {as_id(record["category_id"]) for record in document["annotations"]}
    records = sorted(document["categories"], key=lambda record: as_id(record["id"]) not in used)
    ids = {clean_name(str(record["name"])): record["id"] for record in reversed(records)}
    return [ids.get(name) for name in truth.classes]


def _in_frames_of(labelled: DetectionSet, detections: np.ndarray) -> np.ndarray:
    """Labels may have been drawn on a resized copy, or before the EXIF rotation. This undoes ``upright``."""
    detections = detections.copy()
    starts = np.searchsorted(detections[:, 0], np.arange(len(labelled) + 1))
    for index in np.flatnonzero(np.diff(labelled.offsets)).tolist():
        boxes, (width, height) = labelled.boxes[labelled.span(index)], labelled.sizes[index].tolist()
        moved, _ = boxes_to_upright(np.vstack([boxes, _PROBES]), (width, height), read_header(labelled.paths[index]))
        origin, axes = moved[-3, :2], moved[-2:, :2] - moved[-3, :2]
        own = detections[starts[index] : starts[index + 1], 1:5]
        own[:] = np.sort((own.reshape(-1, 2, 2) - origin) @ np.linalg.inv(axes), axis=1).reshape(-1, 4)
    return detections
