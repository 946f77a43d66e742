"""From a user's folders to a trained model: check the data, write a config, train it."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from mmconsistent.data.checks import check_path, write_contact_sheet
from mmconsistent.data.images import StrPath
from mmconsistent.engine.distributed import join_job
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.scaling import scale_schedule
from mmconsistent.errors import UserError
from mmconsistent.recipes import apply_cfg_options, load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.workflows.planning import (
    PLANS,
    adopt_network,
    continued,
    default_size,
    plan_classification,
    plan_detection,
)
from mmconsistent.workflows.time_budget import steps_within


def fit(
    task: str,
    labeled: StrPath,
    *,
    work_dir: StrPath,
    unlabeled: StrPath | None = None,
    val: StrPath | None = None,
    images: StrPath | None = None,
    size: str | None = None,
    hours: float | None = None,
    compare: bool = True,
    data_root: StrPath | None = None,
    resume: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    **train_options: Any,
) -> dict[str, Any]:
    """Train a "detection" or "classification" model, and return what its metrics.json holds.

    The arguments are the options of ``mmconsistent fit``; ``train_options`` are those of ``load_recipe``.
    """
    started, size, work_dir = time.monotonic(), size or default_size(), Path(work_dir).absolute()
    if (task, size) not in PLANS:
        raise UserError(
            f"The task is 'detection' or 'classification', and the size 'tiny' or 'base'; got {task}, {size}."
        )
    if task == "classification" and unlabeled is not None:
        raise UserError(
            "Classification uses no unlabelled images. Pre-train on them with folder_uniclr, then --backbone."
        )
    if hours is not None and (not hours > 0 or train_options.get("max_iters")):
        raise UserError("--hours must be above 0, and takes the place of --max-iters.")
    root = Path(data_root or "").absolute()
    labels = root / labeled
    image_folder, val_labels, unlabeled_folder = (root / path if path else None for path in (images, val, unlabeled))
    for folder in (labels, image_folder, val_labels, unlabeled_folder):
        if folder is not None and work_dir.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--work-dir is inside {folder}, where its pictures would be taken for data. Move it out.")
    join_job(train_options.get("launcher", "none"))
    RunFolder(work_dir).check_free(resume)

    _check(task, labels, image_folder, val_labels, unlabeled_folder, work_dir)
    if task == "detection":
        planned = plan_detection(size, labels, image_folder, val_labels, unlabeled_folder)
    else:
        planned = plan_classification(size, labels, image_folder, val_labels)
    saved = RunFolder(work_dir).latest_checkpoint(warn=lambda _: None) if resume else None  # the runner warns
    if saved is not None:
        planned = continued(planned, saved.meta.config)
    elif train_options.get("init"):
        adopt_network(planned, Path(train_options["init"]))
    recipe = load_recipe(planned, work_dir=work_dir, resume=resume, cfg_options=cfg_options, **train_options)

    runs = [recipe]
    if compare and task == "detection" and recipe.batches.unlabeled > 0:
        from mmconsistent.workflows import comparison

        runs.append(comparison.labeled_only(recipe))
    if hours is not None and saved is None:
        scale_schedule(recipe, steps_within(hours, runs, started))
        apply_cfg_options(recipe, cfg_options or {})
    if len(runs) > 1:
        comparison.train_and_compare(recipe)
    else:
        StepRunner(recipe).train()
    return read_metrics(work_dir)


def _check(
    task: str, labels: Path, images: Path | None, val: Path | None, unlabeled: Path | None, work_dir: Path
) -> None:
    result = check_path(labels, images, val, unlabeled)
    if result.is_detection != (task == "detection"):
        raise UserError(
            f"{labels} holds no {task} labels. Use `fit {'detection' if result.is_detection else 'classification'}`."
        )
    print(result.summary(), flush=True)
    sheet = work_dir / "contact-sheet.jpg"
    if is_main_process() and write_contact_sheet(result, sheet):
        print(f"Contact sheet: {sheet}", flush=True)
    if result.errors:
        raise UserError("The data has errors, listed above, so nothing was trained.")
