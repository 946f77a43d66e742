"""Doing slow work once within a command, whose files are taken not to change while it runs."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from io import BytesIO
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_results: ContextVar[dict[bytes, Any] | None] = ContextVar("results", default=None)


@contextmanager
def doing_once() -> Iterator[None]:
    """Inside, a function marked ``@once`` runs once for the same arguments. Callers must not change its result."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def once(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(function)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (results := _results.get()) is None:
            return function(*args, **kwargs)
        (arguments := signature(function).bind(*args, **kwargs)).apply_defaults()
        pickler = pickle.Pickler(call := BytesIO())
        pickler.fast = True  # equal values give equal bytes, whether or not they are one object
        pickler.dump((function.__module__, function.__qualname__, arguments.arguments))
        if (key := hashlib.sha256(call.getbuffer()).digest()) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return remembering
