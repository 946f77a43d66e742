"""Labelled images of known classes, and unlabelled images of new ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mmconsistent.data.checks import unreadable_images
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.images import find_images
from mmconsistent.data.problems import Problem, list_problems
from mmconsistent.data.split_history import SplitHistory
from mmconsistent.data.splits import split_hash
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError
from mmconsistent.openworld.samples import SampleData

GROUP = "new group"  # the model's classes are the known ones, then "new group 1" and so on


def count_groups(classes: Sequence[str]) -> int:
    return sum(name.startswith(GROUP) for name in classes)


@DATA.register_module()
class DiscoveryData(TaskData):
    """``root`` is read as by ``SampleData``.

    Args:
        new_classes: How many groups to find.
        unlabeled: The folder of images to group, below ``root`` or absolute. None makes a benchmark instead: the last
            ``new_classes`` classes lose their labels, which then serve only for scoring.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        new_classes: int,
        unlabeled: str | None = None,
        min_box: int = 16,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        check_count("data.new_classes", new_classes, 2)
        self.image_size, self.new_classes = image_size, count_groups(classes) if classes else new_classes
        self._all = SampleData(root, image_size, min_box=min_box, drop_val_copies=drop_val_copies)
        self._folder = None if unlabeled is None else self._all.root / unlabeled
        self._expected_classes = classes
        self._unreadable: list[Problem] = []

    @cached_property
    def classes(self) -> tuple[str, ...]:
        known = self._all.classes if self._folder else self._all.classes[: -self.new_classes]
        if len(known) < 2 or count_groups(known):
            raise UserError(
                f"Discovery needs two known classes or more, none named '{GROUP} …', but has {list(known)}. Without "
                f"data.unlabeled, the last data.new_classes ({self.new_classes}) classes are the new ones."
            )
        classes = (*known, *(f"{GROUP} {number}" for number in range(1, self.new_classes + 1)))
        if self._expected_classes and classes != tuple(self._expected_classes):
            raise UserError(f"The model's classes are {list(self._expected_classes)}, but the data's {list(classes)}.")
        return classes

    def training_images(self) -> Sequence[str]:
        return self._all.training_images()

    @cached_property
    def labeled(self) -> ClassificationSet:
        return self._known_part(self._all.train_set)

    @cached_property
    def val(self) -> ClassificationSet:
        return self._known_part(self._all.val_set)

    @cached_property
    def unlabeled(self) -> ClassificationSet:
        """Every label is 0, so none can reach training."""
        if self._folder is None:
            samples = self._hidden
        elif resumed := self.history.resumed:
            paths = resumed.restore_unlabeled(find_images(self._folder))
            samples = ClassificationSet((), paths, np.zeros(len(paths), np.int64))
        else:
            paths = find_images(self._folder)
            if not set(paths).isdisjoint(self._all.train_set.paths):
                raise UserError(f"{self._folder} lies among the class folders, so it would be a class. Move it out.")
            self._unreadable = list(unreadable_images(paths))
            faulty = {problem.file for problem in self._unreadable}
            samples = ClassificationSet((), paths, np.zeros(len(paths), np.int64)).subset(
                [path not in faulty for path in paths]
            )
        if len(samples) < self.new_classes:
            raise UserError(f"{len(samples)} unlabelled images cannot fill {self.new_classes} groups.")
        return replace(samples, classes=(GROUP,), labels=np.zeros(len(samples), np.int64), pixel_range=self.pixel_range)

    @property
    def hidden_labels(self) -> np.ndarray | None:
        """A benchmark's true classes of the unlabelled images, from 0. For scoring alone."""
        return None if self._folder else self._hidden.labels - self._known_count

    def split_hash(self) -> str:
        return split_hash(self.labeled, self.unlabeled, self.val)

    def follow(self, history: SplitHistory) -> None:
        super().follow(history)
        self._all.follow(history)

    def stored_split(self) -> StoredSplit:
        return replace(self._all.stored_split(), unlabeled=[(path, 0, 0) for path in self.unlabeled.paths])

    def describe(self) -> str:
        return (
            f"{len(self.labeled):,} labelled and {len(self.val):,} validation images of {self._known_count} classes, "
            f"and {len(self.unlabeled):,} images to sort into {self.new_classes} new groups."
            + (f" Left out as unreadable: {list_problems(self._unreadable)}" if self._unreadable else "")
        )

    @property
    def _known_count(self) -> int:
        return len(self.classes) - self.new_classes

    @cached_property
    def _hidden(self) -> ClassificationSet:
        return self._all.train_set.subset(self._all.train_set.labels >= self._known_count)

    def _known_part(self, samples: ClassificationSet) -> ClassificationSet:
        known = samples.subset(samples.labels < self._known_count)
        return replace(known, classes=self.classes[: self._known_count], pixel_range=self.pixel_range)
