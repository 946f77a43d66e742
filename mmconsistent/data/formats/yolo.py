"""YOLO: a text file per image with ``class cx cy w h`` as fractions, and a ``data.yaml`` with names and splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import (
    MAX_RECORD_BYTES,
    clean_name,
    coordinate,
    read_bytes,
    read_lines,
    read_text,
    split_named,
    subfolder,
)
from mmconsistent.data.formats.locate import locate_images
from mmconsistent.data.formats.rows import BoxRows, frame_for_fractions
from mmconsistent.data.images import find_images, walk_files
from mmconsistent.errors import UserError

MAX_YAML_BYTES = 2**20  # parsing takes seconds per MiB; 20,000 class names fit
MAX_CLASSES = 100_000
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_MAX_FRACTION = 2  # a box may overshoot its image, but larger numbers are pixels


def looks_like_yolo(path: Path) -> bool:
    with path.open("rb") as file:
        return b"names" in file.read(MAX_YAML_BYTES).lower()


def yolo_splits(path: Path) -> list[str]:
    """The splits of a YAML file. Templates often list a test part that is absent or has no labels; that is none."""
    settings = _load(path)
    splits = [split for split in ("train", "val") if _entries(settings, split, path)]
    tests = [_resolve(entry, settings, path, None) for entry in _entries(settings, "test", path)]
    if any(_label_file(image) for test in tests if test for image in _images_in(test)):
        splits.append("test")
    if not splits:
        raise UserError(f"{path}: it names no images. Add a line such as 'train: images/train'.")
    return splits


def read_yolo(path: Path, images: Path | None, split: str, missing: str) -> DetectionSet:
    """One split of a YAML file. ``images`` replaces the file's ``path``."""
    settings = _load(path)
    classes = _class_names(settings, path)
    files = []
    for entry in _entries(settings, split, path):
        if (source := _resolve(entry, settings, path, images)) is None:
            raise UserError(f"{path}: the {split} images, '{entry}', are not found. Correct 'path' or '{split}'.")
        files += _pairs(source)
    return _read_pairs(list(dict.fromkeys(files)), classes, path, missing, has_keypoints="kpt_shape" in settings)


def read_yolo_without_yaml(path: Path, images: Path | None, missing: str) -> DetectionSet:
    """One label file, or a folder of images. Names come from a ``classes.txt`` nearby, or else are the numbers."""
    home = path if path.is_dir() else path.parent
    if path.is_dir() and images is None:
        pairs = _pairs(subfolder(path, "images") or path)
    else:
        files = _label_files_in(subfolder(path, "labels") or path) if path.is_dir() else [path]
        names = [file.stem for file in files]
        found = locate_images(names, images, [home, *_swapped(home, "labels", "images")])
        pairs = [(Path(image), file) for image, file in zip(found, files, strict=True)]
    places = (home, home / "labels", *_swapped(home, "images", "labels"), home.parent, home.parent.parent)
    name_file = next((place / name for place in places for name in _NAME_FILES if (place / name).is_file()), None)
    return _read_pairs(pairs, read_lines(name_file) if name_file else None, path, missing)


def has_label_files(folder: Path) -> bool:
    labels = subfolder(folder, "labels")
    return bool(labels and _label_files_in(labels)) or any((folder / name).is_file() for name in _NAME_FILES)


def _load(path: Path) -> dict[str, Any]:
    try:
        # BaseLoader builds only text, lists and mappings, so a class called "no" or "007" keeps its name.
        settings = yaml.load(read_bytes(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML in UTF-8 ({' '.join(str(error).split())}).") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path}: a YOLO data file has the keys 'train' and 'names'.")
    return {split_named(key) or key.strip().lower(): value for key, value in settings.items()}


def _class_names(settings: dict[str, Any], path: Path) -> list[str]:
    names = settings.get("names")
    if isinstance(names, dict):
        if set(names) != {str(number) for number in range(len(names))}:
            raise UserError(f"{path}: the keys of 'names' must be the numbers 0 to {len(names) - 1}.")
        names = [names[str(number)] for number in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{path}: 'names' must list the class names, as in 'names: [cat, dog]'.")
    stated = settings.get("nc", "")
    if isinstance(stated, str) and stated.isdecimal() and stated.lstrip("0") != str(len(names)):
        raise UserError(f"{path}: 'nc' is {stated}, but 'names' has {len(names)} entries.")
    return [clean_name(name) for name in names]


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
    return next((root / tail for tail in (Path(entry), *tails) for root in roots if (root / tail).exists()), None)


def _images_in(source: Path) -> list[Path]:
    """The images below a folder, or those that a text file lists."""
    if source.is_dir():
        return [Path(image) for image in find_images(source)]
    return [Path(image) for image in locate_images(read_lines(source), None, [source.parent, source.parent.parent])]


def _pairs(source: Path) -> list[tuple[Path, Path | None]]:
    """Each image with its label file. A label file without an image comes with the path of the missing image."""
    pairs = [(image, _label_file(image)) for image in _images_in(source)]
    paired = {file for _, file in pairs}
    labels = next((folder for folder in _swapped(source, "images", "labels") if folder.is_dir()), None)
    for file in _label_files_in(labels) if labels else []:
        if labels and file not in paired:
            pairs.append((source / file.relative_to(labels).with_suffix(".jpg"), file))
    return pairs


def _swapped(path: Path, old: str, new: str) -> list[Path]:
    """The path with one folder called ``old`` renamed, for each such folder from the last."""
    parts = path.parts
    return [
        Path(*parts[:index], spelling, *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index].lower() == old
        for spelling in (new, new.title())
    ]


def _label_file(image: Path) -> Path | None:
    places = (*_swapped(image, "images", "labels"), *_swapped(image, "jpegimages", "labels"), image)
    files = (place.with_suffix(suffix) for place in places for suffix in (".txt", ".TXT"))
    return next((file for file in files if file.is_file()), None)


def _label_files_in(folder: Path) -> list[Path]:
    files = (Path(path) for path in sorted(walk_files(folder)) if path.lower().endswith(".txt"))
    return [file for file in files if file.name not in _NAME_FILES]


def _read_pairs(
    pairs: Sequence[tuple[Path, Path | None]],
    classes: list[str] | None,
    source: Path,
    missing: str,
    has_keypoints: bool = False,
) -> DetectionSet:
    if not any(file for _, file in pairs):
        raise UserError(f"{source}: no label files found. The labels of images/a.jpg belong in labels/a.txt.")
    rows = BoxRows()
    without_file = [image for image, file in pairs if file is None]
    if missing == "unlabeled" or (missing == "validation" and 2 * len(without_file) > len(pairs)):
        rows.unlabeled, pairs = without_file, [pair for pair in pairs if pair[1]]
    sizes = [frame_for_fractions(str(image)) for image, _ in pairs]
    for index, ((_, file), (width, height)) in enumerate(zip(pairs, sizes, strict=True)):
        if file is None:  # YOLO's way to say that the image shows no object
            continue
        try:
            lines = read_text(file, MAX_RECORD_BYTES).splitlines()
        except UserError as error:
            rows.fault(file, error)
            continue
        for number, line in enumerate(lines, 1):
            if fields := line.partition("#")[0].split():
                try:
                    x1, y1, x2, y2 = _corners(fields[1:5] if has_keypoints else fields[1:])
                    name = _class_name(fields[0], classes)
                    rows.add(index, name, (x1 * width, y1 * height, x2 * width, y2 * height))
                except ValueError as error:
                    rows.fault(file, error, f"line {number}")
    numbers = [str(number) for number in range(max(map(int, rows.names), default=-1) + 1)] if not classes else []
    return rows.finish([str(image) for image, _ in pairs], sizes, classes or numbers)


def _class_name(field: str, classes: list[str] | None) -> str:
    number, count = coordinate(field), len(classes) if classes else MAX_CLASSES
    if not number.is_integer() or not 0 <= number < count:
        raise ValueError(f"class {field} is not one of 0 to {count - 1}")
    return classes[int(number)] if classes else str(int(number))


def _corners(fields: list[str]) -> tuple[float, float, float, float]:
    """From a box, a box and its confidence, or a polygon."""
    values = [coordinate(field) for field in fields]
    if len(values) < 4 or (len(values) > 5 and len(values) % 2):
        raise ValueError("expected 'class x_centre y_centre width height', separated by spaces")
    if max(map(abs, values)) > _MAX_FRACTION:
        raise ValueError("coordinates must be fractions of the image's width and height, not pixels")
    if len(values) > 5:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
