"""From images to their detections: the one way that validation, teachers and ``predict`` all take."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from mmengine.structures import InstanceData

from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Batch, Detector

Look = Callable[[Detector, Batch], list[InstanceData]]


def look_once(detector: Detector, batch: Batch) -> list[InstanceData]:
    return detector.find_boxes(batch)


@torch.no_grad()
def detect(detector: Detector, images: Sequence[Sequence[View]], look: Look = look_once) -> list[InstanceData]:
    """Each image's detections in its own pixels, best first, on the CPU. An image is a list from ``Framing``.

    Norms and attention see the padding, so only views of the same padded size share a pass. An image's result then
    does not depend on its neighbours.
    """
    views = [view for (view,) in images]
    by_shape = defaultdict(list)
    for position, view in enumerate(views):
        by_shape[detector.input_format.padded_size(*view.image.shape[1:])].append(position)
    found = {}
    for positions in by_shape.values():
        results = look(detector, detector.prepare([views[position] for position in positions]))
        found.update(zip(positions, results, strict=True))
    return [to_original(found[position].cpu(), view, detector.min_box_side) for position, view in enumerate(views)]


def to_original(found: InstanceData, view: View, min_side: float = 0.0) -> InstanceData:
    boxes = transfer_boxes(found.bboxes, torch.tensor(np.linalg.inv(view.matrix)), view.original_size[::-1])[0]
    kept = (boxes[:, 2:] - boxes[:, :2] > min_side).all(1)
    return InstanceData(bboxes=boxes[kept], scores=found.scores[kept].float(), labels=found.labels[kept])
