"""A second, closer look by the teacher, for small objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import interpolate

from mmconsistent.detection.detectors.base import Batch, Detector
from mmconsistent.detection.detectors.postprocess import nms_by_class
from mmconsistent.errors import UserError

OVERLAP = 1.08  # both looks cover sizes this near the limit, so that no object falls between them
SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class CloseUp:
    """The config's ``model.close_up``.

    An object of a few cells is found far better in an enlarged image, and a large one worse. So the teacher looks at
    both, which gives the student better boxes than it could find itself.

    Attributes:
        zoom: The enlargement.
        below: Boxes with a smaller mean side, in the weak view's pixels, come from the enlarged image.
    """

    zoom: float = 1.75
    below: float = 32

    def __post_init__(self) -> None:
        if not 1 < self.zoom <= 4:
            raise UserError(f"model.close_up.zoom must be above 1 and at most 4, not {self.zoom}.")

    def __call__(self, detector: Detector, batch: Batch) -> list[InstanceData]:
        """Each image's detections, best first."""
        images, samples = batch
        height, width = images.shape[2:]
        divisor = detector.input_format.size_divisor
        size = tuple(divisor * round(self.zoom * side / divisor) for side in (height, width))
        growth = size[0] / height, size[1] / width
        enlarged = interpolate(images, size, mode="bilinear"), [_enlarged(sample, growth, size) for sample in samples]
        shrink = torch.tensor([width / size[1], height / size[0]] * 2)
        merged = []
        for usual, close in zip(detector.find_boxes(batch), detector.find_boxes(enlarged), strict=True):
            close.bboxes = close.bboxes * shrink
            both = InstanceData.cat(
                [
                    usual[_sides(usual.bboxes) >= self.below / OVERLAP],
                    close[_sides(close.bboxes) < self.below * OVERLAP],
                ]
            )
            merged.append(both[nms_by_class(both.bboxes, both.scores, both.labels, SAME_OBJECT_IOU)])
        return merged


def _enlarged(sample: DetDataSample, growth: Sequence[float], size: Sequence[int]) -> DetDataSample:
    shape = tuple(round(side * factor) for side, factor in zip(sample.img_shape, growth, strict=False))
    return sample.new(metainfo={"img_shape": shape, "pad_shape": size, "batch_input_shape": size})


def _sides(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1).sqrt()
