"""Working out what a path holds: its format, its task and its splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mmconsistent.data.formats import voc, yolo
from mmconsistent.data.formats.box_csv import box_columns
from mmconsistent.data.formats.class_folders import class_names
from mmconsistent.data.formats.coco import looks_like_coco
from mmconsistent.data.formats.files import SPLITS, children, split_in, split_named, subfolder
from mmconsistent.data.formats.label_csv import label_column
from mmconsistent.data.formats.table import read_table
from mmconsistent.errors import UserError

Task = Literal["detection", "classification"]
Kind = Literal["coco", "voc", "yolo", "yolo without yaml", "box csv", "label csv", "class folders"]

_NOT_LABELS = re.compile(r"captions|person_keypoints|image_info|panoptic|stuff|unlabel|.*submission", re.IGNORECASE)
_MAX_WRAPPERS = 8  # a folder with more subfolders is no mere wrapper around a data set


@dataclass(frozen=True)
class Source:
    kind: Kind
    path: Path
    split: str | None = None  # the part to take from a file that holds several

    @property
    def task(self) -> Task:
        return "classification" if self.kind in ("label csv", "class folders") else "detection"


Sources = dict[str | None, Source]  # by split; a data set without splits has the one key None


def find_sources(path: Path, task: Task | None = None) -> Sources:
    """The labels at a path. ``task`` decides where a folder has both class folders and boxes."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    sources = _in_folder(path, task) if path.is_dir() else _in_file(path)
    if not sources:
        for file in children(path, ".csv", ".tsv"):
            _in_table(file)  # raises what is wrong with it
        raise UserError(
            f"{path}: no labels found. Expected COCO JSON, Pascal VOC XML, a YOLO data.yaml, a CSV file, or a folder "
            "of images per class."
        )
    return {split: sources[split] for split in (*SPLITS, None) if split in sources}


def _in_file(path: Path) -> Sources:
    match path.suffix.lower():
        case ".json":
            return {None: Source("coco", path)}
        case ".xml":
            return {None: Source("voc", path)}
        case ".yaml" | ".yml":
            return {split: Source("yolo", path, split) for split in yolo.yolo_splits(path)}
        case ".csv" | ".tsv":
            return _in_table(path)
        case ".txt":
            is_image_set = "imagesets" in (path.parent.name.lower(), path.parent.parent.name.lower())
            return {None: Source("voc" if is_image_set else "yolo without yaml", path)}
    raise UserError(f"{path}: not a label file that can be read. Use .json (COCO), .xml (VOC), .yaml (YOLO) or .csv.")


def _in_table(path: Path) -> Sources:
    table = read_table(path)
    kind: Kind = "box csv" if box_columns(table) else "label csv"
    if kind == "label csv" and label_column(table) is None:
        raise UserError(f"{path}: no label column among {', '.join(table.header)}. Call it 'label'.")
    return {split: Source(kind, path, split) for split in table.by_split()}


def _in_folder(folder: Path, task: Task | None) -> Sources:
    if task == "classification":
        return _tables(folder) or _class_folders(folder) or _in_folder(folder, None)
    return _structured(folder) or _wrapped(folder) or _loose_files(folder) or _class_folders(folder)


def _structured(folder: Path) -> Sources:
    return _yaml(folder) or _coco(folder) or _voc_tree(folder) or _tables(folder) or _per_split(folder, _one_split)


def _one_split(folder: Path) -> Source | None:
    sources = _coco(folder) or _voc_tree(folder) or _tables(folder) or _loose_files(folder)
    return next(iter(sources.values())) if len(sources) == 1 else None


def _per_split(folder: Path, find: Callable[[Path], Source | None]) -> Sources:
    parts = {child: split for child in children(folder) if (split := split_named(child.name))}
    found = {child: source for child in parts if (source := find(child))}
    return {split: found[child] for split, child in _one_each((parts[child], child) for child in found).items()}


def _one_each(candidates: Iterable[tuple[str | None, Path]]) -> dict[str | None, Path]:
    """The one path of each split. Beside named splits, a path of no split counts only as the missing training part."""
    by_split = defaultdict(list)
    for split, path in candidates:
        by_split[split].append(path)
    if len(by_split) > 1 and None in by_split:
        by_split.setdefault("train", by_split.pop(None))
    for split, paths in by_split.items():
        plain = [
            path for path in paths if split_named(path.stem.removeprefix("instances_")) and "trainval" not in path.stem
        ]
        if len(paths) > 1 and len(plain) != 1:
            listing = ", ".join(map(str, paths[:5]))
            raise UserError(f"Several places could hold the {split or 'training'} labels: {listing}. Name one of them.")
        by_split[split] = plain or paths
    return {split: paths[0] for split, paths in by_split.items()}


def _label_files(folder: Path, *suffixes: str) -> list[Path]:
    places = [folder, *filter(None, [subfolder(folder, "annotations", "annotation", "labels")])]
    return [file for place in places for file in children(place, *suffixes) if not _NOT_LABELS.match(file.name)]


def _yaml(folder: Path) -> Sources:
    files = [file for file in children(folder, ".yaml", ".yml") if yolo.looks_like_yolo(file)]
    files = [file for file in files if file.stem.lower() == "data"] or files
    return _in_file(_one_each((None, file) for file in files)[None]) if files else {}


def _coco(folder: Path) -> Sources:
    files = [file for file in _label_files(folder, ".json") if looks_like_coco(file)]
    return {split: Source("coco", file) for split, file in _one_each((split_in(f.stem), f) for f in files).items()}


def _voc_tree(folder: Path) -> Sources:
    annotations = subfolder(folder, "annotations")
    if annotations is None or not voc.xml_files(annotations):
        return {}
    lists: Sources = {split: Source("voc", file) for split, file in voc.image_sets(folder).items()}
    return lists or _per_split(annotations, lambda part: Source("voc", part)) or {None: Source("voc", annotations)}


def _tables(folder: Path) -> Sources:
    # `predict` writes its ranking beside the labels.
    files = [file for file in _label_files(folder, ".csv", ".tsv") if not file.name.endswith("label_next.csv")]
    readable = {}
    for file in files:
        try:
            readable[file] = _in_table(file)
        except UserError:  # folders hold other tables too, such as a test list without labels
            if split_named(file.stem) in ("train", "val"):
                raise
    chosen = _one_each((split_in(file.stem), file) for file in readable)
    if len(chosen) == 1 and None not in (own_splits := readable[next(iter(chosen.values()))]):
        return own_splits
    return {
        split: source
        for split, file in chosen.items()
        if (source := readable[file].get(split) or readable[file].get(None))
    }


def _wrapped(folder: Path, depth: int = 2) -> Sources:
    """A data set one or two folders down, as archives unpack: VOCdevkit/VOC2007."""
    inner = children(folder)
    if not depth or len(inner) > _MAX_WRAPPERS:
        return {}
    found = {child: sources for child in inner if (sources := _structured(child) or _wrapped(child, depth - 1))}
    if len(found) > 1:
        raise UserError(f"{folder} holds several data sets: {', '.join(child.name for child in found)}. Name one.")
    return next(iter(found.values()), {})


def _loose_files(folder: Path) -> Sources:
    if any(map(voc.looks_like_voc, voc.xml_files(folder))):
        return {None: Source("voc", folder)}
    if not yolo.has_label_files(folder):
        return {}
    by_split = _per_split(subfolder(folder, "images") or folder, lambda part: Source("yolo without yaml", part))
    return by_split or {None: Source("yolo without yaml", folder)}


def _class_folders(folder: Path) -> Sources:
    names = class_names(folder)
    if any(split_named(name) == "train" for name in names):
        return _per_split(folder, lambda part: Source("class folders", part) if class_names(part) else None)
    if len(names) == 1 and (inner := _class_folders(folder / names[0])):
        return inner
    return {None: Source("class folders", folder)} if len(names) > 1 else {}
