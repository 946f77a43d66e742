"""The order in which images are worth labelling: uncertain ones, unlike each other, and of every class."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array

from mmconsistent.data.looks import LOOK_SIDE, looks_of
from mmconsistent.data.thumbnails import COLOUR_SIDE, read_thumbnails

SKETCH_LENGTH = (LOOK_SIDE // 2) ** 2 + 2 * (COLOUR_SIDE // 2) ** 2
LEAST_DOUBT = 0.1  # a scene in which the model sees nothing still beats one more frame of a chosen scene
_COLOUR_WEIGHT = 3  # colours vary about a third as much as looks do
_CHUNK = 2048


def sketch(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The files' (N,) digests, 0 if unreadable, and (N, SKETCH_LENGTH) coarse layouts of their light and colour."""
    digests, sketches = np.zeros(len(paths), np.uint64), np.zeros((len(paths), SKETCH_LENGTH), np.float32)
    for start in range(0, len(paths), _CHUNK):
        rows = slice(start, start + _CHUNK)
        thumbnails = read_thumbnails(paths[rows])
        digests[rows] = thumbnails["digest"]
        colours = _COLOUR_WEIGHT * (_halved(thumbnails["colour"]) - 128)
        sketches[rows] = np.hstack([_halved(looks_of(thumbnails)), colours])
    return digests, sketches


def by_worth(doubts: np.ndarray, sketches: np.ndarray, labelled: np.ndarray, found: csr_array) -> Iterator[int]:
    """Every image's position, each the most worth labelling once those before it are.

    The worth is a product: the doubt, the distance to the nearest image that is labelled or chosen, and how rare the
    image's classes are among those chosen.

    Args:
        doubts: (N,) from 0 to 1.
        sketches, labelled: (N, D) and (L, D), from ``sketch``.
        found: (N, C) how many objects of each class the model finds.
    """
    lengths = np.einsum("nd,nd->n", sketches, sketches)

    def distances(others: np.ndarray) -> np.ndarray:
        squares = (np.einsum("ld,ld->l", others, others) - 2 * (sketches @ others.T)).min(axis=1) + lengths
        return np.sqrt(squares.clip(min=0))

    gaps = np.full(len(doubts), np.inf)
    for start in range(0, len(labelled), 32):
        gaps = np.minimum(gaps, distances(labelled[start : start + 32]))
    objects, chosen_objects, is_open = found.sum(axis=1), np.ones(found.shape[1]), np.ones(len(doubts), bool)
    while is_open.any():
        rarity = np.where(objects > 0, found @ np.sqrt(chosen_objects.mean() / chosen_objects) / objects.clip(min=1), 1)
        worth = (doubts + LEAST_DOUBT) * rarity * np.nan_to_num(gaps, posinf=1)
        best = int(np.where(is_open, worth, -1).argmax())
        yield best
        is_open[best] = False
        gaps = np.minimum(gaps, distances(sketches[[best]]))
        chosen_objects += found[[best]].toarray()[0]


def _halved(pictures: np.ndarray) -> np.ndarray:
    """(N, ..., S, S) -> (N, D) the means of 2 × 2 blocks."""
    half = pictures.shape[-1] // 2
    return pictures.reshape(len(pictures), -1, 2, half, 2).mean(axis=(2, 4)).reshape(len(pictures), -1)
