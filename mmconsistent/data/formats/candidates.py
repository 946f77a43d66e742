"""Every way in which the labels in a folder could be read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mmconsistent.data.formats.box_csv import box_columns
from mmconsistent.data.formats.class_folders import class_folder_sources, class_names
from mmconsistent.data.formats.cvat import cvat_sources
from mmconsistent.data.formats.data_file import data_file_sources, finds_its_images
from mmconsistent.data.formats.files import (
    file_ends,
    split_in,
    split_named,
)
from mmconsistent.data.formats.label_csv import label_column, name_classes
from mmconsistent.data.formats.label_studio import label_studio_sources
from mmconsistent.data.formats.per_image_layout import per_image_sets
from mmconsistent.data.formats.places import home, place, split_of
from mmconsistent.data.formats.source import Kind, Source, Sources, Task
from mmconsistent.data.formats.survey import PER_IMAGE_SUFFIXES, Survey, is_prediction
from mmconsistent.data.formats.table import LABEL_COLUMNS, NoLabelTable, read_table
from mmconsistent.data.formats.unchecked import untouched_suggestions
from mmconsistent.errors import UserError

DOCUMENTS: tuple[Kind, ...] = ("coco", "cvat", "label studio", "label csv")  # one file for many images

_NAMED_AS_LABELS = re.compile("label|annot|box", re.IGNORECASE)


class Candidates(NamedTuple):
    labels: list[Sources]
    predictions: list[Sources]
    faults: list[UserError]  # why the tables at the top of the folder are neither


def list_candidates(survey: Survey, task: Task | None) -> Candidates:
    """Class folders are left out where there are boxes, unless ``task`` asks for them."""
    labels, predictions, faults = _documents(survey)
    data_files = [*survey.by_kind["data.yaml"], *survey.by_kind["obj.data"]]
    data_files = list(filter(finds_its_images, data_files)) or _faulty_data_files(survey)
    labels += map(data_file_sources, data_files)
    for sources in per_image_candidates(survey, PER_IMAGE_SUFFIXES, data_files):
        (predictions if _is_predicted_tree(sources) else labels).append(sources)
    if untouched := untouched_suggestions(labels, survey.folder):
        labels.remove(untouched)
        predictions.append(untouched)
    if not labels:
        labels = per_image_candidates(survey.label_files_outside(), PER_IMAGE_SUFFIXES)
    if not labels and (damaged := [fault for fault in faults if not isinstance(fault, NoLabelTable)]):
        raise damaged[0]  # it may be the labels, and nothing else may take their place
    if task == "classification" or not (for_task(labels, "detection") or (task and for_task(predictions, task))):
        labels += _class_folders(survey, labels)
    return Candidates(labels, predictions, faults)


def first(sources: Sources) -> Source:
    return next(iter(sources.values()))


def for_task(candidates: list[Sources], task: Task | None) -> list[Sources]:
    return [sources for sources in candidates if task in (None, first(sources).task)]


def has_plain_name(file: Path) -> bool:
    """True of ``data.yaml``, ``train.csv`` and ``instances_val2017.json``; false of ``train_old.csv``."""
    stem = file.stem.lower().removeprefix("instances_")
    return stem == "data" or (split_named(stem) is not None and "trainval" not in stem)


def document_sources(path: Path, kind: Kind) -> Sources:
    if kind == "cvat":
        return cvat_sources(path)
    if kind == "label studio":
        return label_studio_sources(path)
    if kind == "coco":
        return {None: Source("coco", path)}
    table = read_table(path)
    if box_columns(table):
        return {split: Source("box csv", path, split) for split in table.by_split()}
    if label_column(table) is None:
        raise NoLabelTable(f"{path}: no label column among {', '.join(table.header)}. Call it 'label'.")
    return {split: Source("label csv", path, split, "classification") for split in table.by_split()}


def per_image_candidates(
    survey: Survey | None, kinds: Iterable[Kind], data_files: Iterable[Path] = ()
) -> list[Sources]:
    """Without the YOLO labels that a data file stands for."""
    if survey is None:
        return []
    found: list[Sources] = []
    for kind in kinds:
        files = survey.label_files(kind)
        for data_file in data_files if kind == "yolo" else ():
            outside = [file for file in files if not file.is_relative_to(data_file.parent)]
            files = outside if len(outside) < len(files) else []
        found += per_image_sets(survey, kind, files)
    return found


def _documents(survey: Survey) -> Candidates:
    labels, predictions, faults = [], [], []
    groups: dict[tuple[Kind, Task, Path], list[Source]] = defaultdict(list)
    for kind, file in ((own, file) for own in DOCUMENTS for file in survey.by_kind[own]):
        try:
            sources = document_sources(file, kind)
        except UserError as error:
            if kind != "label csv" or _is_meant_as_labels(file, error, survey.folder):
                raise
            faults += [error] if file.parent == survey.folder else []
            continue
        if sources and kind in ("coco", "label csv") and is_prediction(file):
            predictions.append(sources)
        elif source := sources.get(None):
            groups[source.kind, source.task, home(file.parent, survey.folder)].append(source)
        elif sources:
            labels.append(sources)
    for (_, _, folder), own in groups.items():
        labels += _as_splits(own, folder)
    return Candidates(labels, predictions, faults)


def _is_meant_as_labels(table: Path, error: UserError, folder: Path) -> bool:
    """Folders hold other tables too, such as a test list without labels."""
    is_part = split_named(table.stem) in ("train", "val")
    if isinstance(error, NoLabelTable):
        return is_part and table.parent == folder
    return is_part or _NAMED_AS_LABELS.search(table.stem) is not None


def _as_splits(sources: list[Source], folder: Path) -> Iterator[Sources]:
    """Files of one format and folder, as one data set. Each further file for a split is a candidate of its own."""
    by_split = defaultdict(list)
    for source in sorted(sources, key=lambda source: not has_plain_name(source.path)):
        by_split[split_in(source.path.stem) or split_of(str(source.path.parent), place(str(folder)))].append(source)
    if len(by_split) > 1 and None in by_split and "train" not in by_split:
        by_split["train"] = by_split.pop(None)
    named = {split: own.pop(0) for split, own in by_split.items() if split or len(by_split) == 1}
    yield named
    yield from ({split: source} for split, own in by_split.items() for source in own)


def _faulty_data_files(survey: Survey) -> list[Path]:
    """Those above label files are meant for them, and have to be corrected. Others belong to other data sets."""
    files = survey.by_kind["data.yaml"]
    above = {folder for file in (survey.label_files("yolo") if files else ()) for folder in file.parents}
    return [file for file in files if file.parent in (survey.folder, *above)]


def _is_predicted_tree(sources: Sources) -> bool:
    files = (file for source in sources.values() for file in source.label_files if source.kind == "voc")
    are_scored = (is_prediction(file) for file in files if b"<object" in file_ends(file))
    return next(are_scored, False) and all(are_scored)


def _class_folders(survey: Survey, labels: list[Sources]) -> list[Sources]:
    """Folders of images are classes only where nothing says otherwise."""
    others = [first(sources) for sources in for_task(labels, "classification")]
    try:
        sources = class_folder_sources(survey.folder)
    except UserError:
        if others:
            return []
        raise
    if not sources or any(_sorts_otherwise(source, class_names(first(sources).path)) for source in others):
        return []
    return [sources]


def _sorts_otherwise(source: Source, folders: list[str]) -> bool:
    """Whether a label file plainly gives classes that have nothing to do with the folders, such as part1 and part2."""
    if source.kind != "label csv":
        return True
    table = read_table(source.path)
    column = label_column(table) or 0
    classes = name_classes(source.path, {cells[column] for _, cells in table.rows} - {""})[0]
    is_plain = (
        table.header[column] in LABEL_COLUMNS
        or has_plain_name(source.path)
        or _NAMED_AS_LABELS.search(source.path.stem)
    )
    return bool(is_plain) and not set(classes) & set(folders)
