"""Whole photos with their boxes: those of the labelled fold, and those that a detector found in unlabelled images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mmconsistent.contrastive.data import BoxData
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.coco import as_id, read_coco
from mmconsistent.data.formats.files import absolute, coordinate, objects_in, read_json
from mmconsistent.data.images import PathList
from mmconsistent.data.problems import list_problems
from mmconsistent.data.splits import split_hash
from mmconsistent.data.splitter import Unlabeled
from mmconsistent.engine.checks import check_range
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError
from mmconsistent.inference.cutting import ArrayCutting

USUAL_MIN_SCORE = 0.3
DOUBTFUL_SHARE = 2 / 3  # of min_score. Weaker boxes are so many that they would leave no background


def read_scored_boxes(file: Path) -> tuple[DetectionSet, np.ndarray]:
    """A COCO file of predictions, and its (M,) scores."""
    reading = read_coco(file)
    if errors := [problem for problem in reading.findings.problems if problem.severity == "error"]:
        raise UserError(list_problems(errors))
    found, document = reading.labelled, read_json(file)
    assert isinstance(found, DetectionSet)
    records = objects_in(document, "annotations")
    try:
        scores = np.array([coordinate(record.get("score")) for record in records])
    except ValueError:
        raise UserError(
            f"{file} has boxes without a score, so it holds labels. data.pseudo_boxes takes a detector's boxes, such "
            "as the COCO file that `mmconsistent predict` writes."
        ) from None
    names = [as_id(image.get("id", image.get("file_name"))) for image in reversed(document["images"])]
    position_of = {name: len(names) - 1 - number for number, name in enumerate(names)}
    by_image = np.argsort([position_of[as_id(record["image_id"])] for record in records], kind="stable")  # as in a set
    return found, scores[by_image]


@DATA.register_module()
class SceneData(BoxData):
    """The photos of a detection set, to be shown at the scale at which a detector sees them.

    Args:
        image_size, short_side, tiling: The detector's.
        pseudo_boxes: A COCO file with scores, as ``predict`` writes it. Unlike the other paths, it is not below
            ``root``. Its validation images and their copies are left out, and labelled images keep their labels.
        min_score: Pseudo boxes from this score up are objects. Those a little below it are neither objects nor
            background, like crowds.
        train, val, train_images, val_images, percent, fold, missing_labels: As in ``BoxData``.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        short_side: Pixels | None = None,
        tiling: float = 1.0,
        pseudo_boxes: str | None = None,
        min_score: float = USUAL_MIN_SCORE,
        train: str | Sequence[str] | None = None,
        val: str | Sequence[str] | None = None,
        train_images: str | None = None,
        val_images: str | None = None,
        percent: float = 100,
        fold: int = 1,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
        missing_labels: str = "auto",
    ) -> None:
        super().__init__(
            root,
            image_size,
            train,
            val,
            train_images,
            val_images,
            percent,
            fold,
            drop_val_copies,
            classes,
            missing_labels,
        )
        check_range("data.min_score", min_score, 0, 1)
        if pseudo_boxes is None:
            check_idle("without data.pseudo_boxes", min_score=(min_score, USUAL_MIN_SCORE))
        self.unlabeled = self.pseudo_boxes = pseudo_boxes
        self.min_score, self._cutting = min_score, ArrayCutting(image_size, short_side, tiling=tiling)

    @property
    def cutting(self) -> ArrayCutting:
        return replace(self._cutting, pixel_range=self.pixel_range)

    @cached_property
    def labeled(self) -> DetectionSet:
        labeled = self._scenes(self.splitter.labeled)
        if labeled.crowd.all():
            raise UserError(f"No labelled image with a box is left to train on.{self.splitter.remarks()}")
        return labeled

    @cached_property
    def pseudo_labeled(self) -> DetectionSet:
        if self.pseudo_boxes is None:
            return self.labeled.subset([])
        pool = set(self.splitter.unlabeled.paths)
        scenes = self._scenes(self._predicted.subset([path in pool for path in self._predicted.paths]))
        if scenes.crowd.all():
            raise UserError(
                f"{self.pseudo_boxes} has no box with a score of at least {self.min_score} in an unlabelled image. "
                f"Lower data.min_score, or predict on other images.{self.splitter.remarks()}"
            )
        return scenes

    @cached_property
    def train_scenes(self) -> DetectionSet:
        return DetectionSet.join([self.labeled, self.pseudo_labeled])

    @cached_property
    def val_scenes(self) -> DetectionSet:
        if (val := self._scenes(self.splitter.val)).crowd.all():
            raise UserError(f"The {len(val)} validation images have no boxes, so nothing can be scored.")
        return val

    def split_hash(self) -> str:
        return split_hash(self.train_scenes, self.val_scenes)

    def describe(self) -> str:
        def counts(scenes: DetectionSet, boxes: str, images: str) -> str:
            return f"{(~scenes.crowd).sum():,} {boxes} in {len(scenes):,} {images} images"

        pseudo = f", {counts(self.pseudo_labeled, 'pseudo boxes', 'unlabelled')}" if self.pseudo_boxes else ""
        return (
            f"{counts(self.labeled, 'boxes', 'labelled')}{pseudo} and {len(self.val_scenes):,} validation images"
            f"{self.splitter.origin}, {len(self.classes)} classes.{self.splitter.remarks()}"
        )

    @cached_property
    def _predicted(self) -> DetectionSet:
        found, scores = read_scored_boxes(absolute(self.pseudo_boxes or ""))
        boxes = found.boxes * (scores >= DOUBTFUL_SHARE * self.min_score)[:, None]  # empty boxes are dropped later
        crowd = found.crowd | (scores < self.min_score)
        return replace(found, paths=PathList(self._as_listed(found.paths)), boxes=boxes, crowd=crowd)

    def _as_listed(self, paths: PathList) -> list[str]:
        """An image of the data set gets the path that it has there, also if it was reached through a link."""
        known = (*self.splitter.listed.paths, *self.splitter.listed.unlabeled, *self.splitter.val.paths)
        by_target = {Path(path).resolve(): path for path in known}
        return [by_target.get(Path(path).resolve(), path) for path in paths]

    def _read_unlabeled(self) -> Unlabeled:
        """The splitter knows the listed images already, and which of them are unlabelled."""
        listed = set(self.splitter.listed.paths)
        return Unlabeled.of([path for path in self._predicted.paths if path not in listed])

    def _scenes(self, part: DetectionSet) -> DetectionSet:
        return part.with_classes(self.classes).upright().without_empty_boxes()
