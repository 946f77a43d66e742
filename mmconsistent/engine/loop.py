"""The training loop. Its steps are optimiser steps."""

import math
import signal
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import barrier
from mmengine.runner import BaseLoop
from torch import Tensor, nn

from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.distributed import average_over_ranks, current_device, gather_lists
from mmconsistent.engine.interfaces import MicroBatch, Step
from mmconsistent.engine.loading import StepBatches
from mmconsistent.engine.registry import call_with_settings
from mmconsistent.engine.stages import Stage
from mmconsistent.engine.units import Interval
from mmconsistent.engine.updater import Updater
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.engine.runner import StepRunner

MAX_SKIPS_IN_A_ROW = 20  # a dynamic loss scale can need 16 halvings


@dataclass(frozen=True)
class LoopSettings:
    """The config's ``train_cfg``. Every interval is in steps, and the last step always logs, scores and saves."""

    max_iters: int | None = None
    val_interval: Interval = 4000
    checkpoint_interval: Interval = 1000
    log_interval: int = 50
    keep_checkpoints: int = 2
    workers: int | None = None  # each rank's processes for training batches; None picks by the hardware
    # For GPUs, where none of them has been tried.
    pin_memory: bool = False
    channels_last: bool = False
    compile: bool = False  # the backbones and necks, for any image size

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "workers" else 1
            if name in ("pin_memory", "channels_last", "compile"):
                continue
            if value is not None and (not isinstance(value, int) or value < least):
                raise UserError(f"train_cfg.{name} must be a whole number from {least} up, not {value!r}.")


class RunStopped(UserError):
    """SIGTERM or Ctrl-C ended the run, after it was saved."""


class StepLoop(BaseLoop):
    """Runs the stages in turn, from any step."""

    epoch = 0  # MMEngine's hooks read these two
    max_epochs = 1

    def __init__(self, runner: "StepRunner", stages: list[Stage], settings: LoopSettings) -> None:
        super().__init__(runner, dataloader=None)
        self.stages = stages
        self.settings = settings
        self.batches = {stage.name: StepBatches(stage.source) for stage in stages}
        self.max_iters = stages[-1].steps.stop
        self.iter = 0  # steps done
        self.stage = stages[0]
        self.step = Step(0, len(self.stage.steps))
        self.updater: Updater
        self.updater_state: Mapping[str, Any] | None = None  # from the checkpoint that is resumed
        self.unreadable: list[str] = []  # the unlabelled files that any rank replaced in the latest step
        self._skips_in_a_row = self._skips = 0
        self._stop_asked = False

    def run(self) -> None:
        with self._stopping_on_signals():
            for _ in self.steps():
                pass

    def steps(self) -> Generator[list[MicroBatch], None, None]:
        """Takes the remaining steps one at a time, and yields each one's batch once it is done."""
        _speed_up(self.runner.model, self.settings)
        for stage in self.stages:
            self.stage = stage
            if self.iter < stage.steps.stop:
                yield from self._run_stage(stage)

    def is_due(self, interval: int) -> bool:
        return self.iter % interval == 0 or self.iter == self.stage.steps.stop

    def _run_stage(self, stage: Stage) -> Iterator[list[MicroBatch]]:
        runner, batches = self.runner, self.batches[stage.name]
        first = self.iter - stage.steps.start
        self._begin_stage(stage, resumed=first > 0)
        runner.logger.info(
            f"Stage '{stage.name}': {len(stage.steps)} steps of {stage.source.describe()}, in "
            f"{str(self.updater.dtype).removeprefix('torch.')} on {runner.world_size} × {self.updater.device.type}"
            + (
                f", accumulating {batches.parts} micro-batches to reach it."
                if batches.parts > runner.world_size
                else "."
            )
        )
        indices = range(first, len(stage.steps))
        weight = runner.world_size / batches.parts
        with closing(batches.iterate(indices, self.settings.workers, self.settings.pin_memory)) as loaded:
            for index, micro_batches in zip(indices, loaded, strict=True):
                self.step = Step(index, len(stage.steps), weight, self.updater.backward, self.updater.autocast)
                self._run_step(micro_batches)
                yield micro_batches

    def _run_step(self, micro_batches: list[MicroBatch]) -> None:
        runner = self.runner
        runner.message_hub.update_info("iter", self.iter)
        runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=micro_batches)
        try:
            values, stopping = self._train_step(micro_batches)
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Try --amp, a smaller --image-size, or more batches.micro_batches "
                f"(at most {self.stage.source.max_parts} here)."
            ) from error
        runner.call_hook("after_train_iter", batch_idx=self.iter, data_batch=micro_batches, outputs=values)
        self.iter += 1
        if self.iter == self.max_iters or (self.stage.evaluate and self.is_due(self.settings.val_interval)):
            runner.val()
        if stopping or self.is_due(self.settings.checkpoint_interval):
            runner.save_progress()
        if stopping and self.iter < self.max_iters:
            barrier()  # a rank that exits early makes the launcher kill rank 0 while it saves
            raise RunStopped(f"Stopped and saved after step {self.iter}. Run the same command with --resume.")

    def tell_model_of(self, stage: Stage, resumed: bool) -> None:
        self.stage = stage
        model, owner = self.runner.model, f"stages.{stage.name}.model"
        self._seed_torch("stage")
        call_with_settings(model.begin_stage, stage.model_settings, owner, data=self.runner.data, resumed=resumed)

    def _begin_stage(self, stage: Stage, resumed: bool) -> None:
        model = self.runner.model
        self.tell_model_of(stage, resumed)
        stage.source.prepare(model)
        model.train()
        self.updater = call_with_settings(Updater, stage.optim_wrapper, "optim_wrapper", model=model)
        if resumed and self.updater_state is not None:
            self.updater.load_state_dict(self.updater_state)
        self.updater_state = None

    def _train_step(self, micro_batches: list[MicroBatch]) -> tuple[dict[str, float], bool]:
        """Returns the values to log, and whether any rank was asked to stop."""
        model = self.runner.model
        self._seed_torch("step", self.runner.rank)
        buffers = list(model.buffers())
        buffers_before = [torch.empty_like(buffer) for buffer in buffers]
        if buffers:
            torch._foreach_copy_(buffers_before, buffers)
        unreadable = [problem for batch in micro_batches for problem in batch.get("unreadable", ())]
        own_values = model.accumulate_gradients(micro_batches, self.step)
        values = _mean_over_ranks({**own_values, "stop": self._stop_asked, "unreadable": len(unreadable)})
        self.unreadable = gather_lists(unreadable) if values.pop("unreadable") else []
        stopping = values.pop("stop") > 0
        lr = self.updater.peak_lr * self.stage.schedule.factor(self.step.index, self.step.total)
        grad_norm = self.updater.update(lr, values["loss"])
        if math.isnan(grad_norm):
            for buffer, before in zip(buffers, buffers_before, strict=True):
                buffer.copy_(before)
            self._note_skipped_step(values)
            return {}, stopping
        self._skips_in_a_row = 0
        if self.runner.world_size > 1:
            average_over_ranks(_live_norm_statistics(model))
        return {"lr": lr, **values, "grad_norm": grad_norm}, stopping

    def _note_skipped_step(self, values: Mapping[str, float]) -> None:
        culprits = ", ".join(name for name, value in values.items() if not math.isfinite(value)) or "the gradients"
        self._skips_in_a_row += 1
        self._skips += 1
        tell = self.runner.warn if self._skips == 1 else self.runner.logger.warning  # the report needs it once
        tell(f"Step {self.iter + 1} is skipped ({self._skips} so far). Not finite: {culprits}.")
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"Training diverged: {MAX_SKIPS_IN_A_ROW} steps in a row were not finite ({culprits}). Lower "
                "optim_wrapper.optimizer.lr, lengthen the warm-up, or train in bfloat16 or float32."
            )

    def _seed_torch(self, *keys: int | str) -> None:
        """Dropout and the like become functions of the step too, so no generator state needs saving."""
        torch.manual_seed(int(keyed_rng(self.runner.seed, self.iter, *keys).integers(2**63)))

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def ask_to_stop(*_: object) -> None:
            self._stop_asked = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, ask_to_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _speed_up(model: nn.Module, settings: LoopSettings) -> None:
    for name, module in model.named_modules():
        if settings.channels_last and isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        if settings.compile and name.endswith(("backbone", "neck")):
            module.compile(dynamic=True)


def _mean_over_ranks(values: Mapping[str, Tensor | float]) -> dict[str, float]:
    device = current_device()
    joined = torch.stack([torch.as_tensor(value, device=device).detach().float() for value in values.values()])
    average_over_ranks([joined])
    return dict(zip(values, joined.tolist(), strict=True))


def _live_norm_statistics(model: nn.Module) -> list[Tensor]:
    """Each rank sees other images. Averaging these keeps one model, so that rank 0's checkpoint is everyone's."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    return [buffer for norm in norms if norm.training for buffer in norm.buffers() if buffer.is_floating_point()]
