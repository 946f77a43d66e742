"""Checks of single settings."""

import math
from collections.abc import Collection

from mmconsistent.errors import UserError, suggest


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} cannot be {value!r}. {suggest(str(value), choices)}")


def check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not isinstance(value, int | float) or not least <= value <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise UserError(f"{name} must be {limits}, not {value!r}.")


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise UserError(f"{name} must be a whole number from {least} up, not {value!r}.")
