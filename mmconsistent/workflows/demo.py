"""The demo: draw scenes, train on them with and without the unlabelled ones, and compare."""

from pathlib import Path
from typing import Any

from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.workflows.comparison import train_and_compare
from mmconsistent.workflows.scenes import write_scenes

TRAIN_SCENES, VAL_SCENES = 1500, 200


def run_demo(work_dir: Path, resume: bool = False, max_iters: int | None = None) -> dict[str, Any]:
    RunFolder(work_dir).check_free(resume)
    data_root = work_dir.absolute() / "demo_scenes"
    write_scenes(data_root, TRAIN_SCENES, VAL_SCENES)
    train_and_compare(load_recipe("demo", work_dir=work_dir, resume=resume, data_root=data_root, max_iters=max_iters))
    return read_metrics(work_dir)
