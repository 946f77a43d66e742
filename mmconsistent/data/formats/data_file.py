"""The file that names a YOLO data set's classes and splits: Ultralytics' ``data.yaml``, or Darknet's ``obj.data``."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from mmconsistent.data.formats.class_lists import ClassList, read_class_list
from mmconsistent.data.formats.files import absolute, children, clean_name, read_bytes, read_lines, split_named
from mmconsistent.data.formats.locate import images_beside, locate_images
from mmconsistent.data.formats.places import labels_for
from mmconsistent.data.formats.source import Kind, Reading, Source, Sources
from mmconsistent.data.formats.survey import yolo_label_files
from mmconsistent.data.formats.yolo import read_yolo
from mmconsistent.data.images import find_images, walk_files
from mmconsistent.errors import UserError

MAX_YAML_BYTES = 2**20  # parsing takes seconds per MiB; 20,000 class names fit
_ANY_DEPTH = 99


def data_file_sources(path: Path) -> Sources:
    """Templates often list a test part that is absent or has no labels; that is none."""
    settings = _load(path)
    splits = [split for split in ("train", "val") if _entries(settings, split, path)]
    tests = [_resolve(entry, settings, path, None) for entry in _entries(settings, "test", path)]
    if any(_part(test).label_files for test in tests if test):
        splits.append("test")
    if not splits:
        raise UserError(f"{path}: it names no images. Add a line such as 'train: images/train'.")
    return {split: Source(_kind(path), path, split) for split in splits}


def finds_its_images(path: Path) -> bool:
    """False for the data file of another data set, as in a copy of a training repository."""
    try:
        settings = _load(path)
        entries = [*_entries(settings, "train", path), *_entries(settings, "val", path)]
    except UserError:
        return False
    return any(_resolve(entry, settings, path, None) for entry in entries)


def read_data_file(source: Source, images: Path | None) -> Reading:
    """``images`` replaces the file's ``path``. If the lists are not in it, it holds the images that they name."""
    path, split = source.path, source.split or "train"
    settings = _load(path)
    declared, entries = _class_list(settings, path), _entries(settings, split, path)
    found = [_resolve(entry, settings, path, images) for entry in entries]
    is_apart = images is not None and not any(own and own.is_relative_to(images) for own in found)
    pieces = []
    for entry in entries:
        if (own := _resolve(entry, settings, path, None if is_apart else images)) is None:
            raise UserError(f"{path}: the {split} images, '{entry}', are not found. Correct 'path' or '{split}'.")
        if not (piece := _part(own)).label_files and own.is_file():  # CVAT exports lists and labels without images
            piece = replace(_part(own.parent), path=own)
        pieces.append(piece)
    reading = read_yolo(source, images if is_apart else None, pieces, declared, "kpt_shape" in settings)
    return replace(reading, files=[*reading.files, path, declared.path])


def _kind(path: Path) -> Kind:
    return "obj.data" if path.suffix.lower() == ".data" else "data.yaml"


def _part(entry: Path) -> Source:
    """The images below a folder or in a list, and the label files beside them or in ``labels`` for ``images``."""
    if entry.is_dir():
        images = tuple(find_images(entry))
        folders = filter(None, [entry, labels_for(entry, _ANY_DEPTH)])
        files = [Path(file) for folder in folders for file in sorted(walk_files(folder)) if file[-4:].lower() == ".txt"]
    else:
        listed = locate_images(read_lines(entry), None, [entry.parent, entry.parent.parent])
        images = (*(image for image in dict.fromkeys(listed) if Path(image).is_file()), *images_beside(listed))
        parents = dict.fromkeys(Path(image).parent for image in images)
        folders = filter(None, (folder for parent in parents for folder in (parent, labels_for(parent, _ANY_DEPTH))))
        files = [file for folder in dict.fromkeys(folders) for file in children(folder, ".txt")]
    return Source("yolo", entry, label_files=tuple(yolo_label_files(files, images)), images=images)


def _load(path: Path) -> dict[str, Any]:
    if _kind(path) == "obj.data":
        lines = (line.partition("#")[0].partition("=") for line in read_lines(path, MAX_YAML_BYTES))
        settings = {key: value.strip().strip("\"'") for key, _, value in lines}
    else:
        try:
            # BaseLoader builds only text, lists and mappings, so a class called "no" or "007" keeps its name.
            settings = yaml.load(read_bytes(path, MAX_YAML_BYTES), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: not valid YAML in UTF-8 ({' '.join(str(error).split())}).") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path}: a YOLO data file has the keys 'train' and 'names'.")
    return {split_named(key) or key.strip().lower(): value for key, value in settings.items()}


def _class_list(settings: dict[str, Any], path: Path) -> ClassList:
    names, file, count_key = settings.get("names"), path, "nc"
    if _kind(path) == "obj.data":
        if (
            found := next((_resolve(e, settings, path, None) for e in _entries(settings, "names", path)), None)
        ) is None:
            raise UserError(f"{path}: the file of class names is not found. Write a line such as 'names = obj.names'.")
        names, file, count_key = list(read_class_list(found).names.values()), found, "classes"
    if isinstance(names, dict):
        if set(names) != {str(number) for number in range(len(names))}:
            raise UserError(f"{path}: the keys of 'names' must be the numbers 0 to {len(names) - 1}.")
        names = [names[str(number)] for number in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{path}: 'names' must list the class names, as in 'names: [cat, dog]'.")
    stated = settings.get(count_key, "")
    if isinstance(stated, str) and stated.isdecimal() and stated.lstrip("0") != str(len(names)):
        raise UserError(f"{path}: '{count_key}' is {stated}, but 'names' has {len(names)} entries.")
    return ClassList(file, dict(enumerate(map(clean_name, names))))


def _entries(settings: dict[str, Any], key: str, path: Path) -> list[str]:
    value = settings.get(key, [])
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise UserError(f"{path}: '{key}' must be a path or a list of paths.")
    return [entry.strip().replace("\\", "/") for entry in entries if entry.strip().lower() not in ("", "~", "null")]


def _resolve(entry: str, settings: dict[str, Any], path: Path, images: Path | None) -> Path | None:
    """Paths often date from another computer, and Roboflow's begin with a "../" too many: leading parts may go."""
    stated = [path.parent / Path(root).expanduser() for root in _entries(settings, "path", path)]
    roots = [images] if images else [*stated, path.parent]
    parts = Path(entry).parts
    if ".." in parts[:1] and not stated and (inside := roots[0].joinpath(*parts[1:])).exists():
        return inside
    # "images" alone would hold every split.
    tails = [Path(*parts[start:]) for start in range(1, len(parts)) if parts[start:] != ("images",)]
    places = [root / tail for tail in (Path(entry), *tails) for root in roots]
    if _kind(path) == "obj.data":  # Darknet runs in the folder above cfg/ and data/
        places += [path.parent / tail for tail in (Path(entry), *tails)] + [path.parent.parent / entry]
    return next((absolute(place) for place in places if place.exists()), None)
