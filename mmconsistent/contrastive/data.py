"""The boxes of a detection set, as labelled images for the contrastive recipes."""

from collections.abc import Sequence
from functools import cached_property

from mmconsistent.classification.data import ClassificationData
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.data.splits import draw_fold, hold_out
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels


@DATA.register_module()
class BoxData(ClassificationData):
    """Each box of a detection set as an image of its class. Only the labelled fold's boxes are trained on.

    Args:
        percent, fold: As in the detector's data, and with the same result.
        train, val, train_images, val_images: As in ``ClassificationData``, in any format of ``read_detection``.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        train: str | None = None,
        val: str | None = None,
        train_images: str | None = None,
        val_images: str | None = None,
        percent: float = 100,
        fold: int = 1,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            root,
            image_size,
            train,
            val,
            train_images,
            val_images,
            fold=fold,
            drop_val_copies=drop_val_copies,
            classes=classes,
        )
        self.percent = percent

    @cached_property
    def label_numbers(self) -> list[int]:
        return list(range(len(self.classes)))

    @cached_property
    def _pool_and_held_out(self) -> tuple[ClassificationSet, ClassificationSet]:
        photos = self._read_boxes(self.train, self.train_images, None)
        held_out = photos.subset([])
        if not self._has_val:
            photos, held_out = (photos.subset(part) for part in hold_out(photos))
        labelled = photos.subset(draw_fold(len(photos), self.percent, self.fold))
        return ClassificationSet.from_boxes(labelled), ClassificationSet.from_boxes(held_out)

    def _read(self, labels: str, images: str | None, split: str | None) -> ClassificationSet:
        return ClassificationSet.from_boxes(self._read_boxes(labels, images, split))

    def _read_boxes(self, labels: str, images: str | None, split: str | None) -> DetectionSet:
        return read_detection(self._existing(labels), self._existing(images) if images else None, split=split)

    def _expected_layout(self) -> str:
        return "It holds a COCO, Pascal VOC or YOLO data set."
