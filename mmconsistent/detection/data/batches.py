"""Batches of labelled images, and of unlabelled images in a weak and a strong view."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from mmconsistent.data.canvases import Canvases
from mmconsistent.data.kept import Kept
from mmconsistent.data.samplers import GroupedBatches, keyed_rng, share_of
from mmconsistent.detection.data.framing import read_photo
from mmconsistent.detection.data.sets import DetectionData
from mmconsistent.detection.data.step_sizes import choose_canvases, short_side_at, size_shares
from mmconsistent.detection.data.views import Photo, View, ViewRecipe
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.interfaces import BatchSource, MicroBatch, TrainableModel, ViewSupply
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.engine.units import SettingsOf, Steps
from mmconsistent.engine.unreadable import read_or_replace
from mmconsistent.errors import UserError
from mmconsistent.inference.cutting import resized_sizes

SHAPE_HALVINGS = {False: 0, True: 2, "step": 3}  # by shared_size
PADDED_SHAPES = 40
LABELED_SHAPES = 0.3  # the labelled passes' share of those

ViewSettings = Annotated[Mapping[str, Any], SettingsOf(ViewRecipe)]


class Size(NamedTuple):
    short_side: int | None  # None lets each view draw its own
    canvas: tuple[int, int] = (0, 0)


@BATCHES.register_module()
class DetectionBatches(BatchSource):
    """A micro-batch has lists of views under MMDetection's names: ``sup``, ``unsup_teacher`` and ``unsup_student``.

    Args:
        labeled, unlabeled: Images in a step, over all ranks. ``unlabeled=0`` trains on the labels alone.
        micro_batches: Forward passes that a step is split into. The paper's 8 are its 8 GPUs.
        views: ``ViewRecipe`` settings for all views. ``labeled_view``, ``weak_view`` and ``strong_view`` add to them.
        shared_size: With True, the views that share a pass draw one size, and are of a like shape, so little of it is
            padding. With "step", a step's passes also draw together, so that they have nearly the same work.
        padded_shapes: With "step", passes are padded to one of this many shapes. None pads them as little as it can.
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
        shared_size: bool | str = False,
        labeled_views: Steps | None = None,
        padded_shapes: int | None = PADDED_SHAPES,
    ) -> None:
        if micro_batches < 1 or labeled < 1 or unlabeled < 0 or labeled % micro_batches or unlabeled % micro_batches:
            raise UserError(
                f"batches.labeled ({labeled}) must be at least 1, and it and batches.unlabeled ({unlabeled}) must be "
                f"multiples of batches.micro_batches ({micro_batches})."
            )
        if shared_size not in tuple(SHAPE_HALVINGS):
            raise UserError(f"batches.shared_size is False, True or 'step', not {shared_size!r}.")
        if shared_size != "step":
            check_idle("in batches without shared_size='step'", padded_shapes=(padded_shapes, PADDED_SHAPES))
        elif padded_shapes is not None and (not isinstance(padded_shapes, int) or padded_shapes < 2):
            raise UserError(f"batches.padded_shapes is None, or a whole number from 2 up, not {padded_shapes!r}.")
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
        self._views = {"labeled": [self.labeled_view], "unlabeled": [self.weak_view, self.strong_view]}
        self._long_side = max(view.long_side for views in self._views.values() for view in views)
        self._sizes = {"labeled": data.labeled.sizes, "unlabeled": data.unlabeled.sizes}
        self._groups = 1 if shared_size == "step" else micro_batches  # of images of a like shape, in a step
        self._orders = {
            pool: GroupedBatches(self._sizes[pool], count // self._groups, seed, pool, SHAPE_HALVINGS[shared_size])
            for pool, count in self.counts.items()
            if count
        }
        self._canvases = self._choose_canvases(padded_shapes) if shared_size == "step" and padded_shapes else {}
        self.schedule = UnlabeledSchedule()
        self._kept = Kept()

    def prepare(self, model: TrainableModel) -> None:
        self.schedule = model.schedule

    def release(self) -> None:
        self._kept = Kept()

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
        labeled, weak, strong = self.sizes_of(step, part, parts)
        for index, rng in self._draw("labeled", step, part, parts):
            batch["sup"].append(self._draw_labeled_view(index, rng, labeled))
        if self.counts["unlabeled"] and self.schedule.teacher_runs(step):
            for index, rng in self._draw("unlabeled", step, part, parts):
                photo = read_or_replace(
                    self.unlabeled_photo, index, len(self.data.unlabeled.paths), rng, batch["unreadable"]
                )
                photo = self.data.framing.draw_tile(photo, rng)
                batch["unsup_teacher"].append(self.weak_view(photo, rng, *weak))
                if self.schedule.weight_at(step) > 0:
                    batch["unsup_student"].append(self.strong_view(photo, rng, *strong))
        return batch

    def unlabeled_photo(self, index: int) -> Photo:
        path = self.data.unlabeled.paths[index]
        return self._kept_if_tiled(path, partial(self.data.framing.photo, path, self._long_side))

    def images_of(self, pool: str, step: int) -> list[int]:
        """The positions in "labeled" or "unlabeled" of a step's images, for all ranks."""
        numbers = range(step * self._groups, (step + 1) * self._groups)
        return [index for number in numbers for index in self._orders[pool].batch(number)]

    def sizes_of(self, step: int, part: int, parts: int) -> list[Size]:
        """For a micro-batch's labelled, weak and strong views."""
        views = [(pool, view) for pool, own in self._views.items() for view in own]
        own_pass = part * self.micro_batches // parts  # ranks that split a micro-batch further take its sizes
        if self.shared_size == "step":
            shares = size_shares(self.seed, step, own_pass, self.micro_batches)
            return [self._step_size(*own, share, step) for own, share in zip(views, shares, strict=True)]
        rng = keyed_rng(self.seed, "sizes", step, own_pass)
        return [Size(view.draw_short_side(rng) if self.shared_size else None) for _, view in views]

    def _draw_labeled_view(self, index: int, rng: np.random.Generator, size: Size) -> View:
        read = partial(read_photo, self.data.labeled, index, math.ceil(self.data.tiling * self._long_side))

        def view_of(photo: Photo, rng: np.random.Generator) -> View:
            return self.labeled_view(self.data.framing.draw_tile(photo, rng), rng, *size)

        if not self.views_per_image:
            return view_of(self._kept_if_tiled(index, read), rng)
        key = index, int(rng.integers(self.views_per_image))  # whatever the stage, so that all stages share the maps
        view = self._kept.get(
            (key, size), lambda: view_of(read(), keyed_rng(0, "view", *key)), lambda view: view.image.nbytes
        )
        return view._replace(image=view.image.clone())  # a hook may change its batch in place

    def _kept_if_tiled(self, key: Hashable, read: Callable[[], Photo]) -> Photo:
        """Decoding a large photo for one tile takes longer than learning from that tile."""
        return self._kept.get(key, read, lambda photo: photo.pixels.nbytes) if self.data.tiling > 1 else read()

    def _step_size(self, pool: str, view: ViewRecipe, share: float, step: int) -> Size:
        short_side = short_side_at(view, share)
        if pool not in self._canvases:
            return Size(short_side)
        sizes = resized_sizes(self._sizes[pool][self.images_of(pool, step)], view.long_side, short_side)
        return Size(short_side, self._canvases[pool].holding(sizes.max(0)))

    def _choose_canvases(self, count: int) -> dict[str, Canvases]:
        """For the pools whose views' sizes are known before they are loaded."""
        for_labeled = round(LABELED_SHAPES * count)  # with or without unlabelled images, so that such runs compare
        counts = {"labeled": for_labeled, "unlabeled": count - for_labeled}
        return {
            pool: choose_canvases(self._sizes[pool], order, self._views[pool], counts[pool])
            for pool, order in self._orders.items()
            if self._sizes[pool].all()
            and self.data.tiling == 1
            and not any(view.quarter_turn for view in self._views[pool])
        }

    def _draw(self, pool: str, step: int, part: int, parts: int) -> list[tuple[int, np.random.Generator]]:
        """Each slot of the global batch has its image and its generator, whichever rank it goes to."""
        indices = self.images_of(pool, step)
        return [(indices[slot], keyed_rng(self.seed, pool, step, slot)) for slot in share_of(len(indices), part, parts)]
