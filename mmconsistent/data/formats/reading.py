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
from mmconsistent.data.formats.unchecked import without_unchecked
from mmconsistent.data.formats.voc import parse_voc
from mmconsistent.data.formats.yolo import read_yolo
from mmconsistent.data.images import PathList
from mmconsistent.data.once import once
from mmconsistent.errors import UserError

MISSING_LABELS = ("auto", "background", "unlabeled")
AS_FORMAT_1 = "format-1"  # for runs with checkpoints of format 1, whose split has to come out the same again

_MANY_IMAGES = 10


@once
def read_source(source: Source, images: Path | None = None) -> Reading:
    """The labels as they are written, but for a model's that nobody has checked. Raises where nothing can be read."""
    return without_unchecked(_read_as_written(source, images), source)


def _read_as_written(source: Source, images: Path | None) -> Reading:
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
        if missing_labels == "auto" and not layout.is_prediction:
            _question_background(labelled, reading.lists_unopened, source.path, findings)
        labelled = _settle_missing(labelled, source, reading, missing_labels, is_scored)
    return replace(reading, labelled=labelled, findings=findings, as_background=max(len(labelled) - count, 0))


def _settle_missing(
    labelled: DetectionSet, source: Source, reading: Reading, missing_labels: str, is_scored: bool
) -> DetectionSet:
    has_boxes, unlabeled = np.diff(labelled.offsets) > 0, labelled.unlabeled
    if missing_labels == "unlabeled":
        return replace(labelled.subset(has_boxes), unlabeled=PathList([*labelled.paths.subset(~has_boxes), *unlabeled]))
    if missing_labels == "background":
        below = (Path(path).parent.parts[len(source.path.parts) :] for path in unlabeled)
        is_pool = np.array([any(map(is_unlabelled_folder, names)) for names in below], bool)
        whole = _with_background(replace(labelled, unlabeled=unlabeled.subset(~is_pool)), reading)
        return replace(whole, unlabeled=unlabeled.subset(is_pool))
    # YOLO's exporters write no file for an image without objects. An empty file shows that this one did, and a
    # majority without files that the labelling is unfinished.
    is_finished = source.kind in YOLO_KINDS and has_boxes.all() and len(unlabeled) <= len(labelled)
    if missing_labels == AS_FORMAT_1 or (is_scored and is_finished):
        return _with_background(labelled, reading)
    return labelled


def _question_background(labelled: DetectionSet, may_be_unopened: bool, path: Path, findings: Findings) -> None:
    count = int((np.diff(labelled.offsets) == 0).sum())
    if count < _MANY_IMAGES or not len(labelled) / 2 < count < len(labelled):
        return
    start = f"{count:,} of {len(labelled):,} images have no boxes"
    if may_be_unopened:
        findings.dispute(
            path,
            f"{start}, and CVAT does not say whether anybody has looked at them. Add --missing-labels background if "
            "they show no object, or --missing-labels unlabeled if they are not labelled yet",
        )
    else:
        findings.warn(
            path,
            f"{start}, and count as showing no object. If they are not labelled yet, add --missing-labels unlabeled",
        )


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
