"""An ONNX file in int8: ONNX Runtime's quantiser, on the layers and with the ranges that are chosen here."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from mmconsistent.errors import UserError
from mmconsistent.inference.onnx_runtime import new_session
from mmconsistent.inference.runtime import as_batch

NARROW = 16  # output channels. A network's first layers lose the most by rounding, and gain no speed
CLIPPED_SHARE = 1e-4  # of a map's values at each end, so that rare peaks do not coarsen the steps of all the others
_SAMPLES = 5000  # of each tensor, from each image
_LINKS = ("Add", "Mul", "Relu", "Clip", "GlobalAveragePool")  # in int8 too, where they lead into a convolution


def quantise(source: Path, images: Sequence[np.ndarray], out: Path) -> int:
    """Calibrates on the network's inputs, (3, H, W). Returns how many layers with weights became int8."""
    from onnxruntime import quantization  # once its telemetry is off

    model = onnx.load(source)
    layers = _layers(model.graph)
    if not layers:
        raise UserError("This network has no layer that int8 would speed up, so nothing was written.")
    nodes = layers + _links(model.graph, layers)
    ranges = {name: [{"rmin": low, "rmax": high}] for name, (low, high) in _ranges(model, nodes, images).items()}
    one_image = iter([{"images": as_batch(images[0])}])  # it insists on calibrating too
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # its advice is for users of its own interface
    try:
        quantization.quantize_static(
            source,
            out,
            SimpleNamespace(get_next=lambda: next(one_image, None)),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": ranges, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    finally:
        logging.disable(silenced)
    return len(layers)


def _layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The convolutions and linear layers, but for the narrow ones and the last, which give the boxes and scores."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    layers, before_a_layer = [], set[str]()
    for node in reversed(graph.node):
        has_weights = node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in shapes
        is_inner = not before_a_layer.isdisjoint(node.output)
        if has_weights and is_inner and (node.op_type == "MatMul" or shapes[node.input[1]][0] > NARROW):
            layers.append(node)
        if has_weights or (is_inner and node.op_type != "Shape"):
            # The layers that say where a second stage looks, by crops or by picking the best cells, are last ones too.
            before_a_layer.update(node.input[: {"RoiAlign": 1, "TopK": 0}.get(node.op_type)])
    return [node for node in layers if node.op_type != "Gemm"]  # a classifier's head is too small to matter


def _links(graph: onnx.GraphProto, layers: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    from_image = {"images"}
    for node in graph.node:
        if node.op_type != "Shape" and not from_image.isdisjoint(node.input):
            from_image.update(node.output)
    links, in_int8 = [], {node.input[0] for node in layers if node.op_type == "Conv"}
    for node in reversed(graph.node):
        if node.op_type in _LINKS and node.output[0] in in_int8 and from_image.issuperset(_maps_of(node)):
            links.append(node)
            in_int8.update(_maps_of(node))
    return links


def _maps_of(node: onnx.NodeProto) -> Sequence[str]:
    """The inputs that are no weights or settings."""
    return node.input[: 2 if node.op_type in ("Add", "Mul") else 1]


def _ranges(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], images: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """The lowest and highest value to keep of each tensor around the nodes. It adds them to the model's outputs."""
    names = sorted({name for node in nodes for name in (*_maps_of(node), node.output[0])})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, rng = new_session(model.SerializeToString()), np.random.default_rng(0)
    samples, extremes = defaultdict(list), defaultdict(list)
    for image in images:
        for name, values in zip(names, session.run(names, {"images": as_batch(image)}), strict=True):
            if values.size:  # a detector may have no proposals at one level
                samples[name].append(values.ravel()[rng.integers(values.size, size=_SAMPLES)])
                extremes[name].append((values.min(), values.max()))

    ranges = {name: np.quantile(values, (CLIPPED_SHARE, 1 - CLIPPED_SHARE)) for name, values in samples.items()}
    users = defaultdict(set)
    for node in model.graph.node:
        for name in node.input:
            users[name].add(node.op_type)
    for name in ranges:
        if "MatMul" in users[name]:  # a transformer's rare peaks carry meaning
            ranges[name] = np.mean(extremes[name], axis=0)
        if users[name] <= {"HardSwish", "HardSigmoid"}:  # both are flat below this
            ranges[name] = ranges[name].clip(min=-3)
    return {name: ends.astype(np.float32) for name, ends in ranges.items()}
