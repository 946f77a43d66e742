"""Comparing images by their looks: 16 × 16 grey pictures, in whole numbers so that every machine agrees."""

import numpy as np
from scipy.fft import dctn

from mmconsistent.data.nearest import nearest
from mmconsistent.data.thumbnails import SIDE

LOOK_SIDE = SIDE // 2
NEIGHBOURS = 20
_LEAST_SCALE = 30  # in units of a look; images that differ by less show only noise in their thumbnails
_OVERLAPPING = 0.9  # the correlation of two pictures where they overlap
_CHUNK = 4096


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
        count = min(NEIGHBOURS, len(looks) * 2 // 3)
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
            first, second = (self.looks[rows] for rows in pairs[start : start + _CHUNK].T)
            mirrored = np.stack([first, first[:, ::-1], first[:, :, ::-1], first[:, ::-1, ::-1]], axis=1)
            turned = np.stack([second, second.transpose(0, 2, 1)], axis=1)
            left, right = (views.reshape(len(first), -1, LOOK_SIDE**2).astype("f4") for views in (mirrored, turned))
            products = left @ right.transpose(0, 2, 1)  # exact, as they stay below 2^24
            lengths = np.square(left[:, 0]).sum(axis=1) + np.square(right[:, 0]).sum(axis=1)
            found.append(np.sqrt(lengths - 2 * products.max(axis=(1, 2))))
        return np.concatenate(found)

    def _relative(self, distances: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        scales = np.minimum(self.scales[first], self.scales[second])
        return np.where(scales >= _LEAST_SCALE, distances / scales.clip(min=1), np.inf)


def are_shifted(looks: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(P,) bool: one look, moved by up to a third of its side, matches the other, and better than it does unmoved."""
    gaps = np.arange(LOOK_SIDE)[:, None] - np.arange(LOOK_SIDE)
    steps = np.stack([gaps == shift for shift in range(-(LOOK_SIDE // 3), LOOK_SIDE // 3 + 1)]).astype(np.float32)
    rows, other_rows = steps.sum(axis=2), steps.sum(axis=1)  # (S, 16) those of each look that overlap
    area, diagonals = np.outer(rows.sum(axis=1), rows.sum(axis=1)), steps.reshape(len(steps), -1)
    found = [np.zeros(0, bool)]
    for start in range(0, len(pairs), _CHUNK // 16):
        one, two = (looks[own].astype(np.float32) for own in pairs[start : start + _CHUNK // 16].T)
        moved = (two[:, None] @ steps.transpose(0, 2, 1)).transpose(0, 1, 3, 2)  # (P, S, 16, 16), sideways
        products = (one[:, None] @ moved).reshape(len(one), len(steps), -1) @ diagonals.T  # (P, S, S)
        sums, squares, other_sums, other_squares = (
            (mask @ values @ mask.T).astype(np.float64)
            for mask, look in ((rows, one), (other_rows, two))
            for values in (look, look**2)
        )
        spread = (squares - sums**2 / area) * (other_squares - other_sums**2 / area)
        floor = (area * 16**2) ** 2  # a plain part matches nothing
        matches = (products.transpose(0, 2, 1) - sums * other_sums / area) / np.sqrt(np.maximum(spread, floor))
        unmoved = matches[:, len(steps) // 2, len(steps) // 2]
        found.append(matches.max(axis=(1, 2)) > np.maximum(_OVERLAPPING, unmoved + 0.03))
    return np.concatenate(found)


def _spectra(looks: np.ndarray) -> np.ndarray:
    """(N, 110) the strengths of the lowest frequencies, which turning and mirroring do not change."""
    strengths = np.abs(dctn(looks.astype(np.float64), axes=(1, 2), norm="ortho"))
    rows, columns = np.triu_indices(10)
    one, other = strengths[:, rows, columns], strengths[:, columns, rows]
    return np.hstack([one + other, np.abs(one - other)]).round().astype(np.int16)
