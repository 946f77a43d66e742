"""What the engine and the workflows know of classification."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mmengine.config import Config

from mmconsistent.classification.inference import map_images
from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.data.class_matching import match_classes
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.scoring import was_trained_on
from mmconsistent.engine.tasks import Export, Task
from mmconsistent.inference.options import check_classifier_options
from mmconsistent.scoring.classifiers import evaluate_answers, read_samples


class ClassificationTask(Task):
    name = "classification"
    starts_from = ("classification", "contrastive", "openworld")  # they all have an ``Encoder``
    headline_scores: tuple[str, ...] = ("accuracy", "macro_f1", "silhouette")

    def predictor(
        self,
        checkpoints: Sequence[Checkpoint],
        threshold: float | None,
        flips: bool,
        image_size: int | None,
        device: str | int | None = None,
    ) -> ClassifierPredictor:
        check_classifier_options(threshold, image_size)
        return ClassifierPredictor(checkpoints, flips, device)

    def score(self, checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
        samples = replace(read_samples(request), pixel_range=checkpoint.meta.pixel_range)
        predictor = ClassifierPredictor([checkpoint])
        model, size = predictor.models[0], request.image_size or predictor.image_size
        match = match_classes(predictor.classes, samples.classes, samples.labels, request.rename)
        (logits,) = map_images(lambda images: [model.predict_logits(images)], samples.read, len(samples), size)
        seen = was_trained_on(checkpoint, samples.paths)
        return evaluate_answers(samples, logits.argmax(axis=1), predictor.classes, match, size, seen)

    def set_backbone(self, recipe: Config, backbone: Mapping[str, Any]) -> None:
        """A model that teaches a small one keeps the small one's."""
        if "fast" in recipe.model:
            recipe.model.backbone.update(backbone)
        else:
            super().set_backbone(recipe, backbone)

    def exports(self) -> dict[str, Export]:
        from mmconsistent.classification.onnx_export import export_onnx  # only this needs ONNX Runtime

        return {"onnx": export_onnx}


TASK = ClassificationTask()
