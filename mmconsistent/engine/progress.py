"""What a run tells its user: the log, TensorBoard, and the history that the report is drawn from."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from statistics import fmean
from typing import TYPE_CHECKING, Any

from mmengine.hooks import Hook
from torch.utils.tensorboard import SummaryWriter

if TYPE_CHECKING:
    from mmconsistent.engine.runner import StepRunner


class ProgressHook(Hook):
    """Records the mean of each value over ``log_interval`` steps, each evaluation, and the model's warnings."""

    priority = "BELOW_NORMAL"

    def before_train(self, runner: "StepRunner") -> None:
        self._writer = SummaryWriter(str(runner.folder.path / "tensorboard"), purge_step=runner.iter + 1)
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
        if done % loop.settings.log_interval and done not in (self._first_step + 1, loop.stage.steps.stop):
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

    def after_run(self, runner: "StepRunner") -> None:
        self._writer.close()

    def _record(self, runner: "StepRunner", step: int, kind: str, values: Mapping[str, float]) -> None:
        runner.folder.append_history({"step": step, "stage": runner.train_loop.stage.name, kind: dict(values)})
        for name, value in values.items():
            self._writer.add_scalar(name if "/" in name else f"{kind}/{name}", value, step)


def _printed(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if "/" not in name)
