"""The MMEngine runner that every method trains on."""

import logging
import time
import uuid
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import barrier, broadcast, get_dist_info, is_main_process, master_only
from mmengine.optim import OptimWrapper
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmconsistent import __version__
from mmconsistent.engine.checkpoint import Checkpoint, Meta, load_checkpoint, load_weights, save_checkpoint
from mmconsistent.engine.config import check_top_level, config_text, plain, plain_settings
from mmconsistent.engine.distributed import current_device, join_job, naming_lost_ranks
from mmconsistent.engine.earlier_run import store_split, training_data
from mmconsistent.engine.hooks import build_hooks, uncalled_methods
from mmconsistent.engine.idle_settings import reporting_idle_settings
from mmconsistent.engine.interfaces import Evaluation, Evaluator, MicroBatch, TaskData, TrainableModel
from mmconsistent.engine.loading import using_workers
from mmconsistent.engine.loop import LoopSettings, StepLoop
from mmconsistent.engine.progress import MessageHubHook, ProgressHook, SkippedStepsHook
from mmconsistent.engine.registry import EVALUATORS, MODELS, build, call_with_settings
from mmconsistent.engine.resume import check_resumable
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.stages import plan_stages
from mmconsistent.engine.stock_scripts import TrainOrTest
from mmconsistent.engine.stopping import StopRequest
from mmconsistent.engine.tasks import task_of
from mmconsistent.engine.tracking import DEFAULT_BACKENDS, build_backends, close_backends, start_backends
from mmconsistent.engine.unreadable import UnreadableImagesHook
from mmconsistent.errors import RunStopped, UserError
from mmconsistent.reports.page import write_report


@RUNNERS.register_module()
class StepRunner(Runner):
    """Trains a config, on one process or many, and writes its run folder.

    From MMEngine it keeps hooks, the logger, the visualizer, the message hub and the registries. Its loop,
    checkpoints and process set-up are its own, for the reasons in docs/training.md.
    """

    model: TrainableModel
    epoch = 0  # as in MMEngine's loop over iterations, the whole run is one epoch
    max_epochs = 1

    def __init__(self, config: Config, log_level: str = "INFO", data: TaskData | None = None) -> None:
        """``log_level`` is the console's. ``data`` is another runner's, for a run that must have the same split."""
        with reporting_idle_settings(self._note_idle_setting):
            self._set_up(config, log_level, data)

    def _set_up(self, config: Config, log_level: str, data: TaskData | None) -> None:
        check_top_level(config)
        join_job(config.get("launcher", "none"))
        seed = config.get("seed", 0)
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise UserError(f"The seed must be a whole number from 0 to 2^32 - 1, not {seed!r}.")
        self.settings = plain_settings(config)
        loop_settings = call_with_settings(LoopSettings, config.train_cfg, "train_cfg")
        self.task = task_of(config.model)
        self.folder = RunFolder(config.work_dir)
        self._start_warnings: list[str] = []  # there is no logger yet
        self._resumed = self._checkpoint_to_resume(config)
        if self._resumed is not None:
            self._start_warnings += self.task.continue_as_begun(config, self._resumed.meta.config)
            self.settings = plain_settings(config)
        self._custom_hooks = build_hooks(config.get("custom_hooks") or [])
        first_step = self._resumed.meta.step if self._resumed else 0
        self._backends = build_backends(config.get("vis_backends", DEFAULT_BACKENDS), self.folder.path, first_step)
        self.data = data or training_data(config, self._resumed)
        stages = plan_stages(config, self.data, seed, loop_settings.max_iters)
        self.evaluator: Evaluator = build(EVALUATORS, config.evaluator, data=self.data)
        self.stop_request = StopRequest()
        self._validation_due = False
        self.evaluation = Evaluation({})
        self.best: dict[str, float] | None = None  # the step and main score of best.pth
        self._split_hash, self._log_level = self.data.split_hash(), log_level
        self._image_hashes: dict[str, Any] = {}
        self._earlier_seconds, self._started = 0.0, time.monotonic()

        self.folder.claim_for_all_ranks(bool(config.get("resume")))
        try:
            super().__init__(
                model=config.model,
                work_dir=str(self.folder.path),
                custom_hooks=self._custom_hooks,
                load_from=config.get("load_from"),
                resume=bool(config.get("resume")),
                launcher="pytorch" if get_dist_info()[1] > 1 else "none",
                default_scope=None,
                randomness={"seed": seed},
                experiment_name=uuid.uuid4().hex[:8],  # MMEngine shares loggers of the same name
                log_level="WARNING" if log_level == "INFO" else log_level,
            )
            self.cfg = config
            self._train_loop = StepLoop(self.model, self.data, stages, loop_settings, seed)
        except BaseException:
            self.folder.release()
            raise

    @classmethod
    def from_cfg(cls, cfg: Config) -> Any:
        return TrainOrTest(cfg, cls) if cfg.get("load_from") else cls(cfg)

    @property
    def train_loop(self) -> StepLoop:
        return self._train_loop

    @property
    def iter(self) -> int:
        return self.train_loop.iter

    @property
    def max_iters(self) -> int:
        return self.train_loop.max_iters

    @property
    def score_names(self) -> list[str]:
        """The scores that a hook may watch."""
        return [name for name in (self.evaluator.main_score, *self.task.headline_scores) if name]

    def train(self) -> TrainableModel:
        """Hooks get the calls of MMEngine's loop over iterations, in its order."""
        with ExitStack() as stack:
            stack.callback(self.folder.release)
            stack.callback(close_backends, self._backends, self.logger.warning)
            stack.enter_context(naming_lost_ranks())
            stack.enter_context(using_workers(self.train_loop.settings.workers))
            self.call_hook("before_run")
            stack.callback(self.call_hook, "after_run")
            self.load_or_resume()
            self._start_recording()
            self.call_hook("before_train")
            self.call_hook("before_train_epoch")
            only_results_missing = self.train_loop.is_finished and not self._validation_due
            with self.stop_request.listening():
                for _ in self.steps():
                    pass
            self.call_hook("after_train_epoch")
            self.call_hook("after_train")
            if only_results_missing:
                self.evaluation = self.evaluate()
            self._write_results()
            barrier()
        return self.model

    def steps(self) -> Generator[list[MicroBatch], None, None]:
        """Takes the remaining steps one at a time, and yields each one's batch once it is done."""
        loop = self.train_loop
        if self._validation_due or loop.is_finished:  # a resumed run is scored in the stage that it stopped in
            loop.configure_model()
        if self._validation_due:
            self._validate(save=True)
        while not loop.is_finished:
            self.begin_stage()
            self.logger.info(loop.describe_stage())
            with closing(loop.stage_batches()) as batches:
                for micro_batches in batches:
                    self._validate_and_save(stopping=self.take_step(micro_batches))
                    yield micro_batches
                    if loop.stop_training:
                        break

    def begin_stage(self) -> None:
        self.train_loop.begin_stage()
        self.optim_wrapper = OptimWrapper(self.train_loop.updater.optimizer)  # where hooks read the rates

    def take_step(self, micro_batches: list[MicroBatch]) -> bool:
        """Returns whether any rank was asked to stop."""
        loop = self.train_loop
        self.call_hook("before_train_iter", batch_idx=self.iter, data_batch=micro_batches)
        values, stopping = loop.train_step(micro_batches, self.stop_request.asked)
        self.call_hook("after_train_iter", batch_idx=self.iter, data_batch=micro_batches, outputs=values)
        loop.iter += 1
        return stopping

    def _validate_and_save(self, stopping: bool) -> None:
        loop = self.train_loop
        self._validation_due = loop.validates_after(self.iter)
        saves = stopping or loop.is_due(loop.settings.checkpoint_interval, self.iter)
        if saves:  # before the validation too, so that a failure in it loses nothing
            self.save_progress()
        if stopping and not loop.is_finished:
            barrier()  # a rank that exits early makes the launcher kill rank 0 while it saves
            raise RunStopped(f"Stopped and saved after step {self.iter}. Run the same command with --resume.")
        if self._validation_due:
            self._validate(saves)

    def _validate(self, save: bool) -> None:
        self._validation_due = False
        self.val()
        if save or self.train_loop.stop_training:
            self.save_progress()

    def test(self) -> dict[str, float]:
        raise UserError("Score a checkpoint with `mmconsistent test CONFIG CHECKPOINT`, or tools/dist_test.sh.")

    def val(self) -> dict[str, float]:
        """Score the model, and keep it as best.pth if it is the best so far."""
        self.call_hook("before_val")
        self.call_hook("before_val_epoch")
        self.evaluation = self.evaluate()
        score = self.evaluation.scores.get(self.evaluator.main_score)
        is_best = score is None or self.best is None or score >= self.best["score"]
        if is_best:
            self.best = None if score is None else {"step": self.iter, "score": score}
        self.call_hook("after_val_epoch", metrics=self.evaluation.scores)
        self.call_hook("after_val")
        if is_best and is_main_process():
            save_checkpoint(self.folder.best, self._checkpoint(self.checkpoint_meta(), with_updater=False))
        return self.evaluation.scores

    @master_only
    def save_progress(self) -> None:
        checkpoint = self._checkpoint(self.checkpoint_meta(), with_updater=True)
        self.folder.save_step(checkpoint, self.train_loop.settings.keep_checkpoints)

    @master_only
    def save_checkpoint(
        self,
        out_dir: str,
        filename: str,
        file_client_args: Any = None,
        save_optimizer: bool = True,
        meta: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """MMEngine's call for hooks, which writes our format. As there, ``meta["iter"]`` is the steps done."""
        own = self.checkpoint_meta()
        own.step = (meta or {}).get("iter", min(self.iter + 1, self.max_iters))
        own.validation_due = own.step > self.iter and self.train_loop.validates_after(own.step)
        Path(out_dir).mkdir(parents=True, exist_ok=True)
        save_checkpoint(Path(out_dir, filename), self._checkpoint(own, save_optimizer))

    def _checkpoint(self, meta: Meta, with_updater: bool) -> Checkpoint:
        updater = self.train_loop.updater_state() if with_updater else None
        stored = Checkpoint(meta, self.model.state_dict(), updater, self._image_hashes).as_stored()
        self.call_hook("before_save_checkpoint", checkpoint=stored)
        return Checkpoint.from_stored(stored)

    @master_only
    def warn(self, message: str) -> None:
        """Tell the user in the log and in the report."""
        self.logger.warning(message)
        self.folder.append_history({"step": self.iter + 1, "warning": message})

    def checkpoint_meta(self) -> Meta:
        stage = self.train_loop.stage
        return Meta(
            task=self.task.name,
            classes=tuple(self.data.classes),
            config=self.settings,
            step=self.iter,
            stage=(stage.name, stage.steps.start),
            seed=self.seed,
            split_hash=self._split_hash,
            global_batch=max(stage.source.global_batch for stage in self.train_loop.stages),
            scores=self.evaluation.scores,
            details=self.evaluation.details,
            best=self.best,
            seconds=round(self._earlier_seconds + time.monotonic() - self._started, 1),
            versions={"mmconsistent": __version__}
            | {name: version(name) for name in ("torch", "torchvision", "timm", "mmengine", "mmdet", "numpy")},
            facts=plain(self.model.facts),
            pixel_range=self.data.pixel_range,
            validation_due=self._validation_due,
            stopped_early=self.train_loop.stop_training,
        )

    def load_or_resume(self) -> None:
        for warning in dict.fromkeys(self._start_warnings):
            self.logger.warning(warning)
        if self._resumed is not None:
            self._continue_from(self._resumed)
            self._resumed = None  # its tensors are large
            return
        if self._load_from:
            self.model.start_from_source(self._load_from, self.settings["model"])
        else:
            self.model.init_weights()
        for tensor in self.model.state_dict().values():
            broadcast(tensor)

    def _checkpoint_to_resume(self, config: Config) -> Checkpoint | None:
        """Our --resume sets ``resume="latest"``. As in MMEngine, ``resume=True`` with ``load_from`` names the file."""
        if config.get("resume") is True and config.get("load_from"):
            return load_checkpoint(config.load_from)
        return self.folder.latest_checkpoint(self._start_warnings.append) if config.get("resume") else None

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        saved, loop = checkpoint.meta, self.train_loop
        changes = check_resumable(checkpoint, self.checkpoint_meta(), loop.stages)
        stored = checkpoint.as_stored()
        self.call_hook("after_load_checkpoint", checkpoint=stored)
        load_weights(self.model, stored["state_dict"], "The run's checkpoint")
        self.model.load_facts(saved.facts)
        loop.resume(saved.step, checkpoint.updater)
        # A run that a hook finished stays finished, unless the hooks have changed.
        loop.stop_training = saved.stopped_early and not any(change.path[0] == "custom_hooks" for change in changes)
        has_best = self.folder.best.exists()  # not where the checkpoint comes from another folder
        self._validation_due = saved.validation_due or (loop.is_finished and not has_best)
        self.evaluation = Evaluation(saved.scores, saved.details)
        self.best, self._earlier_seconds = saved.best if has_best else None, saved.seconds
        if changes or (self.folder.path / "config.py").exists():  # otherwise this is a head start from another run
            self.logger.warning("\n  changed: ".join([f"Resuming after step {self.iter}.", *map(str, changes)]))

    def _note_idle_setting(self, message: str) -> None:
        if self._resumed is None:
            raise UserError(message)
        self._start_warnings.append(message)

    @master_only
    def _start_recording(self) -> None:
        # Until here the level hid MMEngine's listing of every hook and parameter.
        for handler in self.logger.handlers:
            handler.setLevel("INFO" if isinstance(handler, logging.FileHandler) else self._log_level)
        self.folder.rewind_history(self.iter, self._validation_due)
        self.folder.write_text("config.py", config_text(self.settings))
        self._image_hashes = store_split(self.data, self._split_hash, self.folder.path)
        self.logger.info(f"{self.data.describe()} Split {self._split_hash}, seed {self.seed}.")
        if isinstance(values := self.data.pixel_range, list):
            self.logger.info(f"In deep images, {values[0]:g} is black and {values[-1]:g} is white.")
        for hook in self._custom_hooks:
            if names := uncalled_methods(hook):
                self.logger.warning(f"This runner never calls {type(hook).__name__}'s {', '.join(names)}.")
        start_backends(self._backends, self.settings, self.folder.path)

    @torch.no_grad()
    def evaluate(self) -> Evaluation:
        evaluation = self.evaluator.evaluate(self.model.eval())
        evaluation.scores |= self.evaluator.diagnostics(self.model)
        self.model.train()
        return evaluation

    @master_only
    def _write_results(self) -> None:
        meta = self.checkpoint_meta()
        facts = {
            key: getattr(meta, key)
            for key in ("task", "seed", "split_hash", "global_batch", "best", "seconds", "versions")
        }
        facts |= {"steps": self.iter, "main_score": self.evaluator.main_score, "data": self.data.describe()}
        facts |= {"headline_scores": list(self.task.headline_scores), "delivered": self.folder.delivered()}
        facts |= {"hardware": f"{self.world_size} × {_device_name()}"}
        with torch.no_grad():
            figures = self.evaluator.figures(self.model.eval())
            self.evaluator.write_files(self.model, self.folder.path)
        self.folder.write_metrics({**self.evaluation.scores, **facts, **self.evaluation.details}, figures)
        self.logger.info(f"Done. The report is {write_report([self.folder.path])}")

    # The parts of Runner.__init__ that are done differently here.

    def build_model(self, model: Any) -> TrainableModel:
        return build(MODELS, model, classes=self.data.classes)

    def wrap_model(self, model_wrapper_cfg: Any, model: TrainableModel) -> TrainableModel:
        return model.to(current_device())

    def register_default_hooks(self, hooks: Any = None) -> None:
        for hook in (SkippedStepsHook(), MessageHubHook(), UnreadableImagesHook()):
            self.register_hook(hook)
        for hook in self.model.required_hooks():
            if not any(isinstance(other, type(hook)) for other in self._custom_hooks):
                self.register_hook(hook)
        if is_main_process():
            self.register_hook(ProgressHook())

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        return Visualizer.get_instance(self.experiment_name, vis_backends=self._backends)

    def dump_config(self) -> None:
        """Written when training starts, once a resumed run is known to fit."""

    def _log_env(self, env_cfg: Any) -> None:
        """The versions go into every checkpoint instead; MMEngine's listing calls compilers."""


def _device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({torch.get_num_threads()} threads)"
