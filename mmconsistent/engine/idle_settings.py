"""Settings that are valid, but have no effect beside the others.

They stop a new run. A resumed run is only warned, and a model that is merely loaded is not, since what was once
stored must keep opening.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_handler: ContextVar[Callable[[str], None] | None] = ContextVar("idle settings", default=None)


@contextmanager
def reporting_idle_settings(handler: Callable[[str], None]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def report_idle(message: str) -> None:
    if handler := _handler.get():
        handler(message)


def check_idle(circumstance: str, **values_and_defaults: tuple[Any, Any]) -> None:
    """Report each of these settings that is not at its default."""
    for name, (value, default) in values_and_defaults.items():
        if value != default:
            report_idle(f"{name}={value!r} has no effect {circumstance}. Leave it out, or set it to {default!r}.")
