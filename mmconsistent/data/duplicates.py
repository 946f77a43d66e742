"""Finding the same photo twice, also after it was re-encoded or resized. Crops and mirrorings are other photos.

A k-d tree over 8x8 thumbnails proposes pairs, 32x32 thumbnails sift them, and the few that remain are compared
closely. That last step bounds the largest local difference, not the mean, so that two scenes with one background
differ by their objects.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from mmconsistent.data.images import UnreadableImage, read_image

# Tolerances are in levels of 255. They pass JPEG quality 40 and a reduction to a third.
_COARSE_TOLERANCE = 8
_THUMBNAIL_TOLERANCE = 28
_CLOSE_TOLERANCE = 12
_EDGE_ALLOWANCE = 0.3  # resampling moves edges a little: this share of the local contrast is tolerated as well
_MEAN_TOLERANCE = 3
_THUMBNAIL_SIDE = 32
_CLOSE_LONG_SIDE = 768
_CELL_PER_CHANNEL = (4, 12, 12)  # pixels; JPEG keeps colour at a lower resolution than brightness


def find_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """(len(candidates),) bool: the candidate shows the same photo as some reference. Unreadable files never do."""
    return match_copies(candidates, references) >= 0


def match_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """For each candidate, the position of a reference that it copies, or -1."""
    index = _Index(references)
    matches = np.full(len(candidates), -1)
    for position, path in enumerate(candidates if index.positions else ()):
        matches[position] = next((other for other in index.near(path) if _same_photo(path, references[other])), -1)
    return matches


def copy_groups(paths: Sequence[str]) -> np.ndarray:
    """A group id per image, counting from 0 in order of appearance. Copies of one photo share an id."""
    index = _Index(paths)
    groups = np.arange(len(paths))
    for position in index.positions:
        for other in index.near(paths[position]):
            if other < position and groups[other] != groups[position] and _same_photo(paths[position], paths[other]):
                low, high = sorted((groups[other], groups[position]))
                groups[groups == high] = low
    return np.unique(groups, return_inverse=True)[1]


def thumbnail(path: str) -> np.ndarray:
    """(32, 32) brightness. Decodes the whole file, once while it is unchanged. Raises ``UnreadableImage``."""
    return _thumbnail(path, _version(path))


class _Index:
    """The thumbnails of the readable ones among some images."""

    def __init__(self, paths: Sequence[str]) -> None:
        thumbnails = {position: small for position, path in enumerate(paths) if (small := _readable(path)) is not None}
        self.positions = list(thumbnails)
        self._thumbnails = np.array(list(thumbnails.values()), np.int16).reshape(-1, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        self._tree = KDTree(_coarse(self._thumbnails))

    def near(self, path: str) -> Iterator[int]:
        """The positions of the images that look like this one from afar, the most alike first."""
        if (small := _readable(path)) is None:
            return
        rows = np.array(self._tree.query_ball_point(_coarse(small)[0], _COARSE_TOLERANCE, p=np.inf), np.int64)
        distances = np.abs(self._thumbnails[rows] - small).max(axis=(1, 2))
        order = np.lexsort((rows, distances))
        yield from (self.positions[row] for row in rows[order][distances[order] <= _THUMBNAIL_TOLERANCE])


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails.reshape(-1, 8, 4, 8, 4).mean(axis=(2, 4)).reshape(-1, 64)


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


@lru_cache(maxsize=2**17)  # about 1.4 kB each; a check and the search for copies after it decode each photo once
def _thumbnail(path: str, version: tuple[int, int] | None) -> np.ndarray:
    picture = Image.fromarray(read_image(path, min_long_side=8 * _THUMBNAIL_SIDE)).convert("L")
    return np.array(picture.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR))


@lru_cache(maxsize=32)
def _close_view(path: str, version: tuple[int, int] | None) -> tuple[Image.Image, ...]:
    picture = Image.fromarray(read_image(path, min_long_side=2 * _CLOSE_LONG_SIDE))
    picture.thumbnail((_CLOSE_LONG_SIDE, _CLOSE_LONG_SIDE), reducing_gap=None)
    return picture.convert("YCbCr").split()


def _same_photo(path: str, other: str) -> bool:
    if path == other:
        return True
    views = _close_view(path, _version(path)), _close_view(other, _version(other))
    return all(map(_same_channel, *views, _CELL_PER_CHANNEL))


def _same_channel(channel: Image.Image, other: Image.Image, cell: int) -> bool:
    size = max(min(channel.width, other.width) // cell, 1), max(min(channel.height, other.height) // cell, 1)
    pair = np.array([np.asarray(view.resize(size, Image.Resampling.BILINEAR)) for view in (channel, other)], np.int16)
    difference = np.abs(pair[0] - pair[1])
    contrast = ndimage.morphological_gradient(pair, size=(1, 3, 3)).min(axis=0)  # of edges that both pictures have
    excess = (difference - _EDGE_ALLOWANCE * contrast).clip(min=0)
    return bool(excess.max() <= _CLOSE_TOLERANCE and excess.mean() <= _MEAN_TOLERANCE)
