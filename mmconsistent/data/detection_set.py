"""Images with boxes, held in arrays."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mmconsistent.data.class_names import joined_classes, relabel
from mmconsistent.data.frames import FRAME_TOLERANCE, boxes_to_upright
from mmconsistent.data.images import PathList, StrPath, UnreadableImage, as_positions, read_header
from mmconsistent.data.once import once
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.problems import Problem, list_problems
from mmconsistent.errors import UserError


@dataclass(frozen=True, eq=False)
class DetectionSet:
    """N images and their M boxes. Image ``i`` owns the boxes from ``offsets[i]`` up to ``offsets[i + 1]``."""

    classes: tuple[str, ...]
    category_ids: tuple[int, ...]  # the COCO id of each class
    paths: PathList
    image_ids: np.ndarray  # (N,) int64
    sizes: np.ndarray  # (N, 2) int64 width, height; 0 where the labels do not say
    offsets: np.ndarray  # (N + 1,) int64
    boxes: np.ndarray  # (M, 4) float32 x1, y1, x2, y2 in pixels
    labels: np.ndarray  # (M,) int64, from 0
    crowd: np.ndarray  # (M,) bool: COCO's iscrowd, VOC's difficult
    areas: np.ndarray  # (M,) float64; sorts objects into small, medium and large
    unlabeled: PathList = field(default_factory=PathList)  # further images, which lie among these and have no labels
    pixel_range: PixelRange = None  # black and white in its deep images

    @classmethod
    def build(
        cls,
        *,
        classes: Sequence[str],
        paths: Iterable[StrPath],
        sizes: ArrayLike,
        owners: ArrayLike,
        boxes: ArrayLike,
        labels: ArrayLike,
        crowd: ArrayLike | None = None,
        areas: ArrayLike | None = None,
        image_ids: ArrayLike | None = None,
        category_ids: Sequence[int] | None = None,
    ) -> "DetectionSet":
        """A set from boxes in any order; ``owners`` (M,) gives the position of each box's image. Ids count from 1."""
        paths = paths if isinstance(paths, PathList) else PathList(paths)
        owners = np.asarray(owners, np.int64)
        order = np.argsort(owners, kind="stable")
        corners = np.asarray(boxes, np.float64).reshape(-1, 4)
        return cls(
            classes=tuple(classes),
            category_ids=tuple(range(1, len(classes) + 1) if category_ids is None else category_ids),
            paths=paths,
            image_ids=np.asarray(np.arange(1, len(paths) + 1) if image_ids is None else image_ids, np.int64),
            sizes=np.asarray(sizes, np.int64).reshape(-1, 2),
            offsets=np.searchsorted(owners[order], np.arange(len(paths) + 1)),
            boxes=corners[order].astype(np.float32),
            labels=np.asarray(labels, np.int64)[order],
            crowd=np.zeros(len(order), bool) if crowd is None else np.asarray(crowd, bool)[order],
            areas=np.asarray(box_areas(corners) if areas is None else areas, np.float64)[order],
        )

    @classmethod
    def join(cls, parts: Sequence["DetectionSet"]) -> "DetectionSet":
        """All the parts' images. Classes match by name, and ids count from 1.

        An image that several parts hold is kept once. Those that give it boxes must give it the same ones.
        """
        if len(parts) == 1:
            return parts[0]
        classes = joined_classes([part.classes for part in parts])
        starts = np.cumsum([0, *map(len, parts)])
        joined = cls.build(
            classes=classes,
            paths=(path for part in parts for path in part.paths),
            sizes=np.concatenate([part.sizes for part in parts]),
            owners=np.concatenate([part.owners + start for part, start in zip(parts, starts, strict=False)]),
            boxes=np.concatenate([part.boxes for part in parts]),
            labels=np.concatenate([part.with_classes(classes).labels for part in parts]),
            crowd=np.concatenate([part.crowd for part in parts]),
            areas=np.concatenate([part.areas for part in parts]),
        )
        counts, part_of = np.diff(joined.offsets), np.repeat(np.arange(len(parts)), np.diff(starts))
        kept = np.ones(len(joined), bool)
        holder: dict[str, int] = {}
        for index, path in enumerate(map(os.path.realpath, joined.paths)):
            if part_of[first := holder.setdefault(path, index)] == part_of[index]:
                continue
            if counts[first] and counts[index] and not joined.same_objects(first, joined, index):
                raise UserError(
                    f"{joined.paths[index]}: sets {part_of[first] + 1} and {part_of[index] + 1} give this image "
                    "different boxes. Remove it from one of them."
                )
            holder[path], dropped = (index, first) if counts[index] > counts[first] else (first, index)
            kept[dropped] = False
        unlabeled = {os.path.realpath(path): path for part in parts for path in part.unlabeled}
        return replace(joined.subset(kept), unlabeled=PathList(p for key, p in unlabeled.items() if key not in holder))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def owners(self) -> np.ndarray:
        """(M,) the position of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def span(self, index: int) -> slice:
        """Where an image's boxes lie in ``boxes``, ``labels``, ``crowd`` and ``areas``."""
        position = range(len(self))[index]
        return slice(int(self.offsets[position]), int(self.offsets[position + 1]))

    def subset(self, indices: ArrayLike) -> "DetectionSet":
        """The images at these positions, in that order, or under this boolean mask."""
        positions = as_positions(indices, len(self))
        counts = np.diff(self.offsets)[positions]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[positions] - offsets[:-1], counts)
        return replace(
            self._with_boxes(rows, offsets),
            paths=self.paths.subset(positions),
            image_ids=self.image_ids[positions],
            sizes=self.sizes[positions],
        )

    def with_classes(self, classes: Sequence[str]) -> "DetectionSet":
        """The same boxes, labelled by another class list. Classes match by name and keep their category ids."""
        known_ids = dict(zip(self.classes, self.category_ids, strict=True))
        fresh_ids = count(max(self.category_ids, default=0) + 1)
        return replace(
            self,
            classes=tuple(classes),
            category_ids=tuple(known_ids[name] if name in known_ids else next(fresh_ids) for name in classes),
            labels=relabel(self.labels, self.classes, classes),
        )

    def with_unlabeled_as_background(self) -> "DetectionSet":
        """The unlabelled images follow the others, as images without objects."""
        added = len(self.unlabeled)
        return replace(
            self,
            paths=PathList([*self.paths, *self.unlabeled]),
            image_ids=np.concatenate([self.image_ids, self.image_ids.max(initial=0) + 1 + np.arange(added)]),
            sizes=np.concatenate([self.sizes, np.zeros((added, 2), np.int64)]),
            offsets=np.pad(self.offsets, (0, added), mode="edge"),
            unlabeled=PathList(),
        )

    def same_objects(self, index: int, other: "DetectionSet", other_index: int) -> bool:
        """Whether an image here and one in another set have the same boxes, to within the rounding of label files."""
        ours, theirs = self.span(index), other.span(other_index)
        boxes, other_boxes = self.boxes[ours], other.boxes[theirs]
        if len(boxes) != len(other_boxes):
            return False
        if (self.sizes[index] != other.sizes[other_index]).any():
            boxes = self.subset([index]).upright_where_possible()[0].boxes
            other_boxes = other.subset([other_index]).upright_where_possible()[0].boxes
        names = np.array([self.classes[label] for label in self.labels[ours]])
        other_names = np.array([other.classes[label] for label in other.labels[theirs]])
        distances = np.abs(boxes[:, None] - other_boxes).max(axis=2)  # (K, K)
        matches = (distances <= 2 * FRAME_TOLERANCE) & (names[:, None] == other_names)
        return bool(matches.any(axis=0).all() and matches.any(axis=1).all())

    def without_empty_boxes(self) -> "DetectionSet":
        """Drops boxes that cover no part of their image. All images stay."""
        rows = np.flatnonzero(box_areas(self.clipped_boxes()) > 0)
        return self._with_boxes(rows, np.searchsorted(rows, self.offsets))

    def clipped_boxes(self) -> np.ndarray:
        """(M, 4) the boxes cut to their images, where the size is known."""
        limits = np.where(self.sizes > 0, self.sizes, np.inf)[self.owners]
        return self.boxes.clip(0, np.tile(limits, 2)).astype(np.float32)

    def upright(self) -> "DetectionSet":
        """Sizes and boxes in the pixels that ``read_image`` returns. Reads every image's header."""
        upright, problems = self.upright_where_possible()
        if problems:
            raise UserError(list_problems(problems))
        return upright

    @once
    def upright_where_possible(self) -> tuple["DetectionSet", list[Problem]]:
        """Like ``upright``, but an image that fails stays as it is and is listed."""
        sizes, boxes, areas = self.sizes.copy(), self.boxes.copy(), self.areas.copy()
        problems = []
        for index, (path, (width, height)) in enumerate(zip(self.paths, self.sizes.tolist(), strict=True)):
            span = self.span(index)
            try:
                header = read_header(path)
                boxes[span], growth = boxes_to_upright(self.boxes[span], (width, height), header)
            except UserError as error:
                reason = error.reason if isinstance(error, UnreadableImage) else str(error)
                problems.append(Problem("error", path, reason))
                continue
            sizes[index] = header.upright_size
            areas[span] = areas[span] * growth
        return replace(self, sizes=sizes, boxes=boxes, areas=areas), problems

    def to_coco(self) -> dict[str, Any]:
        """A COCO data set with absolute file names. Annotation ids count from 1, as COCO's scoring needs.

        Images keep their ids when these are unique, and count from 1 otherwise.
        """
        is_unique = len(np.unique(self.image_ids)) == len(self)
        image_ids = self.image_ids if is_unique else np.arange(1, len(self) + 1)
        corners = self.boxes.astype(np.float64)
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(3)  # undoes float32's rounding
        columns = {
            "id": range(1, len(xywh) + 1),
            "image_id": image_ids[self.owners].tolist(),
            "category_id": [self.category_ids[label] for label in self.labels.tolist()],
            "bbox": xywh.tolist(),
            "area": self.areas.tolist(),
            "iscrowd": self.crowd.astype(int).tolist(),
        }
        images = zip(image_ids.tolist(), self.paths, self.sizes.tolist(), strict=True)
        return {
            "info": {},
            "images": [{"id": id_, "file_name": path, "width": w, "height": h} for id_, path, (w, h) in images],
            "annotations": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
            "categories": [{"id": id_, "name": n} for id_, n in zip(self.category_ids, self.classes, strict=True)],
        }

    def _with_boxes(self, rows: np.ndarray, offsets: np.ndarray) -> "DetectionSet":
        return replace(
            self,
            offsets=offsets,
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            crowd=self.crowd[rows],
            areas=self.areas[rows],
        )


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """(M,) areas of x1, y1, x2, y2 boxes; 0 when the corners are in the wrong order."""
    return (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)
