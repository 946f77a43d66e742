"""Registries, and building from them with every setting checked."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from mmengine.registry import MODELS, Registry

from mmconsistent.errors import UserError, suggest

__all__ = [
    "BATCHES",
    "DATA",
    "EVALUATORS",
    "MODELS",
    "build",
    "call_with_settings",
    "check_settings",
    "find_registered",
]

DATA = Registry("data", scope="mmconsistent")
BATCHES = Registry("batches", scope="mmconsistent")
EVALUATORS = Registry("evaluator", scope="mmconsistent")

Built = TypeVar("Built")


def find_registered(registry: Registry, name: object) -> Any:
    """The class registered as ``name``, here or in MMDetection. Unlike ``Registry.get``, this imports nothing."""
    known = dict(registry.module_dict)
    if mmdet_registry := registry.children.get("mmdet"):
        known.update(mmdet_registry.module_dict)
        known.update({f"mmdet.{key}": value for key, value in mmdet_registry.module_dict.items()})
    if not isinstance(name, str) or name not in known:
        raise UserError(f"'{name}' is not a registered {registry.name} type. {suggest(str(name), known)}")
    return known[name]


def check_settings(
    target: Callable[..., Any], settings: Collection[str], owner: str, given: Collection[str] = ()
) -> None:
    """Refuse, by name, the settings that ``target`` does not take and those that it lacks."""
    parameters = inspect.signature(target).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    valid = parameters.keys() - given
    problems = [f"{owner} has no setting '{key}'. {suggest(key, valid)}" for key in settings if key not in valid]
    missing = [key for key in sorted(valid - set(settings)) if parameters[key].default is inspect.Parameter.empty]
    if problems := problems or [f"{owner} needs the setting '{key}'." for key in missing]:
        raise UserError("\n".join(problems))


def call_with_settings(target: Callable[..., Built], settings: Mapping[str, Any], owner: str, **given: Any) -> Built:
    """``target(**settings, **given)``, once the settings are checked."""
    check_settings(target, settings, owner, given)
    return target(**{**settings, **given})


def build(registry: Registry, config: Mapping[str, Any], **given: Any) -> Any:
    """Build ``config["type"]`` from the other keys, plus the arguments that the caller works out itself."""
    settings = dict(config)
    name = settings.pop("type", None)
    return call_with_settings(find_registered(registry, name), settings, str(name), **given)
