"""What MMEngine's hooks need in order to work on this runner, with stages and an exact resume.

A config names the stock hook, and gets its subclass from here. Under MMEngine's own runner it stays as it is.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, EMAHook, LoggerHook, ProfilerHook

from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError, suggest

if TYPE_CHECKING:
    from mmconsistent.engine.runner import StepRunner

_IN_STEPS = "a run here is counted in steps"
_LOCAL_FILES = "it writes to local folders only"


class Adapter:
    # For each setting that works with one value only: that value, and the reason.
    FIXED_SETTINGS: ClassVar[dict[str, tuple[Any, str]]] = {}

    @classmethod
    def check_settings(cls, name: str, settings: Mapping[str, Any]) -> None:
        for key, (value, reason) in cls.FIXED_SETTINGS.items():
            if settings.get(key, value) != value:
                raise UserError(f"{name} takes only {key}={value!r} here, because {reason}.")


class StagedEMAHook(Adapter, EMAHook):
    """The average starts anew with each stage, since a stage may train other parts, or on frozen features."""

    FIXED_SETTINGS: ClassVar = {"begin_epoch": (0, f"{_IN_STEPS}; use begin_iter")}

    def before_run(self, runner: "StepRunner") -> None:
        if self.begin_iter > runner.max_iters:
            raise UserError(f"EMAHook's begin_iter is {self.begin_iter}, but the run has {runner.max_iters} steps.")
        self.src_model = runner.model
        try:
            self.ema_model = build(MODELS, self.ema_cfg, model=runner.model)
        except AssertionError as error:
            raise UserError(f"EMAHook: {error}") from error

    def before_train_iter(self, runner: "StepRunner", batch_idx: int, data_batch: Any = None) -> None:
        if runner.train_loop.step.index == 0:
            self.ema_model.steps.zero_()  # the next update copies

    def after_train(self, runner: "StepRunner") -> None:
        self._swap_ema_parameters()  # the report's pictures, and the model that is returned, are those that scored


class ResumableEarlyStoppingHook(Adapter, EarlyStoppingHook):
    """Watches the last stage alone: to stop in an earlier one would leave the model unfinished."""

    def before_run(self, runner: "StepRunner") -> None:
        _check_score_names("EarlyStoppingHook's monitor", [self.monitor], runner.score_names)

    def after_val_epoch(self, runner: "StepRunner", metrics: Mapping[str, float]) -> None:
        if runner.train_loop.stage is runner.train_loop.stages[-1]:
            _check_score_names("EarlyStoppingHook's monitor", [self.monitor], metrics)
            super().after_val_epoch(runner, metrics)

    def before_save_checkpoint(self, runner: "StepRunner", checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("early_stopping", {})[self.monitor] = [self.wait_count, self.best_score]

    def after_load_checkpoint(self, runner: "StepRunner", checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get("early_stopping", {}).get(self.monitor):
            self.wait_count, self.best_score = state


class ProgressLoggerHook(Adapter, LoggerHook):
    """The runner always logs. This sets how often, and copies the logs to ``out_dir`` at the end."""

    FIXED_SETTINGS: ClassVar = {
        "log_metric_by_epoch": (False, _IN_STEPS),
        "ignore_last": (False, "the last step of a stage is always logged"),
        "interval_exp_name": (None, "the log does not repeat the run's name; leave the setting out"),
    }

    def before_run(self, runner: "StepRunner") -> None:
        super().before_run(runner)
        runner.train_loop.settings = replace(runner.train_loop.settings, log_interval=self.interval)

    def after_train_iter(
        self, runner: "StepRunner", batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        pass

    def after_val_epoch(self, runner: "StepRunner", metrics: Any = None) -> None:
        pass

    @master_only
    def after_run(self, runner: "StepRunner") -> None:
        super().after_run(runner)


class ResumableCheckpointHook(Adapter, CheckpointHook):
    """Writes checkpoints of our format, under MMEngine's names, beside those of the run."""

    FIXED_SETTINGS: ClassVar = {
        "by_epoch": (False, _IN_STEPS),
        "published_keys": (None, "a checkpoint without its other keys would not open; see `mmconsistent export`"),
        "filename_tmpl": (None, "other names could replace the run's own checkpoints"),
        "file_client_args": (None, _LOCAL_FILES),
        "backend_args": (None, _LOCAL_FILES),
    }

    @classmethod
    def check_settings(cls, name: str, settings: Mapping[str, Any]) -> None:
        super().check_settings(name, {"by_epoch": True, **settings})
        if "://" in str(settings.get("out_dir")):
            raise UserError(f"{name} cannot take the out_dir {settings['out_dir']}, because {_LOCAL_FILES}.")

    def before_run(self, runner: "StepRunner") -> None:
        for key in self.args:  # the stock hook takes any keyword
            valid = inspect.signature(CheckpointHook).parameters.keys() - {"kwargs"}
            raise UserError(f"CheckpointHook has no setting '{key}'. {suggest(key, valid)}")
        _check_score_names("CheckpointHook's save_best", self.save_best or [], ["auto", *runner.score_names])
        self._resumed: Mapping[str, Any] = {}

    def before_train(self, runner: "StepRunner") -> None:
        hub = runner.message_hub
        hub.update_info("keep_ckpt_ids", [int(step) for step in self._resumed.get("kept", [])])
        hub.update_info_dict(dict(self._resumed.get("scores", {})))
        super().before_train(runner)
        # The hook deletes its earlier best file. That is found in this run's folder, never taken from a checkpoint.
        for score in self.save_best or []:
            pattern = f"best_{'*' if score == 'auto' else score}_iter_*.pth"
            earlier = next(map(str, Path(self.out_dir).glob(pattern)), None) if self._resumed else None
            if len(self.save_best) == 1:
                self.best_ckpt_path = earlier
            else:
                self.best_ckpt_path_dict[score] = earlier

    def after_val_epoch(self, runner: "StepRunner", metrics: Mapping[str, float]) -> None:
        if runner.train_loop.stage is runner.train_loop.stages[-1]:
            _check_score_names("CheckpointHook's save_best", self.save_best or [], ["auto", *metrics])
        if all(score in metrics for score in self.save_best or [] if score != "auto"):
            super().after_val_epoch(runner, metrics)

    def before_save_checkpoint(self, runner: "StepRunner", checkpoint: dict[str, Any]) -> None:
        info = runner.message_hub.runtime_info
        scores = {key: value for key, value in info.items() if key.startswith("best_score")}
        checkpoint["checkpoint_hook"] = {"kept": info["keep_ckpt_ids"], "scores": scores}

    def after_load_checkpoint(self, runner: "StepRunner", checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint.get("checkpoint_hook", {})


class StepProfilerHook(Adapter, ProfilerHook):
    """Profiles the first steps after each start, also of a resumed run."""

    FIXED_SETTINGS: ClassVar = {"by_epoch": (False, _IN_STEPS)}

    @classmethod
    def check_settings(cls, name: str, settings: Mapping[str, Any]) -> None:
        super().check_settings(name, {"by_epoch": True, **settings})

    def before_run(self, runner: "StepRunner") -> None:
        """Begins in ``before_train``, when nothing can refuse the run any more."""

    def before_train(self, runner: "StepRunner") -> None:
        try:
            super().before_run(runner)
        except (ImportError, ValueError) as error:
            raise UserError(f"ProfilerHook: {error}") from error
        self.profile_times += runner.iter


ADAPTERS: dict[type, type[Adapter]] = {
    CheckpointHook: ResumableCheckpointHook,
    EarlyStoppingHook: ResumableEarlyStoppingHook,
    EMAHook: StagedEMAHook,
    LoggerHook: ProgressLoggerHook,
    ProfilerHook: StepProfilerHook,
}


def _check_score_names(setting: str, names: Iterable[str], valid: Iterable[str]) -> None:
    for name in names:
        if name not in valid:
            raise UserError(f"{setting} is '{name}', which is not a score of this run. {suggest(name, valid)}")
