"""Classification from a folder per class."""

from pathlib import Path

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats.files import children, sorted_names, split_named
from mmconsistent.data.images import IMAGE_SUFFIXES, PathList, find_images, is_image_name, walk_files
from mmconsistent.data.problems import FaultyLabels, Problem


def class_names(folder: Path) -> list[str]:
    """The names of the subfolders that hold images, sorted."""
    return sorted_names(child.name for child in children(folder) if any(map(is_image_name, walk_files(child))))


def read_class_folders(folder: Path) -> ClassificationSet:
    """In ``val`` or ``test`` beside ``train``, the training classes come first, so that the labels agree."""
    own = class_names(folder)
    siblings = children(folder.parent) if split_named(folder.name) else []
    training = [name for sibling in siblings if split_named(sibling.name) == "train" for name in class_names(sibling)]
    classes = tuple(dict.fromkeys(training + own))
    images_per_class = [find_images(folder / name) if name in own else PathList() for name in classes]
    labels = np.repeat(np.arange(len(classes)), [len(images) for images in images_per_class])
    result = ClassificationSet(classes, PathList(path for images in images_per_class for path in images), labels)
    if strays := children(folder, *IMAGE_SUFFIXES):
        message = "the image is in no class folder; move it into one, or out of the data set"
        raise FaultyLabels([Problem("error", str(stray), message) for stray in strays], result)
    return result
