"""Finding the labels at a path.

There is one rule. Every way to read the folder is a candidate. Predictions and the other task's labels count only
where there is nothing else. The first candidate is read, and ``rivals.py`` stops the command if another one differs.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmconsistent.data.formats.box_csv import box_columns
from mmconsistent.data.formats.class_folders import class_folder_sources, class_names
from mmconsistent.data.formats.class_lists import is_class_list
from mmconsistent.data.formats.cvat import cvat_sources
from mmconsistent.data.formats.data_file import data_file_sources, finds_its_images
from mmconsistent.data.formats.files import (
    SPLITS,
    children,
    file_ends,
    output_folders,
    read_json,
    split_in,
    split_named,
)
from mmconsistent.data.formats.label_csv import label_column, name_classes
from mmconsistent.data.formats.label_studio import label_studio_sources
from mmconsistent.data.formats.per_image_layout import image_set_tree, is_image_list, per_image_sets, single_file
from mmconsistent.data.formats.places import home, place, split_of
from mmconsistent.data.formats.source import FORMAT_NAMES, Kind, Source, Sources, Task
from mmconsistent.data.formats.survey import PER_IMAGE_SUFFIXES, Survey, is_prediction, kind_of
from mmconsistent.data.formats.table import LABEL_COLUMNS, read_table
from mmconsistent.data.once import once
from mmconsistent.errors import UserError

_FORMATS = "COCO JSON, Pascal VOC, YOLO, Darknet, LabelMe, Label Studio JSON, CVAT XML, a CSV file or class folders"
_DOCUMENTS: tuple[Kind, ...] = ("coco", "cvat", "label studio", "label csv")  # one file for many images


@dataclass(frozen=True)
class Layout:
    sources: Sources
    rivals: list[Sources] = field(default_factory=list)  # other labels for the same task
    others: list[Sources] = field(default_factory=list)  # all that are not read, the rivals among them
    passed_over: dict[Path, str] = field(default_factory=dict)  # labels that do not count, and why
    # The labels of other splits that may share an image folder with these; None where they cannot be known.
    siblings: list[Source] | None = field(default_factory=list)
    is_prediction: bool = False
    doubt: str | None = None  # why class folders may be no classes

    @property
    def task(self) -> Task:
        return _first(self.sources).task


@once
def find_layout(path: Path, task: Task | None = None) -> Layout:
    """``task`` decides where a folder has both boxes and classes; without it, boxes come first."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    layout = _in_folder(Survey(path), task) if path.is_dir() else _named_file(path)
    return replace(
        layout, sources={split: layout.sources[split] for split in (*SPLITS, None) if split in layout.sources}
    )


def location(sources: Sources) -> Path:
    """The path by which a user knows these labels."""
    source = sources.get("train") or _first(sources)
    files = [file for own in sources.values() for file in own.label_files] if source.path.is_dir() else []
    return Path(os.path.commonpath({file.parent for file in files})) if files else source.path


def _first(sources: Sources) -> Source:
    return next(iter(sources.values()))


def _named_file(path: Path) -> Layout:
    suffix, kind = path.suffix.lower(), kind_of(path)
    if is_class_list(path):
        survey = Survey(path.parent)
        return _choose(survey, _per_image(survey, ["yolo"]) or _per_image(survey.label_files_outside(), ["yolo"]), None)
    if suffix in (".yaml", ".yml", ".data"):
        return Layout(data_file_sources(path))
    if suffix == ".txt":
        return _named_list(path) if is_image_list(path) else Layout({None: single_file("yolo", path)})
    if kind == "labelme" or (suffix == ".xml" and kind != "cvat"):
        return Layout({None: single_file(kind or "voc", path)})
    if suffix not in (".json", ".xml", ".csv", ".tsv"):
        advice = "Unpack it, and give the folder" if suffix in (".zip", ".tar", ".gz") else f"Use {_FORMATS}"
        raise UserError(f"{path}: not a label file that can be read. {advice}.")
    if not (sources := _in_document(path, kind or "coco")):
        raise UserError(f"{path}: no task in it has been annotated.")
    return Layout(sources, siblings=_siblings(path), is_prediction=is_prediction(path))


def _named_list(path: Path) -> Layout:
    tree = image_set_tree(path)
    in_own_folder = path.parent.name.lower() in ("splits", "split", "lists")
    survey = Survey(tree or (path.parent.parent if in_own_folder else path.parent))
    found = _per_image(survey, ["voc"] if tree else PER_IMAGE_SUFFIXES)
    if not found:
        raise UserError(f"{path}: it lists images, but there are no label files for them in {survey.folder}.")
    kind = _first(found[0]).kind
    files = tuple(survey.label_files(kind))
    whole = replace(_first(found[0]), split=None, label_files=files, images=tuple(survey.reachable_images))
    others = [file for file in children(path.parent, ".txt") if file != path and split_named(file.stem)]
    return Layout({None: replace(whole, path=path)}, siblings=[replace(whole, path=file) for file in others])


def _siblings(path: Path) -> list[Source] | None:
    siblings: list[Source] = []
    for file in children(path.parent, path.suffix.lower()):
        if file != path and (kind := kind_of(file)) in _DOCUMENTS and not is_prediction(file):
            if file.name.endswith("label_next.csv"):
                continue
            if not _has_plain_name(file):
                return None
            try:
                siblings += _in_document(file, kind).values()
            except UserError:
                return None
    return siblings


def _in_document(path: Path, kind: Kind) -> Sources:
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
        raise UserError(f"{path}: no label column among {', '.join(table.header)}. Call it 'label'.")
    return {split: Source("label csv", path, split, "classification") for split in table.by_split()}


def _in_folder(survey: Survey, task: Task | None) -> Layout:
    """Lists the candidates."""
    labels, predictions, faults = _documents(survey)
    data_files = [*survey.by_kind["data.yaml"], *survey.by_kind["obj.data"]]
    data_files = list(filter(finds_its_images, data_files)) or _faulty_data_files(survey)
    labels += map(data_file_sources, data_files)
    for sources in _per_image(survey, PER_IMAGE_SUFFIXES, data_files):
        (predictions if _is_predicted_tree(sources) else labels).append(sources)
    if not labels:
        labels = _per_image(survey.label_files_outside(), PER_IMAGE_SUFFIXES)
    if task == "classification" or not any(_first(sources).task == "detection" for sources in labels):
        labels += _class_folders(survey, labels, bool(_for_task(predictions, task)) and task == "detection")

    passed_over = {location(sources): "predictions" for sources in predictions}
    outputs = output_folders(survey.folder)
    if not _for_task(labels, task):
        predictions += filter(None, (_in_output_folder(folder, task) for folder in outputs))
        if _for_task(predictions, task) or (predictions and not labels):
            return replace(_choose(survey, predictions, task), is_prediction=True)
    if not labels and faults:
        raise faults[0]
    layout = _choose(survey, labels, task)
    passed_over |= dict.fromkeys(outputs, "our own output")
    doubt = _unknown_labels(survey) if _first(layout.sources).kind == "class folders" else None
    return replace(
        layout, others=[*layout.others, *predictions], passed_over=passed_over | layout.passed_over, doubt=doubt
    )


def _faulty_data_files(survey: Survey) -> list[Path]:
    """Those above label files are meant for them, and have to be corrected. Others belong to other data sets."""
    files = survey.by_kind["data.yaml"]
    above = {folder for file in (survey.label_files("yolo") if files else ()) for folder in file.parents}
    return [file for file in files if file.parent in (survey.folder, *above)]


def _for_task(candidates: list[Sources], task: Task | None) -> list[Sources]:
    return [sources for sources in candidates if task in (None, _first(sources).task)]


def _choose(survey: Survey, candidates: list[Sources], task: Task | None) -> Layout:
    if not candidates:
        unknown = next((file for file in survey.by_kind[None] if file.suffix.lower() in (".json", ".xml")), None)
        if unknown and unknown.suffix.lower() == ".json":
            read_json(unknown)  # raises if it is damaged
        remark = f", which {unknown.relative_to(survey.folder)} is not" if unknown else ""
        raise UserError(f"{survey.folder}: no labels found. Expected {_FORMATS}{remark}.")
    wanted = _for_task(candidates, task or "detection") or candidates
    has_train_table = any(_first(own).path.name.lower() == "train.csv" and not _first(own).split for own in wanted)

    def precedence(sources: Sources) -> tuple[bool | int, ...]:
        source, path = _first(sources), location(sources)
        depth = len(home(path if path.is_dir() else path.parent, survey.folder).parts)
        # A Kaggle folder means its train.csv, whatever tables were made from it.
        is_whole = "val" in sources and not (has_train_table and source.split and source.kind.endswith("csv"))
        order = list(FORMAT_NAMES).index(source.kind)
        return source.kind == "class folders", depth, not is_whole, order, not _has_plain_name(path)

    chosen, *rivals = sorted(wanted, key=precedence)
    for rival in list(rivals):  # the splits may have different formats
        ours, theirs = (_by_folder_name(own, survey.folder) for own in (chosen, rival))
        if None not in ours and None not in theirs and not set(ours) & set(theirs):
            chosen = ours | theirs
            rivals.remove(rival)
    reasons = {location(own): f"labels for {_first(own).task}" for own in candidates if own not in wanted}
    reasons.pop(survey.folder, None)
    used = {source.path for sources in candidates for source in sources.values()}
    tables = [file for file in survey.files if file.suffix.lower() == ".csv" and file not in used]
    has_test_list = any(split_in(file.stem) == "test" or "submission" in file.stem.lower() for file in tables)
    return Layout(
        chosen,
        rivals,
        [*rivals, *(own for own in candidates if own not in wanted)],
        reasons,
        None if has_test_list else [],
    )


def _by_folder_name(sources: Sources, root: Path) -> Sources:
    return {split_of(str(location(sources)), place(str(root))): sources[None]} if None in sources else sources


def _has_plain_name(file: Path) -> bool:
    stem = file.stem.lower().removeprefix("instances_")
    return stem == "data" or (split_named(stem) is not None and "trainval" not in stem)


def _documents(survey: Survey) -> tuple[list[Sources], list[Sources], list[UserError]]:
    """Labels, predictions, and what is wrong with the tables that are neither."""
    labels, predictions, faults = [], [], []
    groups: dict[tuple[Kind, Task, Path], list[Source]] = defaultdict(list)
    for kind, file in ((own, file) for own in _DOCUMENTS for file in survey.by_kind[own]):
        try:
            sources = _in_document(file, kind)
        except UserError as error:
            # Folders hold other tables too, such as a test list without labels.
            if kind != "label csv" or (split_named(file.stem) in ("train", "val") and file.parent == survey.folder):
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
    return labels, predictions, faults


def _as_splits(sources: list[Source], folder: Path) -> Iterator[Sources]:
    """Files of one format and folder, as one data set. Each further file for a split is a candidate of its own."""
    by_split = defaultdict(list)
    for source in sorted(sources, key=lambda source: not _has_plain_name(source.path)):
        by_split[split_of(str(source.path.parent), place(str(folder))) or split_in(source.path.stem)].append(source)
    if len(by_split) > 1 and None in by_split and "train" not in by_split:
        by_split["train"] = by_split.pop(None)
    named = {split: own.pop(0) for split, own in by_split.items() if split or len(by_split) == 1}
    yield named
    yield from ({split: source} for split, own in by_split.items() for source in own)


def _per_image(survey: Survey | None, kinds: Iterable[Kind], data_files: Iterable[Path] = ()) -> list[Sources]:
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


def _is_predicted_tree(sources: Sources) -> bool:
    files = (file for source in sources.values() for file in source.label_files if source.kind == "voc")
    are_scored = (is_prediction(file) for file in files if b"<object" in file_ends(file))
    return next(are_scored, False) and all(are_scored)


def _in_output_folder(folder: Path, task: Task | None) -> Sources:
    try:
        return {} if (folder / "config.py").exists() else _in_folder(Survey(folder), task).sources
    except UserError:  # drawn pictures
        return {}


def _class_folders(survey: Survey, labels: list[Sources], are_unwanted: bool) -> list[Sources]:
    """Folders of images are classes only where nothing says otherwise."""
    others = [_first(sources) for sources in _for_task(labels, "classification")]
    try:
        sources = class_folder_sources(survey.folder)
    except UserError:
        if others or are_unwanted:
            return []
        raise
    if not sources or any(_sorts_otherwise(source, class_names(_first(sources).path)) for source in others):
        return []
    return [sources]


def _unknown_labels(survey: Survey) -> str | None:
    """Where most images have a file of their name beside them, their folders need not be classes."""
    unknown = [file for file in survey.by_kind[None] if survey.has_image(file)]
    if 2 * len(unknown) <= len(survey.images):
        return None
    return f"{unknown[0]} and the files like it seem to be labels, but cannot be read. Export them as {_FORMATS}."


def _sorts_otherwise(source: Source, folders: list[str]) -> bool:
    """Whether a label file plainly gives classes that have nothing to do with the folders, such as part1 and part2."""
    if source.kind != "label csv":
        return True
    table = read_table(source.path)
    column = label_column(table) or 0
    classes = name_classes(source.path, {cells[column] for _, cells in table.rows} - {""})[0]
    is_plain = table.header[column] in LABEL_COLUMNS or _has_plain_name(source.path) or "label" in source.path.stem
    return is_plain and not set(classes) & set(folders)
