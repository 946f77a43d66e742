"""Other ways to say two operations in an ONNX graph, which runtimes take better."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode


class ResizingByProducts(TorchFunctionMode):
    """Inside, timm resizes a ViT's position table by two matrix products.

    It asks for antialiased bicubic sampling. torch's tracing exporter lacks that, and OpenVINO's gives other values.
    """

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is interpolate and kwargs["antialias"] and kwargs["mode"] == "bicubic" and kwargs["size"]:
            rows, columns = map(_bicubic_weights, args[0].shape[2:], kwargs["size"])
            return rows @ args[0] @ columns.T
        return function(*args, **kwargs)


def _bicubic_weights(old: int, new: int) -> Tensor:
    """(new, old) Keys' kernel with a = -0.5, which widens where the table shrinks."""
    step = old / torch.ones(new).sum()  # a traced size stays a variable this way
    distances = (torch.arange(old) + 0.5 - step * (torch.arange(new)[:, None] + 0.5)).abs() / step.clamp(min=1)
    near = (1.5 * distances - 2.5) * distances * distances + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = torch.where(distances < 1, near, far) * (distances < 2)
    return weights / weights.sum(1, keepdim=True)


def pool_in_place_of_means(graph: onnx.GraphProto) -> None:
    """A squeeze-and-excitation mean, as the op that runtimes have in their convolutions' own layout and in int8."""
    convolved = {node.input[0] for node in graph.node if node.op_type == "Conv"}  # so they have just these axes
    for node in graph.node:
        if node.op_type == "ReduceMean" and node.output[0] in convolved:
            settings = {setting.name: onnx.helper.get_attribute_value(setting) for setting in node.attribute}
            if settings.get("axes") == [2, 3] and settings.get("keepdims", 1):
                node.op_type = "GlobalAveragePool"
                del node.attribute[:]
