"""A stand-in for ``mmcv._ext``, the compiled module that mmcv-lite lacks and ``import mmdet.models`` needs.

NMS and the GPU focal loss go through torchvision. Any other op raises an error when it is called.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor


def install_stand_in() -> None:
    """Offer the stand-in after every other finder, so that a full mmcv is left alone."""
    if not any(isinstance(finder, _StandInFinder) for finder in sys.meta_path):
        sys.meta_path.append(_StandInFinder())


class _StandInFinder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "mmcv._ext" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            nms=_nms,
            sigmoid_focal_loss_forward=_focal_forward,
            sigmoid_focal_loss_backward=_focal_backward,
            __getattr__=_missing_op,
        )


def _missing_op(name: str) -> Callable[..., None]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise UserError(
            f"The op '{name}' needs compiled mmcv. Run `pip uninstall mmcv-lite`, then build mmcv 2.1.0 for your "
            "torch: https://mmcv.readthedocs.io/en/latest/get_started/build.html"
        )

    return refuse


def _nms(boxes: "Tensor", scores: "Tensor", iou_threshold: float, offset: int) -> "Tensor":
    from torchvision.ops import nms

    return nms(boxes.float() + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold)


def _focal_loss(logits: "Tensor", labels: "Tensor", class_weights: "Tensor", gamma: float, alpha: float) -> "Tensor":
    """(N, C) losses. The label C means background; empty ``class_weights`` mean none."""
    from torch.nn.functional import one_hot, pad
    from torchvision.ops import sigmoid_focal_loss

    targets = one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits.dtype)
    losses = sigmoid_focal_loss(logits, targets, alpha, gamma)
    return losses * pad(class_weights, (0, 1), value=1.0)[labels, None] if class_weights.numel() else losses


def _focal_forward(
    logits: "Tensor", labels: "Tensor", weight: "Tensor", output: "Tensor", gamma: float, alpha: float
) -> None:
    output.copy_(_focal_loss(logits, labels, weight, gamma, alpha))


def _focal_backward(
    logits: "Tensor", labels: "Tensor", weight: "Tensor", gradient: "Tensor", gamma: float, alpha: float
) -> None:
    import torch

    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        gradient.copy_(torch.autograd.grad(_focal_loss(leaf, labels, weight, gamma, alpha).sum(), leaf)[0])
