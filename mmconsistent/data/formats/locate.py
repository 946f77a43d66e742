"""Finding the images that an annotation file names. Lists folders; opens no image."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from mmconsistent.data.formats.files import children, split_in, split_named
from mmconsistent.data.images import IMAGE_SUFFIXES, existing_spelling, find_images, is_hidden, is_image_name

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data", "photos")
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)")  # Label Studio puts it before the name of each file
_PROBES = 50  # names that are tried in each folder to choose among them


def usual_folders(annotations: Path, split: str | None = None) -> list[Path]:
    """Where the images of an annotation file usually lie, the most likely first."""
    home = annotations.parent
    split = split or split_in(annotations.stem)
    own_name = re.sub(r"^(instances|image_info|lvis_v1)_", "", annotations.stem.lower())
    has_own_folder = re.match("ann|.*label", home.name.lower()) is not None
    specific, general = [], []
    for base in [home, home.parent] if has_own_folder else [home]:
        containers = [base, *(child for child in children(base) if child.name.lower() in IMAGE_FOLDERS)]
        general += containers
        for child in (child for container in containers for child in children(container)):
            if child.name.lower() == own_name or (split and split_in(child.name) == split):
                specific += [child, *(inner for inner in children(child) if inner.name.lower() in IMAGE_FOLDERS)]
    specific.sort(key=lambda folder: folder.name.lower() != own_name)
    # Kaggle keeps the images of every labelled split in train_images.
    training = [child for child in children(home) if split_named(child.name) == "train"]
    return [*specific, *general, *(training if annotations.suffix.lower() != ".json" else []), home.parent]


def split_folder(images: Path, split: str | None) -> Path:
    """The split's own subfolder where ``images`` only holds folders such as ``train`` and ``val``."""
    own = [child for child in children(images) if split and split_named(child.name) == split]
    return own[0] if len(own) == 1 and not children(images, *IMAGE_SUFFIXES) else images


def locate_images(names: Sequence[str], images: Path | None, folders: Sequence[Path]) -> list[str]:
    """A path for each name, in ``images`` or else in the one of ``folders`` that holds the most of them.

    A name may have Windows separators, leading folders from another computer, another letter case or no extension.
    One that matches no file, or that could mean another name's file, gets the path at which it was expected.
    """
    finder = ImageFinder()
    probes = names[:: max(len(names) // _PROBES, 1)]
    root = images or max(folders, key=lambda folder: sum(finder.find(folder, name) is not None for name in probes))
    found = [finder.find(root, name) for name in names]
    if images and not any(found):
        found = _find_in_subfolders(images, names)
    claims = Counter(path for path, _ in set(zip(found, names, strict=True)))
    pairs = zip(found, names, strict=True)
    return [path if path and claims[path] == 1 else _expected_path(root, name) for path, name in pairs]


def locate_exported(names: Sequence[str], images: Path | None, export: Path) -> list[str]:
    """For a labelling tool's export, which comes without images: they may be anywhere below its folder."""
    paths = locate_images(names, images, [*usual_folders(export), *children(export.parent)])
    if images is None and (count := sum(Path(path).is_file() for path in paths)) < len(paths):
        deeper = _find_in_subfolders(export.parent, names)
        claims = Counter(filter(None, deeper))
        if len(claims) > count:
            return [found if found and claims[found] == 1 else path for found, path in zip(deeper, paths, strict=True)]
    return paths


def images_beside(paths: Iterable[str]) -> list[str]:
    """The other images in the folders of these."""
    known, finder = set(paths), ImageFinder()
    folders = sorted({posixpath.dirname(path) for path in known})
    names = ((folder, name) for folder in folders for name in sorted(finder.listing(folder)))
    found = (f"{folder}/{name}" for folder, name in names if is_image_name(name) and not is_hidden(name))
    return [path for path in found if path not in known]


class ImageFinder:
    """Looks names up in folders, and lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[str, frozenset[str]] = {}
        self._loose_listings: dict[str, dict[str, list[str]]] = {}

    def find(self, folder: Path, name: str) -> str | None:
        if name in self.listing(plain := str(folder)):  # the usual case, ahead of the slow ones
            return posixpath.normpath(f"{plain}/{name}")
        if "\\" in name and os.path.isfile(literal := posixpath.join(folder, name)):  # noqa: PTH113 (never raises)
            return literal
        parent, base = posixpath.split(_expected_path(folder, name))
        if base in self.listing(parent):
            return posixpath.join(parent, base)
        parts = name.strip().replace("\\", "/").split("/")
        tails = (posixpath.join(folder, *parts[start:-1]) for start in range(len(parts)))
        for candidate in (parent, *tails):
            if parts[-1] in self.listing(candidate):
                return posixpath.join(candidate, parts[-1])
            for key in lookup_keys(parts[-1]):
                if len(matches := self._loose_listing(candidate).get(key, [])) == 1:
                    return posixpath.join(candidate, matches[0])
        return None if name.isascii() else existing_spelling(_expected_path(folder, name))

    def listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            try:
                with os.scandir(folder) as entries:
                    self._listings[folder] = frozenset(entry.name for entry in entries if not entry.is_dir())
            except (OSError, ValueError):
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def _loose_listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._loose_listings:
            self._loose_listings[folder] = defaultdict(list)
            for name in filter(is_image_name, self.listing(folder)):
                for key in loose_keys(name):
                    self._loose_listings[folder][key].append(name)
        return self._loose_listings[folder]


def _expected_path(folder: Path, name: str) -> str:
    name = name.replace("\\", "/")
    # ".." leaves the real folder, not the link to it.
    return posixpath.normpath(posixpath.join(folder.resolve() if name.startswith("..") else folder, name))


def _find_in_subfolders(folder: Path, names: Sequence[str]) -> list[str | None]:
    by_key = defaultdict(list)
    for path in find_images(folder):
        for key in loose_keys(Path(path).name):
            by_key[key].append(path)
    found = []
    for name in names:
        tail = "/" + _fold(name.replace("\\", "/"))
        own, *uploaded = lookup_keys(posixpath.basename(tail))
        matches = [path for path in by_key[own] if any(key.endswith(tail) for key in _with_stem(_fold(path)))]
        matches = matches or by_key[uploaded[0] if uploaded else own]
        found.append(matches[0] if len(matches) == 1 else None)
    return found


def loose_keys(image_name: str) -> set[str]:
    """The keys under which an image is found when labels do not spell its name exactly."""
    names = _with_stem(_fold(image_name))
    return {*names, *map(_as_uploaded, names)}


def lookup_keys(name: str) -> list[str]:
    """The keys to try, in turn, for a name that labels give."""
    prefix = _UPLOAD_PREFIX.match(name)
    return [_fold(name), *([_as_uploaded(_fold(unquote(name[prefix.end() :])))] if prefix else [])]


def _with_stem(name: str) -> tuple[str, str]:
    return name, name.rpartition(".")[0]


def _as_uploaded(name: str) -> str:
    """An upload loses its spaces and signs. No file's name has the slash, so only uploads are matched this loosely."""
    return "/" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()  # macOS stores accents as separate characters
