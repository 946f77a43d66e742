"""Seeded splits, and a hash that tells whether two runs used the same one."""

import hashlib
import json
import os
from fractions import Fraction
from pathlib import PurePath

import numpy as np
from numpy.typing import ArrayLike

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList
from mmconsistent.errors import UserError

# Every draw uses RandomState: NumPy promises that its stream never changes, which it does not for Generator.


def draw_fold(count: int, percent: float, fold: int) -> np.ndarray:
    """The sorted positions of the labelled images among ``count``, as Soft Teacher and Consistent-Teacher draw them.

    Within a fold, a smaller percentage is a subset of a larger one.
    """
    if not 0 < percent <= 100:
        raise UserError(f"The labelled percentage must be above 0 and at most 100, not {percent}.")
    if not 0 <= fold < 2**32:
        raise UserError(f"The fold seeds the draw and must be between 0 and {2**32 - 1}, not {fold}.")
    labelled = Fraction(str(percent)) * count // 100  # in floats, 29% of 100 would be 28
    if labelled < 1:
        raise UserError(f"{percent:g}% of {count} images is less than one image. Use a larger percentage.")
    return np.sort(np.random.RandomState(fold).permutation(count)[:labelled])


def stratified_fold(labels: ArrayLike, folds: int, fold: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Sorted training and validation positions of one fold, 0 to ``folds - 1``, with each class dealt evenly.

    A class with a single sample stays in training in every fold.
    """
    labels = np.asarray(labels)
    if folds < 2 or not 0 <= fold < folds:
        raise UserError(f"Fold {fold} of {folds} does not exist: use at least 2 folds, and count them from 0.")
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, class_of, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    val = np.sort(order[class_sizes[class_of[order]] > 1][fold::folds])
    if not len(val):
        raise UserError(f"{len(labels)} images are too few for {folds} folds. Add images or give a validation set.")
    return np.setdiff1d(np.arange(len(labels)), val), val


def hold_out(labelled: DetectionSet | ClassificationSet, share: float = 0.2) -> tuple[np.ndarray, np.ndarray]:
    """Sorted training and validation positions, with about ``share`` of the images in validation.

    An image's file name decides its side. So when labels are added, no image that an earlier model trained on moves
    into validation. Every class stays in training, and gets a validation image where that allows it.
    """
    if not 0 < share < 1:
        raise UserError(f"The share to hold out must be between 0 and 1, not {share}.")
    count = len(labelled)
    shows = np.zeros((count, len(labelled.classes)), bool)  # (N, C): the image shows the class
    if isinstance(labelled, DetectionSet):
        objects = labelled.without_empty_boxes()
        shows[objects.owners[~objects.crowd], objects.labels[~objects.crowd]] = True
    else:
        shows[np.arange(count), labelled.labels] = True
    left_in_training = shows.sum(axis=0)
    digests = [hashlib.sha256(os.fsencode(PurePath(path).name)).digest() for path in labelled.paths]
    draws = np.array([int.from_bytes(digest[:4], "big") / 2**32 for digest in digests])
    order = np.argsort(draws, kind="stable")
    in_val = np.zeros(count, bool)

    def move_to_val(candidates: np.ndarray, wanted: int) -> None:
        for image in candidates:
            if wanted <= 0:
                return
            if not in_val[image] and (left_in_training[shows[image]] > 1).all():
                in_val[image] = True
                left_in_training[shows[image]] -= 1
                wanted -= 1

    for label in np.argsort(left_in_training, kind="stable"):  # the rarest class has the least choice
        if not shows[in_val, label].any():
            move_to_val(order[shows[order, label]], 1)
    move_to_val(order[draws[order] < share], count)
    if not shows[in_val].any():
        raise UserError(
            f"None of the {count} labelled images can be held out: validation needs an example, and training one "
            "of every class. Label more images or give a validation set."
        )
    return np.flatnonzero(~in_val), np.flatnonzero(in_val)


def split_hash(*parts: DetectionSet | ClassificationSet | PathList | None) -> str:
    """Twelve hex digits over the parts' file names, classes and labels, in order. Folder names do not count."""
    digest = hashlib.sha256()
    for part in parts:
        paths = part.paths if isinstance(part, DetectionSet | ClassificationSet) else part or PathList()
        names = [PurePath(path).name for path in paths]
        digest.update(json.dumps([names, getattr(part, "classes", None)]).encode())
        arrays = []
        if isinstance(part, DetectionSet):
            arrays = [part.offsets, part.boxes, part.labels, part.crowd]
        elif isinstance(part, ClassificationSet):
            arrays = [part.labels] if part.crops is None else [part.labels, part.crops]
        for array in arrays:
            digest.update(array.astype("<f8").tobytes())
    return digest.hexdigest()[:12]
