"""The error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a user's files, options or config. The message says what is wrong and what to do."""


class RunStopped(UserError):
    """SIGTERM or Ctrl-C ended the run, after it was saved."""


class UnknownType(UserError):
    """Settings name a type that no imported module has registered."""


def suggest(name: str, valid_names: Iterable[str]) -> str:
    """A sentence that proposes the nearest valid name, or lists some when none is near."""
    names = sorted(valid_names)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Valid names: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
