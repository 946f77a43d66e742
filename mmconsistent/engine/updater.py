"""One optimiser step: mixed precision, the exchange of gradients, clipping, and skipping what is not finite."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from mmengine.optim import OptimWrapper  # noqa: F401  (registers torch's optimisers)
from mmengine.registry import OPTIMIZERS
from torch import Tensor, nn

from mmconsistent.engine.distributed import average_over_ranks, current_device
from mmconsistent.engine.registry import build
from mmconsistent.errors import UserError, suggest

_HALF_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Updater:
    """Built from the config's ``optim_wrapper``.

    Gradients are exchanged once a step instead of through DistributedDataParallel, because the losses are normalised
    by sums over the whole global batch, which are known only after the last backward pass.

    Args:
        optimizer: A registered optimiser and its settings.
        type: "AmpOptimWrapper" switches mixed precision on, as in MMEngine.
        dtype: "float16" or "bfloat16". None takes bfloat16 where the GPU has it. A CPU runs float16 as float32.
        loss_scale: The starting scale under float16, which then never grows, or "dynamic".
        max_grad_norm: Clip the global L2 norm to this.
        lr_factors: Multiplies the rate of the parameters whose name contains the key.
        decay_norms_and_biases: Whether weight decay applies to one-dimensional parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Mapping[str, Any],
        type: str = "OptimWrapper",
        dtype: str | None = None,
        loss_scale: float | str = "dynamic",
        max_grad_norm: float | None = None,
        lr_factors: Mapping[str, float] | None = None,
        decay_norms_and_biases: bool = True,
    ) -> None:
        self.device = current_device()
        self.dtype = _compute_type(type, dtype, self.device)
        self.max_grad_norm = max_grad_norm
        groups = _parameter_groups(model, lr_factors or {}, decay_norms_and_biases)
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        self.names = [name_of[parameter] for parameter in self.parameters]
        self.optimizer = build(OPTIMIZERS, optimizer, params=groups)
        self.peak_lr = self.optimizer.defaults["lr"]
        scale: dict[str, Any] = {} if loss_scale == "dynamic" else {"init_scale": loss_scale, "growth_interval": 10**9}
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16, **scale)

    def autocast(self) -> AbstractContextManager:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled=enabled)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update(self, lr: float, loss: float) -> float:
        """Apply the gradients and return their norm; or apply nothing and return NaN, on every rank alike."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self.parameters]
        average_over_ranks(gradients)
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm(gradients)
        norm_value = norm.item() if math.isfinite(loss + norm.item()) else math.nan
        if not math.isnan(norm_value):
            if self.max_grad_norm is not None and norm_value > self.max_grad_norm:
                nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["lr_factor"]
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm_value

    def state_dict(self) -> dict[str, Any]:
        moments = {self.names[position]: state for position, state in self.optimizer.state_dict()["state"].items()}
        return {"type": type(self.optimizer).__name__, "optimizer": moments, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moments come from the checkpoint, by parameter name; settings come from the config."""
        if state["type"] != (own_type := type(self.optimizer).__name__):
            raise UserError(f"Cannot resume: the optimiser changed: {state['type']} -> {own_type}.")
        saved = state["optimizer"]
        moments = {position: saved[name] for position, name in enumerate(self.names) if name in saved}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _compute_type(wrapper: str, dtype: str | None, device: torch.device) -> torch.dtype:
    if wrapper not in ("OptimWrapper", "AmpOptimWrapper"):
        raise UserError(f"optim_wrapper.type is 'OptimWrapper' or 'AmpOptimWrapper', not '{wrapper}'.")
    if dtype is not None and dtype not in _HALF_TYPES:
        raise UserError(f"optim_wrapper.dtype cannot be '{dtype}'. {suggest(dtype, _HALF_TYPES)}")
    if wrapper == "OptimWrapper" or (device.type == "cpu" and dtype != "bfloat16"):
        return torch.float32
    if dtype is None:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return _HALF_TYPES[dtype]


def _parameter_groups(model: nn.Module, lr_factors: Mapping[str, float], decay_all: bool) -> list[dict[str, Any]]:
    named = dict(model.named_parameters())
    if unused := [key for key in lr_factors if not any(key in name for name in named)]:
        raise UserError(f"optim_wrapper.lr_factors names '{unused[0]}', which is in no parameter's name.")
    grouped: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in named.items():
        if parameter.requires_grad:
            factor = math.prod(value for key, value in lr_factors.items() if key in name)
            grouped.setdefault((factor, decay_all or parameter.ndim > 1), []).append(parameter)
    return [
        {"params": parameters, "lr_factor": factor, **({} if decays else {"weight_decay": 0.0})}
        for (factor, decays), parameters in grouped.items()
    ]
