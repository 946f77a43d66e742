"""Folding a frozen batch norm into the convolution before it. On a CPU that saves a quarter of a MobileNet's time.

Nothing is stored: the weights are folded in every pass, so checkpoints and the EMA see the network as it was.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn


@torch.no_grad()
def fold_frozen_norms(model: nn.Module, run: Callable[[], Tensor]) -> None:
    """Pair each convolution with a norm that is registered right after it.

    That order need not be the order of use. So ``run``, a forward pass in eval mode, must give the same result with the
    pairs as without, or they are dropped.
    """
    pairs: list[tuple[Any, Any]] = [
        (conv, norm)
        for parent in model.modules()
        for conv, norm in pairwise(parent.children())
        if type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, BatchNormAct2d) and norm.affine
        if conv.out_channels == norm.num_features and norm.track_running_stats
    ]
    if not pairs:
        return
    before = {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.ndim == 1}
    for _, norm in pairs:  # a new norm does nothing, or zeroes its branch, and would hide a wrong pair
        norm.weight.copy_(torch.linspace(0.5, 1.2, norm.num_features))
        norm.bias.copy_(torch.linspace(0.3, -0.1, norm.num_features))
    expected = run()
    for conv, norm in pairs:
        conv.forward, norm.forward = partial(_convolve, conv, norm), partial(_normalise, conv, norm)
    if not (run() - expected).norm() <= 1e-4 * expected.norm():
        for conv, norm in pairs:
            del conv.forward, norm.forward
    model.load_state_dict(before, strict=False)


def _folds(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    learns = torch.is_grad_enabled() and (conv.weight.requires_grad or norm.weight.requires_grad)
    return conv.weight.is_cpu and not (norm.training or learns)


def _convolve(conv: nn.Conv2d, norm: Any, maps: Tensor) -> Tensor:
    if not _folds(conv, norm):
        return nn.Conv2d.forward(conv, maps)
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    centre = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    return conv._conv_forward(maps, conv.weight * scale[:, None, None, None], norm.bias - scale * centre)


def _normalise(conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    if not _folds(conv, norm):
        return type(norm).forward(norm, maps)
    return norm.act(maps) if isinstance(norm, BatchNormAct2d) else maps
