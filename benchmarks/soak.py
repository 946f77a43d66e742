"""Trains a very small detector for 5,000 steps, and prints its memory and open files as it goes. Linux only.

The run has a worker process, and validates and saves every 250 steps. It fails if either figure keeps growing.
"""

import os
import sys
import tempfile
from pathlib import Path

from mmengine.hooks import Hook

from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
from mmconsistent.workflows.scenes import write_scenes

STEPS, INTERVAL = 5000, 250
ALLOWED_GROWTH = 1.03  # of the later half's peak over the earlier half's


class Gauges(Hook):
    def __init__(self) -> None:
        self.readings: list[tuple[float, int]] = []

    def after_val_epoch(self, runner: StepRunner, **_: object) -> None:
        children = [
            word for task in Path("/proc/self/task").iterdir() for word in (task / "children").read_text().split()
        ]
        processes = [Path("/proc", pid) for pid in ("self", *children)]
        pages = sum(int((process / "statm").read_text().split()[1]) for process in processes)
        files = sum(len(list((process / "fd").iterdir())) for process in processes)
        self.readings.append((pages * os.sysconf("SC_PAGE_SIZE") / 1e6, files))
        print("step {}: {:.0f} MB, {} open files".format(runner.iter, *self.readings[-1]), flush=True)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "scenes"), train=200, val=4)
        settings = {
            "data.percent": 20,
            "batches": {"labeled": 1, "unlabeled": 1},
            "evaluator.probe_images": 4,
            "train_cfg": {"val_interval": INTERVAL, "checkpoint_interval": INTERVAL, "workers": 1},
        }
        places = {"data_root": Path(folder, "scenes"), "work_dir": Path(folder, "run")}
        recipe = load_recipe("demo", **places, max_iters=STEPS, image_size=64, cfg_options=settings)
        recipe.model.unlabeled.update(start_step=300, teacher_start_step=300)
        runner, gauges = StepRunner(recipe, log_level="ERROR"), Gauges()
        runner.register_hook(gauges)
        runner.train()
    half = len(gauges.readings) // 2
    growth = [max(column[half:]) / max(column[:half]) for column in zip(*gauges.readings, strict=True)]
    print("Later peak over earlier peak: memory {:.3f}, open files {:.3f}".format(*growth))
    return int(max(growth) > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
