"""Fitting a config to another number of steps or another image size, by the units that its parts declare."""

from collections.abc import Iterator
from typing import Any

from mmengine.config import Config

from mmconsistent.engine.declared import Declared, declared_settings, settings_of
from mmconsistent.engine.loop import LoopSettings
from mmconsistent.engine.registry import MODELS, find_registered
from mmconsistent.engine.schedule import LRSchedule
from mmconsistent.engine.stages import share_steps, stated_steps, total_steps
from mmconsistent.engine.tasks import task_of
from mmconsistent.engine.units import Unit
from mmconsistent.engine.updater import Updater
from mmconsistent.errors import UserError

MIN_INTERVAL = 100  # a short trial run should not score and save at every step
_UNTYPED_SECTIONS = {"train_cfg": LoopSettings, "lr_schedule": LRSchedule, "optim_wrapper": Updater}


def scale_schedule(recipe: Config, max_iters: int) -> None:
    """Scale the stages, every setting in steps, the intervals, and the memory of moving averages."""
    if max_iters < 1:
        raise UserError(f"--max-iters must be at least 1, not {max_iters}.")
    full_length, stated = total_steps(recipe), stated_steps(recipe)
    if not stated or recipe.train_cfg.get("max_iters") is not None:
        recipe.train_cfg.max_iters = max_iters
    if full_length is None:  # stages counted in epochs, which share the steps when the data is known
        return
    if stated:
        for name, steps in zip(stated, share_steps(max_iters, list(stated.values())), strict=True):
            recipe.stages[name].steps = steps
    factor = max_iters / full_length
    for setting in _given_settings(recipe):
        if setting.unit is Unit.STEPS:
            setting.set(_scaled(setting.value, factor, least=0))
        elif setting.unit is Unit.INTERVAL:
            setting.set(_scaled(setting.value, factor, least=min(setting.value, MIN_INTERVAL)))
        elif setting.unit is Unit.DECAY:
            setting.set(round(max(0.0, 1 - (1 - setting.value) / factor), 8))


def scale_sizes(recipe: Config, image_size: int) -> None:
    """Scale every size, so that ``data.image_size`` (the long side at test time) becomes ``image_size``."""
    least = task_of(recipe.model).least_image_size
    if image_size < least:
        raise UserError(f"--image-size must be at least {least}, not {image_size}.")
    factor = image_size / recipe.data.image_size
    for setting in _given_settings(recipe):
        if setting.unit is Unit.PIXELS:
            setting.set(_scaled(setting.value, factor, least=1))
    recipe.data.image_size = image_size  # every TaskData has this one, declared or not


def _given_settings(recipe: Config) -> list[Declared]:
    """Each once, also where a config uses one dict in two places."""
    given = (setting for setting in _declared_in(recipe) if setting.is_given and setting.value is not None)
    return list({(id(setting.holder), setting.path[-1]): setting for setting in given}.values())


def _declared_in(recipe: Config) -> Iterator[Declared]:
    annotations = {name: settings_of(part) for name, part in _UNTYPED_SECTIONS.items()}
    for name, section in recipe.items():
        if name != "stages" and not name.startswith("_"):
            yield from declared_settings(section, annotations.get(name))
    begin_stage = settings_of(find_registered(MODELS, recipe.model.get("type")).begin_stage)
    for stage in (recipe.get("stages") or {}).values():
        for name, changes in stage.items():
            if name == "model":
                yield from declared_settings(changes, begin_stage)
            else:
                yield from declared_settings(changes, annotations.get(name), base=recipe.get(name))


def _scaled(value: Any, factor: float, least: int) -> Any:
    if isinstance(value, list | tuple):
        return [_scaled(item, factor, least) for item in value]
    return value if value is None else max(least, round(value * factor))
