"""Detections as a COCO results file, in the terms of the labels that they were scored against."""

from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_source
from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.files import clean_name, read_json
from mmconsistent.data.formats.layout import Source
from mmconsistent.data.frames import boxes_to_upright
from mmconsistent.data.images import StrPath, read_header
from mmconsistent.data.writers import write_json
from mmconsistent.engine.scoring import labels_beside

_PROBES = np.array([[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]], np.float64)  # three points, as boxes


def write_results(
    truth: DetectionSet, detections: np.ndarray, out: Path, source: Source | None, images: StrPath | None = None
) -> dict[str, str]:
    """Writes ``out``, and returns its name and that of the COCO labels that go with it.

    Those are ``source``, if it is a COCO file of just these images. Any other labels are written beside ``out``.
    """
    labelled = read_source(source, images, validation=True) if source and source.kind == "coco" else None
    if source and isinstance(labelled, DetectionSet) and list(labelled.paths) == list(truth.paths):
        labels_file, document = source.path, read_json(source.path)
        detections = _in_frames_of(labelled, detections)
        image_ids = _own_ids(labelled.image_ids.tolist(), document["images"])
        category_ids = _own_category_ids(truth, labelled, document["categories"])
    else:
        labels_file, document = labels_beside(out), truth.to_coco()
        document["info"]["generator"] = "mmconsistent predict"  # so that it is never taken for the user's labels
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


def _own_ids(ids: list[int], records: list[dict[str, Any]]) -> list[Any]:
    """As the file spells them. A set numbers its images from 1 where their ids are no distinct integers."""
    spelt = [record.get("id", record.get("file_name")) for record in records]
    by_number = {as_id(own): own for own in spelt}
    if len(by_number) == len(spelt) and all(isinstance(number, int) and abs(number) < 2**63 for number in by_number):
        return [by_number[number] for number in ids]
    return [spelt[number - 1] for number in ids]


def _own_category_ids(truth: DetectionSet, labelled: DetectionSet, records: list[dict[str, Any]]) -> list[Any]:
    """None for a class that the file lacks."""
    by_id = {as_id(record["id"]): record["id"] for record in records}
    by_name = {clean_name(str(record["name"])): record["id"] for record in reversed(records)}
    are_kept = all(number in by_id for number in labelled.category_ids)
    pairs = zip(labelled.classes, labelled.category_ids, strict=True)
    ids = {name: by_id[number] if are_kept else by_name.get(name) for name, number in pairs}
    return [ids.get(name) for name in truth.classes]


def _in_frames_of(labelled: DetectionSet, detections: np.ndarray) -> np.ndarray:
    """Labels may have been drawn on a resized copy, or before the EXIF rotation. This undoes ``upright``."""
    detections = detections.copy()
    starts = np.searchsorted(detections[:, 0], np.arange(len(labelled) + 1))
    for index in np.flatnonzero(np.diff(labelled.offsets)):
        boxes, (width, height) = labelled.boxes[labelled.span(index)], labelled.sizes[index].tolist()
        moved, _ = boxes_to_upright(np.vstack([boxes, _PROBES]), (width, height), read_header(labelled.paths[index]))
        origin, axes = moved[-3, :2], moved[-2:, :2] - moved[-3, :2]
        own = detections[starts[index] : starts[index + 1], 1:5]
        own[:] = np.sort((own.reshape(-1, 2, 2) - origin) @ np.linalg.inv(axes), axis=1).reshape(-1, 4)
    return detections
