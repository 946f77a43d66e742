"""Dividing label files that come one per image (YOLO, Pascal VOC, LabelMe) into data sets and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mmconsistent.data.formats.files import children, file_ends, has_yolo_line, split_in, split_named, subfolder
from mmconsistent.data.formats.places import (
    ImageIndex,
    is_image_folder,
    is_label_folder,
    place,
    shared_place,
    split_of,
)
from mmconsistent.data.formats.source import Kind, Source, Sources, Task
from mmconsistent.data.formats.survey import Survey, images_near
from mmconsistent.data.images import IMAGE_SUFFIXES, is_image_name
from mmconsistent.errors import UserError

_NOT_PHOTOS = re.compile(r"mask|segmentation|visuali[sz]|thumbnail|^depth$|^runs$", re.IGNORECASE)


def per_image_sets(survey: Survey, kind: Kind, files: Sequence[Path]) -> Iterator[Sources]:
    trees = {tree for file in survey.files if file.suffix.lower() == ".txt" and (tree := image_set_tree(file))}
    for root, own in _data_sets(survey.folder, trees, files):
        elsewhere = tuple(f"{tree}/" for tree in trees if not root.is_relative_to(tree))
        inside = "" if root == survey.folder else f"{root}/"
        images = [
            image for image in survey.reachable_images if image.startswith(inside) and not image.startswith(elsewhere)
        ]
        whole = Source(kind, root, None, _task(kind, own), tuple(own), tuple(images), survey.class_lists)
        lists, by_folder = _lists(survey, whole), _by_folder(whole)
        if not lists or ("train" not in lists and set(lists) <= set(by_folder)):
            yield by_folder
        elif "train" in lists or root in trees:
            scored: Sources = {split: by_folder[split] for split in ("val", "test") if split in by_folder}
            yield scored | {split: replace(whole, path=file) for split, file in lists.items()}
        else:
            raise UserError(
                f"{min(lists.values())}: there is no list of the other images. Write a train.txt beside it."
            )


def single_file(kind: Kind, file: Path) -> Source:
    images = list(map(str, children(file.parent, *IMAGE_SUFFIXES))) or images_near(file.parent)
    return Source(kind, file, None, _task(kind, [file]), (file,), tuple(images))


def is_image_list(file: Path) -> bool:
    """Whether a text file lists images, as Darknet's ``train.txt`` and the files in VOC's ``ImageSets`` do."""
    lines = file_ends(file).decode(errors="replace").strip().splitlines()
    return bool(lines) and (image_set_tree(file) is not None or any(is_image_name(line.strip()) for line in lines[:5]))


def image_set_tree(file: Path) -> Path | None:
    return next((folder.parent for folder in file.parents[:2] if folder.name.lower() == "imagesets"), None)


def _task(kind: Kind, files: Sequence[Path]) -> Task:
    """LabelMe's flags are classes of whole images, where nothing is drawn."""
    if kind != "labelme" or any(b'"points"' in file_ends(file) for file in files):
        return "detection"
    has_flag = any(re.search(rb'"flags"\s*:\s*\{[^}]*true', file_ends(file)) for file in files)
    return "classification" if has_flag else "detection"


def _data_sets(folder: Path, trees: set[Path], files: Sequence[Path]) -> Iterator[tuple[Path, list[Path]]]:
    """Folders such as monday/ and tuesday/ make one set. A VOC tree is its own, and so is what lies beside labels/."""
    by_root = defaultdict(list)
    for file in files:
        by_root[next((above for above in file.parents if above in trees), folder) if trees else folder].append(file)
    for root, own in by_root.items():
        top = len(_top(own).parts)
        in_tree = [_is_in_label_folder(file.parts[top:-1]) for file in own]
        for wanted in sorted(set(in_tree), reverse=True):
            yield root, [file for file, is_in in zip(own, in_tree, strict=True) if is_in == wanted]


def _top(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath({file.parent for file in files}))


def _is_in_label_folder(names: Sequence[str]) -> bool:
    return any(map(is_label_folder, names[: 2 if names and split_of(names[0]) else 1]))


def _lists(survey: Survey, whole: Source) -> dict[str | None, Path]:
    """The list of each split. ``trainval.txt`` is the training part only where there is no ``train.txt``."""
    if image_sets := subfolder(whole.path, "imagesets"):
        files = [
            file for file in children(subfolder(image_sets, "main") or image_sets, ".txt") if split_named(file.stem)
        ]
        return {split_named(file.stem): file for file in reversed(files) if is_image_list(file)}
    top, labels = _top(whole.label_files), set(whole.label_files)
    stems = {file.stem.casefold() for file in labels}
    lists: dict[str | None, Path] = {}
    for file in survey.files:
        is_above = top.is_relative_to(file.parent) or (file.parent.name.lower() in ("splits", "split", "lists"))
        if file.suffix.lower() == ".txt" and file not in labels and is_above and (split := split_in(file.stem)):
            lines = file_ends(file).decode(errors="replace").casefold().replace("\\", "/").splitlines()
            names = {name for line in lines for name in (line.strip(), Path(line.strip()).stem)}
            if not has_yolo_line(file) and stems & names:
                lists[split] = min(lists.get(split, file), file, key=lambda own: len(own.name))
    return lists


def _by_folder(whole: Source) -> Sources:
    """Splits by the folders of the label files, or else of their images."""
    index = ImageIndex(whole.images)
    images_of = {file: index.find(file) for file in whole.label_files}
    paired = {image for images in images_of.values() for image in images}
    shared = shared_place({place(str(file.parent)) for file in images_of})

    def split_of_image(image: str) -> str | None:
        return split_of(image.rpartition("/")[0], shared)

    files: dict[str | None, list[Path]] = defaultdict(list)
    for file, images in images_of.items():
        files[split_of(str(file.parent), shared) or next(map(split_of_image, images), None)].append(file)
    if not {"val", "test"} & set(files):  # "train" beside "car" and "bus" is no split
        files = {None: list(whole.label_files)}
    elif None in files:
        files.setdefault("train", files.pop(None))  # beside a train folder, they are in no split

    without_labels = [image for image in _photos(whole, images_of) if image not in paired]
    sources: Sources = {}
    for split, own in files.items():
        images = [image for file in own for image in images_of[file]]
        folders = {split} if split in ("val", "test") else {"train", *map(split_of_image, images or [""])}
        images += [image for image in without_labels if split_of_image(image) in folders]
        sources[split] = replace(whole, split=split, label_files=tuple(own), images=tuple(sorted(set(images))))
    return sources


def _photos(whole: Source, images_of: dict[Path, list[str]]) -> list[str]:
    """The images that could have had a label file: no masks, and only those in images/ if the labelled ones are."""

    def names(folder: str) -> list[str]:
        return folder.removeprefix(str(whole.path)).split("/")

    pairs = {(str(file.parent), image.rpartition("/")[0]) for file, images in images_of.items() for image in images}
    used = {name for _, folder in pairs for name in names(folder)}
    is_apart = bool(pairs) and all(own != folder and any(map(is_image_folder, names(folder))) for own, folder in pairs)
    containers = set(filter(is_image_folder, used))
    wanted = {
        folder
        for folder in {image.rpartition("/")[0] for image in whole.images}
        if not any(_NOT_PHOTOS.search(name) for name in names(folder) if name not in used)
        and (not is_apart or containers.intersection(names(folder)))
    }
    return [image for image in whole.images if image.rpartition("/")[0] in wanted]
