"""Which images are too alike to be on both sides of a split: frames of a video, versions of a photo, and copies.

No fixed distance can say so: two scenes before one fixed camera are closer than two frames of a hand-held video. So a
pair's distance is measured against how far its images are from their 20 nearest neighbours. Chance makes a few
pairs close by that measure too, so a pair must be very close, or have further evidence on its side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from mmconsistent.data import file_names
from mmconsistent.data.duplicates import copies_among
from mmconsistent.data.image_cache import cached_arrays
from mmconsistent.data.looks import NEIGHBOURS, Neighbours, are_shifted, looks_of
from mmconsistent.data.thumbnails import SIDE, read_thumbnails

# Distances as shares of an image's scale: the upper quartile of those to its neighbours.
_SAME_PHOTO, _VERY_CLOSE, _CLOSE, _NEAR = 0.1, 0.3, 0.55, 0.7
_LEAST_SPREAD = 0.15  # differences in a smaller share of the picture are objects on one background
_LARGEST_FAMILY = 20  # more files of one name are different photos, such as every phone's image.jpg
_SAME_VIEW, _SAME_SCENE, _SAME_TAKE = 0.3, 0.6, 0.85  # shares of the usual distance between two images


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


def find_links(pictures: Pictures, compare_closely: bool) -> Links:
    """``compare_closely`` adds the links that only full-size pictures can show."""
    key = pictures.paths, pictures.thumbnails["digest"].tolist(), compare_closely
    arrays = cached_arrays(key, lambda: [pairs.astype(np.int32) for pairs in _links(pictures, compare_closely)])
    return Links(*arrays)


def _links(pictures: Pictures, compare_closely: bool) -> Links:
    paths, thumbnails, _ = pictures
    if len(paths) < 2:
        return Links(*np.zeros((3, 0, 2), np.int64))
    neighbours, sequence = Neighbours(looks_of(thumbnails)), file_names.in_sequence(paths)
    family = file_names.families(paths)
    is_small_family = np.bincount(family)[family] <= _LARGEST_FAMILY
    versions = _chained(np.where(is_small_family, family, -1 - np.arange(len(paths))))

    def unless_tiny(*found: np.ndarray) -> np.ndarray:
        """A picture smaller than a thumbnail, such as a digit, has too little in it to be told by its look."""
        pairs = np.concatenate(found)
        return pairs[thumbnails["long_side"][pairs].min(axis=1) >= SIDE]

    pans, shifted = _pans(neighbours.looks, sequence)
    alike = np.concatenate([versions, unless_tiny(pans, _frames(neighbours, sequence), _lookalikes(neighbours))])
    if compare_closely:
        groups = groups_of(alike, len(paths))
        pairs = np.concatenate([sequence, neighbours.pairs(np.indices(neighbours.others.shape)[1] < 2)])
        pairs = np.unique(np.sort(pairs[groups[pairs[:, 0]] != groups[pairs[:, 1]]]), axis=0)
        alike = np.concatenate([alike, copies_among(pairs, paths, paths, thumbnails, thumbnails, most_misses=32)])
    close = neighbours.pairs(neighbours.ratios < _VERY_CLOSE), sequence[neighbours.ratios_of(sequence) < _CLOSE]
    related = np.concatenate([_chained(family), unless_tiny(shifted, *close)])
    return Links(alike, related, unless_tiny(_scenes(neighbours, sequence, paths)))


def resemble(looks: np.ndarray, others: np.ndarray, surely: bool) -> np.ndarray:
    """(N,) bool: the look is very close to one of the others; with ``surely``, closer than chance would bring it."""
    if not len(looks) or not len(others):
        return np.zeros(len(looks), bool)
    neighbours = Neighbours(np.concatenate([looks, others]))
    is_close = (neighbours.ratios < (_SAME_PHOTO if surely else _VERY_CLOSE)) & (neighbours.others >= len(looks))
    if surely:
        is_close &= neighbours.spreads()[:, None] > _LEAST_SPREAD
    return np.asarray(is_close[: len(looks)].any(axis=1))


def graph_of(pairs: np.ndarray, count: int) -> csr_array:
    ends = np.concatenate([pairs, pairs[:, ::-1]]).astype(np.int32)
    return coo_array((np.ones(len(ends), np.float32), tuple(ends.T)), shape=(count, count)).tocsr()


def groups_of(pairs: np.ndarray, count: int) -> np.ndarray:
    """(count,) an id that images share if a chain of pairs leads from one to the other."""
    return connected_components(graph_of(pairs, count), directed=False)[1]


def _frames(neighbours: Neighbours, sequence: np.ndarray) -> np.ndarray:
    """Runs of near images whose names are in sequence, and the close pairs among them."""
    ratios, count = neighbours.ratios_of(sequence), len(neighbours.looks)
    steps, in_video = [], np.zeros(count, bool)
    for limit in (_VERY_CLOSE, _CLOSE, _NEAR):
        chance = (neighbours.ratios < limit).sum() / (count * (count - 1))
        runs = _unlikely_runs(sequence[ratios < limit], chance, count)
        steps.append(runs if limit < _NEAR else runs[~in_video[runs].all(axis=1)])  # not from one clip to the next
        in_video[runs] = True
    are_frames = in_video[:, None] & in_video[neighbours.others]
    return np.concatenate([*steps, neighbours.pairs(are_frames & (neighbours.ratios < _CLOSE))])


def _pans(looks: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs in sequence between which the camera has moved: those in runs, and all that are not likely by chance."""
    chance = max(are_shifted(looks, _random_pairs(len(looks))).mean(), 1 / len(looks))
    pairs = sequence[are_shifted(looks, sequence) & (chance < 0.2)]
    return _unlikely_runs(pairs, chance, len(looks)), pairs


def _unlikely_runs(pairs: np.ndarray, chance: float, count: int) -> np.ndarray:
    """The pairs that form chains too long to be expected, if any two of ``count`` images pair with this chance."""
    runs = groups_of(pairs, count)
    return pairs[count * chance ** (np.bincount(runs)[runs[pairs[:, 0]]] - 1) < 0.02]


def _random_pairs(count: int) -> np.ndarray:
    first = np.random.RandomState(0).randint(count, size=1000)
    return np.column_stack([first, (first + np.random.RandomState(1).randint(1, count, size=1000)) % count])


def _lookalikes(neighbours: Neighbours) -> np.ndarray:
    """Pairs that their looks alone give away. On one background, an object lies in the same place by chance."""
    is_telling = (neighbours.spreads() > _LEAST_SPREAD) | _lie_along_lines(neighbours)
    has_twins = np.median(neighbours.ratios[:, 0]) < _CLOSE
    limit = _NEAR if has_twins else _VERY_CLOSE
    return neighbours.pairs(is_telling[:, None] & is_telling[neighbours.others] & (neighbours.ratios < limit))


def _lie_along_lines(neighbours: Neighbours) -> bool:
    """Whether most images lie midway between their two nearest, as a frame does between the last and the next."""
    if len(neighbours.looks) < NEIGHBOURS:
        return False
    first, second = neighbours.ratios[:, :2].T
    across = neighbours.ratios_of(neighbours.others[:, :2])
    return bool(((second < 1.5 * first) & (across > 1.25 * second) & (second < _CLOSE)).mean() > 0.5)


def _scenes(neighbours: Neighbours, sequence: np.ndarray, paths: Sequence[str]) -> np.ndarray:
    """Pairs that show one place, and numbered series whose pictures resemble each other."""
    usual = np.quantile(neighbours.distances(_random_pairs(len(paths))), 0.6)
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
