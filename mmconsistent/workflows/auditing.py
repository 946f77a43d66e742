"""Ranking a labelled set's likely faults."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mmconsistent.auditing.findings import LIKELY, Evidence, Finding, ranked
from mmconsistent.auditing.page import write_pictures, write_table
from mmconsistent.data.formats import has_split, join_sets, read_classification, read_detection
from mmconsistent.data.formats.files import SPLITS
from mmconsistent.data.formats.source import LabelledSet
from mmconsistent.data.images import StrPath
from mmconsistent.data.writers import refuse_existing
from mmconsistent.errors import UserError


class Audit(NamedTuple):
    findings: list[Finding]  # worst first
    summary: str
    notes: list[str]  # what limits this audit
    page: Path | None


def audit(
    model: StrPath,
    data: StrPath,
    *,
    images: StrPath | None = None,
    out: StrPath | None = None,
    split: str | None = None,
    backbone: StrPath | None = None,
    rename: Mapping[str, str] | None = None,
    missing_labels: str = "auto",
) -> Audit:
    """Rank the likely faults among the labels, which are never changed.

    Args:
        out: A new .csv file. The page of pictures gets the same name with .html.
        split: The part to audit. By default, all.
        backbone: A timm name or a backbone file, whose frozen features give the second opinion.
        images, rename, missing_labels: As in ``test``.
    """
    table = None if out is None else _free(Path(out))
    return write_audit(*gather_evidence(model, data, images, split, backbone, rename, missing_labels), table)


def write_audit(labelled: LabelledSet, evidence: Evidence, table: Path | None) -> Audit:
    findings = ranked(evidence.findings(evidence.doubts.scores()))
    summary, notes, page = _summary(findings, len(labelled)), evidence.notes(), table and table.with_suffix(".html")
    if table and page:
        write_table(findings, table)
        write_pictures(findings, labelled, summary, notes, table, page)
    return Audit(findings, summary, notes, page)


def gather_evidence(
    model: StrPath,
    data: StrPath,
    images: StrPath | None = None,
    split: str | None = None,
    backbone: StrPath | None = None,
    rename: Mapping[str, str] | None = None,
    missing_labels: str = "auto",
) -> tuple[LabelledSet, Evidence]:
    # These import torch, for which a refused --out need not wait.
    from mmconsistent.auditing.boxes import doubt_boxes
    from mmconsistent.auditing.classes import doubt_classes
    from mmconsistent.engine.opening import open_model
    from mmconsistent.engine.tasks import find_task

    checkpoint = open_model(str(model))
    finds_boxes = find_task(checkpoint.meta.task).finds_boxes
    if not finds_boxes and missing_labels != "auto":
        raise UserError("--missing-labels applies to detectors only.")
    labelled = replace(_read(data, images, split, finds_boxes, missing_labels), pixel_range=checkpoint.meta.pixel_range)
    if not len(labelled.labels):
        raise UserError(f"{data} has no labels, so there is nothing to audit.")
    doubt: Any = doubt_boxes if finds_boxes else doubt_classes
    return labelled, doubt(checkpoint, labelled, backbone, rename)


def _read(data: StrPath, images: StrPath | None, split: str | None, boxes: bool, missing_labels: str) -> LabelledSet:
    own = [name for name in SPLITS if has_split(data, name, "detection" if boxes else "classification")]
    parts: list[Any] = [split] if split or not own else own
    if not boxes:
        return join_sets([read_classification(data, images, split=part) for part in parts])
    sets = [read_detection(data, images, split=part, missing_labels=missing_labels) for part in parts]
    return join_sets([labelled.upright().without_empty_boxes() for labelled in sets])


def _free(table: Path) -> Path:
    if table.suffix.lower() != ".csv" or table.is_dir():
        raise UserError(f"--out takes a new .csv file, not '{table}'.")
    for file in (table, table.with_suffix(".html")):
        refuse_existing(file)
    table.parent.mkdir(parents=True, exist_ok=True)
    return table


def _summary(findings: list[Finding], images: int) -> str:
    likely = [finding for finding in findings if finding.score >= LIKELY]
    counts = ", ".join(f"{name} {count:,}" for name, count in Counter(one.problem for one in likely).most_common())
    suspects = len({finding.image for finding in likely})
    return f"{suspects:,} of {images:,} images have a suspect label" + (f": {counts}." if counts else ".")
