"""Finding, in a pool that is too large to label, the images that probably hold objects."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import UnreadableImage
from mmconsistent.data.progress_bar import with_bar
from mmconsistent.data.samplers import keyed_rng
from mmconsistent.detection.data.framing import Framing, read_photo
from mmconsistent.detection.data.views import View, ViewRecipe
from mmconsistent.detection.detectors.base import InputFormat
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError

STRIDE = 16
LOOKS = 10  # the most images that are looked at, for each that is wanted
LABELED_VIEWS = 100
MISSED = 0.25  # the share of the labelled views with objects that would not pass


@dataclass(frozen=True)
class Scouting:
    """The config's ``data.scouting``.

    Attributes:
        images: The most unlabelled images that a run keeps. With tiles, this counts tiles.
        backbone: A ``TimmBackbone`` with a map at stride 16.
    """

    images: int
    backbone: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.images < 1:
            raise UserError(f"data.scouting.images is at least 1, not {self.images}. data.scouting=None keeps all.")

    def choose(self, paths: Sequence[str], labeled: DetectionSet, framing: Framing) -> np.ndarray:
        """A mask of the first images that pass, in a random order, and then of those that came nearest.

        Ranking all of them would take longer, and would leave only the crowded and the easy ones.
        """
        tiles = np.mean([len(framing.tiles(size)) for size in labeled.sizes.tolist()])
        if (wanted := math.ceil(self.images / tiles)) >= len(paths):
            return np.ones(len(paths), bool)
        scout, evidence, passed = Scout(self.backbone, labeled, framing), np.full(len(paths), -np.inf), 0
        order = keyed_rng(0, "scout").permutation(len(paths))[: LOOKS * wanted]
        for index in with_bar(order, "Thinning the unlabelled images") if is_main_process() else order:
            with suppress(UnreadableImage):  # it comes last
                evidence[index] = scout.evidence(framing.read(paths[index]))
            if (passed := passed + int(evidence[index] >= 0)) == wanted:
                break
        return np.isin(np.arange(len(paths)), np.argsort(-evidence, kind="stable")[:wanted])


class Scout:
    """A linear classifier of a pretrained backbone's cells, which learns from the labels where objects are.

    It takes about a tenth of the teacher's time an image.
    """

    def __init__(self, backbone: Mapping[str, Any], labeled: DetectionSet, framing: Framing) -> None:
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # slow to import

        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.backbone = build(MODELS, backbone, strides=(STRIDE,))
            self.backbone.init_weights()
        self.backbone.eval()
        mean, std = ([255 * value for value in values] for values in (self.backbone.mean, self.backbone.std))
        self.form = InputFormat(mean, std, size_divisor=STRIDE)
        examples = [(self._cells(view), _object_cells(view)) for view in _labeled_views(labeled, framing)]
        cells, is_object = (np.concatenate(column) for column in zip(*examples, strict=True))
        self.direction, self.limit = np.zeros(cells.shape[1]), 0.0  # every image passes
        if min(is_object.sum(), (~is_object).sum()) > 1:
            self.direction = LinearDiscriminantAnalysis("lsqr", shrinkage=0.01).fit(cells, is_object).coef_[0]
            self.limit = np.quantile([(own @ self.direction).max() for own, found in examples if found.any()], MISSED)

    def evidence(self, views: Sequence[View]) -> float:
        """From 0 up, an image looks as much like having an object as most labelled ones do."""
        return float(max((self._cells(view) @ self.direction).max() for view in views) - self.limit)

    @torch.no_grad()
    def _cells(self, view: View) -> np.ndarray:
        """(rows × columns, channels)"""
        image = self.form.pad(self.form.normalise(view.image), self.form.padded_size(*view.image.shape[1:]))
        return self.backbone(image[None].contiguous(memory_format=torch.channels_last))[0][0].flatten(1).T.numpy()


def _object_cells(view: View) -> np.ndarray:
    """Whether each cell's middle is in the inner half of a box. The smallest box has the cell that it lies in."""
    y, x = (STRIDE * (np.arange(-(-side // STRIDE)) + 0.5) for side in view.image.shape[1:])
    cells = np.stack(np.meshgrid(x, y), 2).reshape(-1, 1, 2)
    middles, sides = (view.boxes[:, :2] + view.boxes[:, 2:]) / 2, view.boxes[:, 2:] - view.boxes[:, :2]
    return np.asarray((np.abs(cells - middles) <= np.maximum(sides / 4, STRIDE / 2)).all(2).any(1))


def _labeled_views(labeled: DetectionSet, framing: Framing) -> list[View]:
    rng, size = keyed_rng(0, "scout", "labeled"), framing.image_size
    recipe = ViewRecipe(size, (framing.short_side or size,) * 2, min_visible=0.3)
    with_objects = rng.permutation(np.unique(labeled.owners[~labeled.crowd]))
    count = min(LABELED_VIEWS, round(len(with_objects) * framing.tiling**2))
    photos = (read_photo(labeled, index, math.ceil(framing.tiling * size)) for index in np.resize(with_objects, count))
    return [recipe(framing.draw_tile(photo, rng), rng) for photo in photos]
