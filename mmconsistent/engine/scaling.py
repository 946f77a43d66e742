"""Fitting a config to another number of steps or another image size."""

from typing import Any

from mmengine.config import Config

from mmconsistent.engine.config import nested_dicts
from mmconsistent.errors import UserError

SIZE_KEYS = ("image_size", "long_side", "short_side")
MIN_INTERVAL = 100  # a short trial run should not score and save at every step


def scale_schedule(recipe: Config, max_iters: int) -> None:
    """Scale every setting named ``*_step`` or ``*_steps``, the intervals, and the teacher's memory."""
    if max_iters < 1:
        raise UserError(f"--max-iters must be at least 1, not {max_iters}.")
    full_length, recipe.train_cfg.max_iters = recipe.train_cfg.get("max_iters"), max_iters
    if full_length is None:  # stages counted in epochs, which share the steps when the data is known
        return
    factor = max_iters / full_length
    for part in nested_dicts(dict(recipe)):
        for key, value in part.items():
            if key.endswith(("_step", "_steps")):
                part[key] = _scaled(value, factor, least=0)
            elif key in ("val_interval", "checkpoint_interval"):
                part[key] = _scaled(value, factor, least=min(value, MIN_INTERVAL))
            elif key == "decay" and part.get("type") == "EMATeacherHook":
                part[key] = round(max(0.0, 1 - (1 - value) / factor), 8)


def scale_sizes(recipe: Config, image_size: int) -> None:
    """Scale every size, so that ``data.image_size`` (the long side at test time) becomes ``image_size``."""
    least = 32 if recipe.data.type == "DetectionData" else 16
    if image_size < least:
        raise UserError(f"--image-size must be at least {least}, not {image_size}.")
    factor = image_size / recipe.data.image_size
    for part in nested_dicts(dict(recipe)):
        for key in SIZE_KEYS:
            if key in part:
                part[key] = _scaled(part[key], factor, least=1)


def _scaled(value: Any, factor: float, least: int) -> Any:
    if isinstance(value, list | tuple):
        return [_scaled(item, factor, least) for item in value]
    return value if value is None else max(least, round(value * factor))
