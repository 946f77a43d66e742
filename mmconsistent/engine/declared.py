"""Finding the settings of a config that its parts declare with a unit."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from mmengine.registry import HOOKS, OPTIMIZERS, TASK_UTILS, TRANSFORMS

from mmconsistent.engine.registry import BATCHES, DATA, EVALUATORS, MODELS, find_registered, is_registered
from mmconsistent.engine.units import SettingsOf, Unit

_REGISTRIES = (MODELS, DATA, BATCHES, EVALUATORS, HOOKS, TASK_UTILS, OPTIMIZERS, TRANSFORMS)

KeyPath = tuple[str | int, ...]


class Declared(NamedTuple):
    """A setting with a unit. ``holder`` is the dict of the config that has it, or lacks it for its default."""

    path: KeyPath
    unit: Unit
    holder: Any
    default: Any = None

    @property
    def is_given(self) -> bool:
        return self.path[-1] in self.holder

    @property
    def value(self) -> Any:
        return self.holder.get(self.path[-1], self.default)

    def set(self, value: Any) -> None:
        self.holder[self.path[-1]] = value


def declared_settings(value: Any, annotation: Any = None, path: KeyPath = (), base: Any = None) -> Iterator[Declared]:
    """Every setting with a unit in ``value``, at any depth.

    Args:
        annotation: That of the parameter which takes ``value``.
        base: What ``value`` will be merged over, and takes its ``type`` from if it names none.
    """
    if isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from declared_settings(item, annotation, (*path, position))
    elif isinstance(value, Mapping):
        base = base if isinstance(base, Mapping) else {}
        marker, item_annotation = _find_marker(annotation, SettingsOf), _item_annotation(annotation)
        part = marker.part if marker else _registered(value.get("type", base.get("type")))
        parameters = _parameters(part) if part else {}
        for key in dict.fromkeys([*value, *parameters]):
            own = parameters[key].annotation if key in parameters else item_annotation
            if unit := _find_marker(own, Unit):
                default = parameters[key].default if key in parameters else None
                yield Declared((*path, key), unit, value, None if default is inspect.Parameter.empty else default)
            elif key in value:
                yield from declared_settings(value[key], own, (*path, key), base.get(key))


def settings_of(part: Callable[..., Any]) -> Any:
    """The annotation of a dict that holds the keyword arguments of ``part``."""
    return Annotated[dict, SettingsOf(part)]


def _registered(name: object) -> Any:
    return next((find_registered(registry, name) for registry in _REGISTRIES if is_registered(registry, name)), None)


def _parameters(part: Any) -> dict[str, inspect.Parameter]:
    """A subclass that takes ``**kwargs`` has the settings of its parents too."""
    found: dict[str, inspect.Parameter] = {}
    for owner in part.__mro__[:-1] if isinstance(part, type) else [part]:
        try:
            parameters = inspect.signature(owner, eval_str=True).parameters
        except NameError:  # an annotation names something that is imported for type checkers alone
            parameters = inspect.signature(owner).parameters
        found = {**parameters, **found}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return found


def _alternatives(annotation: Any) -> Iterator[Any]:
    """The annotation, and what it wraps as ``Annotated``, a union or a sequence."""
    yield annotation
    if not _is_mapping(annotation):
        for inner in get_args(annotation):
            yield from _alternatives(inner)


def _is_mapping(annotation: Any) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, Mapping)


def _find_marker(annotation: Any, kind: type) -> Any:
    return next((item for item in _alternatives(annotation) if isinstance(item, kind)), None)


def _item_annotation(annotation: Any) -> Any:
    return next((get_args(item)[1] for item in _alternatives(annotation) if _is_mapping(item) and get_args(item)), None)
