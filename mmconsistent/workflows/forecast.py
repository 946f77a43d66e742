"""How long runs will take, from the costs that a rehearsal measured, and how many steps fit into a time."""

import copy
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from mmengine.config import Config
from mmengine.dist import is_main_process

from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.loop import LoopSettings
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.scaling import scale_schedule
from mmconsistent.engine.stages import Stage, plan_stages
from mmconsistent.errors import UserError
from mmconsistent.workflows.rehearsal import Seconds, StageCost, rehearse

LEAST_STEPS = 20
WORTH_TIMING = 200  # steps; a shorter run is over about as soon as its rehearsal
MARGIN = 0.9  # of a time budget is planned, since a trained teacher finds more boxes than the rehearsal's
UNMEASURED = StageCost(0.0, {0.0: Seconds(1.0, 1.0)}, Seconds(0.0, 0.0))


@dataclass(frozen=True)
class Run:
    recipe: Config
    first_step: int = 0  # those before it are done
    costs: Mapping[str, StageCost] | None = None  # None counts every step alike
    is_baseline: bool = False

    def stages(self, data: TaskData) -> list[Stage]:
        return plan_stages(self.recipe, data, self.recipe.get("seed", 0), self.recipe.train_cfg.get("max_iters"))


@dataclass(frozen=True)
class Leg:
    """What is left of one stage of one run.

    Attributes:
        seconds: For each of ``steps``, the time since the step before it, and one more entry for the time after the
            last. So set-up and validation count towards the entry that follows them.
    """

    run: Run
    stage: Stage
    steps: range
    seconds: np.ndarray


def measured(planned: Sequence[Run], data: TaskData, always_timed: bool = False) -> list[Run]:
    """The runs with their costs, each from where its folder has it."""
    runs, files = [], []
    for run in planned:
        saved = RunFolder(run.recipe.work_dir).latest_checkpoint(lambda _: None) if run.recipe.get("resume") else None
        runs.append(replace(run, first_step=saved.meta.step) if saved else run)
        files.append(saved.path if saved else None)
    if not always_timed and sum(len(leg.steps) for leg in forecast(runs, data)) < WORTH_TIMING:
        return runs
    if is_main_process():
        print("Timing a few steps of each stage.", flush=True)
    return [replace(run, costs=rehearse(run.recipe, data, file)) for run, file in zip(runs, files, strict=True)]


def forecast(runs: Sequence[Run], data: TaskData) -> list[Leg]:
    """The runs follow each other in one process, so views that one stage has seen are stored for the later ones."""
    legs: list[Leg] = []
    seen: Counter[str] = Counter()
    for run in runs:
        stages, interval = run.stages(data), LoopSettings(**run.recipe.train_cfg).val_interval
        for stage in (stage for stage in stages if stage.steps.stop > run.first_step):
            cost, is_last = run.costs[stage.name] if run.costs else UNMEASURED, stage is stages[-1]
            steps = range(max(stage.steps.start, run.first_step), stage.steps.stop)
            seconds = np.append(_step_seconds(stage, steps, cost, seen), 0.0)
            seconds[0] += cost.set_up
            scored = [done for done in steps[1:] if done % interval == 0] if stage.evaluate else []
            for done in [*scored, steps.stop] if stage.evaluate or is_last else []:
                seconds[done - steps.start] += cost.validation.repeated if seen["val"] else cost.validation.fresh
                seen["val"] += 1
            legs.append(Leg(run, stage, steps, seconds))
    if len(runs) > 1 and legs:  # the verdict scores each run's model once more, with nothing stored
        first = next(iter((runs[0].costs or {}).values()), UNMEASURED)
        legs[-1].seconds[-1] += len(runs) * first.validation.fresh
    return legs


def total_seconds(legs: Sequence[Leg]) -> float:
    return float(sum(leg.seconds.sum() for leg in legs))


def _step_seconds(stage: Stage, steps: range, cost: StageCost, seen: Counter[str]) -> np.ndarray:
    progress = (np.asarray(steps) - stage.steps.start) / len(stage.steps)
    phase = np.searchsorted(list(cost.steps), progress, side="right") - 1
    fresh, repeated = np.array(list(cost.steps.values()))[phase].T
    if (supply := stage.source.view_supply()) is None:
        return fresh
    unseen = supply.views - seen[supply.name] - supply.per_step * np.arange(len(steps))
    seen[supply.name] += supply.per_step * len(steps)
    return np.where(unseen > 0, fresh, repeated)


def steps_within(hours: float, runs: Sequence[Run], data: TaskData, started: float) -> int:
    """The length for the first run at which all end ``hours`` after the monotonic time ``started``.

    The others keep their length in proportion to it.
    """
    spent, lengths = time.monotonic() - started, [run.stages(data)[-1].steps.stop for run in runs]

    def seconds_for(steps: int) -> float:
        scaled = []
        for run, length in zip(runs, lengths, strict=True):
            recipe, factor = copy.deepcopy(run.recipe), steps / lengths[0]
            scale_schedule(recipe, max(len(run.stages(data)), round(factor * length)))
            scaled.append(replace(run, recipe=recipe, first_step=round(factor * run.first_step)))
        return total_seconds(forecast(scaled, data))

    allowed, shortest = MARGIN * (3600 * hours - spent), seconds_for(LEAST_STEPS)
    steps = max(lengths[0], 2 * LEAST_STEPS) if allowed > shortest else 0
    for _ in range(4 if steps else 0):  # the time is nearly linear in the steps, so this settles at once
        per_step = (seconds_for(steps) - shortest) / (steps - LEAST_STEPS)
        steps = LEAST_STEPS + max(1, int((allowed - shortest) / per_step))
    if not (steps := min(gather_lists([steps]))):
        needed = (spent + shortest / MARGIN) / 3600
        raise UserError(
            f"--hours {hours:g} leaves no time to train. Give more than {needed:.3f}, or a smaller --image-size."
        )
    return steps
