"""Trains a detection config with the true boxes of its unlabelled images in place of the teacher's.

The boxes take the whole unlabelled path: they are drawn on the weak view, moved to the strong view and learnt there.
If that path is right, the score approaches that of training on all labels. This reads hidden labels, which is why
it lives here and not in the package. The arguments are those of ``mmconsistent train``.
"""

import sys
from collections.abc import Sequence
from functools import cached_property

from mmengine.structures import InstanceData

from mmconsistent.cli.main import main
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.detection import ConsistentTeacher, DetectionBatches
from mmconsistent.detection.data.framing import read_photo
from mmconsistent.detection.data.views import Photo
from mmconsistent.detection.detectors.base import Batch
from mmconsistent.detection.teaching.pseudo_labels import PseudoLabels
from mmconsistent.engine.interfaces import MicroBatch
from mmconsistent.engine.registry import BATCHES, MODELS


@BATCHES.register_module()
class TrueBoxBatches(DetectionBatches):
    @cached_property
    def hidden(self) -> DetectionSet:
        labels, images, split = self.data.sources["train"]
        train = read_detection(
            self.data.root / (labels or ""), self.data.root / images if images else None, split=split
        )
        position = {path: index for index, path in enumerate(train.paths)}
        return train.subset([position[path] for path in self.data.unlabeled.paths]).upright().without_empty_boxes()

    def unlabeled_photo(self, index: int) -> Photo:
        return read_photo(self.hidden, index, self.weak_view.long_side)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        batch = super().load(step, part, parts)
        # The strong views must get their boxes from the weak ones, or the transfer would go untested.
        batch["unsup_student"] = [v._replace(boxes=v.boxes[:0], labels=v.labels[:0]) for v in batch["unsup_student"]]
        return batch


@MODELS.register_module()
class TrueBoxTeacher(ConsistentTeacher):
    def pseudo_labels(self, weak: Sequence[Batch]) -> list[PseudoLabels]:
        truths = [sample.gt_instances for _, samples in weak for sample in samples]
        return [PseudoLabels(InstanceData(**t.to_dict(), scores=t.bboxes.new_ones(len(t)))) for t in truths]


if __name__ == "__main__":
    sys.exit(
        main(["train", *sys.argv[1:], "--cfg-options", "batches.type=TrueBoxBatches", "model.type=TrueBoxTeacher"])
    )
