"""Doubts about a detection set's boxes.

Three kinds of places are cut out: the labelled boxes, the model's boxes that no label explains, and boxes that are made
wrong on purpose. From them the second opinion learns to tell a box that fits from a loose or an empty one.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.special import expit
from torchvision.ops import box_iou, nms

from mmconsistent.auditing.findings import LOOSE, MISSED, SPURIOUS, WRONG_CLASS, Doubts, Evidence, Finding, log_odds
from mmconsistent.auditing.second_opinion import (
    FrozenFeatures,
    class_doubts,
    deal_folds,
    may_have_trained_on,
    out_of_fold,
    standardised,
)
from mmconsistent.data.class_matching import match_classes
from mmconsistent.data.detection_set import DetectionSet, box_areas
from mmconsistent.data.images import StrPath, read_image
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.scoring.diagnostics import rows_per_image
from mmconsistent.detection.scoring.scorer import BoxScorer
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.whole_set import each_batch
from mmconsistent.scoring.thresholds import UNSCORED_THRESHOLD

LABEL, PROPOSAL, EXAMPLE = range(3)  # a place's role
FITS, IS_LOOSE, IS_EMPTY = range(3)  # its state, by the labels
SAME_IOU, NEAR_IOU, APART_IOU = 0.5, 0.3, 0.2
LEAST_CONFIDENCE = 0.005  # a model that was taught to overlook an object may still rank it above the background
UNSURE_PROPOSALS = 3  # an image, beside those that reach their threshold
EXAMPLES = 2000  # in the whole set
CROP_SIDE, CROP_CELLS = 84, 6  # the box covers the middle 4 × 4 cells

# Log odds, chosen on other images than those that benchmarks/audit scores.
_PRIOR_OF_PLACE, _PRIOR_OF_CLASS, _PRIOR_OF_MISS = -3.0, -2.0, -1.5
_PER_HALVING = -1.0  # of a box's side below the set's median: a small object is hard to see for both witnesses
_NOT_FINDING = 0.7  # a detector overlooks many objects, so that says little against a label
_BETTER_BOX = 0.7  # the share of the belief in a box nearby that counts against a label


class Places(NamedTuple):
    """K boxes, sorted by image."""

    owners: np.ndarray
    boxes: np.ndarray  # (K, 4)
    labels: np.ndarray
    roles: np.ndarray
    overlaps: np.ndarray  # the highest IoU with a labelled box
    belief: np.ndarray  # the model's log odds of a proposal


def doubt_boxes(
    checkpoint: Checkpoint, truth: DetectionSet, backbone: StrPath | None, rename: Mapping[str, str] | None
) -> Evidence:
    match = match_classes(checkpoint.meta.classes, truth.classes, truth.labels, rename)
    frozen, detector = FrozenFeatures(backbone), restore_model(checkpoint).to(current_device()).predictor
    detector.widen_limits(min_score=LEAST_CONFIDENCE)
    framing = Framing.of(checkpoint.meta.config["data"], checkpoint.meta.pixel_range)
    rows = BoxScorer(truth, framing, rename=rename).detect_all(detector)

    thresholds, chosen = np.full(len(truth.classes), np.nan), checkpoint.meta.details.get("class_thresholds", {})
    for name, label in zip(checkpoint.meta.classes, match.set_labels, strict=True):
        if label >= 0:
            thresholds[label] = chosen.get(name, UNSCORED_THRESHOLD)
    is_seen = may_have_trained_on(checkpoint, truth.paths)
    return Evidence(*weigh_boxes(truth, rows, thresholds, is_seen, frozen), match.unknown)


def weigh_boxes(
    truth: DetectionSet, rows: np.ndarray, thresholds: np.ndarray, is_seen: np.ndarray, frozen: FrozenFeatures
) -> tuple[list[Finding], Doubts]:
    """``rows`` are the model's detections, and ``thresholds`` (C,) are NaN for the classes that it lacks."""
    rows, rng = rows[box_areas(rows[:, 1:5]) > 0], np.random.default_rng(0)
    rows[:, 5] = 2 * (log_odds(rows[:, 5]) - log_odds(thresholds)[rows[:, 6].astype(int)])  # 0 at the threshold
    found = rows_per_image(rows, len(truth))
    per_image = [_places(truth, index, own, rng) for index, own in enumerate(found)]
    places = Places(*map(np.concatenate, zip(*per_image, strict=True)))
    states, classes = _second_opinion(truth, places, frozen)
    second = log_odds(states[:, FITS])  # that an object is there, and fits the box

    labelled = np.flatnonzero(places.roles == LABEL)
    missed = np.flatnonzero((places.roles == PROPOSAL) & (places.overlaps < NEAR_IOU))
    labels, sides = places.labels[labelled], np.sqrt(box_areas(places.boxes[labelled]))
    fits = np.concatenate([_fits(own, boxes, len(thresholds)) for own, boxes in zip(per_image, found, strict=True)])
    fits[:, np.isnan(thresholds)] = np.nan
    not_found = _NOT_FINDING * (1 - 2 * np.nan_to_num(fits).max(axis=1)) * np.isfinite(thresholds[labels])
    better = _better_boxes(places, labelled, np.nan_to_num(second))  # (labels, 2) by each witness
    is_loose = (better.sum(axis=1) > 0) | ~(states[labelled, IS_LOOSE] < states[labelled, IS_EMPTY])
    rivals, model_on_class, second_on_class = class_doubts(fits + 0.05, classes[labelled], labels)

    # Where nearly every image has a box, one without any was probably skipped.
    is_bare = np.diff(truth.offsets) == 0
    skipped = is_bare[places.owners[missed]] * max(0.0, -float(log_odds(is_bare.mean())))
    doubts = Doubts(
        model=np.r_[not_found + better[:, 0], model_on_class, places.belief[missed]],
        second_opinion=np.r_[better[:, 1] - second[labelled], second_on_class, second[missed]],
        prior=np.r_[
            _PRIOR_OF_PLACE + _PER_HALVING * np.log2(np.median(sides) / sides).clip(min=0),
            np.where(rivals == labels, -np.inf, _PRIOR_OF_CLASS),
            _PRIOR_OF_MISS + skipped,
        ],
        is_seen=is_seen[places.owners[np.r_[labelled, labelled, missed]]],
    )

    def suspect(row: np.integer, problem: str, suggestion: str = "") -> Finding:
        x1, y1, x2, y2 = places.boxes[row].round(1).tolist()
        label = "" if problem == MISSED else truth.classes[places.labels[row]]
        return Finding(truth.paths[int(places.owners[row])], problem, 0.0, (x1, y1, x2, y2), label, suggestion)

    is_empty = states[:, IS_EMPTY] > 0.5  # then no class is right
    guesses = np.where(np.isnan(classes).any(axis=1), places.labels, classes.argmax(axis=1))
    return [
        *(suspect(row, LOOSE if loose else SPURIOUS) for row, loose in zip(labelled, is_loose, strict=True)),
        *(
            suspect(row, SPURIOUS) if is_empty[row] else suspect(row, WRONG_CLASS, truth.classes[rival])
            for row, rival in zip(labelled, rivals, strict=True)
        ),
        *(suspect(row, MISSED, truth.classes[guesses[row]]) for row in missed),
    ], doubts


def _places(truth: DetectionSet, index: int, found: np.ndarray, rng: np.random.Generator) -> Places:
    span = truth.span(index)
    crowds, objects = (truth.boxes[span][mask].astype(float) for mask in (truth.crowd[span], ~truth.crowd[span]))
    objects = objects.clip(0, np.tile(truth.sizes[index], 2))
    found = found[nms(torch.tensor(found[:, 1:5]), torch.tensor(found[:, 5]), 0.4).numpy()]  # across classes
    found = found[(_overlaps(found[:, 1:5], objects) < SAME_IOU) & ~_inside(found[:, 1:5], crowds)]
    found = found[: max(UNSURE_PROPOSALS, (found[:, 5] >= 0).sum())]
    wrong = _wrong_boxes(truth, index, objects, rng)
    wrong = wrong[(_overlaps(wrong, objects) < SAME_IOU) & ~_inside(wrong, crowds)]

    boxes, none = np.vstack([objects, found[:, 1:5], wrong]), np.zeros(len(wrong))
    return Places(
        owners=np.full(len(boxes), index),
        boxes=boxes,
        labels=np.r_[truth.labels[span][~truth.crowd[span]], found[:, 6], none].astype(int),
        roles=np.repeat([LABEL, PROPOSAL, EXAMPLE], [len(objects), len(found), len(wrong)]),
        overlaps=_overlaps(boxes, objects),
        belief=np.r_[np.zeros(len(objects)), found[:, 5], none],
    )


def _wrong_boxes(truth: DetectionSet, index: int, objects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The image's share of ``EXAMPLES``: two thirds are its objects moved and resized, and the rest lie anywhere."""
    third, size = min(int(EXAMPLES / 3 / len(truth) + rng.random()), 6), truth.sizes[index]
    shapes = truth.boxes[rng.integers(len(truth.boxes), size=third)]
    sides = np.minimum(shapes[:, 2:] - shapes[:, :2], size)
    corners = rng.random((third, 2)) * (size - sides)
    sources = objects[rng.integers(len(objects), size=20 * third)] if len(objects) else objects
    own_sides = sources[:, 2:] - sources[:, :2]
    middles = (sources[:, :2] + sources[:, 2:]) / 2 + own_sides * rng.normal(0, 0.25, own_sides.shape)
    halves = own_sides / 2 * np.exp(rng.normal(0, 0.4, own_sides.shape))
    moved = np.hstack([middles - halves, middles + halves]).clip(0, np.tile(size, 2))
    overlaps = _overlaps(moved, objects)
    moved = moved[(overlaps >= APART_IOU) & (overlaps < SAME_IOU)][: 2 * third]
    return np.vstack([moved, np.hstack([corners, corners + sides])])


def _second_opinion(truth: DetectionSet, places: Places, frozen: FrozenFeatures) -> tuple[np.ndarray, np.ndarray]:
    """(K, 3) and (K, C) out-of-fold probabilities of the places' states and classes."""
    images = np.unique(places.owners).tolist()
    crops = each_batch(partial(_crops, truth, places), images, "Second opinion")
    inside, around, layout = (
        standardised(np.concatenate(part)) for part in zip(*(_described(frozen(own)) for own in crops), strict=True)
    )
    folds, is_label = deal_folds(truth.paths)[places.owners], places.roles == LABEL
    states = np.where(is_label, FITS, np.where(places.overlaps >= APART_IOU, IS_LOOSE, IS_EMPTY))
    return (
        out_of_fold(np.hstack([inside, around, layout]), states, 3, folds, strength=3),
        out_of_fold(inside, np.where(is_label, places.labels, -1), len(truth.classes), folds),
    )


def _crops(truth: DetectionSet, places: Places, index: int) -> torch.Tensor:
    """uint8 (K, 3, S, S): an image's places with a quarter of their sides around them, stretched to squares."""
    boxes, size = places.boxes[slice(*np.searchsorted(places.owners, [index, index + 1]))], truth.sizes[index]
    needed = size.max() * min(1, CROP_SIDE / (boxes[:, 2:] - boxes[:, :2]).min())
    picture = Image.fromarray(read_image(truth.paths[index], min_long_side=int(needed), pixel_range=truth.pixel_range))
    crops = []
    for box in boxes * np.tile(picture.size / size, 2):
        window = box + np.tile(box[2:] - box[:2], 2) * [-0.25, -0.25, 0.25, 0.25]
        whole = np.r_[np.floor(window[:2]), np.ceil(window[2:])]  # `crop` pads, but only by whole pixels
        exact = tuple((window - np.tile(whole[:2], 2)).tolist())
        crops.append(np.asarray(picture.crop(tuple(whole.tolist())).resize((CROP_SIDE, CROP_SIDE), box=exact)))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)


def _described(maps: torch.Tensor) -> list[np.ndarray]:
    """The mean feature inside each box and around it, and how alike each two of its crop's cells are."""
    maps = torch.nn.functional.adaptive_avg_pool2d(maps, CROP_CELLS)
    cells, inner = maps.flatten(2), maps[:, :, 1:-1, 1:-1].flatten(2)
    around = (cells.sum(2) - inner.sum(2)) / (cells.shape[2] - inner.shape[2])
    directions = torch.nn.functional.normalize(cells - cells.mean(2, keepdim=True), dim=1)
    first, second = torch.triu_indices(cells.shape[2], cells.shape[2], 1)
    return [part.half().numpy() for part in (inner.mean(2), around, (directions.mT @ directions)[:, first, second])]


def _fits(places: Places, found: np.ndarray, class_count: int) -> np.ndarray:
    """(labels, C) from 0 to 1: how surely the model finds an object of each class in each of an image's labels."""
    boxes = places.boxes[places.roles == LABEL]
    fits, each = np.zeros((class_count, len(boxes))), expit(15 * (_ious(found[:, 1:5], boxes) - 0.55))
    np.maximum.at(fits, found[:, 6].astype(int), each * expit(found[:, 5:6]))
    return fits.T


def _better_boxes(places: Places, labelled: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(labels, 2) both witnesses' log odds of the best proposal that a label overlaps, if together they believe it."""
    better, owners = np.zeros((len(places.owners), 2)), places.owners[labelled]
    for row in np.flatnonzero((places.roles == PROPOSAL) & (places.overlaps >= APART_IOU)):
        own = labelled[slice(*np.searchsorted(owners, places.owners[row] + np.arange(2)))]
        nearest = own[_ious(places.boxes[[row]], places.boxes[own]).argmax()]
        if places.belief[row] + second[row] > better[nearest].sum():
            better[nearest] = places.belief[row], second[row]
    return _BETTER_BOX * better[labelled]


def _ious(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return box_iou(torch.tensor(boxes), torch.tensor(others)).numpy()


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _ious(boxes, others).max(axis=1, initial=0)


def _inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(K,) bool: the box's middle lies in one of the regions."""
    middles = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return np.asarray(((middles >= regions[:, :2]) & (middles <= regions[:, 2:])).all(axis=2).any(axis=1))
