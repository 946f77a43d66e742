"""Registries, and building from them with every setting checked."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from mmengine.registry import MODELS, Registry
from torch import Tensor

from mmconsistent.errors import UserError, suggest

__all__ = [
    "BATCHES",
    "DATA",
    "EVALUATORS",
    "MODELS",
    "adapted",
    "build",
    "call_with_settings",
    "check_settings",
    "find_registered",
    "is_registered",
]

DATA = Registry("data", scope="mmconsistent")
BATCHES = Registry("batches", scope="mmconsistent")
EVALUATORS = Registry("evaluator", scope="mmconsistent")

Built = TypeVar("Built")
_SIMPLE_KINDS = {bool: (bool, "True or False"), int: (Integral, "a whole number"), float: (Real, "a number")}


def is_registered(registry: Registry, name: object) -> bool:
    return isinstance(name, str) and name in _known(registry)


def find_registered(registry: Registry, name: object) -> Any:
    """The class registered as ``name``, here or in MMDetection. Unlike ``Registry.get``, this imports nothing."""
    if not is_registered(registry, name):
        raise UserError(f"'{name}' is not a registered {registry.name} type. {suggest(str(name), _known(registry))}")
    return _known(registry)[str(name)]


def _known(registry: Registry) -> dict[str, Any]:
    in_mmdet = registry.children["mmdet"].module_dict if "mmdet" in registry.children else {}
    return {**in_mmdet, **{f"mmdet.{name}": value for name, value in in_mmdet.items()}, **registry.module_dict}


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
    for name, parameter in inspect.signature(target).parameters.items():
        if name in settings:
            _check_kind(f"{owner}'s {name}", settings[name], parameter.annotation)
    try:
        return target(**{**settings, **given})
    except UserError:
        raise
    except ValueError as error:  # how torch refuses a value
        raise UserError(f"{owner}: {error}") from error


def _check_kind(name: str, value: Any, annotation: Any) -> None:
    """Check a setting annotated as a number, a switch or a list, where a typing slip would fail late or never."""
    kinds = set(_kinds(annotation))
    if value is None and NoneType in kinds:
        return
    if all(get_origin(kind) is Sequence for kind in kinds - {NoneType}) and not isinstance(value, list | tuple):
        raise UserError(f"{name} takes a list, such as [{value!r}], not {value!r}.")
    for kind, (accepted, words) in _SIMPLE_KINDS.items():
        if kind in kinds and kinds <= {kind, NoneType, Tensor} and not isinstance(value, accepted):
            raise UserError(f"{name} takes {words}, not {value!r}.")


def _kinds(annotation: Any) -> Iterator[Any]:
    """The members of a union, without their units."""
    if get_origin(annotation) is Annotated:
        yield from _kinds(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _kinds(member)
    else:
        yield annotation


def adapted(kind: type, adapters: Mapping[type, type]) -> type:
    """``kind`` with our subclass in place of the stock class that it is, or that it derives from."""
    for stock, adapter in adapters.items():
        if issubclass(kind, stock):
            return adapter if kind is stock else type(kind.__name__, (kind, adapter), {})
    return kind


def build(registry: Registry, config: Mapping[str, Any], **given: Any) -> Any:
    """Build ``config["type"]`` from the other keys, plus the arguments that the caller works out itself."""
    settings = dict(config)
    name = settings.pop("type", None)
    return call_with_settings(find_registered(registry, name), settings, str(name), **given)
