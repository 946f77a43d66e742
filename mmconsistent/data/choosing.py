"""The order in which images are worth labelling: the uncertain ones, unless they are like another."""

from collections.abc import Iterator, Sequence

import numpy as np

from mmconsistent.data.looks import LOOK_SIDE, looks_of
from mmconsistent.data.thumbnails import COLOUR_SIDE, read_thumbnails

SKETCH_LENGTH = (LOOK_SIDE // 2) ** 2 + 2 * (COLOUR_SIDE // 2) ** 2
LEAST_DOUBT = 0.1  # a scene in which the model sees nothing still beats one more frame of a chosen scene
UNLIKE = 128  # between sketches; about that of a view moved by a twentieth of its width. Other photos lie further off.
_COLOUR_WEIGHT = 3  # colours vary much less than looks do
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


def by_worth(doubts: np.ndarray, sketches: np.ndarray, labelled: np.ndarray) -> Iterator[int]:
    """Every image's position, each the most worth labelling once those before it are.

    The worth is the doubt, scaled down where an image that is labelled or chosen is nearer than ``UNLIKE``. Rewarding
    greater distances too scored worse; docs/labelling.md has the table.

    Args:
        doubts: (N,) from 0 to 1.
        sketches, labelled: (N, D) and (L, D), from ``sketch``.
    """
    lengths = np.einsum("nd,nd->n", sketches, sketches)

    def distances(others: np.ndarray) -> np.ndarray:
        squares = (np.einsum("ld,ld->l", others, others) - 2 * (sketches @ others.T)).min(axis=1) + lengths
        return np.sqrt(squares.clip(min=0))

    gaps = np.full(len(doubts), float(UNLIKE))
    for start in range(0, len(labelled), 32):
        gaps = np.minimum(gaps, distances(labelled[start : start + 32]))
    is_open = np.ones(len(doubts), bool)
    while is_open.any():
        best = int(np.where(is_open, (doubts + LEAST_DOUBT) * gaps, -1).argmax())
        yield best
        is_open[best] = False
        gaps = np.minimum(gaps, distances(sketches[[best]]))


def _halved(pictures: np.ndarray) -> np.ndarray:
    """(N, ..., S, S) -> (N, D) the means of 2 × 2 blocks."""
    half = pictures.shape[-1] // 2
    return pictures.reshape(len(pictures), -1, 2, half, 2).mean(axis=(2, 4)).reshape(len(pictures), -1)
