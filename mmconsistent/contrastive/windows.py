"""Square windows of photos at a detector's scale, and the boxes in them that are contrasted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from mmconsistent.classification.sampling import make_sampler
from mmconsistent.classification.views import Augmentation, stack_views
from mmconsistent.contrastive.scenes import SceneData
from mmconsistent.data.detection_set import DetectionSet, box_areas
from mmconsistent.data.samplers import keyed_rng, share_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.errors import UserError
from mmconsistent.inference.cutting import ArrayCutting, resize_photo, resized_sizes

FITS_FROM = 0.7  # IoU with an object
MISSES_BETWEEN = (0.15, 0.5)
BACKGROUND_BELOW = 0.15  # the IoU with any box, and the share that any box covers
MIN_VISIBLE = 0.3  # of an object that the window's edge cuts, as in the tiny detector's views
_FILL = 128
_CANDIDATES = 32  # of each kind


class Window(NamedTuple):
    pixels: np.ndarray  # (S, S, 3) uint8 RGB
    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2
    labels: np.ndarray  # (K,) positions in ``box_kinds``


def box_kinds(classes: Sequence[str]) -> list[str]:
    """A box fits an object, or misses one, or shows background."""
    return [*classes, *(f"near miss of {name}" for name in classes), "background"]


def label_boxes(
    candidates: np.ndarray, objects: np.ndarray, labels: np.ndarray, doubtful: np.ndarray, class_count: int
) -> np.ndarray:
    """(K,) the position in ``box_kinds`` of each of the (K, 4) candidates, or −1 where it is none of them clearly.

    Args:
        objects, labels, doubtful: (M, 4), (M,) and (M,), with M ≥ 1. A doubtful box teaches nothing, either way.
    """
    ious = box_iou(torch.from_numpy(candidates), torch.from_numpy(objects)).nan_to_num().numpy()
    areas = box_areas(candidates)[:, None].clip(min=1e-6)
    covered = ious * (areas + box_areas(objects)) / (1 + ious) / areas  # the intersection's share, never below the IoU
    sure_ious = np.where(doubtful, 0, ious)
    iou, label = sure_ious.max(axis=1), labels[sure_ious.argmax(axis=1)]
    misses = (iou >= MISSES_BETWEEN[0]) & (ious.max(axis=1) < MISSES_BETWEEN[1])
    is_background = covered.max(axis=1) < BACKGROUND_BELOW
    return np.select([iou >= FITS_FROM, misses, is_background], [label, class_count + label, 2 * class_count], -1)


@dataclass(frozen=True)
class WindowCutter:
    """Cuts a window of ``side`` pixels around a box of ``scenes``, and draws up to ``per_kind`` boxes of each kind."""

    scenes: DetectionSet
    cutting: ArrayCutting
    side: int
    per_kind: int
    zoom: Sequence[float] = (1.0, 1.0)

    def __call__(self, row: int, rng: np.random.Generator) -> Window:
        """``row`` is the box's position among all the scenes' boxes."""
        index = int(np.searchsorted(self.scenes.offsets, row, side="right")) - 1
        span, size = self.scenes.span(index), self.scenes.sizes[index]
        zoom = math.exp(rng.uniform(*np.log(self.zoom)))
        scale = zoom * self._detector_scale(size)
        sides = np.minimum(size, max(1, int(self.side / scale)))
        box = self.scenes.boxes[row]
        # Anywhere so that it holds the box, or lies inside a box that is larger.
        corner = (box[:2] + rng.random(2) * (box[2:] - sides - box[:2])).round().clip(0, size - sides).astype(int)
        photo = self.cutting.photo(self.scenes.paths[index], math.ceil(zoom * self.cutting.image_size))
        longest = min(self.side, max(1, round(scale * sides.max())))
        shown, matrix = resize_photo(photo.crop((*corner, *(corner + sides))), longest, longest)
        pixels = np.full((self.side, self.side, 3), _FILL, np.uint8)
        pixels[: shown.shape[0], : shown.shape[1]] = shown

        limits = np.tile(shown.shape[1::-1], 2)
        whole = self.scenes.boxes[span] * np.tile(matrix.diagonal()[:2], 2) + np.tile(matrix[:2, 2], 2)
        objects = whole.clip(0, limits)
        doubtful = self.scenes.crowd[span] | (box_areas(objects) < MIN_VISIBLE * box_areas(whole))
        doubtful[row - span.start] = False
        candidates = np.vstack([objects[row - span.start], _candidates(objects[~doubtful], limits, rng)])
        count = len(self.scenes.classes)
        labels = label_boxes(candidates, objects, self.scenes.labels[span], doubtful, count)
        labels[0] = self.scenes.labels[row]
        per_kind = min(self.per_kind, 3 * (~doubtful).sum())  # more would be copies of each other
        kept = np.concatenate([np.flatnonzero(labels // count == kind)[:per_kind] for kind in range(3)])
        return Window(pixels, candidates[kept].astype(np.float32), labels[kept])

    def _detector_scale(self, size: np.ndarray) -> float:
        """By how much the detector resizes an image of this size, or its smallest tiles."""
        left, top, right, bottom = self.cutting.tiles(tuple(size.tolist()))[0].window
        sides, longest = np.array([right - left, bottom - top]), self.cutting.image_size
        return resized_sizes(sides, longest, self.cutting.short_side or longest).max() / sides.max()


def _candidates(objects: np.ndarray, limits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(K, 4): objects moved a little, moved a lot, and moved anywhere. All three kinds have like sizes."""
    boxes = objects[rng.integers(len(objects), size=3 * _CANDIDATES)]
    strength = np.repeat([0.07, 0.5, 0.5], _CANDIDATES)[:, None]
    sides = boxes[:, 2:] - boxes[:, :2]
    middles = boxes[:, :2] + sides * (0.5 + strength * rng.uniform(-1, 1, sides.shape))
    middles[-_CANDIDATES:] = rng.random((_CANDIDATES, 2)) * limits[:2]
    sides = sides * np.exp(strength * rng.uniform(-1.2, 1.2, sides.shape))
    return np.hstack([middles - sides / 2, middles + sides / 2]).clip(0, limits)


@BATCHES.register_module()
class WindowBatches(BatchSource):
    """A window around each of ``batch_size`` boxes. An epoch has a window for every box.

    Args:
        window: Its side, in the pixels that the detector sees.
        zoom: The range of factors by which the detector's scale is changed.
        boxes_per_kind: The most boxes in a window that fit an object, that miss one, and that show background.
        micro_batches, sampling, balance_power, augment: As in ``ImageBatches``. Of its warps, only flips apply.
    """

    def __init__(
        self,
        data: SceneData,
        seed: int,
        batch_size: int,
        window: int,
        zoom: Sequence[float] = (0.7, 1.4),
        boxes_per_kind: int = 6,
        micro_batches: int = 1,
        sampling: str = "balanced",
        balance_power: float = 1.0,
        augment: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(data, SceneData):
            raise UserError("WindowBatches needs data.type='SceneData'.")
        check_count("batch_size", batch_size, 2)
        check_count("batches.window", window, 32)
        check_count("batches.boxes_per_kind", boxes_per_kind)
        check_count("micro_batches", micro_batches)
        if len(zoom) != 2 or not 0 < zoom[0] <= zoom[1]:
            raise UserError(f"batches.zoom is the least and the largest factor, above 0; got {zoom}.")
        self.augmentation = call_with_settings(Augmentation, augment or {}, "augment")
        warps = ("source_scale", "crop_area", "crop_aspect", "rotation", "rand_augment")
        given = {name: (getattr(self.augmentation, name), getattr(Augmentation, name)) for name in warps}
        if moved := [name for name, (value, default) in given.items() if not np.array_equal(value, default)]:
            raise UserError(f"augment.{moved[0]} would move a window away from its boxes. Use batches.zoom.")
        scenes, self.seed = data.train_scenes, seed
        self.cutter = WindowCutter(scenes, data.cutting, window, boxes_per_kind, zoom)
        self.rows = np.flatnonzero(~scenes.crowd)
        labels = scenes.labels[self.rows]
        self.sampler = make_sampler(sampling, labels, len(scenes.classes), batch_size, seed, balance_power)
        self.global_batch, self.micro_batches, self.max_parts = batch_size, micro_batches, batch_size // 2
        self.steps_per_epoch = max(1, len(self.rows) // batch_size)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        slots, side = share_of(self.global_batch, part, parts), self.cutter.side
        windows, views = [], []
        for slot, row in zip(slots, self.rows[self.sampler.batch(step)[slots]], strict=True):
            rng = keyed_rng(self.seed, step, slot)
            window = self.cutter(row, rng)
            views.append([view := self.augmentation.draw(window.pixels, side, 0, rng)])
            mirrored = side - np.roll(window.boxes, 2, axis=1)
            boxes = np.where(np.tile(view["warp"].diagonal(), 2) < 0, mirrored, window.boxes)
            windows.append(window._replace(boxes=boxes))
        return {
            "views": stack_views(views),
            "image_size": side,
            "boxes": numbered_boxes(windows),
            "labels": torch.from_numpy(np.concatenate([window.labels for window in windows])),
            "slots": torch.from_numpy(np.repeat(slots, [len(window.labels) for window in windows])),
        }

    def describe(self) -> str:
        return f"{self.global_batch} windows of {self.cutter.side} px, of images at {self.cutter.cutting.image_size} px"


def numbered_boxes(windows: Sequence[Window]) -> torch.Tensor:
    """(K, 5): each box after the position of its window, as ``roi_align`` takes them."""
    return torch.from_numpy(np.vstack([np.insert(one.boxes, 0, number, axis=1) for number, one in enumerate(windows)]))
