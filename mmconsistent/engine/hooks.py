"""Building ``custom_hooks``. Each hook of MMEngine and MMDetection works here, or is refused with the reason."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Priority, get_priority

from mmconsistent.engine import ema  # noqa: F401  (registers the hook)
from mmconsistent.engine.idle_settings import report_idle
from mmconsistent.engine.registry import adapted, call_with_settings, find_registered, is_registered
from mmconsistent.engine.stock_hooks import ADAPTERS
from mmconsistent.errors import UserError

_NO_EPOCHS = "it acts when an epoch begins, and a run here is counted in steps. Use `stages`."
_NO_VALIDATION_BATCHES = "validation here shows no batches to hooks. See report.html, or `mmconsistent predict --draw`."
_SYNCHRONISED = "the ranks already average their norm statistics after every step. Remove it."

WORK_UNCHANGED = ("EmptyCacheHook", "IterTimerHook", "MemoryProfilerHook")
REFUSED = {
    "CheckInvalidLossHook": "a step that is not finite is already skipped, and twenty stop the run. Remove it.",
    "DetVisualizationHook": _NO_VALIDATION_BATCHES,
    "DistSamplerSeedHook": "the order of the images already follows from the seed and the step. Remove it.",
    "GroundingVisualizationHook": _NO_VALIDATION_BATCHES,
    "MeanTeacherHook": "EMATeacherHook moves the teacher. Give that one decay = 1 − momentum.",
    "NaiveVisualizationHook": _NO_VALIDATION_BATCHES,
    "NPUProfilerHook": "Ascend devices are not supported. Use ProfilerHook.",
    "NumClassCheckHook": "the number of classes already comes from the data. Remove it.",
    "ParamSchedulerHook": "the learning rate is a function of the step. Set `lr_schedule`.",
    "PipelineSwitchHook": _NO_EPOCHS,
    "PrepareTTAHook": "it acts only in MMEngine's test loop. For a classifier, use `mmconsistent predict --flips`.",
    "RFSearchHook": _NO_EPOCHS,
    "RuntimeInfoHook": "the runner already writes the step, the losses and the scores to the message hub. Remove it.",
    "SetEpochInfoHook": _NO_EPOCHS,
    "SyncBuffersHook": _SYNCHRONISED,
    "SyncNormHook": _SYNCHRONISED,
    "TrackVisualizationHook": _NO_VALIDATION_BATCHES,
    "YOLOXModeSwitchHook": _NO_EPOCHS,
}
_STOCK_PACKAGES = ("mmengine", "mmdet", "mmcv")
_NEVER_CALLED = ("before_val_iter", "after_val_iter", *(stage for stage in Hook.stages if "test" in stage))


def build_hooks(configs: Sequence[Mapping[str, Any]]) -> list[Hook]:
    return [hook for hook in map(_build_hook, configs) if hook is not None]


def _build_hook(config: Mapping[str, Any]) -> Hook | None:
    if not isinstance(config, Mapping):
        raise UserError(f"custom_hooks is a list of dicts, such as [dict(type='EMAHook')]; got {config!r} in it.")
    settings = dict(config)
    name, priority = settings.pop("type", None), settings.pop("priority", None)
    if not is_registered(HOOKS, name):
        importlib.import_module("mmdet.engine.hooks")  # slow, so only where it may be needed
    kind = find_registered(HOOKS, name)
    stock = next((base for base in kind.__mro__ if base is not Hook and _is_stock(base)), None)
    if stock is not None and stock not in ADAPTERS and stock.__name__ not in WORK_UNCHANGED:
        report_idle(f"{name} cannot run here: {REFUSED.get(stock.__name__, 'it is not known to work.')}")
        return None
    hook = call_with_settings(kind, settings, name) if stock is None else _build_from_stock(kind, stock, settings)
    if priority is not None:
        try:
            hook.priority = get_priority(priority)
        except (KeyError, TypeError, ValueError):
            names = ", ".join(Priority.__members__)
            raise UserError(f"{name}'s priority is 0 to 100, or one of {names}; got {priority!r}.") from None
    return hook


def uncalled_methods(hook: Hook) -> list[str]:
    """The methods of a user's own hook that this runner has no occasion to call."""
    own_classes = [kind for kind in type(hook).__mro__ if not _is_stock(kind)]
    return [name for name in _NEVER_CALLED if any(name in vars(kind) for kind in own_classes)]


def _build_from_stock(kind: type, stock: type, settings: Mapping[str, Any]) -> Hook:
    """``kind`` is the ``stock`` hook, or a user's subclass of it."""
    name = kind.__name__
    if stock in ADAPTERS:
        ADAPTERS[stock].check_settings(name, settings)
        kind = adapted(kind, ADAPTERS)
    try:
        return call_with_settings(kind, settings, name)
    except (AssertionError, ImportError, KeyError, TypeError) as error:  # how these hooks refuse a setting
        raise UserError(f"{name}: {error}") from error


def _is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _STOCK_PACKAGES
