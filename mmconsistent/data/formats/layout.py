"""Finding the labels at a path.

There is one rule. Every way to read a folder is a candidate (``candidates.py``). Predictions and the other task's
labels count only where there is nothing else. The first is read, and ``rivals.py`` stops if another one differs.
"""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmconsistent.data.formats.candidates import (
    DOCUMENTS,
    document_sources,
    first,
    for_task,
    has_plain_name,
    list_candidates,
    per_image_candidates,
)
from mmconsistent.data.formats.class_lists import is_class_list
from mmconsistent.data.formats.data_file import data_file_sources
from mmconsistent.data.formats.files import (
    SPLITS,
    children,
    file_ends,
    output_folders,
    read_json,
    split_in,
    split_named,
)
from mmconsistent.data.formats.per_image_layout import image_set_tree, is_image_list, single_file
from mmconsistent.data.formats.places import home, place, split_of
from mmconsistent.data.formats.source import FORMAT_NAMES, Source, Sources, Task
from mmconsistent.data.formats.survey import PER_IMAGE_SUFFIXES, Survey, is_prediction, kind_of
from mmconsistent.data.once import once
from mmconsistent.errors import UserError

_FORMATS = "COCO JSON, Pascal VOC, YOLO, Darknet, LabelMe, Label Studio JSON, CVAT XML, a CSV file or class folders"
_SHAPES_ON_IMAGES = (re.compile(rb'(?i)\.(jpe?g|png)"'), re.compile(rb'(?i)"(regions|b?box\w*|points|coordinates)"'))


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
        return first(self.sources).task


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
    source = sources.get("train") or first(sources)
    files = [file for own in sources.values() for file in own.label_files] if source.path.is_dir() else []
    return Path(os.path.commonpath({file.parent for file in files})) if files else source.path


def _named_file(path: Path) -> Layout:
    suffix, kind = path.suffix.lower(), kind_of(path)
    if is_class_list(path):
        survey = Survey(path.parent)
        return _choose(
            survey,
            per_image_candidates(survey, ["yolo"]) or per_image_candidates(survey.label_files_outside(), ["yolo"]),
            None,
        )
    if suffix in (".yaml", ".yml", ".data"):
        return Layout(data_file_sources(path))
    if suffix == ".txt":
        return _named_list(path) if is_image_list(path) else Layout({None: single_file("yolo", path)})
    if kind == "labelme" or (suffix == ".xml" and kind != "cvat"):
        return Layout({None: single_file(kind or "voc", path)})
    if suffix not in (".json", ".xml", ".csv", ".tsv"):
        advice = "Unpack it, and give the folder" if suffix in (".zip", ".tar", ".gz") else f"Use {_FORMATS}"
        raise UserError(f"{path}: not a label file that can be read. {advice}.")
    if not (sources := document_sources(path, kind or "coco")):
        raise UserError(f"{path}: no task in it has been annotated.")
    return Layout(sources, siblings=_siblings(path), is_prediction=is_prediction(path))


def _named_list(path: Path) -> Layout:
    tree = image_set_tree(path)
    in_own_folder = path.parent.name.lower() in ("splits", "split", "lists")
    survey = Survey(tree or (path.parent.parent if in_own_folder else path.parent))
    found = per_image_candidates(survey, ["voc"] if tree else PER_IMAGE_SUFFIXES)
    if not found:
        raise UserError(f"{path}: it lists images, but there are no label files for them in {survey.folder}.")
    kind = first(found[0]).kind
    files = tuple(survey.label_files(kind))
    whole = replace(first(found[0]), split=None, label_files=files, images=tuple(survey.reachable_images))
    others = [file for file in children(path.parent, ".txt") if file != path and split_named(file.stem)]
    return Layout({None: replace(whole, path=path)}, siblings=[replace(whole, path=file) for file in others])


def _siblings(path: Path) -> list[Source] | None:
    """The splits beside a named file. ``None`` where other labels lie there, whose images may be meant for anything."""
    siblings: list[Source] = []
    for file in children(path.parent, path.suffix.lower()):
        if file != path and (kind := kind_of(file)) in DOCUMENTS and not is_prediction(file):
            if file.name.endswith("label_next.csv"):
                continue
            if not has_plain_name(file):
                return None
            try:
                siblings += document_sources(file, kind).values()
            except UserError:
                return None
    return siblings


def _in_folder(survey: Survey, task: Task | None) -> Layout:
    labels, predictions, faults = list_candidates(survey, task)
    passed_over = {location(sources): "predictions" for sources in predictions}
    outputs = output_folders(survey.folder)
    if not for_task(labels, task):
        predictions += filter(None, (_in_output_folder(folder, task) for folder in outputs))
        if for_task(predictions, task) or (predictions and not labels):
            return replace(_choose(survey, predictions, task), is_prediction=True)
    if not labels and faults:
        raise faults[0]
    layout = _choose(survey, labels, task)
    passed_over |= dict.fromkeys(outputs, "our own output")
    doubt = _unknown_labels(survey) if first(layout.sources).kind == "class folders" else None
    return replace(
        layout, others=[*layout.others, *predictions], passed_over=passed_over | layout.passed_over, doubt=doubt
    )


def _choose(survey: Survey, candidates: list[Sources], task: Task | None) -> Layout:
    """The order only settles which of several equal candidates is read."""
    if not candidates:
        raise _no_labels(survey)
    wanted = for_task(candidates, task or "detection") or candidates
    has_train_table = any(first(own).path.name.lower() == "train.csv" and not first(own).split for own in wanted)

    def precedence(sources: Sources) -> tuple[bool | int, ...]:
        source, path = first(sources), location(sources)
        depth = len(home(path if path.is_dir() else path.parent, survey.folder).parts)
        # A Kaggle folder means its train.csv, whatever tables were made from it.
        is_whole = "val" in sources and not (has_train_table and source.split and source.kind.endswith("csv"))
        order = list(FORMAT_NAMES).index(source.kind)
        return source.kind == "class folders", depth, not is_whole, order, not has_plain_name(path)

    chosen, *rivals = sorted(wanted, key=precedence)
    for rival in list(rivals):  # the splits may have different formats
        ours, theirs = (_by_folder_name(own, survey.folder) for own in (chosen, rival))
        if None not in ours and None not in theirs and not set(ours) & set(theirs):
            chosen = ours | theirs
            rivals.remove(rival)
    unwanted = [own for own in candidates if own not in wanted]
    reasons = {location(own): f"labels for {first(own).task}" for own in unwanted if location(own) != survey.folder}
    return Layout(chosen, rivals, [*rivals, *unwanted], reasons, None if _has_test_list(survey, candidates) else [])


def _has_test_list(survey: Survey, candidates: list[Sources]) -> bool:
    """Whether a table without labels, as a competition gives, may claim images that the labels do not list."""
    used = {source.path for sources in candidates for source in sources.values()}
    tables = (file for file in survey.files if file.suffix.lower() == ".csv" and file not in used)
    return any(split_in(file.stem) == "test" or "submission" in file.stem.lower() for file in tables)


def _by_folder_name(sources: Sources, root: Path) -> Sources:
    return {split_of(str(location(sources)), place(str(root))): sources[None]} if None in sources else sources


def _in_output_folder(folder: Path, task: Task | None) -> Sources:
    try:
        return {} if (folder / "config.py").exists() else _in_folder(Survey(folder), task).sources
    except UserError:  # drawn pictures
        return {}


def _no_labels(survey: Survey) -> UserError:
    unknown = next((file for file in survey.by_kind[None] if file.suffix.lower() in (".json", ".xml")), None)
    if unknown and unknown.suffix.lower() == ".json":
        read_json(unknown)  # raises if it is damaged
    remark = f", which {unknown.relative_to(survey.folder)} is not" if unknown else ""
    return UserError(f"{survey.folder}: no labels found. Expected {_FORMATS}{remark}.")


def _unknown_labels(survey: Survey) -> str | None:
    """Folders need not be classes where a file lists shapes on images, or most images have a file of their name."""
    unknown = survey.by_kind[None]
    suspects = [file for file in unknown if survey.has_image(file)]
    if 2 * len(suspects) <= len(survey.images):
        suspects = [file for file in unknown if all(mark.search(file_ends(file)) for mark in _SHAPES_ON_IMAGES)]
    if not suspects:
        return None
    return f"{suspects[0]} seems to hold labels, but cannot be read. Export them as {_FORMATS}."
