"""The state of a run between two steps, and how a step is taken. Steps are optimiser steps."""

import math
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn

from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.distributed import average_over_ranks, current_device, gather_lists
from mmconsistent.engine.interfaces import MicroBatch, Step, TaskData, TrainableModel
from mmconsistent.engine.loading import StepBatches
from mmconsistent.engine.registry import call_with_settings, check_settings
from mmconsistent.engine.stages import Stage
from mmconsistent.engine.transfers import copy_all, upload
from mmconsistent.engine.units import Interval
from mmconsistent.engine.updater import Updater
from mmconsistent.errors import UserError


@dataclass(frozen=True)
class LoopSettings:
    """The config's ``train_cfg``. Every interval is in steps, and the last step always logs, scores and saves."""

    max_iters: int | None = None
    val_interval: Interval = 4000
    checkpoint_interval: Interval = 1000
    log_interval: int = 50
    keep_checkpoints: int = 2
    workers: int | None = None  # each rank's processes that load images; None picks by the hardware
    pin_memory: bool = True  # for a GPU, in a thread of the loader
    # For GPUs, where neither has been tried.
    channels_last: bool = False
    compile: bool = False  # the backbones and necks, for any image size

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "workers" else 1
            if name in ("pin_memory", "channels_last", "compile"):
                continue
            if value is not None and (not isinstance(value, int) or value < least):
                raise UserError(f"train_cfg.{name} must be a whole number from {least} up, not {value!r}.")


class StepLoop:
    """Takes the steps of the stages, from any step. The runner drives it, and it knows nothing of the runner."""

    def __init__(
        self, model: TrainableModel, data: TaskData, stages: list[Stage], settings: LoopSettings, seed: int
    ) -> None:
        self.model, self.data, self.stages, self.settings, self.seed = model, data, stages, settings, seed
        self.max_iters = stages[-1].steps.stop
        self.iter = 0  # steps done
        self.stop_training = False  # as in MMEngine, a hook sets it on every rank to finish the run early
        self.stage = stages[0]
        self.step = Step(0, len(self.stage.steps))
        self.updater: Updater
        self.unreadable: list[str] = []  # the unlabelled files that any rank replaced in the latest step
        self.not_finite: list[str] = []  # what made the ranks skip the latest step, if they did
        self._batches = {stage.name: StepBatches(stage.source) for stage in stages}
        self._resumed_updater: dict[str, Any] | None = None
        self._check_stages()

    @property
    def is_finished(self) -> bool:
        return self.stop_training or self.iter == self.max_iters

    def is_due(self, interval: int, done: int) -> bool:
        """Whether something that happens at this interval, and when a stage ends, follows step number ``done``."""
        return done % interval == 0 or done == self.stage.steps.stop or self.stop_training

    def validates_after(self, done: int) -> bool:
        is_last = done == self.max_iters or self.stop_training
        return is_last or (self.stage.evaluate and self.is_due(self.settings.val_interval, done))

    def updater_state(self) -> dict[str, Any]:
        return self._resumed_updater or self.updater.state_dict()

    def resume(self, done: int, updater_state: dict[str, Any] | None) -> None:
        self.iter, self._resumed_updater = done, updater_state
        self.stage = next(stage for stage in self.stages if done - 1 in stage.steps)

    def configure_model(self) -> None:
        """Tell the model of the current stage, which is all that scoring it needs."""
        self._seed_torch("stage")
        resumed, owner = self.iter > self.stage.steps.start, f"stages.{self.stage.name}.model"
        call_with_settings(self.model.begin_stage, self.stage.model_settings, owner, data=self.data, resumed=resumed)

    def begin_stage(self) -> None:
        """Begin, or go on with, the stage that holds the next step."""
        self.stage = next(stage for stage in self.stages if self.iter in stage.steps)
        self.configure_model()
        _speed_up(self.model, self.settings)
        self.stage.source.prepare(self.model)
        self.model.train()
        self.updater = self._build_updater(self.stage)
        if self.iter > self.stage.steps.start and self._resumed_updater is not None:
            self.updater.load_state_dict(self._resumed_updater)
        self._resumed_updater = None

    def describe_stage(self) -> str:
        parts, ranks = self._batches[self.stage.name].parts, get_world_size()
        return (
            f"Stage '{self.stage.name}': {len(self.stage.steps)} steps of {self.stage.source.describe()}, in "
            f"{str(self.updater.dtype).removeprefix('torch.')} on {ranks} × {self.updater.device.type}"
            + (f", accumulating {parts} micro-batches to reach it." if parts > ranks else ".")
        )

    def stage_batches(self) -> Generator[list[MicroBatch], None, None]:
        """This rank's micro-batches for each remaining step of the stage. ``step`` follows them."""
        batches, total = self._batches[self.stage.name], len(self.stage.steps)
        indices, weight = range(self.iter - self.stage.steps.start, total), get_world_size() / batches.parts
        with closing(batches.iterate(indices, self.settings.workers, self.settings.pin_memory)) as loaded:
            for index, micro_batches in zip(indices, loaded, strict=True):
                self.step = Step(index, total, weight, self.updater.backward, self.updater.autocast)
                yield micro_batches

    def train_step(self, micro_batches: list[MicroBatch], stop_asked: bool) -> tuple[dict[str, float], bool]:
        """Returns the values to log, which a skipped step has none of, and whether any rank was asked to stop."""
        try:
            return self._train_step(micro_batches, stop_asked)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Try --amp, a smaller --image-size, or more batches.micro_batches "
                f"(at most {self.stage.source.max_parts} here)."
            ) from error

    def _train_step(self, micro_batches: list[MicroBatch], stop_asked: bool) -> tuple[dict[str, float], bool]:
        self._seed_torch("step", get_rank())
        buffers = list(self.model.buffers())
        buffers_before = [torch.empty_like(buffer) for buffer in buffers]
        copy_all(buffers_before, buffers)
        unreadable = [problem for batch in micro_batches for problem in batch.get("unreadable", ())]
        own_values = self.model.accumulate_gradients(micro_batches, self.step)
        norm = self.updater.exchange_gradients()
        values = _mean_over_ranks({**own_values, "grad_norm": norm, "stop": stop_asked, "unreadable": len(unreadable)})
        self.unreadable = gather_lists(unreadable) if values.pop("unreadable") else []
        stopping, grad_norm = values.pop("stop") > 0, values.pop("grad_norm")
        lr = self.updater.peak_lr * self.stage.schedule.factor(self.step.index, self.step.total)
        is_finite = math.isfinite(values["loss"] + grad_norm)
        self.updater.update(lr, grad_norm if is_finite else math.nan)
        if not is_finite:
            copy_all(buffers, buffers_before)
            self.not_finite = [name for name, value in values.items() if not math.isfinite(value)] or ["the gradients"]
            return {}, stopping
        self.not_finite = []
        if get_world_size() > 1:
            average_over_ranks(_live_norm_statistics(self.model))
        return {"lr": lr, **values, "grad_norm": grad_norm}, stopping

    def _check_stages(self) -> None:
        """Refuse now what a later stage would refuse after hours."""
        for stage in self.stages:
            owner = f"stages.{stage.name}.model"
            check_settings(self.model.begin_stage, stage.model_settings, owner, given=("data", "resumed"))
        self.model.check_stages([stage.model_settings for stage in self.stages])
        for stage in self.stages:
            self._build_updater(stage)

    def _build_updater(self, stage: Stage) -> Updater:
        return call_with_settings(Updater, stage.optim_wrapper, "optim_wrapper", model=self.model)

    def _seed_torch(self, *keys: int | str) -> None:
        """Dropout and the like become functions of the step too, so no generator state needs saving."""
        torch.manual_seed(int(keyed_rng(self.seed, self.iter, *keys).integers(2**63)))


def _speed_up(model: nn.Module, settings: LoopSettings) -> None:
    for name, module in model.named_modules():
        if settings.channels_last and isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if settings.compile and name.endswith(("backbone", "neck")):
            module.compile(dynamic=True)


def _mean_over_ranks(values: Mapping[str, Tensor | float]) -> dict[str, float]:
    """The values reach the host in one copy, which is the only wait at the end of a step."""
    on_device = {name: value for name, value in values.items() if isinstance(value, Tensor) and not value.is_cpu}
    on_host = {name: value for name, value in values.items() if name not in on_device}
    numbers = [value.item() if isinstance(value, Tensor) else value for value in on_host.values()]
    uploaded = upload(torch.tensor(numbers, dtype=torch.float32), current_device())
    joined = torch.cat([uploaded, *(value.detach().float()[None] for value in on_device.values())])
    average_over_ranks([joined])
    means = dict(zip([*on_host, *on_device], joined.tolist(), strict=True))
    return {name: means[name] for name in values}


def _live_norm_statistics(model: nn.Module) -> list[Tensor]:
    """Each rank sees other images. Averaging these keeps one model, so that rank 0's checkpoint is everyone's."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    return [buffer for norm in norms if norm.training for buffer in norm.buffers() if buffer.is_floating_point()]
