"""A recipe as a list of stages, each with its own batches, optimiser and schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmengine.config import Config

from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.interfaces import BatchSource, TaskData
from mmconsistent.engine.registry import BATCHES, build, call_with_settings
from mmconsistent.engine.schedule import LRSchedule
from mmconsistent.errors import UserError


@dataclass(frozen=True)
class StageSettings:
    """An entry of the config's ``stages``. The three dicts are merged over the config's own of the same name."""

    epochs: float | None = None  # one of these two; 0 leaves the stage out
    steps: int | None = None
    model: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments of the model's begin_stage
    batches: Mapping[str, Any] = field(default_factory=dict)
    optim_wrapper: Mapping[str, Any] = field(default_factory=dict)
    lr_schedule: Mapping[str, Any] = field(default_factory=dict)
    evaluate: bool = True


@dataclass(frozen=True)
class Stage:
    name: str
    steps: range  # in the whole run's count
    source: BatchSource
    schedule: LRSchedule
    optim_wrapper: Mapping[str, Any]
    model_settings: Mapping[str, Any]
    evaluate: bool


def plan_stages(config: Config, data: TaskData, seed: int, max_iters: int | None) -> list[Stage]:
    """Each stage lasts its epochs or steps. With ``max_iters``, the stages share that many in the same proportions."""
    if max_iters is None and not config.get("stages"):
        raise UserError("The config needs train_cfg.max_iters, or stages with epochs or steps.")
    active = _active_stages(config)
    sources, lengths = [], []
    for name, settings in active.items():
        stage_seed = int(keyed_rng(seed, name).integers(2**31))
        sources.append(build(BATCHES, merged_settings(config.batches, settings.batches), data=data, seed=stage_seed))
        lengths.append(settings.steps or max(1, round((settings.epochs or 0) * sources[-1].steps_per_epoch)))
    if max_iters is not None:
        lengths = share_steps(max_iters, lengths)

    stages, start = [], 0
    for (name, settings), source, length in zip(active.items(), sources, lengths, strict=True):
        schedule = merged_settings(config.get("lr_schedule", {}), settings.lr_schedule)
        stages.append(
            Stage(
                name=name,
                steps=range(start, start + length),
                source=source,
                schedule=call_with_settings(LRSchedule, schedule, "lr_schedule"),
                optim_wrapper=merged_settings(config.optim_wrapper, settings.optim_wrapper),
                model_settings=settings.model,
                evaluate=settings.evaluate,
            )
        )
        start += length
    return stages


def stated_steps(config: Config) -> dict[str, int]:
    """The steps of each stage that runs, if all of them give theirs; otherwise nothing."""
    active = _active_stages(config)
    stated = {name: settings.steps for name, settings in active.items() if settings.steps}
    return stated if len(stated) == len(active) else {}


def total_steps(config: Config) -> int | None:
    """The length of the run; None where it depends on the data, because stages are counted in epochs."""
    return config.train_cfg.get("max_iters") or sum(stated_steps(config).values()) or None


def _active_stages(config: Config) -> dict[str, StageSettings]:
    active = {}
    for name, given in (config.get("stages") or {"train": {"epochs": 1}}).items():
        settings = call_with_settings(StageSettings, given, f"stages.{name}")
        lengths = [length for length in (settings.epochs, settings.steps) if length is not None]
        if len(lengths) != 1 or lengths[0] < 0:
            raise UserError(
                f"stages.{name} needs either epochs or steps, from 0 up; got epochs={settings.epochs} and "
                f"steps={settings.steps}. Set the other to None."
            )
        if lengths[0] > 0:
            active[name] = settings
    if not active:
        raise UserError("Every stage has 0 epochs or steps.")
    return active


def share_steps(total: int, lengths: Sequence[int]) -> list[int]:
    """Split ``total`` in proportion to ``lengths``, with at least one step each."""
    if total < len(lengths):
        raise UserError(f"This recipe needs at least {len(lengths)} steps, one for each stage; got {total}.")
    if total == sum(lengths):
        return list(lengths)
    spare_ends = np.rint(np.cumsum(lengths) / sum(lengths) * (total - len(lengths))).astype(int)
    return (np.diff(spare_ends, prepend=0) + 1).tolist()


def merged_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``changes`` over ``base``, at every depth. A dict that names another ``type`` replaces the base's."""
    if "type" in base and changes.get("type", base["type"]) != base["type"]:
        return dict(changes)
    merged = dict(base)
    for key, value in changes.items():
        both_dicts = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merged_settings(base[key], value) if both_dicts else value
    return merged
