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
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.parameter_groups import parameter_groups
from mmconsistent.engine.registry import build, call_with_settings
from mmconsistent.engine.transfers import upload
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
        clip_grad: MMEngine's spelling of the same, ``dict(max_norm=...)``.
        lr_factors: Multiplies the rate of the parameters whose name contains the key.
        decay_norms_and_biases: Whether weight decay applies to one-dimensional parameters.
        paramwise_cfg: As in MMEngine. Its factors multiply with the others.
        layer_decay: Multiplies the rate by this once for each layer between a parameter and its backbone's top.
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
        paramwise_cfg: Mapping[str, Any] | None = None,
        layer_decay: float | None = None,
        clip_grad: Mapping[str, Any] | None = None,
    ) -> None:
        self.device = current_device()
        self.dtype = _compute_type(type, dtype, self.device)
        _check_loss_scale(loss_scale, type, dtype)
        self.max_grad_norm = _max_norm(max_grad_norm, clip_grad)
        groups = parameter_groups(
            model, optimizer, lr_factors or {}, decay_norms_and_biases, paramwise_cfg, layer_decay
        )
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

    def exchange_gradients(self) -> Tensor:
        """Average them over the ranks, and return their norm. Nothing here waits for the device."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self.parameters]
        average_over_ranks(gradients)
        self.scaler.unscale_(self.optimizer)
        return nn.utils.get_total_norm(gradients)

    def update(self, lr: float, norm: float) -> None:
        """Apply the exchanged gradients, given their norm; or drop them, if that is not finite."""
        if math.isfinite(norm):
            if self.max_grad_norm is not None and norm > self.max_grad_norm:
                on_device = upload(torch.tensor(norm), self.device)
                nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, on_device)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["lr_factor"]
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()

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
        for parameter, own in self.optimizer.state.items():
            for key, moment in own.items():  # a fused optimiser takes each to have its parameter's memory layout
                if torch.is_tensor(moment) and moment.ndim > 1 and moment.shape == parameter.shape:
                    own[key] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _compute_type(wrapper: str, dtype: str | None, device: torch.device) -> torch.dtype:
    if wrapper not in ("OptimWrapper", "AmpOptimWrapper"):
        raise UserError(f"optim_wrapper.type is 'OptimWrapper' or 'AmpOptimWrapper', not '{wrapper}'.")
    if dtype is not None and dtype not in _HALF_TYPES:
        raise UserError(f"optim_wrapper.dtype cannot be '{dtype}'. {suggest(dtype, _HALF_TYPES)}")
    if wrapper == "OptimWrapper":
        check_idle("in optim_wrapper without --amp", dtype=(dtype, None))
    if wrapper == "OptimWrapper" or (device.type == "cpu" and dtype != "bfloat16"):
        return torch.float32
    if dtype is None:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return _HALF_TYPES[dtype]


def _check_loss_scale(loss_scale: float | str, wrapper: str, dtype: str | None) -> None:
    if loss_scale == "dynamic":
        return
    if not isinstance(loss_scale, int | float) or loss_scale <= 0:
        raise UserError(f"optim_wrapper.loss_scale is 'dynamic' or a number above 0, not {loss_scale!r}.")
    if wrapper == "OptimWrapper" or dtype == "bfloat16":
        check_idle("in optim_wrapper but for float16 under --amp", loss_scale=(loss_scale, "dynamic"))


def _max_norm(max_grad_norm: float | None, clip_grad: Mapping[str, Any] | None) -> float | None:
    def l2_limit(max_norm: float, norm_type: float = 2) -> float:
        if norm_type != 2 or max_grad_norm is not None:
            raise UserError("optim_wrapper.clip_grad takes only norm_type=2, and needs max_grad_norm=None.")
        return max_norm

    limit = max_grad_norm if clip_grad is None else call_with_settings(l2_limit, clip_grad, "optim_wrapper.clip_grad")
    if limit is not None and limit <= 0:
        raise UserError(f"Gradients are clipped to a norm above 0, not {limit}. None switches clipping off.")
    return limit
