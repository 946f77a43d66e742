"""From images to their detections: the one way that validation, teachers and ``predict`` all take."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import torch
from mmengine.structures import InstanceData

from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Batch, Detector
from mmconsistent.inference.merging import Found, join_views

TILES_IN_A_PASS = 8

Look = Callable[[Detector, Batch], list[InstanceData]]


def look_once(detector: Detector, batch: Batch) -> list[InstanceData]:
    return detector.find_boxes(batch)


def detect(detector: Detector, images: Sequence[Sequence[View]], look: Look = look_once) -> list[InstanceData]:
    """``find_in_images``, as tensors on the CPU."""
    per_image = (map(torch.from_numpy, found) for found in find_in_images(detector, images, look))
    return [InstanceData(bboxes=boxes, scores=scores, labels=labels) for boxes, scores, labels in per_image]


@torch.no_grad()
def find_in_images(detector: Detector, images: Sequence[Sequence[View]], look: Look = look_once) -> list[Found]:
    """Each image's detections in its own pixels, best first. An image is a list from ``Framing``.

    Norms and attention see the padding, so only views of the same padded size share a pass. An image's result then
    does not depend on its neighbours.
    """
    views = [view for image in images for view in image]
    by_shape = defaultdict(list)
    for position, view in enumerate(views):
        by_shape[detector.input_format.padded_size(*view.image.shape[1:])].append(position)
    found, most = {}, max(TILES_IN_A_PASS, len(images))
    for alike in by_shape.values():
        for positions in (alike[start : start + most] for start in range(0, len(alike), most)):
            results = look(detector, detector.prepare([views[position] for position in positions]))
            for position, result in zip(positions, results, strict=True):
                columns = result.bboxes.float(), result.scores.float(), result.labels
                found[position] = Found(*(column.numpy(force=True) for column in columns))
    in_order = (found[position] for position in range(len(views)))
    limits = detector.min_box_side, detector.post_processor.max_per_img
    return [join_views(image, list(islice(in_order, len(image))), *limits) for image in images]
