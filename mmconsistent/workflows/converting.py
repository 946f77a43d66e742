"""From a checked ONNX file to int8, to OpenVINO, or to both."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mmconsistent.data.images import UnreadableImage, read_image
from mmconsistent.data.outputs import naming_errors
from mmconsistent.data.writers import refuse_existing
from mmconsistent.errors import UserError
from mmconsistent.inference.exported import ExportedDetector, exported_predictor, open_runtime
from mmconsistent.inference.runtime import Runtime
from mmconsistent.inference.squares import decoded_side, resize_square
from mmconsistent.workflows.streaming import none_readable

CALIBRATION_IMAGES = 64
TOLERANCE = 5e-3  # of the largest logit


def write_converted(write_onnx: Callable[[Path], str], out: Path, calibration: Sequence[str]) -> str:
    """``out`` is a .onnx or .xml file, in int8 if there are images to calibrate on. Returns what was done."""
    with naming_errors(out), TemporaryDirectory(".partial", ".", out.parent) as folder:
        checked = made = Path(folder, "float.onnx")
        done = write_onnx(checked).replace(str(checked), str(out))
        runtime = open_runtime(checked)
        if calibration:
            from mmconsistent.inference.quantising import quantise

            inputs = _inputs(runtime, calibration)
            layers = quantise(checked, inputs, made := Path(folder, "int8.onnx"))
            done += f"\nThen {layers} layers became int8, calibrated on {len(inputs)} images."
        files = [made]
        if out.suffix == ".xml":
            from mmconsistent.inference.openvino_runtime import convert_onnx

            convert_onnx(made, runtime.facts, converted := Path(folder, "model.xml"))
            error = _difference(runtime, open_runtime(converted))  # it also shows that an int8 file runs
            if not calibration and not error <= TOLERANCE:
                raise UserError(f"OpenVINO differs from ONNX Runtime by {error:.1e}, so nothing was written.")
            done += f"\nThe weights are in {out.with_suffix('.bin')}."
            files = [converted.with_suffix(".bin"), converted]
        for file in files:
            refuse_existing(target := out.with_suffix(file.suffix))
            file.replace(target)
    return done


def _inputs(runtime: Runtime, paths: Sequence[str]) -> list[np.ndarray]:
    """What the network is shown, (3, H, W), of an even sample of the images: one tile of each, where it has several."""
    predictor, inputs, rng = exported_predictor(runtime), [], np.random.default_rng(0)
    for position in np.unique(np.linspace(0, len(paths) - 1, CALIBRATION_IMAGES).round().astype(int)).tolist():
        with suppress(UnreadableImage):
            if isinstance(predictor, ExportedDetector):
                views = predictor.read(paths[position])
                inputs.append(predictor.network_input(views[rng.integers(len(views))]))
            else:
                size, values = predictor.image_size, predictor.pixel_ranges[0]
                pixels = read_image(paths[position], min_long_side=decoded_side(size), pixel_range=values)
                inputs.append(resize_square(pixels, size).transpose(2, 0, 1))
    if not inputs:
        raise none_readable(paths)
    return inputs


def _difference(first: Runtime, second: Runtime) -> float:
    """Between their logits for a picture of blobs. They are sorted, since queries may come in any order."""
    facts = first.facts
    name, side = ("anchor_logits", facts["long_side"]) if "long_side" in facts else ("logits", facts["image_size"])
    image = resize_square(np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8), side)
    wanted, own = (np.sort(runtime.run(image.transpose(2, 0, 1), [name])[0], None) for runtime in (first, second))
    return float(np.abs(own - wanted).max() / max(np.abs(wanted).max(), 1e-3)) if own.shape == wanted.shape else np.inf
