"""The demo: draw scenes, train on them with and without the unlabelled ones, and compare."""

from pathlib import Path
from typing import Any

from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.workflows.comparison import baseline_run, train_and_compare
from mmconsistent.workflows.forecast import Run, measured
from mmconsistent.workflows.scenes import write_scenes
from mmconsistent.workflows.watching import watching

TRAIN_SCENES, VAL_SCENES = 1500, 200


def run_demo(work_dir: Path, resume: bool = False, max_iters: int | None = None) -> dict[str, Any]:
    RunFolder(work_dir).check_free(resume)
    data_root = work_dir.absolute() / "demo_scenes"
    write_scenes(data_root, TRAIN_SCENES, VAL_SCENES)
    recipe = load_recipe("demo", work_dir=work_dir, resume=resume, data_root=data_root, max_iters=max_iters)
    data = training_data(recipe, RunFolder(work_dir).latest_checkpoint(lambda _: None) if resume else None)
    with watching(measured([Run(recipe), baseline_run(recipe, data)], data), data) as make_runner:
        train_and_compare(recipe, make_runner)
    return read_metrics(work_dir)
