"""ONNX Runtime. Other files import it from here, so that its telemetry is off."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.errors import UserError
from mmconsistent.inference.runtime import Runtime, as_batch, chosen_threads, first_line

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read when the library starts

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as _state

# How it refuses a graph or an input. These share no base class.
GRAPH_ERRORS = (
    _state.Fail,
    _state.InvalidArgument,
    _state.InvalidGraph,
    _state.NotImplemented,
    _state.RuntimeException,
)
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def new_session(model: Path | bytes, provider: Any = _CPU) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, chosen_threads()
    return onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)


class OnnxRuntime(Runtime):
    name = "ONNX Runtime"

    def __init__(self, path: Path, device: str | int | None = None) -> None:
        self.path, self._provider = path, None
        self.to(device)
        facts = {}
        for key, text in self._session.get_modelmeta().custom_metadata_map.items():
            with suppress(ValueError):  # another tool's entry
                facts[key] = json.loads(text)
        self._set_facts(facts)
        side = self._session.get_inputs()[0].shape[-1]
        self.fixed_side = side if isinstance(side, int) else None

    def to(self, device: str | int | None) -> None:
        if (provider := _provider_for(device)) == self._provider:
            return
        try:
            session = new_session(self.path, provider)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise UserError(f"ONNX Runtime cannot open {self.path}: {first_line(error)}") from error
        if provider != _CPU and _CUDA not in session.get_providers():
            raise UserError(f"ONNX Runtime could not start on '{device}'. Are CUDA and cuDNN installed?")
        self._session, self._provider = session, provider

    def run(self, image: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        return [output[0] for output in self._session.run(outputs, {"images": as_batch(image)})]


def _provider_for(device: str | int | None) -> Any:
    if device is None or str(device) == "cpu":
        return _CPU
    if not (gpu := re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(device))):
        raise UserError(f"An ONNX file runs on 'cpu', 'cuda' or 'cuda:N', not on '{device}'.")
    if _CUDA not in onnxruntime.get_available_providers():
        raise UserError(f"For '{device}', install onnxruntime-gpu in place of onnxruntime.")
    return _CUDA, {"device_id": int(gpu[1] or 0)}
