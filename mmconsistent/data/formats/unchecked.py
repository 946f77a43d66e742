"""Keeping a model's suggestions from passing for a person's labels.

A folder that ``predict --select`` wrote has a record of them beside its ``images``. An image whose labels are still
those of the record is left out, in whichever format they come back. A person who has checked all deletes the record.
"""

import posixpath
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.coco import read_coco
from mmconsistent.data.formats.data_file import read_data_file
from mmconsistent.data.formats.label_csv import read_label_csv
from mmconsistent.data.formats.source import Findings, LabelledSet, Reading, Source, Sources, Task
from mmconsistent.errors import UserError

IMAGES = "images"
RECORDS: dict[Task, str] = {"detection": "unchecked.json", "classification": "unchecked.csv"}
EDITABLE: dict[Task, str] = {"detection": "data.yaml", "classification": "labels.csv"}  # for correcting in place


def without_unchecked(reading: Reading, source: Source) -> Reading:
    """Label Studio keeps predictions apart itself: what a person submits there counts, changed or not."""
    labelled, findings = reading.labelled, Findings([*reading.findings.problems], reading.findings.disputes)
    folders = map(Path, {posixpath.dirname(path) for path in labelled.paths} if source.kind != "label studio" else ())
    for record in sorted(folder.with_name(RECORDS[source.task]) for folder in folders if folder.name == IMAGES):
        if not record.is_file() or not (is_unchecked := _are_as_suggested(labelled, record)).any():
            continue
        if is_unchecked.all():
            findings.fault(source.path, _nothing_corrected(record))
        else:
            findings.warn(
                source.path,
                f"{is_unchecked.sum():,} of {len(labelled):,} images still have the labels that the model suggested, "
                f"and are left out. If you have checked them all, delete {record}",
            )
        labelled = labelled.subset(~is_unchecked)
    return reading if labelled is reading.labelled else replace(reading, labelled=labelled, findings=findings)


def untouched_suggestions(candidates: list[Sources], folder: Path) -> Sources | None:
    """The candidate that was written for correcting in place, if nobody has changed it. Raises if there is no other."""
    for task, name in EDITABLE.items():
        own = [sources for sources in candidates if any(source.path == folder / name for source in sources.values())]
        if not own or not (record := folder / RECORDS[task]).is_file():
            continue
        source = next(iter(own[0].values()))
        reading = read_data_file(source, None) if task == "detection" else read_label_csv(source.path)
        if not reading.findings.problems and _are_as_suggested(reading.labelled, record).all():
            if len(candidates) == 1:
                raise UserError(f"{folder}: {_nothing_corrected(record)}.")
            return own[0]
    return None


def _are_as_suggested(labelled: LabelledSet, record: Path) -> np.ndarray:
    """(N,) bool."""
    images = record.with_name(IMAGES)
    suggested = (read_coco if record.suffix == ".json" else read_label_csv)(record, images).labelled
    position_of = {path: position for position, path in enumerate(suggested.paths)}

    def is_same(index: int, position: int) -> bool:
        if isinstance(labelled, DetectionSet) and isinstance(suggested, DetectionSet):
            return labelled.same_objects(index, suggested, position)
        assert isinstance(labelled, ClassificationSet)
        return labelled.classes[labelled.labels[index]] == suggested.classes[suggested.labels[position]]

    rows = enumerate(labelled.paths)
    return np.array([path in position_of and is_same(index, position_of[path]) for index, path in rows], bool)


def _nothing_corrected(record: Path) -> str:
    return (
        "these labels are a model's suggestions, and none has been corrected. Correct them, or save your tool's "
        f"export in {record.parent}. If you have checked them all and they are right, delete {record}"
    )
