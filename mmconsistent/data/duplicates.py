"""Finding the same photo twice, also after it was re-encoded or resized. Crops and mirrorings are other photos.

Thumbnails propose pairs and sift them, and the few that remain are compared closely. That last step bounds the
largest local difference, not the mean, so that two scenes with one background differ by their objects.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np
from PIL import Image
from scipy import ndimage

from mmconsistent.data.image_cache import cached, file_version
from mmconsistent.data.images import image_size, read_image
from mmconsistent.data.nearest import nearest
from mmconsistent.data.once import once
from mmconsistent.data.thumbnails import SIDE, read_thumbnails

# Tolerances are in levels of 255. They pass JPEG quality 40 and a reduction to a third.
_THUMBNAIL_TOLERANCE, _MEAN_TOLERANCE = 10, 3
_CLOSE_TOLERANCES = (4, 12)  # from a pair that is otherwise identical, to one with noise all over
# This share of the local contrast is tolerated as well: compression blurs edges, and resizing also moves them.
_RESIZED_EDGES, _COMPRESSED_EDGES = 0.25, 0.1
_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_CLOSE_LONG_SIDE = 2048
_COLOUR_CELL = 8  # pixels that are averaged; JPEG keeps colour at a lower resolution than brightness
_TINY = 64  # in a picture with a shorter long side, every pixel counts
_PROPOSALS = 2  # for each image
_PATIENCE = 8  # a reference is given up after this many near misses, as happen with a fixed camera


def find_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """(len(candidates),) bool: the candidate shows the same photo as some reference. Unreadable files never do."""
    return match_copies(candidates, references) >= 0


@once
def match_copies(candidates: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """For each candidate, the position of a reference that it copies, or -1."""
    if not len(candidates) or not len(references):
        return np.full(len(candidates), -1)
    ours, theirs = read_thumbnails(candidates), read_thumbnails(references)
    by_digest = {digest: position for position, digest in enumerate(theirs["digest"].tolist()) if digest}
    matches = np.array([by_digest.get(digest, -1) for digest in ours["digest"].tolist()])
    rows = np.flatnonzero(matches < 0)
    proposed = nearest(_coarse(ours)[rows], _coarse(theirs), _PROPOSALS)
    pairs = np.column_stack([np.repeat(rows, proposed.shape[1]), proposed.ravel()])
    copies = copies_among(pairs, candidates, references, ours, theirs)
    matches[copies[::-1, 0]] = copies[::-1, 1]
    return matches


def copies_among(
    pairs: np.ndarray,
    paths: Sequence[str],
    other_paths: Sequence[str],
    ours: np.ndarray,
    theirs: np.ndarray,
    most_misses: float = np.inf,
) -> np.ndarray:
    """Those of the (P, 2) positions in two lists of images, with these thumbnails, that show one photo.

    The closest pairs are tried first, until ``most_misses`` more have failed than passed.
    """
    chunks = np.array_split(pairs, 1 + len(pairs) // 2000)
    gaps = np.concatenate([_thumbnail_gaps(ours[chunk[:, 0]], theirs[chunk[:, 1]]) for chunk in chunks])
    closest_first = pairs[np.argsort(gaps, kind="stable")[: np.isfinite(gaps).sum()]].tolist()
    copies: list[list[int]] = []
    misses: Counter[int] = Counter()
    balance = 0  # misses less copies
    pending = (pair for pair in closest_first if misses[pair[1]] < _PATIENCE)
    while balance < most_misses and (batch := list(islice(pending, 16))):
        files = [(paths[first], other_paths[second]) for first, second in batch]
        with warnings.catch_warnings():  # as in read_thumbnails
            verdicts = list(cached(_verdict, files, lambda pair: sorted(map(file_version, pair))))
        copies += [pair for pair, verdict in zip(batch, verdicts, strict=True) if verdict == b"copy"]
        misses.update(pair[1] for pair, verdict in zip(batch, verdicts, strict=True) if verdict != b"copy")
        balance += len(batch) - 2 * verdicts.count(b"copy")
    return np.array(copies, np.int64).reshape(-1, 2)


def excess(first: np.ndarray, second: np.ndarray, edge_allowance: float) -> np.ndarray:
    """(..., H, W) how far two pictures differ beyond a share of the contrast of the edges that both have."""
    pair = np.array([first, second], np.int16)
    contrast = ndimage.morphological_gradient(pair, size=(1,) * (pair.ndim - 2) + (3, 3)).min(axis=0)
    return (np.abs(pair[0] - pair[1]) - edge_allowance * contrast).clip(min=0)


def _coarse(thumbnails: np.ndarray) -> np.ndarray:
    """(N, 384) sums of 2 × 2 pixels of brightness, and the colours."""
    brightness = thumbnails["brightness"].reshape(-1, SIDE // 2, 2, SIDE // 2, 2).sum(axis=(2, 4), dtype=np.int16)
    return np.hstack([brightness.reshape(len(thumbnails), -1), thumbnails["colour"].reshape(len(thumbnails), -1)])


def _thumbnail_gaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(P,) mean squared differences of pairs of thumbnails; infinite where they cannot be of one photo."""
    differences = np.abs(ours["brightness"].astype(np.float32) - theirs["brightness"])
    colours = np.abs(ours["colour"].astype(np.int16) - theirs["colour"]).max(axis=(1, 2, 3))
    is_near = (differences.mean(axis=(1, 2)) <= _THUMBNAIL_TOLERANCE) & (colours <= 2 * _THUMBNAIL_TOLERANCE)
    is_near &= (ours["digest"] != 0) & (theirs["digest"] != 0)
    beyond = excess(ours["brightness"][is_near], theirs["brightness"][is_near], _RESIZED_EDGES)
    is_near[is_near] = beyond.max(axis=(1, 2)) <= _THUMBNAIL_TOLERANCE
    return np.where(is_near, np.square(differences).mean(axis=(1, 2)), np.inf)


def _verdict(pair: tuple[str, str]) -> bytes:
    return b"copy" if _same_photo(*pair) else b"other"


def _same_photo(path: str, other: str) -> bool:
    sizes = np.array([image_size(path), image_size(other)])
    size = sizes.min(axis=0) * min(1, _CLOSE_LONG_SIDE / sizes.min(axis=0).max())
    is_lossless = all(name.lower().endswith(_LOSSLESS) for name in (path, other))
    if (sizes[0] != sizes[1]).any():
        allowance, fine_cell = _RESIZED_EDGES, 3
    else:
        allowance, fine_cell = 0 if is_lossless else _COMPRESSED_EDGES, 2
    ours, theirs = (read_image(name, min_long_side=_CLOSE_LONG_SIDE) for name in (path, other))
    if allowance == 0 and (ours == theirs).mean() > 0.9:  # nothing was compressed, so whatever differs is content
        return bool(np.abs(ours.astype(np.int16) - theirs).max() <= _CLOSE_TOLERANCES[0])
    views = [Image.fromarray(pixels).convert("YCbCr") for pixels in (ours, theirs)]
    for channel, cell in enumerate((1 if size.max() < _TINY else fine_cell, _COLOUR_CELL, _COLOUR_CELL)):
        width, height = (size // cell).clip(min=1).astype(int).tolist()
        first, second = (
            np.asarray(view.getchannel(channel).resize((width, height), Image.Resampling.BILINEAR)) for view in views
        )
        noise = np.quantile(np.abs(first.astype(np.int16) - second), 0.9)
        tolerance = np.clip(_CLOSE_TOLERANCES[0] + 4 * noise, *_CLOSE_TOLERANCES)
        beyond = excess(first, second, allowance)
        if beyond.max() > tolerance or beyond.mean() > _MEAN_TOLERANCE:
            return False
    return True
