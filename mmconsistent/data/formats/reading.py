"""Reading one part of a data set, and deciding what its images without labels are."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.box_csv import read_box_csv
from mmconsistent.data.formats.class_folders import read_class_folders
from mmconsistent.data.formats.coco import read_coco
from mmconsistent.data.formats.cvat import read_cvat
from mmconsistent.data.formats.data_file import read_data_file
from mmconsistent.data.formats.files import split_in, split_named
from mmconsistent.data.formats.label_csv import read_label_csv
from mmconsistent.data.formats.label_studio import read_label_studio
from mmconsistent.data.formats.labelme import parse_labelme
from mmconsistent.data.formats.layout import Layout
from mmconsistent.data.formats.locate import split_folder
from mmconsistent.data.formats.pairing import read_per_image
from mmconsistent.data.formats.places import is_unlabelled_folder
from mmconsistent.data.formats.source import YOLO_KINDS, Findings, Reading, Source
from mmconsistent.data.formats.voc import parse_voc
from mmconsistent.data.formats.yolo import read_yolo
from mmconsistent.data.images import PathList
from mmconsistent.data.once import once
from mmconsistent.errors import UserError

MISSING_LABELS = ("auto", "background", "unlabeled")
AS_FORMAT_1 = "format-1"  # for runs with checkpoints of format 1, whose split has to come out the same again


@once
def read_source(source: Source, images: Path | None = None) -> Reading:
    """The labels as they are written. Raises only where nothing can be read."""
    if images is not None and not images.is_dir():
        raise UserError(f"{images}: no such folder.")
    if images and source.kind in ("coco", "voc", "labelme", "yolo"):
        named = split_in(source.path.stem) or split_named(source.path.parent.name)
        images = split_folder(images, source.split or named)
    match source.kind:
        case "coco":
            return read_coco(source.path, images)
        case "voc":
            return read_per_image(source, images, parse_voc)
        case "labelme":
            return read_per_image(source, images, parse_labelme)
        case "yolo":
            return read_yolo(source, images)
        case "data.yaml" | "obj.data":
            return read_data_file(source, images)
        case "cvat":
            return read_cvat(source, images)
        case "label studio":
            return read_label_studio(source, images)
        case "box csv":
            return read_box_csv(source.path, images, source.split)
        case "label csv":
            return read_label_csv(source.path, images, source.split)
        case "class folders":
            return read_class_folders(source)


def read_part(layout: Layout, source: Source, images: Path | None, missing_labels: str, is_scored: bool) -> Reading:
    """``is_scored`` is true of validation and test sets."""
    if missing_labels not in (*MISSING_LABELS, AS_FORMAT_1):
        raise UserError(f"missing_labels is one of {', '.join(MISSING_LABELS)}, not {missing_labels!r}.")
    reading = read_source(source, images)
    labelled, is_yolo = reading.labelled, source.kind in YOLO_KINDS
    findings = Findings([*reading.findings.problems], [*reading.findings.disputes])
    if missing_labels == AS_FORMAT_1:
        findings.disputes.clear()
        labelled = labelled if is_yolo else replace(labelled, unlabeled=PathList())
    elif not is_scored and (neighbours := _unclaimed(reading, layout, source, images)):
        labelled = replace(labelled, unlabeled=PathList([*labelled.unlabeled, *neighbours]))

    count = len(labelled)
    if isinstance(labelled, DetectionSet):
        has_boxes = np.diff(labelled.offsets) > 0
        if missing_labels == "unlabeled":
            unlabeled = PathList([*labelled.paths.subset(~has_boxes), *labelled.unlabeled])
            labelled = replace(labelled.subset(has_boxes), unlabeled=unlabeled)
        elif missing_labels == "background":
            below = (path.removeprefix(f"{source.path}/") for path in labelled.unlabeled)
            is_pool = np.array(
                [own[0] != "/" and any(map(is_unlabelled_folder, own.split("/")[:-1])) for own in below], bool
            )
            whole = _with_background(replace(labelled, unlabeled=labelled.unlabeled.subset(~is_pool)), reading)
            labelled = replace(whole, unlabeled=labelled.unlabeled.subset(is_pool))
        elif missing_labels == AS_FORMAT_1:
            labelled = _with_background(labelled, reading)
        elif is_scored and is_yolo and has_boxes.all() and len(labelled.unlabeled) <= len(labelled):
            # YOLO's exporters write no file for an image without objects. An empty file shows that this one did,
            # and a majority without files that the labelling is unfinished.
            labelled = _with_background(labelled, reading)
    return replace(reading, labelled=labelled, findings=findings, as_background=max(len(labelled) - count, 0))


def _unclaimed(reading: Reading, layout: Layout, source: Source, images: Path | None) -> list[str]:
    """The neighbouring images that belong to no other split."""
    if not reading.neighbours or layout.siblings is None or layout.is_prediction:
        return []
    if len(layout.sources) == 1 and source.label_files and source.path.is_dir() and split_in(source.path.name):
        return []  # labels/train was named, and labels/val is not known
    others = [other for other in (*layout.sources.values(), *layout.siblings) if other is not source]
    try:
        sets = [read_source(other, images).labelled for other in others]
    except UserError:
        return []
    claimed = {os.path.realpath(path) for own in sets for path in (*own.paths, *own.unlabeled)}
    return [path for path in reading.neighbours if os.path.realpath(path) not in claimed]


def _with_background(labelled: DetectionSet, reading: Reading) -> DetectionSet:
    """The unlabelled images as images without objects, each in its place in the format's order."""
    whole = labelled.with_unlabeled_as_background()
    if not labelled.unlabeled or not reading.order:
        return whole
    rank = {path: position for position, path in enumerate(reading.order)}
    order = np.argsort([rank.get(path, len(rank)) for path in whole.paths], kind="stable")
    return replace(whole.subset(order), image_ids=whole.image_ids)
