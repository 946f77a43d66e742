"""Taking a trained model out of the toolkit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmconsistent.backbones.files import export_backbone
from mmconsistent.data.images import StrPath
from mmconsistent.data.writers import refuse_existing
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.errors import UserError, suggest

SUFFIXES = {"onnx": ".onnx", "detector": ".pth", "backbone": ".safetensors"}


def export(model: StrPath, format: str, out: StrPath) -> str:
    """Write a run folder's best.pth, or a checkpoint, in one of the formats. Returns a line that says what was done."""
    out = Path(out)
    if format not in SUFFIXES:
        raise UserError(f"There is no format '{format}'. {suggest(format, SUFFIXES)}")
    if out.suffix != SUFFIXES[format]:
        raise UserError(f"The {format} format is written to a {SUFFIXES[format]} file, not to '{out.name}'.")
    refuse_existing(out)
    checkpoint = load_checkpoint(Path(model))
    out.parent.mkdir(parents=True, exist_ok=True)
    if format == "backbone":
        export_backbone(restore_model(checkpoint), out)
        return f"Wrote {out}. Pass it to --backbone."
    if checkpoint["meta"]["task"] == "detection":
        return _export_detector(checkpoint, format, out)
    if format == "detector":
        raise UserError(f"{model} is a {checkpoint['meta']['task']} model, not a detector.")
    return _export_classifier(checkpoint, out)


def _export_detector(checkpoint: Mapping[str, Any], format: str, out: Path) -> str:
    from mmconsistent.detection.detectors.dense_graph import DetectorGraph
    from mmconsistent.detection.detectors.mmdet_export import write_plain_detector
    from mmconsistent.detection.inference.predictor import DetectorPredictor
    from mmconsistent.workflows.onnx_file import write_onnx

    predictor = DetectorPredictor(checkpoint)
    if format == "detector":
        refuse_existing(out.with_suffix(".py"))
        write_plain_detector(predictor, out, out.with_suffix(".py"))
        return f"Wrote {out} and its config, {out.with_suffix('.py')}."
    facts = {
        "task": "detection",
        "classes": predictor.classes,
        "thresholds": predictor.thresholds.tolist(),
        "long_side": predictor.image_size,
        "short_side": predictor.short_side or predictor.image_size,
    }
    graph = DetectorGraph(predictor.detector.cpu())
    return write_onnx(graph, graph.OUTPUT_AXES, predictor.image_size, facts, out, graph.comparable)


def _export_classifier(checkpoint: Mapping[str, Any], out: Path) -> str:
    from mmconsistent.classification.predictor import ClassifierPredictor
    from mmconsistent.workflows.onnx_file import ClassifierGraph, write_onnx

    predictor = ClassifierPredictor([checkpoint])
    facts = {"task": "classification", "classes": predictor.classes, "image_size": predictor.image_size}
    graph = ClassifierGraph(predictor.models[0].cpu())
    return write_onnx(graph, graph.OUTPUT_AXES, predictor.image_size, facts, out)
