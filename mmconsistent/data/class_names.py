"""Lining up the classes of two data sets by name."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.errors import UserError, suggest


def relabel(labels: np.ndarray, classes: Sequence[str], new_classes: Sequence[str]) -> np.ndarray:
    """Labels into ``classes`` as labels into ``new_classes``. Only a class that is used has to be among the new."""
    new_label = {name: label for label, name in enumerate(new_classes)}
    if unknown := [classes[label] for label in np.unique(labels) if classes[label] not in new_label]:
        raise UserError(
            f"The labels use {', '.join(map(repr, unknown))}, not among the training classes. "
            + suggest(unknown[0], new_classes)
        )
    return np.array([new_label.get(name, -1) for name in classes], np.int64)[labels]


def joined_classes(class_lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Every name once, in order of appearance. A set that only numbers its classes cannot join one that names them."""
    numbered = [classes for classes in class_lists if classes and all(map(str.isdecimal, classes))]
    named = [classes for classes in class_lists if classes and not any(map(str.isdecimal, classes))]
    if numbered and named:
        raise UserError(
            f"One set numbers its classes ({numbered[0][0]}, ...) and another names them ({named[0][0]}, ...), but "
            "sets are joined by class name. Give the first its names: a classes.txt for YOLO, a label map for a CSV."
        )
    return tuple(dict.fromkeys(name for classes in class_lists for name in classes))
