"""How large a set's objects are. A box's side is the square root of its area."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.data.detection_set import DetectionSet, box_areas

SIZES = {"small": "under 32 px", "medium": "32 to 96 px", "large": "over 96 px"}  # COCO's
_SIZE_LIMITS = (32**2, 96**2)


def count_by_size(areas: np.ndarray) -> dict[str, int]:
    return dict(zip(SIZES, np.bincount(np.digitize(areas, _SIZE_LIMITS), minlength=len(SIZES)).tolist(), strict=True))


def box_sizes(sets: Sequence[DetectionSet]) -> dict[str, dict[str, float | None]]:
    """For each class with objects: its sides in pixels, its median as a share of the image's long side, and counts."""
    joined = [labelled.without_empty_boxes() for labelled in sets]
    names = np.array([one.classes[label] for one in joined for label in one.labels[~one.crowd]], object)
    areas = np.concatenate([box_areas(one.clipped_boxes())[~one.crowd] for one in joined]).astype(float)
    long_sides = np.concatenate([one.sizes.max(axis=1)[one.owners][~one.crowd] for one in joined])
    rows = {}
    for name in dict.fromkeys(name for one in joined for name in one.classes):
        if (own := names == name).any():
            sides, is_known = np.sqrt(areas[own]), long_sides[own] > 0
            shares = sides[is_known] / long_sides[own][is_known]
            rows[name] = {
                **dict(
                    zip(("min", "median", "max"), np.percentile(sides, [0, 50, 100]).round(1).tolist(), strict=True)
                ),
                "median_share": round(float(np.median(shares)), 4) if len(shares) else None,
                **count_by_size(areas[own]),
            }
    return rows
