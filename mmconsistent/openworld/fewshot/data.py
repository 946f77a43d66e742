"""Training, validation and test samples whose classes are disjoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import has_split
from mmconsistent.data.splits import split_hash
from mmconsistent.data.stored_split import StoredSplit, rows_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError
from mmconsistent.openworld.samples import read_samples

PARTS = ("train", "val", "test")
SCORED_SHARES = (0.16, 0.2)  # miniImageNet's validation and test shares of the classes


@DATA.register_module()
class FewShotData(TaskData):
    """Takes ``root``'s train, val and test parts if no two share a class. Otherwise it deals out their classes.

    Args:
        fold: Seeds the dealing.
        min_images: Classes with fewer samples are not dealt. An episode takes shots + queries of each.
        min_classes: The validation and test parts get at least this many classes each.
        min_box: Boxes with a shorter side, in pixels, are left out.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        fold: int = 1,
        min_images: int = 20,
        min_classes: int = 5,
        min_box: int = 16,
        classes: Sequence[str] | None = None,
    ) -> None:
        check_count("data.image_size", image_size, 16)
        check_count("data.fold", fold, 0)
        self.root, self.image_size, self.fold = Path(root), image_size, fold
        self.min_images, self.min_classes, self.min_box = min_images, min_classes, min_box
        self._trained_on = tuple(classes or ())
        self._dealing = {"fold": fold, "min_images": min_images, "min_classes": min_classes, "min_box": min_box}

    @property
    def classes(self) -> tuple[str, ...]:
        return self._trained_on or self.parts["train"].classes

    def training_images(self) -> Sequence[str]:
        return self._dealt["train"].paths

    @cached_property
    def parts(self) -> dict[str, ClassificationSet]:
        return {name: replace(part, pixel_range=self.pixel_range) for name, part in self._dealt.items()}

    @cached_property
    def _dealt(self) -> dict[str, ClassificationSet]:
        if not self.root.exists():
            raise UserError(f"There is no {self.root}. Point --data-root at class folders or at a detection set.")
        names: list[str | None] = [name for name in PARTS if has_split(self.root, name)]
        found = [read_samples(self.root, None, name, self.min_box).without_empty_classes() for name in names or [None]]
        if resumed := self.history.resumed:
            resumed.check_settings(self._dealing)
            found = [resumed.restore(name, ClassificationSet.join(found)).without_empty_classes() for name in PARTS]
        elif len(found) < 3 or any(set(one.classes) & set(other.classes) for one, other in combinations(found, 2)):
            found = self._deal(ClassificationSet.join(found))
        if seen := sorted(set(self._trained_on) & {*found[1].classes, *found[2].classes}):
            raise UserError(f"The model was trained on '{seen[0]}', which this data would score it on.")
        return dict(zip(PARTS, found, strict=True))

    def split_hash(self) -> str:
        return split_hash(*self.parts.values())

    def stored_split(self) -> StoredSplit:
        return StoredSplit(labelled={name: rows_of(part) for name, part in self.parts.items()}, settings=self._dealing)

    def describe(self) -> str:
        counts = (f"{len(part.classes)} {name} classes ({len(part):,} samples)" for name, part in self.parts.items())
        return f"{', '.join(counts)}."

    def _deal(self, pooled: ClassificationSet) -> list[ClassificationSet]:
        large = np.flatnonzero(np.bincount(pooled.labels, minlength=1) >= self.min_images)
        val, test = (max(self.min_classes, round(share * len(large))) for share in SCORED_SHARES)
        if len(large) < val + test + self.min_classes:
            raise UserError(
                f"Training, validation and test each need {self.min_classes} classes of their own with "
                f"{self.min_images} samples, but {self.root} has {len(large)} such classes. Lower data.min_classes or "
                "data.min_images with the episodes' sizes, or skip training: `mmconsistent predict --examples`."
            )
        dealt = np.split(np.random.RandomState(self.fold).permutation(large), [-val - test, -test])
        return [pooled.subset(np.isin(pooled.labels, labels)).without_empty_classes() for labels in dealt]
