"""What is wrong with a file, in a form that can be listed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mmconsistent.errors import UserError


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]  # training cannot go on with an error
    file: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def list_problems(problems: Sequence[Problem], limit: int = 20) -> str:
    if len(problems) == 1:
        return str(problems[0])
    lines = [f"{len(problems)} problems:", *(f"  {problem}" for problem in problems[:limit])]
    if len(problems) > limit:
        lines.append(f"  ... and {len(problems) - limit} more; `mmconsistent check --json` lists them all.")
    return "\n".join(lines)


class FaultyLabels(UserError):
    """Some records cannot be read. ``readable`` is the set of the others, so that a check can go on."""

    def __init__(self, problems: Sequence[Problem], readable: Any) -> None:
        super().__init__(list_problems(problems))
        self.problems = problems
        self.readable = readable
