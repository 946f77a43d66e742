"""From a user's folders to a trained model: check the data, write a config, train it."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmconsistent.data.formats import Paths
from mmconsistent.data.formats.source import Task
from mmconsistent.data.images import StrPath
from mmconsistent.data.once import doing_once
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import join_job
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.scaling import scale_schedule
from mmconsistent.engine.tasks import task_of
from mmconsistent.errors import UserError
from mmconsistent.recipes import apply_cfg_options, load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.forecast import Run, measured, steps_within
from mmconsistent.workflows.planning import PLANS, continued, default_size, plan
from mmconsistent.workflows.watching import watching


@doing_once()
def fit(
    task: Task,
    labeled: Paths,
    *,
    work_dir: StrPath,
    unlabeled: Paths | None = None,
    val: Paths | None = None,
    images: StrPath | None = None,
    missing_labels: str = "auto",
    size: str | None = None,
    config: StrPath | None = None,
    hours: float | None = None,
    compare: bool = True,
    data_root: StrPath | None = None,
    resume: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    **train_options: Any,
) -> dict[str, Any]:
    """Train a "detection" or "classification" model, and return what its metrics.json holds.

    The arguments are the options of ``mmconsistent fit``; ``train_options`` are those of ``load_recipe``.
    ``labeled``, ``unlabeled`` and ``val`` each take a path or a list of paths.
    """
    started, size, work_dir = time.monotonic(), size or default_size(), Path(work_dir).absolute()
    if (task, size) not in PLANS:
        raise UserError(
            f"The task is 'detection' or 'classification', and the size 'tiny' or 'base'; got {task}, {size}."
        )
    if hours is not None and (not hours > 0 or train_options.get("max_iters")):
        raise UserError("--hours must be above 0, and takes the place of --max-iters.")
    data = FitData.below(data_root, task, labeled, images, val, unlabeled, missing_labels)
    for folder in data.paths:
        if work_dir.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--work-dir is inside {folder}, where its pictures would be taken for data. Move it out.")
    join_job(train_options.get("launcher", "none"))
    RunFolder(work_dir).check_free(resume)

    saved = RunFolder(work_dir).latest_checkpoint(warn=lambda _: None) if resume else None  # the runner warns
    if saved is not None:  # its files were checked when it started, and it takes no others
        planned = continued(saved.meta.config, data)
    else:
        data.check(work_dir)
        planned = plan(size, data, {**train_options, "hours": hours}, config)
    recipe = load_recipe(planned, work_dir=work_dir, resume=resume, cfg_options=cfg_options, **train_options)

    check_top_level(recipe)
    splits, compared = training_data(recipe, saved), compare and recipe.batches.get("unlabeled", 0) > 0
    fits_hours = hours is not None and saved is None
    runs = measured(_runs(recipe, splits, compared), splits, always_timed=fits_hours)
    if hours is not None and fits_hours:
        kept = _nearly_free_steps(recipe)
        scale_schedule(recipe, steps_within(hours, runs, splits, started))
        apply_cfg_options(recipe, {**kept, **(cfg_options or {})})
        runs = [replace(new, costs=old.costs) for new, old in zip(_runs(recipe, splits, compared), runs, strict=True)]
    with watching(runs, splits) as make_runner:
        if compared:
            runner = _comparison(recipe).train_and_compare(recipe, make_runner)
        else:
            (runner := make_runner(recipe)).train()
        if recipe.model.get("other_detectors") or "fast" in recipe.model:
            from mmconsistent.workflows.fast_model import deliver_fast_model

            deliver_fast_model(runner)
    return read_metrics(work_dir)


def _nearly_free_steps(recipe: Config) -> dict[str, int]:
    """A classifier's head learns stored features in seconds, so fewer steps would only cost best.pth its accuracy."""
    head = recipe.get("stages", {}).get("head", {}) if "fast" in recipe.model else {}
    return {"stages.head.steps": head["steps"]} if "steps" in head else {}


def _runs(recipe: Config, splits: TaskData, compared: bool) -> list[Run]:
    return [Run(recipe), _comparison(recipe).baseline_run(recipe, splits)] if compared else [Run(recipe)]


def _comparison(recipe: Config) -> Any:
    """The module that compares this kind of model. It is slow to import."""
    if task_of(recipe.model).finds_boxes:
        from mmconsistent.workflows import comparison

        return comparison
    from mmconsistent.workflows import comparison_classification

    return comparison_classification
