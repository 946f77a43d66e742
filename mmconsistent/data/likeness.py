"""Which images are too alike to be on both sides of a split: frames of a video, versions of a photo, and copies.

No fixed distance can say so: two scenes before one fixed camera are closer than two frames of a hand-held video. So a
pair's distance is measured against how far its images are from their 20 nearest neighbours. Chance makes a few
pairs close by that measure too, so a pair must be very close, or have further evidence on its side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from mmconsistent.data import file_names
from mmconsistent.data.duplicates import copies_among
from mmconsistent.data.nearest import nearest
from mmconsistent.data.thumbnails import SIDE, read_thumbnails

LOOK_SIDE = SIDE // 2
_NEIGHBOURS = 20
# Distances as shares of an image's scale: the upper quartile of those to its neighbours.
_SAME_PHOTO, _VERY_CLOSE, _CLOSE, _NEAR, _NEARER_THAN_MOST = 0.1, 0.3, 0.55, 0.7, 0.85
_LEAST_SPREAD = 0.15  # differences in a smaller share of the picture are objects on one background
_LEAST_SCALE = 30  # in units of a look; images that differ by less show only noise in their thumbnails
_LARGEST_FAMILY = 20  # more files of one name are different photos, such as every phone's image.jpg
_SAME_VIEW, _SAME_SCENE, _SAME_TAKE = 0.3, 0.6, 0.85  # shares of the usual distance between two images
_CHUNK = 4096


class Pictures(NamedTuple):
    """The distinct files among N paths."""

    paths: list[str]
    thumbnails: np.ndarray
    of_path: np.ndarray  # (N,) positions in the two above

    @classmethod
    def of(cls, paths: Sequence[str]) -> "Pictures":
        names = list(paths)
        thumbnails = read_thumbnails(names)
        of_path = file_names.ids(
            digest or name for digest, name in zip(thumbnails["digest"].tolist(), names, strict=True)
        )
        first = np.unique(of_path, return_index=True)[1]
        return cls([names[row] for row in first], thumbnails[first], of_path)


class Links(NamedTuple):
    """Pairs of positions, each (P, 2)."""

    alike: np.ndarray  # training on one would give the other away
    related: np.ndarray  # probably so; better kept on one side
    same_scene: np.ndarray  # of one place or take; kept on one side if there are enough of those


def looks_of(thumbnails: np.ndarray) -> np.ndarray:
    """(N, 16, 16) int8 pictures of one mean and contrast, so that a change of exposure does not count."""
    looks = np.zeros((len(thumbnails), LOOK_SIDE, LOOK_SIDE), np.int8)
    for start in range(0, len(looks), _CHUNK):
        brightness = thumbnails["brightness"][start : start + _CHUNK]
        small = brightness.reshape(-1, LOOK_SIDE, 2, LOOK_SIDE, 2).mean(axis=(2, 4))
        small -= small.mean(axis=(1, 2), keepdims=True)
        contrast = small.std(axis=(1, 2), keepdims=True).clip(min=12)  # a plain picture's noise stays small
        looks[start : start + _CHUNK] = (32 * small / contrast).round().clip(-127, 127)
    return looks


class Neighbours:
    """Each look's nearest others, whichever way they are turned or mirrored."""

    def __init__(self, looks: np.ndarray) -> None:
        self.looks, rows = looks, np.arange(len(looks))
        count = min(_NEIGHBOURS, len(looks) * 2 // 3)
        spectra = np.concatenate([_spectra(looks[start : start + _CHUNK]) for start in range(0, len(looks), _CHUNK)])
        found = nearest(spectra, spectra, count + 1)
        others = np.take_along_axis(found, np.argsort(found == rows[:, None], axis=1, kind="stable"), 1)[:, :count]
        pairs = np.column_stack([np.repeat(rows, count), others.ravel()])
        distances = self.distances(pairs).reshape(len(looks), count)
        order = np.argsort(distances, axis=1, kind="stable")
        self.others = np.take_along_axis(others, order, 1)  # (N, K), the nearest first
        self.scales = np.quantile(distances, 0.75, axis=1)
        self.gaps = np.take_along_axis(distances, order, 1)  # (N, K)
        self.ratios = self._relative(self.gaps, rows[:, None], self.others)  # (N, K)

    def spreads(self) -> np.ndarray:
        """(N,) roughly the share of the picture in which a look differs from a far neighbour."""
        found = []
        for rows in np.array_split(np.arange(len(self.looks)), 1 + len(self.looks) // _CHUNK):
            squares = np.square(self.looks[rows].astype(np.float64) - self.looks[self.others[rows, -1]])
            found.append(squares.mean(axis=(1, 2)) ** 2 / np.square(squares).mean(axis=(1, 2)).clip(min=1))
        return np.concatenate(found)

    def pairs(self, mask: np.ndarray) -> np.ndarray:
        """(P, 2) the pairs under an (N, K) mask."""
        return np.column_stack([np.nonzero(mask)[0], self.others[mask]])

    def ratios_of(self, pairs: np.ndarray) -> np.ndarray:
        return self._relative(self.distances(pairs), *pairs.T)

    def distances(self, pairs: np.ndarray) -> np.ndarray:
        """(P,) the least over the eight turns and mirrorings."""
        found = [np.zeros(0)]
        for start in range(0, len(pairs), _CHUNK):
            first, second = (self.looks[rows].astype(np.float32) for rows in pairs[start : start + _CHUNK].T)
            mirrored = np.stack([first, first[:, ::-1], first[:, :, ::-1], first[:, ::-1, ::-1]], axis=1)
            turned = np.stack([second, second.transpose(0, 2, 1)], axis=3)
            products = mirrored.reshape(len(first), 4, -1) @ turned.reshape(len(first), -1, 2)  # exact: below 2^24
            lengths = np.einsum("nij,nij->n", first, first) + np.einsum("nij,nij->n", second, second)
            found.append(np.sqrt(lengths - 2 * products.max(axis=(1, 2))))
        return np.concatenate(found)

    def _relative(self, distances: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        scales = np.minimum(self.scales[first], self.scales[second])
        return np.where(scales >= _LEAST_SCALE, distances / scales.clip(min=1), np.inf)


def find_links(pictures: Pictures, compare_closely: bool) -> Links:
    """``compare_closely`` adds the links that only full-size pictures can show."""
    paths, thumbnails, _ = pictures
    if len(paths) < 2:
        return Links(*np.zeros((3, 0, 2), np.int64))
    neighbours, sequence = Neighbours(looks_of(thumbnails)), file_names.in_sequence(paths)
    family = file_names.families(paths)
    is_small_family = np.bincount(family)[family] <= _LARGEST_FAMILY
    alike = [
        _chained(np.where(is_small_family, family, -1 - np.arange(len(paths)))),
        _frames(neighbours, sequence),
        _lookalikes(neighbours),
    ]
    if compare_closely:
        groups = groups_of(np.concatenate(alike), len(paths))
        pairs = np.concatenate([sequence, neighbours.pairs(np.indices(neighbours.others.shape)[1] < 2)])
        pairs = np.unique(np.sort(pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]), axis=0)
        alike.append(copies_among(pairs, paths, paths, thumbnails, thumbnails, most_misses=32))
    related = [
        _chained(family),
        neighbours.pairs(neighbours.ratios < _VERY_CLOSE),
        sequence[neighbours.ratios_of(sequence) < _CLOSE],
    ]
    return Links(np.concatenate(alike), np.concatenate(related), _scenes(neighbours, sequence, paths))


def resemble(looks: np.ndarray, others: np.ndarray, surely: bool) -> np.ndarray:
    """(N,) bool: the look is very close to one of the others; with ``surely``, closer than chance would bring it."""
    if not len(looks) or not len(others):
        return np.zeros(len(looks), bool)
    neighbours = Neighbours(np.concatenate([looks, others]))
    is_close = (neighbours.ratios < (_SAME_PHOTO if surely else _VERY_CLOSE)) & (neighbours.others >= len(looks))
    return (is_close.any(axis=1) & (neighbours.spreads() > _LEAST_SPREAD if surely else True))[: len(looks)]


def graph_of(pairs: np.ndarray, count: int) -> csr_array:
    ends = np.concatenate([pairs, pairs[:, ::-1]]).astype(np.int32)
    return coo_array((np.ones(len(ends), np.float32), tuple(ends.T)), shape=(count, count)).tocsr()


def groups_of(pairs: np.ndarray, count: int) -> np.ndarray:
    """(count,) an id that images share if a chain of pairs leads from one to the other."""
    return connected_components(graph_of(pairs, count), directed=False)[1]


def _frames(neighbours: Neighbours, sequence: np.ndarray) -> np.ndarray:
    """Runs of near images whose names are in sequence, too long to be chance, and the close pairs among them."""
    ratios, count = neighbours.ratios_of(sequence), len(neighbours.looks)
    steps = []
    for limit in (_VERY_CLOSE, _CLOSE, _NEAR, _NEARER_THAN_MOST):
        chance = (neighbours.ratios < limit).sum() / (count * (count - 1))  # that two images are this near
        near = sequence[ratios < limit]
        runs = groups_of(near, count)
        steps.append(near[count * chance ** (np.bincount(runs)[runs[near[:, 0]]] - 1) < 0.02])
    in_video = np.isin(np.arange(count), np.concatenate(steps))
    are_frames = in_video[:, None] & in_video[neighbours.others]
    return np.concatenate([*steps, neighbours.pairs(are_frames & (neighbours.ratios < _CLOSE))])


def _lookalikes(neighbours: Neighbours) -> np.ndarray:
    """Pairs that their looks alone give away. On one background, an object lies in the same place by chance."""
    is_telling = (neighbours.spreads() > _LEAST_SPREAD) | _lie_along_lines(neighbours)
    has_twins = np.median(neighbours.ratios[:, 0]) < _CLOSE
    limit = _NEAR if has_twins else _VERY_CLOSE
    return neighbours.pairs(is_telling[:, None] & is_telling[neighbours.others] & (neighbours.ratios < limit))


def _lie_along_lines(neighbours: Neighbours) -> bool:
    """Whether most images lie midway between their two nearest, as a frame does between the last and the next."""
    if len(neighbours.looks) < _NEIGHBOURS:
        return False
    first, second = neighbours.ratios[:, :2].T
    across = neighbours.ratios_of(neighbours.others[:, :2])
    return bool(((second < 1.5 * first) & (across > 1.25 * second) & (second < _CLOSE)).mean() > 0.5)


def _scenes(neighbours: Neighbours, sequence: np.ndarray, paths: Sequence[str]) -> np.ndarray:
    """Pairs that show one place, and numbered series whose pictures resemble each other."""
    first = np.random.RandomState(0).randint(len(paths), size=1000)
    others = (first + np.random.RandomState(1).randint(1, len(paths), size=1000)) % len(paths)
    usual = np.quantile(neighbours.distances(np.column_stack([first, others])), 0.6)
    series = file_names.series(paths)
    steps = _chained(series)
    of_step = series[steps[:, 0]]
    lengths = np.bincount(of_step)
    is_take = 2 * np.bincount(of_step, neighbours.distances(steps) < _SAME_TAKE * usual) >= lengths
    is_take &= lengths < len(paths) / 2
    same_view = neighbours.pairs(neighbours.gaps < _SAME_VIEW * usual)
    same_scene = sequence[neighbours.distances(sequence) < _SAME_SCENE * usual]
    return np.concatenate([same_view, same_scene, steps[is_take[of_step]]])


def _chained(ids: np.ndarray) -> np.ndarray:
    """(P, 2) pairs that join all the images of each id."""
    order = np.argsort(ids, kind="stable")
    return np.column_stack([order[:-1], order[1:]])[ids[order[:-1]] == ids[order[1:]]]


def _spectra(looks: np.ndarray) -> np.ndarray:
    """(N, 110) the strengths of the lowest frequencies, which turning and mirroring do not change."""
    strengths = np.abs(dctn(looks.astype(np.float64), axes=(1, 2), norm="ortho"))
    rows, columns = np.triu_indices(10)
    one, other = strengths[:, rows, columns], strengths[:, columns, rows]
    return np.hstack([one + other, np.abs(one - other)]).round().astype(np.int16)
