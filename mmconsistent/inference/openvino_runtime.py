"""OpenVINO. This is the only file that imports that library, which is optional."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.errors import UserError
from mmconsistent.inference.runtime import Runtime, as_batch, chosen_threads, first_line

_FACTS = "mmconsistent"  # the entry of a model's rt_info
# A network that is compiled for one shape is faster, but compiling takes a second or two.
_USUAL_FROM = 20  # images of one shape
_MOST_FIXED_SHAPES = 4

Shape = tuple[int, ...]


@cache
def import_openvino() -> Any:
    """Importing it sends a report, unless its telemetry package cannot be imported; then it takes a stub."""
    blocked: Any = None
    earlier = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = blocked
    try:
        import openvino
    except ImportError as error:
        raise UserError('This needs OpenVINO. In a clone of mmconsistent, run: pip install ".[openvino]"') from error
    finally:
        del sys.modules["openvino_telemetry"]
        if earlier is not None:
            sys.modules["openvino_telemetry"] = earlier
    return openvino


def convert_onnx(onnx_file: Path, facts: dict[str, Any], out: Path) -> None:
    """Writes ``out`` and the .bin file beside it."""
    openvino = import_openvino()
    try:
        model = openvino.Core().read_model(onnx_file)
    except Exception as error:  # its front ends' errors share no base class
        raise UserError(f"OpenVINO cannot take this model, so nothing was written: {_cause(error)}") from error
    model.set_rt_info(json.dumps(facts), _FACTS)
    openvino.save_model(model, out, compress_to_fp16=False)


class OpenVINORuntime(Runtime):
    name = "OpenVINO"

    def __init__(self, path: Path, device: str | int | None = None) -> None:
        self.path, self._device, self._core = path, "", import_openvino().Core()
        try:
            self._model = self._core.read_model(path)
        except Exception as error:
            raise UserError(f"OpenVINO cannot open {path} with its .bin file: {_cause(error)}") from error
        self._set_facts(
            json.loads(self._model.get_rt_info(_FACTS).astype(str)) if self._model.has_rt_info(_FACTS) else {}
        )
        side = self._model.input(0).partial_shape[3]
        self.fixed_side = side.get_length() if side.is_static else None
        self.to(device)

    def to(self, device: str | int | None) -> None:
        if (name := "CPU" if device is None else str(device).upper()) == self._device:
            return
        if name != "CPU" and name not in (devices := self._core.available_devices):
            raise UserError(f"OpenVINO has no device '{device}'. It has: {', '.join(devices).lower()}.")
        self._device, self._seen = name, Counter[Shape]()
        self._compiled: dict[Shape | None, Any] = {}  # None for any shape

    def run(self, image: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        batch = as_batch(image)
        self._seen[batch.shape] += 1
        is_usual = not self._compiled or self._seen[batch.shape] >= _USUAL_FROM
        is_fixed = batch.shape in self._compiled or (is_usual and len(self._compiled) <= _MOST_FIXED_SHAPES)
        results = self._compiled_for(batch.shape if is_fixed else None)(batch)
        return [results[name][0] for name in outputs]

    def _compiled_for(self, shape: Shape | None) -> Any:
        if shape not in self._compiled:
            settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}  # half precision would round the boxes
            if self._device == "CPU":
                settings |= {"INFERENCE_NUM_THREADS": chosen_threads(), "ENABLE_CPU_PINNING": False}
            model = self._model.clone()
            try:
                if shape:
                    model.reshape(list(shape))
                self._compiled[shape] = self._core.compile_model(model, self._device, settings)
            except RuntimeError as error:
                raise UserError(f"OpenVINO cannot run this model on its {self._device}: {_cause(error)}") from error
        return self._compiled[shape]


def _cause(error: Exception) -> str:
    """Its messages begin with the places in its source."""
    lines = [
        line for line in str(error).splitlines() if line.strip() and not line.startswith(("Exception from", "Check '"))
    ]
    return lines[0][:300] if lines else first_line(error)
