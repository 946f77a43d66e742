"""What the engine and the workflows know of detection."""

from collections.abc import Sequence
from pathlib import Path

from mmconsistent.data.writers import refuse_existing
from mmconsistent.detection.detectors.dense_graph import DetectorGraph
from mmconsistent.detection.detectors.mmdet_export import write_plain_detector
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.tasks import Export, Task
from mmconsistent.errors import UserError


class DetectionTask(Task):
    name = "detection"
    least_image_size = 32
    headline_scores = ("mAP", "AP50", "AP75", "student_mAP")
    plain_types = ("nms",)
    finds_boxes = True

    def predictor(self, checkpoints: Sequence[Checkpoint], threshold: float | None, flips: bool) -> DetectorPredictor:
        if len(checkpoints) > 1 or flips:
            raise UserError("Averaging several models, or flips, applies to classifiers only.")
        return DetectorPredictor(checkpoints[0], threshold)

    def exports(self) -> dict[str, Export]:
        return {"onnx": Export(".onnx", _export_onnx), "detector": Export(".pth", _export_detector)}


def _export_detector(checkpoint: Checkpoint, out: Path) -> str:
    refuse_existing(out.with_suffix(".py"))
    write_plain_detector(DetectorPredictor(checkpoint), out, out.with_suffix(".py"))
    return f"Wrote {out} and its config, {out.with_suffix('.py')}."


def _export_onnx(checkpoint: Checkpoint, out: Path) -> str:
    from mmconsistent.engine.onnx_file import write_onnx  # only this needs ONNX Runtime

    predictor = DetectorPredictor(checkpoint)
    facts = {
        "task": "detection",
        "classes": predictor.classes,
        "thresholds": predictor.thresholds.tolist(),
        "long_side": predictor.image_size,
        "short_side": predictor.short_side or predictor.image_size,
    }
    graph = DetectorGraph(predictor.detector.cpu())
    return write_onnx(graph, graph.OUTPUT_AXES, predictor.image_size, facts, out, graph.comparable)


TASK = DetectionTask()
