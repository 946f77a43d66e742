"""Which parameters train at which share of the learning rate, and with which weight decay."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIMIZERS
from torch import nn

from mmconsistent.engine.registry import find_registered
from mmconsistent.errors import UserError, suggest

_PARAMWISE_KEYS = (
    *("custom_keys", "bias_lr_mult", "dcn_offset_lr_mult", "bypass_duplicate"),
    *("bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult", "flat_decay_mult"),
)
_MULTIPLIERS = ("lr_mult", "decay_mult")


def parameter_groups(
    model: nn.Module,
    optimizer: Mapping[str, Any],
    lr_factors: Mapping[str, float],
    decay_norms_and_biases: bool,
    paramwise_cfg: Mapping[str, Any] | None,
    layer_decay: float | None,
) -> list[dict[str, Any]]:
    """The optimiser's groups, as few as can be. Each has an ``lr_factor``, the product of all that apply."""
    if not all(isinstance(factor, int | float) for factor in lr_factors.values()):
        raise UserError(
            "optim_wrapper.lr_factors maps parts of names to numbers. Put a name with dots in a config file."
        )
    _check_names("lr_factors", lr_factors, model)
    paramwise = _paramwise_settings(model, optimizer, paramwise_cfg) if paramwise_cfg else {}
    by_depth = {} if layer_decay is None else _layer_factors(model, layer_decay)
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        settings = dict(paramwise.get(parameter, {}))
        by_name = math.prod(value for key, value in lr_factors.items() if key in name)
        settings["lr_factor"] = settings.get("lr_factor", 1) * by_name * by_depth.get(parameter, 1.0)
        if not decay_norms_and_biases and parameter.ndim <= 1:
            settings["weight_decay"] = 0.0
        groups.setdefault(repr(sorted(settings.items())), {**settings, "params": []})["params"].append(parameter)
    return list(groups.values())


def _layer_factors(model: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """``decay`` ** depth, in every module that has ``layer_depths() -> {parameter name: depth}``."""
    if not 0 < decay <= 1:
        raise UserError(f"optim_wrapper.layer_decay is a factor above 0 and up to 1, not {decay}.")
    layered: list[Any] = [module for module in model.modules() if hasattr(module, "layer_depths")]
    if not layered:
        raise UserError("optim_wrapper.layer_decay needs a model with layers of known depth, such as a TimmBackbone.")
    return {
        module.get_parameter(name): decay**depth for module in layered for name, depth in module.layer_depths().items()
    }


def _paramwise_settings(
    model: nn.Module, optimizer: Mapping[str, Any], paramwise_cfg: Mapping[str, Any]
) -> dict[nn.Parameter, dict[str, Any]]:
    """What MMEngine's constructor gives each parameter, with its rate as a factor."""
    options = inspect.signature(find_registered(OPTIMIZERS, optimizer.get("type"))).parameters
    _check_paramwise_keys(paramwise_cfg, model, {*_MULTIPLIERS, *options} - {"params"})
    base = {key: options[key].default for key in ("lr", "weight_decay") if key in options} | dict(optimizer)
    constructor = DefaultOptimWrapperConstructor({"optimizer": base}, dict(paramwise_cfg))
    groups: list[dict[str, Any]] = []
    logger = MMLogger.get_current_instance()
    logger.disabled = True  # it would name every parameter, and warn of each one of a frozen teacher
    try:
        constructor.add_params(groups, model)
    finally:
        logger.disabled = False
    settings: dict[nn.Parameter, dict[str, Any]] = {}
    for group in groups:
        own = {key: value for key, value in group.items() if key not in ("params", "lr", *_MULTIPLIERS)}
        factor = group["lr"] / base["lr"] if "lr" in group and base["lr"] else 1
        settings.setdefault(group["params"][0], {**own, "lr_factor": factor})
    return settings


def _check_paramwise_keys(paramwise_cfg: Mapping[str, Any], model: nn.Module, group_keys: set[str]) -> None:
    """MMEngine passes over a key that it does not know."""
    for key in paramwise_cfg.keys() - _PARAMWISE_KEYS:
        raise UserError(f"optim_wrapper.paramwise_cfg has no setting '{key}'. {suggest(key, _PARAMWISE_KEYS)}")
    custom_keys = paramwise_cfg.get("custom_keys", {})
    if not isinstance(custom_keys, Mapping) or not all(isinstance(value, Mapping) for value in custom_keys.values()):
        raise UserError(f"paramwise_cfg.custom_keys is like dict(backbone=dict(lr_mult=0.1)), not {custom_keys!r}.")
    _check_names("paramwise_cfg.custom_keys", custom_keys, model)
    for name, settings in custom_keys.items():
        for key in settings.keys() - group_keys:
            raise UserError(f"paramwise_cfg.custom_keys['{name}'] has no setting '{key}'. {suggest(key, group_keys)}")


def _check_names(setting: str, keys: Mapping[str, Any], model: nn.Module) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if unused := [key for key in keys if not any(key in name for name in names)]:
        raise UserError(f"optim_wrapper.{setting} names '{unused[0]}', which is in no parameter's name.")
