"""Folding a frozen batch norm into the convolution before it. On a CPU that saves about a fifth of a MobileNet's time.

Both layers keep their tensors and their names, and the weights are folded anew in every pass. So checkpoints and the
EMA see the network as timm built it.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn


class FoldingConv2d(nn.Conv2d):
    """A convolution that also does the work of the norm after it, while ``folds``."""

    def __init__(self, conv: Any, norm: nn.BatchNorm2d) -> None:
        shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding, conv.dilation
        super().__init__(*shape, groups=conv.groups, padding_mode=conv.padding_mode, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self.pair: tuple[FoldingConv2d, Any] = self, FoldedNorm(norm)  # as a tuple, the norm is no sub-module
        self.pair[1].pair = self.pair

    @property
    def folds(self) -> bool:
        norm = self.pair[1]
        learns = torch.is_grad_enabled() and (self.weight.requires_grad or norm.weight.requires_grad)
        return self.weight.is_cpu and not (norm.training or learns)

    def forward(self, maps: Tensor) -> Tensor:
        if not self.folds:
            return super().forward(maps)
        norm = self.pair[1]
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        centre = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return self._conv_forward(maps, self.weight * scale[:, None, None, None], norm.bias - scale * centre)

    def _conv_forward(self, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        is_strided_depthwise = is_depthwise(self) and self.stride != (1, 1)
        if not (is_strided_depthwise and maps.is_cpu and maps.requires_grad and torch.is_autocast_enabled("cpu")):
            return super()._conv_forward(maps, weight, bias)
        with torch.autocast("cpu", enabled=False):  # in bfloat16, its backward pass takes over ten times as long
            return super()._conv_forward(maps.float(), weight, bias).to(torch.get_autocast_dtype("cpu"))


class FoldedNorm(BatchNormAct2d):
    """A batch norm that leaves only its activation to do, while its convolution ``folds``."""

    pair: tuple[FoldingConv2d, "FoldedNorm"]

    def __init__(self, norm: Any) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, apply_act=False)
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        if isinstance(norm, BatchNormAct2d):
            self.drop, self.act = norm.drop, norm.act
        self.train(norm.training)

    def forward(self, maps: Tensor) -> Tensor:
        return self.act(maps) if self.pair[0].folds else super().forward(maps)


@torch.no_grad()
def fold_frozen_norms(model: nn.Module, run: Callable[[], Tensor]) -> None:
    """Replace each convolution, and a norm that is registered right after it, by their folding kinds.

    That order need not be the order of use. So ``run``, a forward pass in eval mode, must give the same result as
    before, or the layers are put back.
    """
    stock: dict[str, Any] = {}
    folding: dict[str, Any] = {}
    for prefix, parent in model.named_modules():
        for (conv_name, conv), (norm_name, norm) in pairwise(parent.named_children()):
            if _can_fold(conv, norm):
                names = [f"{prefix}.{name}".removeprefix(".") for name in (conv_name, norm_name)]
                stock.update(zip(names, (conv, norm), strict=True))
                folding.update(zip(names, FoldingConv2d(conv, norm).pair, strict=True))
    if not stock:
        return
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.ndim == 1}
    for norm in folding.values():
        if isinstance(norm, FoldedNorm):  # a new norm does nothing, or zeroes its branch, and would hide a wrong pair
            norm.weight.copy_(torch.linspace(0.5, 1.2, norm.num_features))
            norm.bias.copy_(torch.linspace(0.3, -0.1, norm.num_features))
    expected = run()
    _put_in(model, folding)
    if not (run() - expected).norm() <= 1e-4 * expected.norm():
        _put_in(model, stock)
    model.load_state_dict(before, strict=False)


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1


def _can_fold(conv: Any, norm: Any) -> bool:
    are_stock = type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
    return are_stock and norm.affine and norm.track_running_stats and conv.out_channels == norm.num_features


def _put_in(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer)
