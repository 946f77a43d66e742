"""Masks of what to erase from a square image."""

from dataclasses import dataclass

import cv2
import numpy as np

from mmconsistent.engine.checks import check_count, check_range
from mmconsistent.engine.idle_settings import check_idle

CANNY_THRESHOLDS = (50, 150)
VEIN_RADIUS = 5  # how far from an edge, in pixels, anything is erased


@dataclass(frozen=True)
class Cutout:
    """CutOut (DeVries and Taylor 2017), or its vein-aware form, which erases only near Canny edges.

    Attributes:
        probability: The share of views that get a cutout.
        count: Squares in a view.
        side: Their side, as a share of the image's.
        along_veins: Centre the squares on edges: leaf veins, but also outlines and background.
        whole_squares: Erase the squares whole, however far they reach from the edges.
    """

    probability: float = 0.5
    count: int = 4
    side: float = 1 / 16
    along_veins: bool = False
    whole_squares: bool = False

    def __post_init__(self) -> None:
        check_range("cutout.probability", self.probability, 0, 1)
        check_range("cutout.side", self.side, 0, 1)
        check_count("cutout.count", self.count)
        if not self.along_veins:
            check_idle("in a cutout without along_veins", whole_squares=(self.whole_squares, False))

    def anywhere(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """(size, size) bool."""
        return self._squares(size, rng.integers(size, size=(self.count, 2)))

    def near_edges(self, grey: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(S, S) bool for a uint8 grey image. Without any edge, it is ordinary cutout."""
        edges = cv2.Canny(grey, *CANNY_THRESHOLDS)
        if not edges.any():
            return self.anywhere(len(grey), rng)
        offsets = np.arange(-VEIN_RADIUS, VEIN_RADIUS + 1)
        disc = np.hypot(offsets, offsets[:, None]) <= VEIN_RADIUS
        band = cv2.dilate(edges, disc.astype(np.uint8)) > 0
        centres = np.unravel_index(rng.choice(np.flatnonzero(band), self.count), band.shape)
        squares = self._squares(len(grey), np.stack(centres, axis=1))
        return squares if self.whole_squares else squares & band

    def _squares(self, size: int, centres: np.ndarray) -> np.ndarray:
        side = max(1, round(self.side * size))
        mask = np.zeros((size, size), bool)
        for top, left in centres - side // 2:
            mask[max(top, 0) : top + side, max(left, 0) : left + side] = True
        return mask
