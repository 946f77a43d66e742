"""How the release with checkpoint format 1 split its data. It stored no split, so its runs need theirs drawn again.

Nothing here may change: the result has to match the hash in their checkpoints.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.duplicates import excess
from mmconsistent.data.hold_out import classes_shown
from mmconsistent.data.images import UnreadableImage, image_size, read_image
from mmconsistent.data.pixel_range import BY_DEPTH
from mmconsistent.data.splits import stratified_fold
from mmconsistent.data.trained_images import TrainedImages


def hold_out(
    labelled: DetectionSet | ClassificationSet, folds: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """By a hash of the file's name, after one image for each class."""
    if folds is not None:
        return stratified_fold(labelled.labels, *folds)
    shows = classes_shown(labelled).astype(bool).toarray()
    draws = _draws(labelled.paths)
    order, left, in_val = np.argsort(draws, kind="stable"), shows.sum(axis=0), np.zeros(len(labelled), bool)

    def take(image: int) -> bool:
        if in_val[image] or (left[shows[image]] <= 1).any():
            return False
        in_val[image] = True
        left[shows[image]] -= 1
        return True

    for label in np.argsort(left, kind="stable"):
        if not shows[in_val, label].any():
            any(map(take, order[shows[order, label]]))
    for image in order[draws[order] < 0.2]:
        take(image)
    return np.flatnonzero(~in_val), np.flatnonzero(in_val)


def probably_trained(paths: Sequence[str]) -> TrainedImages | None:
    """For a run whose data has changed since: the files that their names would have put in training."""
    in_training = _draws(paths) >= 0.2
    trained = [path for path, is_in in zip(paths, in_training, strict=True) if is_in]
    return TrainedImages().extended(trained, [], by_content=False) if in_training.mean() < 0.95 else None


def find_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    known = [(path, small) for path in references if (small := _thumbnail(path)) is not None]
    tree = KDTree(np.reshape([_coarse(small) for _, small in known], (-1, 64)))

    def is_copy(path: str) -> bool:
        if (small := _thumbnail(path)) is None:
            return False
        near = [known[row] for row in sorted(tree.query_ball_point(_coarse(small), 8, p=np.inf))]
        near.sort(key=lambda entry: np.square(entry[1].astype(np.int32) - small).sum())
        return any(
            (excess(small, other, 0.3).max(axis=(1, 2)) <= (10, 30, 30)).all() and _same_photo(path, other_path)
            for other_path, other in near[:4]
        )

    return np.array([is_copy(path) for path in candidates], bool)


def _draws(paths: Sequence[str]) -> np.ndarray:
    digests = [hashlib.sha256(os.fsencode(PurePath(path).name)).digest() for path in paths]
    return np.array([int.from_bytes(digest[:4], "big") / 2**32 for digest in digests])


def _picture(path: str, min_long_side: int) -> Image.Image:
    return Image.fromarray(read_image(path, min_long_side=min_long_side, pixel_range=BY_DEPTH))


def _thumbnail(path: str) -> np.ndarray | None:
    try:
        small = _picture(path, 256).resize((32, 32), Image.Resampling.BILINEAR)
    except UnreadableImage:
        return None
    return np.asarray(small.convert("YCbCr")).transpose(2, 0, 1)


def _coarse(small: np.ndarray) -> np.ndarray:
    return small[0].reshape(8, 4, 8, 4).mean(axis=(1, 3)).ravel()


def _same_photo(path: str, other: str) -> bool:
    views = _picture(path, 1536), _picture(other, 1536)
    for view in views:
        view.thumbnail((768, 768), reducing_gap=None)
    sides = np.minimum(views[0].size, views[1].size)
    for channel, cell in enumerate((4, 8, 8)):
        size = tuple((sides // cell).clip(min=1).tolist())
        pair = [view.convert("YCbCr").getchannel(channel).resize(size, Image.Resampling.BILINEAR) for view in views]
        beyond = excess(np.asarray(pair[0]), np.asarray(pair[1]), 0.1 if image_size(path) == image_size(other) else 0.3)
        if beyond.max() > 12 or beyond.mean() > 3:
            return False
    return True
