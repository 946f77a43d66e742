"""A trained detector as ONNX, or in its own library's format."""

from pathlib import Path

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.errors import UserError


def export_native(checkpoint: Checkpoint, out: Path) -> str:
    predictor = DetectorPredictor(checkpoint)
    if out.suffix != (suffix := predictor.detector.export_suffix):
        raise UserError(
            f"This detector is written to a {f'{suffix} file' if suffix else 'folder'}, not to '{out.name}'."
        )
    predictor.detector.network.cpu()
    return f"Wrote {' and '.join(map(str, predictor.detector.export(out, predictor.framing)))}." + _tile_advice(
        predictor.framing
    )


def export_onnx(checkpoint: Checkpoint, out: Path) -> str:
    from mmconsistent.engine.onnx_file import write_onnx  # only this needs ONNX Runtime

    predictor = DetectorPredictor(checkpoint)
    detector, framing, form = predictor.detector, predictor.framing, predictor.detector.input_format
    graph = detector.graph().cpu()
    pad_colour = [mean + form.pad_value * std for mean, std in zip(form.mean, form.std, strict=True)]
    facts = {
        "task": "detection",
        "classes": predictor.classes,
        "thresholds": predictor.thresholds.tolist(),
        "long_side": framing.image_size,
        "short_side": framing.short_side or framing.image_size,
        "tiling": framing.tiling,
        "pixel_range": framing.pixel_range,
        "score_threshold": predictor.min_score,
        "lowest_score": graph.lowest_score,
        "max_boxes": predictor.max_boxes,
        "min_box_side": detector.min_box_side,
        "size_divisor": form.size_divisor if graph.sees_only_padded_images else 1,
        "pad_colour": pad_colour[::-1] if form.bgr else pad_colour,
    }
    done = write_onnx(graph, graph.OUTPUT_AXES, framing.image_size, facts, out, graph.comparable)
    return done + _tile_advice(framing)


def _tile_advice(framing: Framing) -> str:
    if framing.tiling == 1:
        return ""
    return (
        f" It was trained on tiles, and will miss objects in a whole photo: in another program, give it overlapping "
        f"tiles whose side is 1/{framing.tiling:g} of the photo's long side, as `predict` does."
    )
