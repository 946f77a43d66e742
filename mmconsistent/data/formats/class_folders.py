"""Classification from a folder per class."""

from pathlib import Path

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats.files import children, read_lines, sorted_names, split_in, split_named
from mmconsistent.data.formats.places import is_unlabelled_folder
from mmconsistent.data.formats.source import Findings, Reading, Source, Sources
from mmconsistent.data.images import IMAGE_SUFFIXES, PathList, find_images, is_image_name, walk_files
from mmconsistent.errors import UserError

_CONTAINERS = ("images", "jpegimages", "imgs", "img")


def class_folder_sources(folder: Path) -> Sources:
    """Nothing where the folders are no classes. Raises where they can be read in two ways."""
    names = class_names(folder)
    if len(names) < 2:
        inner = class_folder_sources(folder / names[0]) if names else {}
        return {"train": inner[None]} if list(inner) == [None] and split_named(names[0]) == "train" else inner
    if (folder / "classes.txt").is_file() and set(names) <= set(read_lines(folder / "classes.txt")):
        return {None: _source(folder)}
    inside = {name: [] if children(folder / name, *IMAGE_SUFFIXES) else class_names(folder / name) for name in names}
    splits = {name: split for name in names if (split := split_named(name) or (inside[name] and split_in(name)))}
    training = [name for name, split in splits.items() if split == "train"]
    if training and len(set(splits.values())) > 1:
        if (sources := _splits(folder, splits)) or len(names) < len(splits) + 2:
            return sources
        raise UserError(
            f"{folder}: {_listed(list(splits))} could be classes, or splits without class folders. If they are "
            f"classes, list all the classes in {folder / 'classes.txt'}, one per line."
        )
    if any(name.lower() in _CONTAINERS for name in names):
        return {}
    subfolders = inside[names[0]]
    if all(own and all(map(split_named, own)) for own in inside.values()):  # cat/train, cat/val
        return {split_named(name): _source(folder, split_named(name)) for own in inside.values() for name in own}
    if training and len(inside[training[0]]) > 1 and split_named(training[0]):
        subfolders, way_out = inside[training[0]], f"give {folder / training[0]}"
    elif len(subfolders) > 1 and all(own == subfolders for own in inside.values()):
        way_out = f"give {folder / names[0]} and each other folder as a set of its own"
    else:
        return {None: _source(folder)}
    raise UserError(
        f"{folder}: the classes could be {_listed(names)}, or the folders in them, {_listed(subfolders)}. For the "
        f"first, list their names in {folder / 'classes.txt'}, one per line. For the second, {way_out}."
    )


def class_names(folder: Path) -> list[str]:
    """The names of the subfolders that hold images, sorted."""
    folders = (child for child in children(folder) if not is_unlabelled_folder(child.name))
    return sorted_names(child.name for child in folders if any(map(is_image_name, walk_files(child))))


def read_class_folders(source: Source) -> Reading:
    """In ``val`` or ``test`` beside ``train``, the training classes come first, so that the labels agree."""
    folder, own = source.path, class_names(source.path)
    siblings = children(folder.parent) if split_named(folder.name) else []
    training = [name for sibling in siblings if split_named(sibling.name) == "train" for name in class_names(sibling)]
    classes = tuple(dict.fromkeys(training + own))
    images_per_class = [_images(folder / name, source.split) if name in own else [] for name in classes]
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in images_per_class])
    paths = PathList(path for images in images_per_class for path in images)
    pools = [
        child for child in children(folder) if is_unlabelled_folder(child.name) and source.split in (None, "train")
    ]
    unlabeled = PathList(path for pool in pools for path in find_images(pool))
    findings = Findings()
    for stray in children(folder, *IMAGE_SUFFIXES):
        findings.fault(stray, "the image is in no class folder; move it into one, or out of the data set")
    return Reading(
        ClassificationSet(classes, paths, labels, unlabeled=unlabeled), findings, children(folder, "classes.txt")
    )


def _splits(folder: Path, splits: dict[str, str]) -> Sources:
    """A split's folder without class folders, such as a competition's test images, is no part."""
    sources: Sources = {}
    for name, split in sorted(splits.items(), key=lambda item: "trainval" in item[0].lower()):
        part = folder / name
        while len(inner := class_names(part)) == 1 and (split_in(inner[0]) == split or inner[0].lower() in _CONTAINERS):
            part /= inner[0]  # archives unpack into a folder of their own name
        if inner and split in sources and "trainval" not in name.lower():
            raise UserError(f"Several places could hold the {split} labels: {sources[split].path}, {part}. Name one.")
        if inner:
            sources.setdefault(split, _source(part))
    return sources if "train" in sources else {}


def _source(folder: Path, split: str | None = None) -> Source:
    return Source("class folders", folder, split, "classification")


def _images(folder: Path, split: str | None) -> list[str]:
    parts = [folder] if split is None else [child for child in children(folder) if split_named(child.name) == split]
    return [image for part in parts for image in find_images(part)]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + ", ..." * (len(names) > 3)
