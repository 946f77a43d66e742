"""What a run tells its user: the log, the visualizer's back ends, and the history that the report is drawn from."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import TYPE_CHECKING, Any

from mmengine.hooks import Hook
from mmengine.logging import MessageHub

from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.engine.runner import StepRunner


class ProgressHook(Hook):
    """Records the mean of each value over ``log_interval`` steps, each evaluation, and the model's warnings."""

    priority = "BELOW_NORMAL"

    def before_train(self, runner: "StepRunner") -> None:
        self._backends_failed = False
        self._recent: dict[str, list[float]] = defaultdict(list)
        self._warned: set[str] = set()
        self._first_step = runner.iter
        self._timed_from = (runner.iter, time.monotonic())

    def after_train_iter(
        self, runner: "StepRunner", batch_idx: int, data_batch: Any, outputs: Mapping[str, float]
    ) -> None:
        loop, done = runner.train_loop, runner.iter + 1
        for name, value in outputs.items():
            self._recent[name].append(value)
        seconds = (time.monotonic() - self._timed_from[1]) / (done - self._timed_from[0])
        if loop.step.index == 0 or done == self._first_step + 1:  # a stage's first step pays for its set-up
            self._timed_from = (done, time.monotonic())
        if not loop.is_due(loop.settings.log_interval, done) and done != self._first_step + 1:
            return
        means = {name: fmean(values) for name, values in self._recent.items()}
        self._recent.clear()
        left = timedelta(seconds=round(seconds * (loop.stage.steps.stop - done)))
        scope = " in this stage" if loop.stage is not loop.stages[-1] else ""  # stages differ in speed
        runner.logger.info(
            f"{loop.stage.name} {done}/{loop.max_iters} ({done / loop.max_iters:.0%})  {seconds:.2f} s/step  "
            f"{left} left{scope}  {_printed(means)}"
        )
        self._record(runner, done, "train", means)
        for warning in runner.model.diagnose(means, loop.step) if means else []:
            if warning not in self._warned:
                self._warned.add(warning)
                runner.warn(warning)

    def after_val_epoch(self, runner: "StepRunner", metrics: Mapping[str, float]) -> None:
        runner.logger.info(f"validation after step {runner.iter}  {_printed(metrics)}")
        self._record(runner, runner.iter, "val", metrics)

    def _record(self, runner: "StepRunner", step: int, kind: str, values: Mapping[str, float]) -> None:
        runner.folder.append_history({"step": step, "stage": runner.train_loop.stage.name, kind: dict(values)})
        try:
            named = {name if "/" in name else f"{kind}/{name}": value for name, value in values.items()}
            runner.visualizer.add_scalars(named, step)
        except Exception as error:  # each service has errors of its own, and none is worth the run
            if not self._backends_failed:
                runner.logger.warning(f"One of vis_backends failed ({error}). history.jsonl still has every value.")
            self._backends_failed = True


class MessageHubHook(Hook):
    """Keeps the step and the latest values in MMEngine's message hub, where models and users' hooks look for them."""

    priority = "VERY_HIGH"
    HISTORY = 1000  # MMEngine copies a value's whole history in each update

    def before_train(self, runner: "StepRunner") -> None:
        names = ("iter", "max_iters", "epoch", "max_epochs")
        runner.message_hub.update_info_dict({name: getattr(runner, name) for name in names})

    def before_train_iter(self, runner: "StepRunner", **_: Any) -> None:
        runner.message_hub.update_info("iter", runner.iter)

    def after_train_iter(self, runner: "StepRunner", outputs: Mapping[str, float], **_: Any) -> None:
        self._update(runner.message_hub, "train", outputs)

    def after_val_epoch(self, runner: "StepRunner", metrics: Mapping[str, float]) -> None:
        self._update(runner.message_hub, "val", metrics)

    def _update(self, hub: MessageHub, kind: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if "/" not in name:
                hub.update_scalar(f"{kind}/{name}", value)
                hub.get_scalar(f"{kind}/{name}").max_length = self.HISTORY


class SkippedStepsHook(Hook):
    """Names the steps that were not finite, and stops the run when there are many in a row."""

    priority = "HIGHEST"
    MAX_IN_A_ROW = 20  # a dynamic loss scale can need 16 halvings

    def __init__(self) -> None:
        self._skips = self._in_a_row = 0

    def after_train_iter(self, runner: "StepRunner", **_: Any) -> None:
        culprits = ", ".join(runner.train_loop.not_finite)
        if not culprits:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        self._skips += 1
        tell = runner.warn if self._skips == 1 else runner.logger.warning  # the report needs it once
        tell(f"Step {runner.iter + 1} is skipped ({self._skips} so far). Not finite: {culprits}.")
        if self._in_a_row >= self.MAX_IN_A_ROW:
            raise UserError(
                f"Training diverged: {self.MAX_IN_A_ROW} steps in a row were not finite ({culprits}). Lower "
                "optim_wrapper.optimizer.lr, lengthen the warm-up, or train in bfloat16 or float32."
            )


def _printed(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if "/" not in name)
