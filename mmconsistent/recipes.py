"""A config with the command line's options applied to it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from mmconsistent.backbones import backbone_settings
from mmconsistent.backbones.seen_labels import refuse_seen_labels
from mmconsistent.data.data_root import move_root
from mmconsistent.engine.config import read_config
from mmconsistent.engine.scaling import scale_schedule, scale_sizes
from mmconsistent.engine.tasks import task_of
from mmconsistent.errors import UserError


def load_recipe(
    config: str | Path | Config,
    *,
    work_dir: str | Path | None = None,
    resume: bool = False,
    data_root: str | Path | None = None,
    max_iters: int | None = None,
    image_size: int | None = None,
    seed: int | None = None,
    detector: str | Path | None = None,
    backbone: str | Path | None = None,
    init: str | Path | None = None,
    amp: bool = False,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
) -> Config:
    """The options are those of ``mmconsistent train``. ``cfg_options`` come last, so they are never scaled."""
    recipe = config if isinstance(config, Config) else read_config(config)
    if "data" not in recipe or "train_cfg" not in recipe:
        raise UserError(f"{recipe.filename} is not an mmconsistent config. Start from one in configs/.")
    if max_iters is not None:
        scale_schedule(recipe, max_iters)
    if image_size is not None:
        scale_sizes(recipe, image_size)
    if detector is not None:
        task_of(recipe.model).set_detector(recipe, str(detector))
    if backbone is not None:
        task_of(recipe.model).set_backbone(recipe, given := backbone_settings(str(backbone)))
    if amp:
        recipe.optim_wrapper.type = "AmpOptimWrapper"
    if data_root is not None:
        move_root(recipe.data, data_root, replaced=cfg_options or ())
    options = {"work_dir": work_dir, "load_from": init}
    recipe.merge_from_dict({key: str(value) for key, value in options.items() if value is not None})
    recipe.merge_from_dict(
        {"resume": resume and "latest", "launcher": launcher} | ({} if seed is None else {"seed": seed})
    )
    apply_cfg_options(recipe, cfg_options or {})
    if "work_dir" not in recipe:
        recipe.work_dir = str(Path("work_dirs", Path(recipe.filename or "run").stem))
    if backbone is not None:
        refuse_seen_labels(Path(given["weights"]), recipe)
    return recipe


def apply_cfg_options(recipe: Config, cfg_options: Mapping[str, Any]) -> None:
    try:
        recipe.merge_from_dict(dict(cfg_options))
    except (TypeError, KeyError) as error:
        raise UserError(f"--cfg-options does not fit the config: {error}") from error
    import_modules_from_strings(**recipe.get("custom_imports") or {"imports": None})  # the options may have named more
