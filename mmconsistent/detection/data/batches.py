"""Batches of labelled images, and of unlabelled images in a weak and a strong view."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from mmconsistent.data.samplers import GroupedBatches, keyed_rng, share_of
from mmconsistent.detection.data.sets import DetectionData, read_photo
from mmconsistent.detection.data.views import Photo, ViewRecipe
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.interfaces import BatchSource, MicroBatch, TrainableModel, ViewSupply
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.engine.units import SettingsOf, Steps
from mmconsistent.engine.unreadable import read_or_replace
from mmconsistent.errors import UserError

SHAPE_HALVINGS = 2

ViewSettings = Annotated[Mapping[str, Any], SettingsOf(ViewRecipe)]


@BATCHES.register_module()
class DetectionBatches(BatchSource):
    """A micro-batch has lists of views under MMDetection's names: ``sup``, ``unsup_teacher`` and ``unsup_student``.

    Args:
        labeled, unlabeled: Images in a step, over all ranks. ``unlabeled=0`` trains on the labels alone.
        micro_batches: Forward passes that a step is split into. The paper's 8 are its 8 GPUs.
        views: ``ViewRecipe`` settings for all views. ``labeled_view``, ``weak_view`` and ``strong_view`` add to them.
        shared_size: The views that share a pass draw one size, and are of a like shape, so little of it is padding.
        labeled_views: The most different labelled views in the whole stage, though each image gets at least two.
            ``FrozenBackbones`` then computes few maps. None draws a new view every time.
    """

    def __init__(
        self,
        data: DetectionData,
        seed: int,
        labeled: int,
        unlabeled: int,
        views: ViewSettings,
        labeled_view: ViewSettings,
        weak_view: ViewSettings,
        strong_view: ViewSettings,
        micro_batches: int = 1,
        shared_size: bool = False,
        labeled_views: Steps | None = None,
    ) -> None:
        if micro_batches < 1 or labeled < 1 or unlabeled < 0 or labeled % micro_batches or unlabeled % micro_batches:
            raise UserError(
                f"batches.labeled ({labeled}) must be at least 1, and it and batches.unlabeled ({unlabeled}) must be "
                f"multiples of batches.micro_batches ({micro_batches})."
            )
        if unlabeled and not len(data.unlabeled.paths):
            raise UserError(
                "There are no unlabelled images. Set data.unlabeled.images to their folder, or data.percent below "
                "100; or train on the labels alone with batches.unlabeled=0."
            )
        self.data, self.seed, self.micro_batches, self.shared_size = data, seed, micro_batches, shared_size
        self.views_per_image = labeled_views and max(2, labeled_views // len(data.labeled))
        self.counts = {"labeled": labeled, "unlabeled": unlabeled}
        self.global_batch = labeled + unlabeled
        self.max_parts = min(labeled, unlabeled or labeled)
        self.steps_per_epoch = max(1, len(data.labeled) // labeled)
        self.labeled_view, self.weak_view, self.strong_view = (
            call_with_settings(ViewRecipe, {**views, **settings}, f"batches.{name}_view")
            for name, settings in (("labeled", labeled_view), ("weak", weak_view), ("strong", strong_view))
        )
        self._long_side = max(view.long_side for view in (self.labeled_view, self.weak_view, self.strong_view))
        self._orders = {
            pool: GroupedBatches(sizes, self.counts[pool] // micro_batches, seed, pool, SHAPE_HALVINGS * shared_size)
            for pool, sizes in (("labeled", data.labeled.sizes), ("unlabeled", data.unlabeled.sizes))
            if self.counts[pool]
        }
        self.schedule = UnlabeledSchedule()

    def prepare(self, model: TrainableModel) -> None:
        self.schedule = model.schedule

    def describe(self) -> str:
        return f"{self.counts['labeled']} labelled + {self.counts['unlabeled']} unlabelled images"

    def phases(self) -> list[int]:
        return sorted({0, self.schedule.start_step, min(self.schedule.teacher_start_step, self.schedule.start_step)})

    def view_supply(self) -> ViewSupply | None:
        if self.counts["unlabeled"]:
            tiles = len(self.data.unlabeled.paths) * self.data.framing.tiling**2
            return ViewSupply("unlabeled", round(tiles), self.counts["unlabeled"])
        if self.views_per_image:
            return ViewSupply("labeled", self.views_per_image * len(self.data.labeled), self.counts["labeled"])
        return None

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        batch: MicroBatch = {"sup": [], "unsup_teacher": [], "unsup_student": [], "unreadable": []}
        framing = self.data.framing
        # Ranks that split a micro-batch further take its sizes.
        size_rng = keyed_rng(self.seed, "sizes", step, part * self.micro_batches // parts)
        labeled_side, weak_side, strong_side = (
            view.draw_short_side(size_rng) if self.shared_size else None
            for view in (self.labeled_view, self.weak_view, self.strong_view)
        )
        for index, rng in self._draw("labeled", step, part, parts):
            if self.views_per_image:  # whatever the stage, so that all stages share the maps
                rng = keyed_rng(0, "view", index, int(rng.integers(self.views_per_image)))
            photo = read_photo(self.data.labeled, index, math.ceil(framing.tiling * self._long_side))
            batch["sup"].append(self.labeled_view(framing.draw_tile(photo, rng), rng, labeled_side))
        if self.counts["unlabeled"] and self.schedule.teacher_runs(step):
            for index, rng in self._draw("unlabeled", step, part, parts):
                photo = read_or_replace(
                    self.unlabeled_photo, index, len(self.data.unlabeled.paths), rng, batch["unreadable"]
                )
                photo = framing.draw_tile(photo, rng)
                batch["unsup_teacher"].append(self.weak_view(photo, rng, weak_side))
                if self.schedule.weight_at(step) > 0:
                    batch["unsup_student"].append(self.strong_view(photo, rng, strong_side))
        return batch

    def unlabeled_photo(self, index: int) -> Photo:
        return self.data.framing.photo(self.data.unlabeled.paths[index], self._long_side)

    def _draw(self, pool: str, step: int, part: int, parts: int) -> list[tuple[int, np.random.Generator]]:
        """Each slot of the global batch has its image and its generator, whichever rank it goes to."""
        numbers = range(step * self.micro_batches, (step + 1) * self.micro_batches)
        indices = [index for number in numbers for index in self._orders[pool].batch(number)]
        return [(indices[slot], keyed_rng(self.seed, pool, step, slot)) for slot in share_of(len(indices), part, parts)]
