"""The MMEngine runner that every method trains on."""

import json
import re
import time
import uuid
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import barrier, broadcast, get_dist_info, is_main_process, master_only
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner

from mmconsistent import __version__
from mmconsistent.engine import ema  # noqa: F401  (registers the hook)
from mmconsistent.engine.checkpoint import Checkpoint, Meta, load_checkpoint, load_weights, save_checkpoint
from mmconsistent.engine.config import check_top_level, config_text, plain, plain_settings
from mmconsistent.engine.distributed import current_device, gather_lists, join_job
from mmconsistent.engine.interfaces import Evaluation, Evaluator, TaskData, TrainableModel
from mmconsistent.engine.loop import LoopSettings, StepLoop
from mmconsistent.engine.progress import ProgressHook
from mmconsistent.engine.registry import DATA, EVALUATORS, MODELS, build, call_with_settings, check_settings
from mmconsistent.engine.resume import check_resumable
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.scoring import adopt_trained_settings, score_checkpoint
from mmconsistent.engine.stages import plan_stages
from mmconsistent.engine.tasks import task_of
from mmconsistent.engine.unreadable import UnreadableImagesHook
from mmconsistent.errors import UserError
from mmconsistent.reports.page import write_report


@RUNNERS.register_module()
class StepRunner(Runner):
    """Trains a config, on one process or many, and writes its run folder.

    From MMEngine it keeps hooks, the logger, the message hub and the registries. Its loop, checkpoints and process
    set-up are its own, for the reasons in docs/training.md.
    """

    model: TrainableModel
    train_loop: StepLoop

    def __init__(self, config: Config, log_level: str = "INFO") -> None:
        check_top_level(config)
        join_job(config.get("launcher", "none"))
        seed = config.get("seed", 0)
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise UserError(f"The seed must be a whole number from 0 to 2^32 - 1, not {seed!r}.")
        self.settings = plain_settings(config)
        loop_settings = call_with_settings(LoopSettings, config.train_cfg, "train_cfg")
        self.task = task_of(config.model)
        self.data: TaskData = build(DATA, config.data)
        self.folder = RunFolder(config.work_dir)
        if resumed := self._resumed_checkpoint(config, warn=lambda message: None):
            self.data.pixel_range = resumed.meta.pixel_range
        stages = plan_stages(config, self.data, seed, loop_settings.max_iters)
        self.evaluator: Evaluator = build(EVALUATORS, config.evaluator, data=self.data)
        self.evaluation = Evaluation({})
        self.best: dict[str, float] | None = None  # the step and main score of best.pth
        self._split_hash, self._log_level = self.data.split_hash(), log_level
        self._earlier_seconds, self._started = 0.0, time.monotonic()

        self._claim_folder(bool(config.get("resume")))
        try:
            super().__init__(
                model=config.model,
                work_dir=str(self.folder.path),
                custom_hooks=[build(HOOKS, hook) for hook in config.get("custom_hooks", [])],
                load_from=config.get("load_from"),
                resume=bool(config.get("resume")),
                launcher="pytorch" if get_dist_info()[1] > 1 else "none",
                default_scope=None,
                randomness={"seed": seed},
                experiment_name=uuid.uuid4().hex[:8],  # MMEngine shares loggers of the same name
                log_level="WARNING" if log_level == "INFO" else log_level,
            )
            self.cfg = config
            for hook in self.model.required_hooks():
                if not any(isinstance(other, type(hook)) for other in self.hooks):
                    self.register_hook(hook)
            for stage in stages:
                owner = f"stages.{stage.name}.model"
                check_settings(self.model.begin_stage, stage.model_settings, owner, given=("data", "resumed"))
            self.model.check_stages([stage.model_settings for stage in stages])
            self._train_loop = StepLoop(self, stages, loop_settings)
        except BaseException:
            self.folder.release()
            raise

    @classmethod
    def from_cfg(cls, cfg: Config) -> Any:
        """MMDetection's test script builds a runner as its train script does, and must not claim a run folder."""
        return _TrainOrTest(cfg) if cfg.get("load_from") else cls(cfg)

    def train(self) -> TrainableModel:
        try:
            self.load_or_resume()
            self._start_recording()
            self.call_hook("before_run")
            self.call_hook("before_train")
            try:
                if self.iter == self.max_iters:  # resumed after the last step: only the results may be missing
                    self.train_loop.tell_model_of(self.train_loop.stages[-1], resumed=True)
                    self.evaluation = self._evaluate()
                self.train_loop.run()
                self.call_hook("after_train")
                self._write_results()
                barrier()
            finally:
                self.call_hook("after_run")
        except RuntimeError as error:
            if self.world_size == 1 or not re.search(r"by peer|Broken pipe|Connection closed", str(error)):
                raise
            raise UserError("Another rank has stopped; see its message. Then run again with --resume.") from error
        finally:
            self.folder.release()
        return self.model

    def test(self) -> dict[str, float]:
        raise UserError("Score a checkpoint with `mmconsistent test CONFIG CHECKPOINT`, or tools/dist_test.sh.")

    def val(self) -> dict[str, float]:
        """Score the model, and keep it as best.pth if it is the best so far."""
        self.evaluation = self._evaluate()
        self.call_hook("after_val_epoch", metrics=self.evaluation.scores)
        score = self.evaluation.scores.get(self.evaluator.main_score)
        if score is None or self.best is None or score >= self.best["score"]:
            self.best = None if score is None else {"step": self.iter, "score": score}
            if is_main_process():
                save_checkpoint(self.folder.best, Checkpoint(self.checkpoint_meta(), self.model.state_dict()))
        return self.evaluation.scores

    @master_only
    def save_progress(self) -> None:
        loop = self.train_loop
        keep, updater = loop.settings.keep_checkpoints, loop.updater.state_dict()
        self.folder.save_step(Checkpoint(self.checkpoint_meta(), self.model.state_dict(), updater), keep)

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
        )

    def load_or_resume(self) -> None:
        if checkpoint := self._resumed_checkpoint(self.cfg, self.logger.warning):
            self._continue_from(checkpoint)
            return
        if self._load_from:
            self.model.start_from_source(self._load_from, self.settings["model"])
        else:
            self.model.init_weights()
        for tensor in self.model.state_dict().values():
            broadcast(tensor)

    def _resumed_checkpoint(self, config: Config, warn: Callable[[str], None]) -> Checkpoint | None:
        """Our --resume sets ``resume="latest"``. As in MMEngine, ``resume=True`` with ``load_from`` names the file."""
        if config.get("resume") is True and config.get("load_from"):
            return load_checkpoint(config.load_from)
        return self.folder.latest_checkpoint(warn) if config.get("resume") else None

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        saved, loop = checkpoint.meta, self.train_loop
        changes = check_resumable(checkpoint, self.checkpoint_meta(), loop.stages)
        load_weights(self.model, checkpoint.weights, "The run's checkpoint")
        self.model.load_facts(saved.facts)
        loop.iter, loop.updater_state = saved.step, checkpoint.updater
        self.evaluation = Evaluation(saved.scores, saved.details)
        self.best, self._earlier_seconds = saved.best, saved.seconds
        self.logger.warning(f"Resuming after step {self.iter}." + "".join(f"\n  changed: {line}" for line in changes))

    def _claim_folder(self, resume: bool) -> None:
        refusals = []
        if is_main_process():
            try:
                self.folder.claim(resume)
            except UserError as error:
                refusals.append(str(error))
        if refusals := gather_lists(refusals):
            raise UserError(refusals[0])

    @master_only
    def _start_recording(self) -> None:
        # Until here the level hid MMEngine's listing of every hook and parameter.
        for handler in self.logger.handlers:
            handler.setLevel(self._log_level)
        self.folder.rewind_history(self.iter)
        self.folder.write_text("config.py", config_text(self.settings))
        self.logger.info(f"{self.data.describe()} Split {self._split_hash}, seed {self.seed}.")

    @torch.no_grad()
    def _evaluate(self) -> Evaluation:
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
        facts |= {"headline_scores": list(self.task.headline_scores)}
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
        self.register_hook(UnreadableImagesHook())
        if is_main_process():
            self.register_hook(ProgressHook())

    def dump_config(self) -> None:
        """Written when training starts, once a resumed run is known to fit."""

    def _log_env(self, env_cfg: Any) -> None:
        """The versions go into every checkpoint instead; MMEngine's listing calls compilers."""


class _TrainOrTest:
    def __init__(self, config: Config) -> None:
        self.config = config

    def train(self) -> TrainableModel:
        return StepRunner(self.config).train()

    @property
    def test_evaluator(self) -> None:
        raise UserError("--out is not supported here. `mmconsistent predict` writes predictions.")

    def test(self) -> dict[str, Any]:
        join_job(self.config.get("launcher", "none"))
        checkpoint = load_checkpoint(self.config.load_from)
        adopt_trained_settings(self.config, checkpoint)
        scores = score_checkpoint(self.config, checkpoint)
        if is_main_process():
            print(json.dumps(scores, indent=2, ensure_ascii=False))
        return scores


def _device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({torch.get_num_threads()} threads)"
