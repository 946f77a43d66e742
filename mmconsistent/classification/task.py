"""What the engine and the workflows know of classification."""

from collections.abc import Sequence

from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.classification.testing import score_classifier
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.tasks import Export, Task
from mmconsistent.errors import UserError


class ClassificationTask(Task):
    name = "classification"
    starts_from = ("classification", "contrastive", "openworld")  # they all have an ``Encoder``
    headline_scores: tuple[str, ...] = ("accuracy", "macro_f1", "silhouette")

    def predictor(
        self, checkpoints: Sequence[Checkpoint], threshold: float | None, flips: bool, image_size: int | None
    ) -> ClassifierPredictor:
        if threshold is not None:
            raise UserError("A threshold applies to detectors only.")
        if image_size is not None:
            raise UserError(
                "--image-size applies to detectors only: a classifier sees the size that it was trained at."
            )
        return ClassifierPredictor(checkpoints, flips)

    def score(self, checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
        return score_classifier(checkpoint, request)

    def exports(self) -> dict[str, Export]:
        from mmconsistent.classification.onnx_export import export_onnx  # only this needs ONNX Runtime

        return {"onnx": Export(".onnx", export_onnx)}


TASK = ClassificationTask()
