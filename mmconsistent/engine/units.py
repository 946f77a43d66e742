"""How a part says what its settings mean, in their annotations: ``warmup_steps: Steps = 0``.

A setting without one of these is never rewritten, whatever its name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any


class Unit(Enum):
    STEPS = auto()  # follows --max-iters
    INTERVAL = auto()  # steps between two events; follows --max-iters, but not to very few
    DECAY = auto()  # a moving average's own share; its memory, 1 / (1 − decay) steps, follows --max-iters
    PIXELS = auto()  # follows --image-size
    MEANING = auto()  # changes what the weights mean but not their shapes, so --init needs the same value


@dataclass(frozen=True)
class SettingsOf:
    """Marks a dict without a ``type`` as the keyword arguments of ``part``."""

    part: Callable[..., Any]


Steps = Annotated[int, Unit.STEPS]
Interval = Annotated[int, Unit.INTERVAL]
Decay = Annotated[float, Unit.DECAY]
Pixels = Annotated[int, Unit.PIXELS]
