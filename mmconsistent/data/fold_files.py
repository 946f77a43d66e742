"""Dividing a detection data set into a labelled and an unlabelled COCO file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import choose_source, read_detection
from mmconsistent.data.formats.coco import Id, as_id
from mmconsistent.data.formats.files import MAX_DATA_SET_BYTES, absolute, read_json, read_text
from mmconsistent.data.images import PathList, StrPath
from mmconsistent.data.outputs import folder_written_atomically
from mmconsistent.data.splits import draw_fold, split_hash
from mmconsistent.data.writers import coco_document, refuse_existing, relative_to_file, write_json
from mmconsistent.errors import UserError, suggest

PROTOCOLS = ("reference", "unbiased-teacher", "ids")


@dataclass(frozen=True)
class Fold:
    labeled: int  # images
    unlabeled: int
    hash: str


def write_fold(
    annotations: StrPath,
    out: StrPath,
    *,
    percent: float | None = None,
    fold: int = 1,
    protocol: str = "reference",
    protocol_file: StrPath | None = None,
    images: StrPath | None = None,
    missing_labels: str = "auto",
) -> Fold:
    """Writes ``labeled.json`` and ``unlabeled.json`` into ``out``. A COCO file's records are kept as they are.

    Images that have no labels are in no draw, and go to ``unlabeled.json``.
    """
    _check_options(protocol, percent, protocol_file)
    labeled_file, unlabeled_file = absolute(out) / "labeled.json", absolute(out) / "unlabeled.json"
    refuse_existing(labeled_file)
    refuse_existing(unlabeled_file)
    document, detections = _read(annotations, images, missing_labels, labeled_file)
    ids = [as_id(record.get("id", record.get("file_name"))) for record in document["images"][: len(detections)]]

    pool = np.arange(len(detections))
    if protocol_file is None:
        labeled = draw_fold(len(detections), percent or 0, fold)
    elif protocol == "ids":
        labeled = _listed_positions(Path(protocol_file), ids, detections)
    else:
        pool = np.unique(detections.owners[~detections.crowd])
        by_id = pool[np.argsort(detections.image_ids[pool])]
        labeled = np.sort(by_id[_unbiased_teacher_positions(Path(protocol_file), percent or 0, fold, len(pool))])
    unlabeled = np.concatenate([np.setdiff1d(pool, labeled), np.arange(len(detections), len(document["images"]))])

    labeled_ids = {ids[position] for position in labeled}
    kept = [record for record in document.get("annotations") or [] if as_id(record["image_id"]) in labeled_ids]
    with folder_written_atomically(absolute(out)) as folder:
        for file, positions, records in ((labeled_file, labeled, kept), (unlabeled_file, unlabeled, [])):
            listed = [document["images"][position] for position in positions]
            write_json(folder / file.name, {**document, "images": listed, "annotations": records})
    paths = PathList([*detections.paths, *detections.unlabeled])
    return Fold(len(labeled), len(unlabeled), split_hash(detections.subset(labeled), paths.subset(unlabeled)))


def _check_options(protocol: str, percent: float | None, protocol_file: StrPath | None) -> None:
    if protocol not in PROTOCOLS:
        raise UserError(f"There is no protocol '{protocol}'. {suggest(protocol, PROTOCOLS)}")
    if protocol == "reference" and protocol_file is not None:
        raise UserError("--protocol-file goes with --protocol unbiased-teacher or --protocol ids.")
    if protocol != "reference" and protocol_file is None:
        wanted = "a list of image ids" if protocol == "ids" else "dataseed/COCO_supervision.txt from Unbiased Teacher"
        raise UserError(f"The {protocol} protocol needs --protocol-file, with {wanted}.")
    if protocol != "ids" and percent is None:
        raise UserError(f"The {protocol} protocol needs --percent.")


def _read(
    annotations: StrPath, images: StrPath | None, missing_labels: str, out: Path
) -> tuple[dict[str, Any], DetectionSet]:
    """A COCO document whose ``info.image_root`` leads from ``out`` to the images, and its set.

    The document lists the set's images, and then its unlabelled ones.
    """
    detections = read_detection(annotations, images, missing_labels=missing_labels)
    if not len(detections):
        raise UserError(f"{annotations}: there are no images to split.")
    source = choose_source(annotations, None, "detection")
    if source.kind != "coco" or missing_labels != "auto":
        whole = detections.with_unlabeled_as_background()
        root = Path(os.path.commonpath([Path(path).parent for path in whole.paths]))
        return coco_document(whole, None, out, root), detections
    document = read_json(source.path)  # the published protocols divide the images that the file lists
    first, name = detections.paths[0], str(document["images"][0].get("file_name")).replace("\\", "/")
    root = Path(first.removesuffix(name)) if first.endswith(f"/{name}") else Path(first).parent
    info = document["info"] if isinstance(document.get("info"), dict) else {}
    return {**document, "info": {**info, "image_root": relative_to_file(root, out)}}, detections


def _unbiased_teacher_positions(file: Path, percent: float, fold: int, count: int) -> list[int]:
    """Positions among the ``count`` images that have a box other than a crowd, sorted by id."""
    folds = read_json(file)
    if not isinstance(folds, dict) or not all(isinstance(seeds, dict) for seeds in folds.values()):
        raise UserError(f"{file}: not Unbiased Teacher's file, which has the form {{percent: {{seed: [positions]}}}}.")
    if (seeds := folds.get(str(float(percent)))) is None:
        raise UserError(f"{file}: there is no {percent:g}% fold. It has: {', '.join(folds)}.")
    if not isinstance(positions := seeds.get(str(fold)), list):
        raise UserError(f"{file}: there is no fold {fold}. It has: {', '.join(seeds)}.")
    in_range = {position for position in positions if isinstance(position, int) and 0 <= position < count}
    if not len(positions) == len(in_range) == int(percent / 100 * count):
        raise UserError(
            f"{file}: its {len(positions):,} positions are not {percent:g}% of the {count:,} images with boxes. "
            "These folds are for the whole of COCO's instances_train2017.json."
        )
    return positions


def _listed_positions(file: Path, ids: list[Id], detections: DetectionSet) -> np.ndarray:
    """The file is a JSON list or has an entry per line. An entry is an image's id, or else its file name or stem."""
    text = read_text(file, MAX_DATA_SET_BYTES).strip()
    if text.startswith("["):
        entries = read_json(file)
    else:
        entries = re.findall(r"\d+", text) if re.fullmatch(r"[\d\s,]*", text) else filter(str.strip, text.splitlines())
    wanted = [str(entry).strip() for entry in entries]
    if not wanted:
        raise UserError(f"{file}: it lists no images.")
    by_id = {image_id: position for position, image_id in enumerate(ids)}
    if all(as_id(entry) in by_id and not re.match(r"0\d", entry) for entry in wanted):  # 000012 is a file's stem
        return np.unique([by_id[as_id(entry)] for entry in wanted])
    by_name: dict[str, set[int]] = {}
    for position, path in enumerate(map(Path, detections.paths)):
        for name in (path.name, path.stem):
            by_name.setdefault(name, set()).add(position)
    if unknown := [entry for entry in wanted if len(by_name.get(entry, ())) != 1]:
        unknown = [entry for entry in unknown if as_id(entry) not in by_id] or unknown
        raise UserError(
            f"{file}: list either ids or distinct file names; no single image is {', '.join(unknown[:10])}."
        )
    return np.unique([position for entry in wanted for position in by_name[entry]])
