"""Turning deep pixels, of more than 8 bits, into the 8 bits that networks take.

Sensors fill a small part of a 16-bit file's range: a thermal scene may span 7700 to 7830. So black and white are
found from the values, past hot pixels and the values that stand for "no data".
"""

from collections.abc import Sequence
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmconsistent.errors import UserError

BY_DEPTH: Final = "depth"
# Rising values that become evenly spaced levels from black to white; mostly there are just those two. None takes them
# from each image. ``BY_DEPTH`` is for models of checkpoint format 1: from 0 to the first depth that no pixel exceeds.
PixelRange = Sequence[float] | Literal["depth"] | None

_NO_DATA = (-32768, -32767, -9999, 32767, 65535, -(2**31), 2**31, 2**32)  # as float32
_FULL_SCALES = (255, 1023, 4095, 16383, 65535)
_LEAST_SHARE = 1 / 3  # of a full scale; values that span this much of it keep their brightness
_MARGIN = 0.05  # of the span, for later images that go a little further
_SPOT_REACH = 15  # spots under a thousandth of an image widen its range by at most this many spans of the rest
_IMAGE_REACH = 4  # a lamp or glare that lies this many spans from the set's usual values may saturate
_GOOD_CONTRAST, _LEAST_CONTRAST = 48, 16  # levels of 255 that a typical scene spans
_MAX_GAPS = 3
_NOISE_SPAN = 6  # times the usual difference between neighbouring pixels
_SAMPLED_SIDE = 384


class Extent(NamedTuple):
    low: float
    high: float
    is_blank: bool  # it spans no more than its noise


def checked_range(values: Any) -> list[float]:
    """A user's ``data.pixel_range``."""
    are_numbers = isinstance(values, list | tuple) and all(isinstance(value, int | float) for value in values)
    if not are_numbers or len(values) < 2 or not np.isfinite(values).all() or (np.diff(values) <= 0).any():
        raise UserError(f"data.pixel_range is black and then white, such as [7000, 9000], not {values!r}.")
    return [float(value) for value in values]


def to_8_bits(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """uint8 of the same shape, (H, W, C). uint8 values stay as they are."""
    if values.dtype == np.uint8:
        return values
    if pixel_range is None:
        pixel_range = _linear_ranges(*extent_of(values)[:2])[0]
    elif isinstance(pixel_range, str):
        pixel_range = 0, _first_depth(values)
    return np.rint(np.nan_to_num(_levels(values, pixel_range), copy=False)).astype(np.uint8)


def extent_of(values: np.ndarray) -> Extent:
    """The lowest and highest value of a scene, (H, W, C). Single pixels and lines do not count."""
    padded = np.pad(values, ((1, 1), (1, 1), (0, 0)), "reflect")
    step = max(1, round(np.sqrt(values.size) / _SAMPLED_SIDE))
    windows = sliding_window_view(padded, (3, 3), axis=(0, 1))[::step, ::step].reshape(-1, 9)
    measured, smoothed = _measured(windows[:, 4]), _measured(np.sort(windows, axis=1)[:, 4])
    if not len(measured):
        return Extent(0, 0, True)
    if not len(smoothed) or smoothed.min() == smoothed.max():
        return Extent(float(measured.min()), float(measured.max()), True)
    bulk_low, bulk_high = np.quantile(measured, (0.001, 0.999))
    reach = _SPOT_REACH * (bulk_high - bulk_low) or np.inf
    low, high = float(max(smoothed.min(), bulk_low - reach)), float(min(smoothed.max(), bulk_high + reach))
    with np.errstate(invalid="ignore"):
        noise = np.median(np.nan_to_num(np.abs(windows[:, 4].astype(np.float64) - windows[:, 5])))
    return Extent(low, high, bool(high - low <= _NOISE_SPAN * noise))


def range_of(extents: Sequence[Extent]) -> list[float] | None:
    """The simplest range under which these images keep their contrast.

    Where groups of images lie far apart, as those of two cameras do, it also holds the ends of the gaps between
    them, which so shrink. None if every image has a level of its own, and no range serves them all.
    """
    lows, highs, is_blank = np.array(extents, np.float64).T
    usual_low, usual_high = np.quantile(lows, 0.25, method="nearest"), np.quantile(highs, 0.75, method="nearest")
    reach = _IMAGE_REACH * (usual_high - usual_low) or np.inf
    low, high = lows[lows >= usual_low - reach].min(), highs[highs <= usual_high + reach].max()
    spans = np.stack([lows, highs], axis=1)
    spans = np.where(((highs < low) | (lows > high))[:, None], spans, spans.clip(low, high))
    candidates = _linear_ranges(float(spans.min()), float(spans.max()))
    if is_blank.all():
        return candidates[0]
    candidates += _ranges_with_gaps(spans)
    contrasts = np.array([np.median(np.diff(_levels(spans[is_blank == 0], values))) for values in candidates])
    best = contrasts.clip(max=_GOOD_CONTRAST).argmax()
    return candidates[best] if contrasts[best] >= _LEAST_CONTRAST else None


def _levels(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    return np.interp(values, pixel_range, np.linspace(0, 255, len(pixel_range)))


def _linear_ranges(low: float, high: float) -> list[list[float]]:
    """A full scale such as 0 to 4095, if the values fill enough of it; and the values' own range."""
    full = next((scale for scale in (1, *_FULL_SCALES) if high <= scale), 0)
    fits = full and low >= 0 and (low == high or high - low >= _LEAST_SHARE * full)
    margin = _MARGIN * (high - low) or max(abs(high), 1)
    return [*([[0.0, float(full)]] if fits else []), [low - margin, high + margin]]


def _ranges_with_gaps(spans: np.ndarray) -> list[list[float]]:
    """For (N, 2) lows and highs: with the widest gap that no image reaches into, with the widest two, and so on."""
    spans = spans[np.argsort(spans[:, 0])]
    gaps = np.stack([np.maximum.accumulate(spans[:-1, 1]), spans[1:, 0]], axis=1)
    widths = gaps[:, 1] - gaps[:, 0]
    ranges = []
    for count in range(1, min(_MAX_GAPS, int((widths > 0).sum())) + 1):
        widest = np.argsort(-widths)[:count]
        groups = np.sort([spans.min(), spans.max(), *gaps[widest].ravel()]).reshape(-1, 2)
        margins = np.minimum(_MARGIN * np.diff(groups), widths[widest].min() / 4)
        ranges.append((groups + margins * [-1, 1]).ravel().tolist())
    return ranges


def _measured(values: np.ndarray) -> np.ndarray:
    """(N,) without the values that stand for no data. Zero is one of them, unless it is the background."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = values[(np.abs(values.astype(np.float32)) < 1e30) & ~np.isin(values.astype(np.float32), _NO_DATA)]
    others = values[values != 0]
    return (others if 2 * len(others) > len(values) and others.min() < others.max() else values).astype(np.float64)


def _first_depth(values: np.ndarray) -> float:
    peak = float(np.nan_to_num(values.astype(np.float32)).max())
    depths = (1, 255, 65535) if values.dtype.kind == "f" else (255, 4095, 65535)
    return next((depth for depth in depths if peak <= depth), peak)
