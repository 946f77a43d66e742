"""The loader's half of augmentation: the pixels of each view, and its random numbers for ``augment.py``."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from torch import Tensor

from mmconsistent.classification.augment import warp
from mmconsistent.classification.cutout import Cutout
from mmconsistent.engine.checks import check_range
from mmconsistent.engine.registry import call_with_settings
from mmconsistent.errors import UserError

View = dict[str, np.ndarray]
_BLUR_SIGMAS = (0.1 / 224, 2 / 224)  # SimCLR's, as shares of the side


@dataclass(frozen=True)
class Augmentation:
    """A batch source's ``augment``. The defaults change nothing. Every view of every image gets its own draw.

    Attributes:
        source_scale: Crops are cut from an image of this many times the view's side.
        crop_area: The range of the crop's share of the area.
        crop_aspect: The crop's width over its height lies between 1 / this and this.
        rotation: The largest angle either way, in degrees.
        flip, vertical_flip: Probabilities.
        brightness, contrast, saturation: Factors lie within 1 ± these.
        hue: The largest change either way, in turns.
        jitter: The probability of those four.
        grey: The probability of dropping all colour.
        blur, solarise: Probabilities for the first view, the second and so on. The last serves the remaining views.
        rand_augment: A policy in timm's notation, such as "rand-n2-m9-mstd0.5-inc1".
        cutout: The settings of ``Cutout``.
    """

    source_scale: float = 1.0
    crop_area: Sequence[float] = (1.0, 1.0)
    crop_aspect: float = 1.0
    rotation: float = 0.0
    flip: float = 0.0
    vertical_flip: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    jitter: float = 1.0
    grey: float = 0.0
    blur: Sequence[float] = ()
    solarise: Sequence[float] = ()
    rand_augment: str | None = None
    cutout: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("flip", "vertical_flip", "brightness", "contrast", "saturation", "hue", "jitter", "grey"):
            check_range(f"augment.{name}", getattr(self, name), 0, 1)
        for name in ("crop_area", "blur", "solarise"):
            if not isinstance(values := getattr(self, name), Sequence):
                raise UserError(f"augment.{name} is a list, such as [0.2, 1.0], not {values!r}.")
            for value in values:
                check_range(f"augment.{name}", value, 0, 1)
        if len(self.crop_area) != 2 or not 0 < self.crop_area[0] <= self.crop_area[1]:
            raise UserError(f"augment.crop_area is the least and the largest share, above 0; got {self.crop_area}.")
        check_range("augment.source_scale", self.source_scale, 1, 2)  # beyond 2, bilinear sampling aliases
        check_range("augment.crop_aspect", self.crop_aspect, 1)
        check_range("augment.rotation", self.rotation, 0, 180)
        _ = self._cutout, self._rand_augment  # their settings are checked now too

    def source_size(self, size: int) -> int:
        return round(size * self.source_scale)

    def draw(self, source: np.ndarray, size: int, view: int, rng: np.random.Generator) -> View:
        """One view, ``size`` pixels wide, of a square uint8 image."""
        drawn = {"pixels": self._apply_rand_augment(source, rng), "warp": self._draw_warp(rng)}
        jitters = rng.random() < self.jitter
        if any(limits := np.array([self.brightness, self.contrast, self.saturation])):
            drawn["colour"] = (1 + jitters * rng.uniform(-limits, limits)).astype(np.float32)
        if self.hue:
            drawn["hue"] = np.array(jitters * rng.uniform(-self.hue, self.hue), np.float32)
        if self.grey:
            drawn["grey"] = np.array(rng.random() < self.grey)
        if self.blur:
            blurs = rng.random() < self.blur[min(view, len(self.blur) - 1)]
            drawn["blur"] = np.array(blurs * size * rng.uniform(*_BLUR_SIGMAS), np.float32)
        if self.solarise:
            drawn["solarise"] = np.array(rng.random() < self.solarise[min(view, len(self.solarise) - 1)])
        if self._cutout is not None:
            drawn["erased"] = _draw_cutout(self._cutout, drawn, size, rng)
        return drawn

    def _draw_warp(self, rng: np.random.Generator) -> np.ndarray:
        """(2, 3): rotate the image, then crop and flip it."""
        area, aspect = rng.uniform(self.crop_area[0], self.crop_area[1]), self.crop_aspect ** rng.uniform(-1, 1)
        sides = np.sqrt([area * aspect, area / aspect]).clip(max=1)
        centre = rng.uniform(sides - 1, 1 - sides)
        signs = np.where(rng.random(2) < (self.flip, self.vertical_flip), -1, 1)
        angle = math.radians(rng.uniform(-self.rotation, self.rotation))
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        return (turn @ np.column_stack([np.diag(sides * signs), centre])).astype(np.float32)

    def _apply_rand_augment(self, source: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._rand_augment is None:
            return source
        # timm draws from both global generators.
        python_state, numpy_state, seed = random.getstate(), np.random.get_state(), int(rng.integers(2**32))  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        try:
            return np.array(self._rand_augment(Image.fromarray(source)))
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002

    @cached_property
    def _cutout(self) -> Cutout | None:
        return None if self.cutout is None else call_with_settings(Cutout, self.cutout, "augment.cutout")

    @cached_property
    def _rand_augment(self) -> Any:
        try:
            return None if self.rand_augment is None else rand_augment_transform(self.rand_augment, {})
        except (AssertionError, ValueError, AttributeError) as error:
            raise UserError(
                f"augment.rand_augment is a timm policy such as 'rand-n2-m9-mstd0.5-inc1', not {self.rand_augment!r}."
            ) from error


def stack_views(views_per_image: Sequence[Sequence[View]]) -> dict[str, Tensor]:
    """Each entry as a tensor (n, V, ...)."""
    return {
        name: torch.from_numpy(np.array([[view[name] for view in views] for views in views_per_image]))
        for name in views_per_image[0][0]
    }


def _draw_cutout(cutout: Cutout, view: View, size: int, rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= cutout.probability:
        return np.zeros((size, size), bool)
    if not cutout.along_veins:
        return cutout.anywhere(size, rng)
    # The mask must lie on the veins of the finished view, so the grey image takes the same warp.
    grey = torch.from_numpy(cv2.cvtColor(view["pixels"], cv2.COLOR_RGB2GRAY)).float()
    warped = warp(grey[None, None], torch.from_numpy(view["warp"])[None], size)[0, 0]
    return cutout.near_edges(warped.round().byte().numpy(), rng)
