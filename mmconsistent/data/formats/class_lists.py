"""The names of YOLO's class numbers. A data set may list them in several places, which have to be compared."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.files import children, clean_name, file_ends, has_yolo_line, read_json, read_lines
from mmconsistent.data.formats.source import Findings, Source
from mmconsistent.errors import UserError

_LABEL_STUDIO_NOTES = "notes.json"


class ClassList(NamedTuple):
    path: Path
    names: dict[int, str]


def is_class_list(file: Path) -> bool:
    name = file.name.lower()
    if name == _LABEL_STUDIO_NOTES:
        return b'"categories"' in (ends := file_ends(file)) and b'"images"' not in ends
    is_named_so = name in ("classes.txt", "_classes.txt") or name.endswith((".names", ".labels"))
    return is_named_so and not has_yolo_line(file)  # an image may be called classes.jpg


def read_class_list(file: Path) -> ClassList:
    if file.name.lower() != _LABEL_STUDIO_NOTES:
        return ClassList(file, dict(enumerate(map(clean_name, read_lines(file)))))
    notes = read_json(file)
    try:
        names = {int(as_id(entry["id"])): clean_name(str(entry["name"])) for entry in notes["categories"]}
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{file}: 'categories' must give each class a number as 'id', and a 'name'.") from None
    return ClassList(file, dict(sorted(names.items())))


class ClassLists:
    """The list that each folder of label files counts by. ``declared`` is the one that a data file gives."""

    def __init__(self, source: Source, files: Sequence[Path], declared: ClassList | None, findings: Findings) -> None:
        self._lists_in = cache(_lists_in)
        self._root = source.path if source.path.is_dir() else source.path.parent
        self._findings = findings
        chains = {folder: self._lists_above(folder) for folder in dict.fromkeys(file.parent for file in files)}
        nearest = list({chain[0].path: chain[0] for chain in chains.values() if chain}.values())
        # LabelImg writes a list into each folder, in the order in which that session met the classes.
        self._is_per_folder = any(_difference(nearest[0], other) for other in nearest[1:])
        if declared is None and not all(chains.values()):
            spare = self._spare(source, next(folder for folder, chain in chains.items() if not chain))
            chains = {folder: chain or spare for folder, chain in chains.items()}
        chosen = {folder: self._choose(chain, declared) for folder, chain in chains.items()}
        self._names = {folder: own.names if own else {} for folder, own in chosen.items()}
        in_use = [declared.names] if declared else self._names.values()
        self.classes = list(dict.fromkeys(name for names in in_use for name in names.values()))
        self.files = list(dict.fromkeys(own.path for chain in chains.values() for own in chain))

    def names_for(self, label_file: Path) -> dict[int, str]:
        return self._names[label_file.parent]

    def _lists_above(self, folder: Path) -> list[ClassList]:
        """The nearest first, up to the data set's folder."""
        levels = len(folder.relative_to(self._root).parts) if folder.is_relative_to(self._root) else 1
        return [own for above in [folder, *folder.parents[:levels]] for own in self._lists_in(above)]

    def _spare(self, source: Source, folder: Path) -> list[ClassList]:
        """For a folder without a list above it: the data set's others, or else one just outside."""
        lists = [own for file in source.class_lists for own in self._lists_in(file.parent) if own.path == file]
        if any(_difference(lists[0], other) for other in lists[1:]):
            raise UserError(
                f"{folder} has no classes.txt, and those of the other folders differ. Copy the right one into it."
            )
        return lists or next(filter(None, map(self._lists_in, self._root.parents[:2])), [])

    def _choose(self, chain: list[ClassList], declared: ClassList | None) -> ClassList | None:
        lists = [*chain, declared] if declared else chain
        for near, far in combinations(lists, 2):
            if difference := _difference(near, far):
                is_reordered = set(near.names.values()) <= set(far.names.values())
                if self._is_per_folder and is_reordered and near is lists[0] and near.path.parent != far.path.parent:
                    self._findings.warn(near.path, f"{difference}; the labels here are read by their own list")
                    return near
                self._findings.dispute(near.path, f"{difference}; correct or remove the list that is wrong")
                break
        return declared or next(iter(chain), None)


def _lists_in(folder: Path) -> list[ClassList]:
    files = list(filter(is_class_list, children(folder, "classes.txt", ".names", ".labels", _LABEL_STUDIO_NOTES)))
    if any(file.name.lower() == _LABEL_STUDIO_NOTES for file in files):  # its classes.txt ignores the numbers
        files = [file for file in files if file.name.lower() != "classes.txt"]
    files.sort(key=lambda file: file.name not in ("classes.txt", "obj.names"))
    return [own for own in map(read_class_list, files) if own.names]


def _difference(own: ClassList, other: ClassList) -> str | None:
    for number, name in own.names.items():
        if other.names.get(number, name).casefold() != name.casefold():
            return f"class {number} is '{name}' here, but '{other.names[number]}' in {other.path}"
    return None
