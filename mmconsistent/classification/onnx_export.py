"""A classifier as an ONNX file."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from mmconsistent.classification.classifier import Classifier
from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.onnx_file import write_onnx


class ClassifierGraph(nn.Module):
    OUTPUT_AXES: ClassVar = {"probabilities": {0: "batch"}, "logits": {0: "batch"}}

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier.predict_logits(images)
        return logits.softmax(1), logits


def export_onnx(checkpoint: Checkpoint, out: Path) -> str:
    predictor = ClassifierPredictor([checkpoint])
    facts: dict[str, Any] = {"task": "classification", "classes": predictor.classes, "image_size": predictor.image_size}
    facts |= {"pixel_range": checkpoint.meta.pixel_range, "label_numbers": predictor.label_numbers}
    graph = ClassifierGraph(predictor.models[0].cpu())
    return write_onnx(graph, graph.OUTPUT_AXES, predictor.image_size, facts, out)
