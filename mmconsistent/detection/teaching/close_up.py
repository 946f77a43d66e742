"""A second, closer look by the teacher, for small objects."""

from dataclasses import dataclass

from mmdet.models import SingleStageDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import interpolate

from mmconsistent.detection.detectors.dense import SIZE_DIVISOR, Batch, find_boxes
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

    def __call__(self, detector: SingleStageDetector, batch: Batch) -> list[InstanceData]:
        """Each image's detections, best first."""
        images, _ = batch
        height, width = (SIZE_DIVISOR * round(self.zoom * side / SIZE_DIVISOR) for side in images.shape[2:])
        enlarged = interpolate(images, (height, width), mode="bilinear")
        samples = [DetDataSample(metainfo={"img_shape": (height, width)})] * len(images)
        shrink = images.new_tensor([images.shape[3] / width, images.shape[2] / height] * 2)
        merged = []
        for usual, close in zip(find_boxes(detector, batch), find_boxes(detector, (enlarged, samples)), strict=True):
            close.bboxes = close.bboxes * shrink
            both = InstanceData.cat(
                [
                    usual[_sides(usual.bboxes) >= self.below / OVERLAP],
                    close[_sides(close.bboxes) < self.below * OVERLAP],
                ]
            )
            merged.append(both[nms_by_class(both.bboxes, both.scores, both.labels, SAME_OBJECT_IOU)])
        return merged


def _sides(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1).sqrt()
