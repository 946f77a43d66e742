"""The boxes of a detection set, as labelled images for the contrastive recipes."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmconsistent.classification.data import ClassificationData
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels


@DATA.register_module()
class BoxData(ClassificationData):
    """Each box of a detection set as an image of its class. Only the labelled fold's boxes are trained on.

    Args:
        percent, fold, missing_labels: As in the detector's data, and with the same result.
        train, val, train_images, val_images: As in ``ClassificationData``, in any format of ``read_detection``.
    """

    labels_for = "detection"
    layout = "a COCO, Pascal VOC or YOLO data set"

    def __init__(
        self,
        root: str,
        image_size: Pixels,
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
            fold=fold,
            drop_val_copies=drop_val_copies,
            classes=classes,
        )
        self.percent, self.missing_labels = percent, missing_labels

    @cached_property
    def label_numbers(self) -> list[int]:
        return list(range(len(self.classes)))

    def _rules(self) -> dict[str, Any]:
        return {"percent": self.percent, "fold": self.fold, "missing_labels": self.missing_labels}

    def _samples(self, part: DetectionSet) -> ClassificationSet:
        return super()._samples(ClassificationSet.from_boxes(part))

    def _read_set(self, labels: list[Path], images: Path | None, split: str | None, **options: Any) -> DetectionSet:
        return read_detection(labels, images, split=split, **options)
