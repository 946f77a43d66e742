"""Writing an ONNX file, only once ONNX Runtime has reproduced PyTorch's results with it."""

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from mmconsistent.data.outputs import written_atomically
from mmconsistent.engine.onnx_rewrites import ResizingByProducts, pool_in_place_of_means
from mmconsistent.errors import UserError
from mmconsistent.inference.onnx_runtime import GRAPH_ERRORS, new_session
from mmconsistent.inference.runtime import first_line

OPSET = 17
TOLERANCE = 2e-3  # of each output's largest value
# PyTorch raises the first for an operator or a shape that it cannot take, and timm the second for an image size.
_REFUSALS = (RuntimeError, AssertionError, onnx.checker.ValidationError, *GRAPH_ERRORS)

Axes = Mapping[str, Mapping[int, str]]
# From ONNX Runtime's outputs and PyTorch's, the pairs of arrays that must agree.
Pairing = Callable[[Tensor, Sequence[np.ndarray], Sequence[Tensor]], Sequence[tuple[np.ndarray, np.ndarray]]]


def _pair_all(
    images: Tensor, actual: Sequence[np.ndarray], expected: Sequence[Tensor]
) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(array, tensor.numpy()) for array, tensor in zip(actual, expected, strict=True)]


def write_onnx(
    graph: nn.Module, output_axes: Axes, side: int, facts: Mapping[str, Any], out: Path, pair: Pairing = _pair_all
) -> str:
    """Export a graph over float RGB images (B, 3, H, W) from 0 to 255, with ``facts`` as JSON in its metadata.

    It is checked at another batch size, and at another image size. A network that fails only the second gets a
    fixed size.
    """
    graph.eval().requires_grad_(False)
    traced_shape, other_shape = (2, 3, side, side), (3, 3, side // 2 + 45, side + 35)
    any_size, one_size = {0: "batch", 2: "height", 3: "width"}, {0: "batch"}
    for input_axes in (any_size, one_size):
        shapes = [(1, *traced_shape[1:]), other_shape if input_axes is any_size else (3, *traced_shape[1:])]
        try:
            model = _trace(graph, _test_images(traced_shape), {"images": input_axes, **output_axes})
            onnx.checker.check_model(model)
            error = _largest_error(model, graph, shapes, pair)
        except _REFUSALS as refusal:
            problem = first_line(refusal)
            continue
        if not error <= TOLERANCE:
            problem = f"ONNX Runtime differs from PyTorch by {error:.1e}"
            continue
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
        with written_atomically(out) as file:
            file.write(model.SerializeToString())
        sizes = "any batch and image size" if len(input_axes) > 1 else f"any batch of {side} × {side} images"
        return f"Wrote {out}, for {sizes}. ONNX Runtime agrees with PyTorch to {error:.0e}."
    raise UserError(f"This model does not export to ONNX, so nothing was written: {problem}")


def _trace(graph: nn.Module, images: Tensor, axes: Axes) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    resizes_positions = any(getattr(module, "dynamic_img_size", False) for module in graph.modules())
    with warnings.catch_warnings(), ResizingByProducts() if resizes_positions else nullcontext():
        warnings.simplefilter("ignore")  # about values fixed by tracing; the check at another size tests for those
        names = list(axes)
        torch.onnx.export(
            graph,
            (images,),
            file,
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    pool_in_place_of_means(model.graph)
    return model


def _largest_error(model: onnx.ModelProto, graph: nn.Module, shapes: Sequence[tuple[int, ...]], pair: Pairing) -> float:
    session = new_session(model.SerializeToString())
    errors = [0.0]
    for images in map(_test_images, shapes):
        for actual, expected in pair(images, session.run(None, {"images": images.numpy()}), graph(images)):
            if actual.shape != expected.shape:
                return np.inf
            errors.append(np.abs(actual - expected).max(initial=0) / max(np.abs(expected).max(initial=0), 1e-3))
    return float(np.max(errors))


def _test_images(shape: Sequence[int]) -> Tensor:
    """Smooth blobs, which a network answers more like a photo than it does noise."""
    coarse = torch.rand(*shape[:2], 12, 12, generator=torch.Generator().manual_seed(0))
    return 255 * nn.functional.interpolate(coarse, size=shape[2:], mode="bilinear")
