"""What ``fit`` and the demo show while they train: the plan, and one progress bar over all their stages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.whole_set import without_own_bar
from mmconsistent.workflows.forecast import Leg, Run, forecast, total_seconds

TRUSTED_SECONDS = 10.0  # the rehearsal counts for as much as this much of the run itself
LINES = 20  # of progress, where the output is no terminal


class TimeLeft:
    """The forecast, corrected by how the run has kept to it: the current stage by its own pace, later ones by all."""

    def __init__(self, legs: Sequence[Leg], clock: Callable[[], float] = time.monotonic) -> None:
        self.legs, self._clock = legs, clock
        self._trust = TRUSTED_SECONDS if legs[0].run.costs else 1e-3
        self.leg, self.steps_done = 0, 0  # the latter within the leg
        self.started = self._leg_started = self._moved = clock()

    def move_to(self, leg: int, steps_done: int) -> None:
        self._moved = self._clock()
        if leg != self.leg:
            self._leg_started = self._moved
        self.leg, self.steps_done = leg, steps_done

    def seconds(self) -> float:
        own = self.legs[self.leg].seconds
        own_done, earlier = own[: self.steps_done].sum(), total_seconds(self.legs[: self.leg])
        pace = (self._moved - self.started + self._trust) / (earlier + own_done + self._trust)
        own_pace = (self._moved - self._leg_started + pace * self._trust) / (own_done + self._trust)
        under_way = max(0.0, own_pace * own[self.steps_done] - (self._clock() - self._moved))
        later = own_pace * own[self.steps_done + 1 :].sum() + pace * total_seconds(self.legs[self.leg + 1 :])
        return float(under_way + later)

    def elapsed(self) -> float:
        return self._clock() - self.started


@contextmanager
def watching(runs: Sequence[Run], data: TaskData) -> Iterator[Callable[[Config], StepRunner]]:
    """Says the plan and shows the bar. It gives the function that makes each run's runner, on the same ``data``."""
    watcher = _Watcher(runs, data)
    watcher.say_plan()
    with Live(console=watcher.console, get_renderable=watcher.bar, transient=True), without_own_bar():
        yield watcher.runner


class _Watcher(Hook):
    """Follows the runners that ``runner`` makes. Their loss columns go to their log files alone."""

    priority = "LOWEST"

    def __init__(self, runs: Sequence[Run], data: TaskData) -> None:
        self.data, self.legs = data, forecast(runs, data)
        self.console = Console(quiet=not is_main_process())
        self._left = TimeLeft(self.legs) if self.legs else None  # a finished run has only its results to write
        self._lines_said = 0

    def runner(self, recipe: Config) -> StepRunner:
        runner = StepRunner(recipe, log_level="WARNING", data=self.data)
        if self.legs:
            runner.register_hook(self)
        return runner

    def before_train(self, runner: StepRunner) -> None:
        self._move(runner, runner.iter, runner.iter)

    def after_train_iter(self, runner: StepRunner, **_: Any) -> None:
        self._move(runner, runner.iter, runner.iter + 1)
        due = int(LINES * self._share_done())
        if due > self._lines_said and not self.console.is_terminal:
            self._lines_said = due
            self._say(self._status())

    def after_val_epoch(self, runner: StepRunner, metrics: Mapping[str, float]) -> None:
        score = metrics.get(runner.evaluator.main_score)
        # Before a leg's first step, or in a stage that is not scored, it is another stage's model.
        if score is not None and self._left and self._left.steps_done and runner.train_loop.stage.evaluate:
            where = f"{self._title(self.legs[self._left.leg])}, step {runner.iter}"
            self._say(f"{where}: {100 * score:.1f} {runner.evaluator.main_score} on the validation images")

    def _move(self, runner: StepRunner, step: int, done: int) -> None:
        for position, leg in enumerate(self.legs):
            if self._left and leg.run.recipe.work_dir == runner.cfg.work_dir and step in leg.steps:
                if position != self._left.leg:  # its set-up and first step are over already
                    self._left.move_to(position, 0)
                self._left.move_to(position, done - leg.steps.start)

    def say_plan(self) -> None:
        self._say(self.data.describe())
        is_timed = bool(self.legs and self.legs[0].run.costs)
        if self.legs:
            self._say(f"The plan, about {duration(total_seconds(self.legs))} in all:" if is_timed else "The plan:")
        for number, leg in enumerate(self.legs, 1):
            length = f", {duration(leg.seconds.sum())}" if is_timed else ""
            self._say(
                f"  {number}. {self._title(leg)}: {len(leg.steps)} steps of {leg.stage.source.describe()}{length}"
            )

    def _title(self, leg: Leg) -> str:
        return f"Stage '{leg.stage.name}'" + (" on the labels alone, to compare" if leg.run.is_baseline else "")

    def _share_done(self) -> float:
        if self._left is None:
            return 1.0
        elapsed = self._left.elapsed()
        return elapsed / (elapsed + self._left.seconds() + 1e-9)

    def _status(self) -> str:
        if self._left is None:
            return "Writing the results"
        leg, done = self.legs[self._left.leg], self._left.steps_done
        doing = f"step {done} of {len(leg.steps)}" if done < len(leg.steps) else "scoring"
        place = f"{self._left.leg + 1}/{len(self.legs)} {leg.stage.name}"
        return f"{self._share_done():4.0%}  {place}, {doing}, {duration(self._left.seconds())} left"

    def bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1.0, self._share_done(), width=30), Text(self._status(), no_wrap=True))
        return row

    def _say(self, line: str) -> None:
        self.console.print(Text(line), soft_wrap=True)  # as Text, so that brackets in a stage's name are no markup


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
