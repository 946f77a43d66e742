"""The progress bar for going through a set of images."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_bar(items: Iterable[Item], label: str, total: int | None = None, stays: bool = False) -> Iterable[Item]:
    """It is drawn on stderr, if that is a terminal. One that ``stays`` when it is full also shows in a notebook."""
    console = Console(stderr=True)
    shown = console.is_terminal or (stays and console.is_jupyter)
    return track(items, label, total, console=console, transient=not stays, disable=not shown)
