"""Finding the same photo twice, also after it was re-encoded or resized. Crops and mirrorings are other photos.

A k-d tree over 8x8 thumbnails proposes pairs, 32x32 thumbnails sift them, and the few that remain are compared
closely. That last step bounds the largest local difference, not the mean, so that two scenes with one background
differ by their objects.
"""

import os
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from mmconsistent.data.images import UnreadableImage, image_size, read_image

# Tolerances are in levels of 255. They pass JPEG quality 40 and a reduction to a third.
_COARSE_TOLERANCE = 8
_THUMBNAIL_TOLERANCES = (10, 30, 30)  # Y, Cb, Cr
_CLOSE_TOLERANCE = 12
_MEAN_TOLERANCE = 3
# This share of the local contrast is tolerated as well: compression blurs edges, and resizing also moves them.
_RESIZED_EDGE_ALLOWANCE, _SAME_SIZE_EDGE_ALLOWANCE = 0.3, 0.1
_CLOSE_COMPARISONS = 4  # per image, with those most alike; keeps the cost linear for frames from one fixed camera
_THUMBNAIL_SIDE = 32
_CLOSE_LONG_SIDE = 768
_CELL_PER_CHANNEL = (4, 8, 8)  # pixels; JPEG keeps colour at a lower resolution than brightness


def find_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """(len(candidates),) bool: the candidate shows the same photo as some reference. Unreadable files never do."""
    return match_copies(candidates, references) >= 0


def match_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """For each candidate, the position of a reference that it copies, or -1."""
    index = _Index(references)
    matches = np.full(len(candidates), -1)
    for position, path in enumerate(decoded_ahead(candidates) if index.positions else ()):
        matches[position] = next((other for other in index.near(path) if _same_photo(path, references[other])), -1)
    return matches


def copy_groups(paths: Sequence[str]) -> np.ndarray:
    """A group id per image, counting from 0 in order of appearance. Copies of one photo share an id."""
    index = _Index(paths)
    groups = np.arange(len(paths))
    for position in index.positions:
        for other in index.near(paths[position], before=position):
            if groups[other] != groups[position] and _same_photo(paths[position], paths[other]):
                low, high = sorted((groups[other], groups[position]))
                groups[groups == high] = low
    return np.unique(groups, return_inverse=True)[1]


def decoded_ahead(paths: Sequence[str]) -> Iterator[str]:
    """The paths, each once its thumbnail is in the cache. Decoding is most of the cost, and threads can share it."""
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(paths), 256):
            with warnings.catch_warnings():  # reading an image changes the filters, which threads would leave changed
                list(pool.map(_readable, chunk := paths[start : start + 256]))
            yield from chunk


def thumbnail(path: str) -> np.ndarray:
    """(3, 32, 32) YCbCr. Decodes the whole file, once while it is unchanged. Raises ``UnreadableImage``."""
    return _thumbnail(path, _version(path))


class _Index:
    """The thumbnails of the readable ones among some images."""

    def __init__(self, paths: Sequence[str]) -> None:
        thumbnails = {position: small for position, path in enumerate(paths) if (small := _readable(path)) is not None}
        self.positions = list(thumbnails)
        self._thumbnails = np.array(list(thumbnails.values()), np.uint8).reshape(
            -1, 3, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE
        )
        self._tree = KDTree(_coarse(self._thumbnails))

    def near(self, path: str, before: int | None = None) -> list[int]:
        """The positions of the few images that look most like this one from afar, the most alike first."""
        if (small := _readable(path)) is None:
            return []
        rows = np.sort(self._tree.query_ball_point(_coarse(small)[0], _COARSE_TOLERANCE, p=np.inf)).astype(np.int64)
        if before is not None:
            rows = rows[rows < bisect_left(self.positions, before)]
        if not len(rows):
            return []
        distances = np.square(self._thumbnails[rows].astype(np.int32) - small).sum(axis=(1, 2, 3))
        nearest = rows[np.argsort(distances, kind="stable")[:_CLOSE_COMPARISONS]]
        return [self.positions[row] for row in nearest if _same_thumbnail(small, self._thumbnails[row])]


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """(N, 64) brightness."""
    return thumbnails[..., 0, :, :].reshape(-1, 8, 4, 8, 4).mean(axis=(2, 4)).reshape(-1, 64)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def _readable(path: str) -> np.ndarray | None:
    try:
        return thumbnail(path)
    except UnreadableImage:
        return None


@lru_cache(maxsize=2**16)  # 3 kB each; a check and the search for copies after it decode each photo once
def _thumbnail(path: str, version: tuple[int, int] | None) -> np.ndarray:
    picture = Image.fromarray(read_image(path, min_long_side=8 * _THUMBNAIL_SIDE))
    small = picture.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("YCbCr")).transpose(2, 0, 1)


@lru_cache(maxsize=32)
def _close_view(path: str, version: tuple[int, int] | None) -> Image.Image:
    picture = Image.fromarray(read_image(path, min_long_side=2 * _CLOSE_LONG_SIDE))
    picture.thumbnail((_CLOSE_LONG_SIDE, _CLOSE_LONG_SIDE), reducing_gap=None)
    return picture.convert("YCbCr")


def _same_thumbnail(small: np.ndarray, other: np.ndarray) -> bool:
    excess = _excess(small, other, _RESIZED_EDGE_ALLOWANCE)
    return bool((excess.max(axis=(1, 2)) <= _THUMBNAIL_TOLERANCES).all())


def _same_photo(path: str, other: str) -> bool:
    if path == other:
        return True
    views = _close_view(path, _version(path)), _close_view(other, _version(other))
    allowance = _SAME_SIZE_EDGE_ALLOWANCE if image_size(path) == image_size(other) else _RESIZED_EDGE_ALLOWANCE
    for channel, cell in enumerate(_CELL_PER_CHANNEL):
        width, height = (max(min(sides) // cell, 1) for sides in zip(views[0].size, views[1].size, strict=True))
        first, second = (view.getchannel(channel).resize((width, height), Image.Resampling.BILINEAR) for view in views)
        excess = _excess(np.asarray(first), np.asarray(second), allowance)
        if excess.max() > _CLOSE_TOLERANCE or excess.mean() > _MEAN_TOLERANCE:
            return False
    return True


def _excess(first: np.ndarray, second: np.ndarray, edge_allowance: float) -> np.ndarray:
    """(..., H, W) how far two pictures differ beyond a share of the contrast of the edges that both have."""
    pair = np.array([first, second], np.int16)
    contrast = ndimage.morphological_gradient(pair, size=(1,) * (pair.ndim - 2) + (3, 3)).min(axis=0)
    return (np.abs(pair[0] - pair[1]) - edge_allowance * contrast).clip(min=0)
