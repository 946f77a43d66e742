"""Every image and every possible label file below a folder, sorted by what the ends of each file show."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from mmconsistent.data.formats.class_lists import is_class_list
from mmconsistent.data.formats.files import children, file_ends, has_yolo_line, split_named
from mmconsistent.data.formats.places import ImageIndex, images_for, is_label_folder, labels_for
from mmconsistent.data.formats.source import Kind
from mmconsistent.data.images import IMAGE_SUFFIXES, find_images, is_image_name, walk_files

LABEL_SUFFIXES = (".json", ".xml", ".txt", ".csv", ".tsv", ".yaml", ".yml", ".data", ".names", ".labels")
PER_IMAGE_SUFFIXES: dict[Kind, str] = {"voc": ".xml", "labelme": ".json", "yolo": ".txt"}

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|image_info|panoptic|stuff)[_.]|unlabel", re.IGNORECASE)
_NEVER_LABELS = re.compile(r".*(submission|label_next\.csv$)", re.IGNORECASE)
_ULTRALYTICS_RUN = re.compile("/runs/(detect|segment|obb|pose)/")  # its predictions look just like labels
_PREDICTED_BY = re.compile(rb'"generator"\s*:\s*"mmconsistent')
_SCORES = {
    ".json": re.compile(rb'"score"\s*:\s*[\d.]'),
    ".xml": re.compile(rb"<score>"),
    ".csv": re.compile(rb'\A[^\n]*(?<![^,;\t|"])(score|confidence)(?![^,;\t|"\r\n])', re.IGNORECASE),
}


class Survey:
    """Folders of our own output are passed over. ``labels/`` is surveyed with the ``images/`` beside it, and back."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images: list[str] = []
        self.files: list[Path] = []
        for path in sorted(walk_files(folder)):
            if is_image_name(path):
                self.images.append(path)
            elif path.lower().endswith(LABEL_SUFFIXES):
                self.files.append(Path(path))
        self.by_kind: dict[Kind | None, list[Path]] = defaultdict(list)
        for file in self.files:
            is_other = _NEVER_LABELS.match(file.name) or _OTHER_TASKS.match(file.name)
            kind = kind_of(file)
            self.by_kind[None if is_other and kind not in PER_IMAGE_SUFFIXES else kind].append(file)
        self.class_lists = tuple(filter(is_class_list, self.by_kind[None]))

    @cached_property
    def reachable_images(self) -> list[str]:
        """The images that label files here may belong to."""
        return self.images or images_near(self.folder)

    def label_files(self, kind: Kind) -> list[Path]:
        """The files of a format that has one for each image, with those that are too damaged to show it."""
        suffix = PER_IMAGE_SUFFIXES[kind]
        known, unknown = self.by_kind[kind], [file for file in self.by_kind[None] if file.suffix.lower() == suffix]
        if kind == "yolo" and unknown:
            own = (file for file in unknown if not _ULTRALYTICS_RUN.search(str(file).removeprefix(str(self.folder))))
            files = yolo_label_files(own, self.reachable_images)
            return files if self._are_yolo(files) else []
        if known:
            damaged = {file for file in unknown if not is_class_list(file) and self.has_image(file)}
            return sorted([*known, *damaged], key=str)
        return []

    def label_files_outside(self) -> "Survey | None":
        """For a folder such as ``images`` or ``images/train``: the survey of its ``labels``, with these images."""
        if not self.images or (folder := labels_for(self.folder)) is None:
            return None
        survey = Survey(folder)
        survey.reachable_images = self.images
        return survey

    def has_image(self, file: Path) -> bool:
        return any(Path(image).stem.casefold() == file.stem.casefold() for image in self._index.find_nearby(file))

    @cached_property
    def _index(self) -> ImageIndex:
        return ImageIndex(self.reachable_images)

    def _are_yolo(self, files: Sequence[Path]) -> bool:
        """Captions lie beside images too, and tables of numbers beside class folders."""
        if self.class_lists and any(has_yolo_line(file) or not file_ends(file).strip() for file in files):
            return True
        in_label_folder = any(is_label_folder(folder.name) for file in files for folder in file.parents[:2])
        return in_label_folder or any(has_yolo_line(file) and self._index.find(file) for file in files)


def images_near(labels: Path) -> list[str]:
    """The images for a folder of labels that holds none itself."""
    if folder := images_for(labels):
        return list(find_images(folder))
    return list(map(str, children(labels.parent, *IMAGE_SUFFIXES))) if is_label_folder(labels.name) else []


def kind_of(file: Path) -> Kind | None:
    """The format that a file seems to have; quick at any size. Text files have no mark, and all tables pass."""
    suffix = file.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return "label csv"
    if suffix in (".txt", ".names", ".labels"):
        return None
    ends = file_ends(file)

    def has(*keys: str) -> bool:
        return re.search(rf'"({"|".join(keys)})"\s*:'.encode(), ends, re.IGNORECASE) is not None

    if suffix == ".xml":
        root = re.search(rb"<(?:\w+:)?(annotations?)[\s>/]", ends, re.IGNORECASE)
        return None if root is None else "cvat" if root[1].lower() == b"annotations" else "voc"
    if suffix == ".json" and ends.lstrip().startswith(b"["):
        is_full = has("annotations", "completions") and has("data", "result")
        return "label studio" if is_full or has("annotation_id", "original_width", "rectanglelabels") else None
    if suffix == ".json":
        if has("shapes") and has("imagePath", "imageData", "points"):
            return "labelme"
        is_coco = has("images") and has("file_name", "coco_url", "annotations", "categories")
        return "coco" if is_coco or (has("image_id") and has("category_id")) else None
    if suffix == ".data":
        return "obj.data" if re.search(rb"\btrain\s*=", ends, re.IGNORECASE) else None
    return "data.yaml" if re.search(rb"\bnames[\"']?\s*:", ends, re.IGNORECASE) else None


def yolo_label_files(files: Iterable[Path], images: Sequence[str]) -> list[Path]:
    """Of these text files, those that are named like an image or hold boxes. Others are notes and lists."""
    index = ImageIndex(images)

    def is_labels(file: Path) -> bool:
        return bool(
            index.find_nearby(file) or has_yolo_line(file) or (not file_ends(file).strip() and index.find(file))
        )

    return [file for file in files if not is_class_list(file) and is_labels(file)]


def is_prediction(file: Path) -> bool:
    """Whether a model wrote the file. One called after a split is meant as labels, unless it is plainly ours."""
    ends = file_ends(file)
    if _PREDICTED_BY.search(ends) or os.path.lexists(file.with_name(f"{file.stem}_label_next.csv")):
        return True
    scores = _SCORES.get(file.suffix.lower().replace("tsv", "csv"))
    return bool(scores and scores.search(ends)) and not split_named(file.stem.removeprefix("instances_"))
