"""The image size and the tiles at which a data set's objects are large enough to find."""

import math

import numpy as np

from mmconsistent.data.detection_set import DetectionSet, box_areas

AMPLE_SIDE = 28  # pixels; a smaller class's median object gains from a larger image
LEAST_SIDE = 16  # below this, tiles are worth their cost, which is many times a whole image's


def size_for_objects(labeled: DetectionSet, least: int, most: int) -> tuple[int, float]:
    """The image size, from ``least`` to ``most``, and the tiling that suit the class with the smallest objects."""
    objects, long_sides = ~labeled.crowd, labeled.sizes.max(1)
    shares = (np.sqrt(box_areas(labeled.boxes)) / long_sides[labeled.owners])[objects]  # of the image's long side
    labels = labeled.labels[objects]
    smallest = min(np.median(shares[labels == label]) for label in np.unique(labels))
    wanted = min(AMPLE_SIDE / smallest, long_sides.max())  # enlarging an image adds no detail
    if smallest * most < LEAST_SIDE and wanted >= most * AMPLE_SIDE / LEAST_SIDE:
        return most, round(float(wanted / most), 2)
    return int(np.clip(32 * math.ceil(wanted / 32), least, most)), 1.0
