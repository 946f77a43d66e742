"""From images to their detections: the one way that validation, teachers and ``predict`` all take."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import torch
from mmengine.structures import InstanceData

from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Batch, Detector
from mmconsistent.detection.detectors.postprocess import nms_by_class

TILES_IN_A_PASS = 8
SAME_OBJECT_IOU = 0.6

Look = Callable[[Detector, Batch], list[InstanceData]]


def look_once(detector: Detector, batch: Batch) -> list[InstanceData]:
    return detector.find_boxes(batch)


@torch.no_grad()
def detect(detector: Detector, images: Sequence[Sequence[View]], look: Look = look_once) -> list[InstanceData]:
    """Each image's detections in its own pixels, best first, on the CPU. An image is a list from ``Framing``.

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
                found[position] = _to_original(result.cpu(), views[position], detector.min_box_side)
    in_order = (found[position] for position in range(len(views)))
    return [_merged(list(islice(in_order, len(image))), detector.post_processor.max_per_img) for image in images]


def _to_original(found: InstanceData, view: View, min_side: float) -> InstanceData:
    boxes = transfer_boxes(found.bboxes, torch.tensor(np.linalg.inv(view.matrix)), view.original_size[::-1])[0]
    kept = (boxes[:, 2:] - boxes[:, :2] > min_side).all(1)
    if view.tile is not None:
        kept &= torch.from_numpy(view.tile.answers_for(boxes.numpy()))
    return InstanceData(bboxes=boxes[kept], scores=found.scores[kept].float(), labels=found.labels[kept])


def _merged(tiles: list[InstanceData], max_boxes: int) -> InstanceData:
    if len(tiles) == 1:
        return tiles[0]
    joined = InstanceData.cat(tiles)
    return joined[nms_by_class(joined.bboxes, joined.scores, joined.labels, SAME_OBJECT_IOU)[:max_boxes]]
