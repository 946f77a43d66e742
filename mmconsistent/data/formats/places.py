"""What folder names mean, and which image goes with a label file.

A folder's *place* is its path without the words that only say what kind of file it holds. So ``labels/train``,
``train/images`` and ``obj_train_data`` are all the place ``("train",)``, and files of one place and name
belong together.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from mmconsistent.data.formats.files import children, split_named
from mmconsistent.data.formats.locate import IMAGE_FOLDERS, lookup_keys, loose_keys

Place = tuple[str, ...]

_LABEL_WORDS = (
    *("labels", "label", "annotations", "annotation", "anns", "ann", "annots", "labelme"),
    *("xml", "xmls", "txt", "txts", "json", "jsons"),
)
_KIND_WORDS = {*_LABEL_WORDS, *IMAGE_FOLDERS, "yolo", "darknet", "obj", "voc", "pascal", "files"}
_UNLABELLED = re.compile("(unlabell?ed|unannotated|unsorted|tolabel)(images|data|photos)?")
_MAX_SHARED_FOLDERS = 4  # folder names that are compared to tell files of one name apart


def is_label_folder(name: str) -> bool:
    return any(word in _LABEL_WORDS for word in _words(name))


def is_image_folder(name: str) -> bool:
    return any(word in IMAGE_FOLDERS for word in _words(name)) and not is_label_folder(name)


def is_unlabelled_folder(name: str) -> bool:
    return _UNLABELLED.fullmatch("".join(_words(name))) is not None


@lru_cache(2**12)
def place(folder: str) -> Place:
    names = (" ".join(word for word in _words(name) if word not in _KIND_WORDS) for name in folder.split("/"))
    return tuple((name.isalpha() and split_named(name)) or name for name in names if name)


def split_of(folder: str, above: Place = ()) -> str | None:
    """The split that a folder's path names first, after the part that it shares with the place ``above``."""
    own = place(folder)
    return next(filter(None, map(split_named, own[len(shared_place([own, above])) :])), None)


def shared_place(places: Iterable[Place]) -> Place:
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*places, strict=False)))


def home(folder: Path, root: Path) -> Path:
    """The folder of the data set that ``folder`` is a part of: ``set/train/labels`` gives ``set``."""
    while folder != root and folder.is_relative_to(root) and all(map(split_named, place(folder.name))):
        folder = folder.parent
    return folder


def images_for(labels: Path, depth: int = 2) -> Path | None:
    """``images/train`` for ``labels/train``. The word is among the path's last ``depth`` names."""
    return _counterpart(labels, depth, to_labels=False)


def labels_for(images: Path, depth: int = 2) -> Path | None:
    return _counterpart(images, depth, to_labels=True)


def _counterpart(folder: Path, depth: int, to_labels: bool) -> Path | None:
    is_own, is_other = (is_image_folder, is_label_folder) if to_labels else (is_label_folder, is_image_folder)
    usual = _LABEL_WORDS if to_labels else IMAGE_FOLDERS
    for level in [folder, *folder.parents][:depth]:
        if is_own(level.name):
            others = [other for other in children(level.parent) if is_other(other.name)]
            others = [other for other in others if place(other.name) == place(level.name)]
            others.sort(key=lambda other: (*usual, other.name.lower()).index(other.name.lower()))
            for other in others:
                if (found := other / folder.relative_to(level)).is_dir():
                    return found
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\s_.\-]+", name.casefold())


class ImageIndex:
    """Finds the images that a label file's name and place point to. Opens no file."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_place: dict[Place, list[str]] = defaultdict(list)
        for image in images:
            self._by_place[place(image.rpartition("/")[0])].append(image)
        self._by_name = cache(self._by_name_in)  # most sets need few of their folders, or none

    def find(self, label_file: Path, name: str | None = None) -> list[str]:
        """The images called ``name``, or else like the label file. Several differ only in their extension."""
        name, folder = label_file.stem if name is None else name, str(label_file.parent)
        for key in lookup_keys(name):
            if place(folder) in self._by_place:
                found = _in_nearest_folder(self._by_name(place(folder)).get(key, []), folder)
            else:
                found = self._elsewhere(folder, key)
            if found:
                same_stem = [image for image in found if image.rpartition(".")[0].endswith(f"/{name}")]
                return same_stem or [image for image in found if image.endswith(f"/{name}")] or found
        return []

    def find_nearby(self, label_file: Path) -> list[str]:
        """Like ``find``, but only in the label file's own place."""
        return self.find(label_file) if place(str(label_file.parent)) in self._by_place else []

    def _by_name_in(self, own: Place) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for image in self._by_place[own]:
            for key in loose_keys(image.rpartition("/")[2]):
                by_name[key].append(image)
        return by_name

    @cached_property
    def _by_ending(self) -> dict[tuple[Place, str], list[str]]:
        by_ending: dict[tuple[Place, str], list[str]] = defaultdict(list)
        for own in self._by_place:
            for key, images in self._by_name_in(own).items():
                for length in range(min(len(own), _MAX_SHARED_FOLDERS) + 1):
                    by_ending[own[len(own) - length :], key] += images
        return by_ending

    def _elsewhere(self, folder: str, key: str) -> list[str]:
        """For labels in a place without images: the one folder that has the name, and whose path ends most alike."""
        own, names = place(folder), folder.split("/")
        # labels/monday/a.txt is not for images/tuesday/a.jpg.
        is_subfolder = len(self._by_place) > 1 and is_label_folder(names[-2]) and not is_label_folder(names[-1])
        for length in range(min(len(own), _MAX_SHARED_FOLDERS), is_subfolder - 1, -1):
            if found := self._by_ending.get((own[len(own) - length :], key)):
                other = found[0].rpartition("/")[0]
                splits = {split_of(folder, place(other)), split_of(other, own)} - {None}
                return found if len(splits) < 2 and all(f.rpartition("/")[0] == other for f in found) else []
        return []


def _in_nearest_folder(images: list[str], label_folder: str) -> list[str]:
    if len(images) < 2:
        return images
    wanted = label_folder.split("/")

    def nearness(image: str) -> tuple[bool, ...]:
        own = image.split("/")[:-1]
        differing = [name.lower() for name, other in zip(own, wanted, strict=False) if name != other]
        is_beside = own == wanted and not is_label_folder(own[-1])
        return is_beside, len(own) == len(wanted), differing in (["images"], ["jpegimages"]), len(differing) == 1

    nearest = max(images, key=nearness).rpartition("/")[0]
    return [image for image in images if image.rpartition("/")[0] == nearest]
