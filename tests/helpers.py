import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
from mmconsistent.workflows.fit_data import FitData

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
# The demo's network on half of the `scenes` fixture's labels, with every phase within four steps.
QUICK = {
    "data.percent": 50,
    "data.drop_val_copies": False,
    "model.unlabeled.start_step": 2,
    "model.unlabeled.teacher_start_step": 1,
    "model.detector.test_cfg.score_thr": 0.001,
    "model.detector.test_cfg.max_per_img": 20,
    "lr_schedule.warmup_steps": 0,
    "train_cfg.max_iters": 4,
    "train_cfg.log_interval": 1,
}


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.is_dir():
        pytest.skip(f"needs the {name} data set in ../shared/data")
    return path


def labeled_noise(folder, labeled):
    """That many labelled images and one to validate, each with one box."""
    rng = np.random.default_rng(0)
    for name, count in (("train", labeled), ("val", 1)):
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (32, 32), np.uint8)).save(folder / f"{name}{index}.png")
        rows = [f"{name}{index}.png,a,0,0,20,20" for index in range(count)]
        (folder / f"{name}.csv").write_text("\n".join(["image,label,xmin,ymin,xmax,ymax", *rows]))
    return FitData("detection", [folder / "train.csv"], val=[folder / "val.csv"])


def quick_recipe(scenes, work_dir, settings=None, **options):
    return load_recipe("demo", data_root=scenes, work_dir=work_dir, cfg_options=QUICK | (settings or {}), **options)


SHRUNK = {  # timm's arguments, by the start of a backbone's name
    "vit": {"depth": 3, "embed_dim": 12, "num_heads": 2},
    "mobilenetv3": {"depth_multiplier": 0.1},
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)},
    "resnet50": {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)},
}


def small_and_offline(recipe):
    """Gives a recipe's backbones random weights, and few, narrow blocks."""
    for part in nested_dicts([recipe.model, recipe.data]):
        if part.get("type") == "TimmBackbone":
            part.weights = None
            for family, arguments in SHRUNK.items():
                if part.name.startswith(family):
                    part.timm_args = dict(arguments)
    return recipe


def offline_recipe(config, **options):
    """Stands in for the ``load_recipe`` of ``fit``."""
    return load_recipe(small_and_offline(config), **options)


def quick_runner(scenes, work_dir, settings=None, **options):
    return StepRunner(quick_recipe(scenes, work_dir, settings, **options))


def quick_arguments(scenes, work_dir, settings=None):
    """The same recipe, as the options that follow `train demo`."""
    pairs = [f"{key}={value!r}" for key, value in (QUICK | (settings or {})).items()]
    return ["--data-root", scenes, "--work-dir", work_dir, "--cfg-options", *pairs]


def start(*command, **environment):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def launch(ranks, *command):
    return start(sys.executable, "-m", "mmconsistent.cli.launch", "--nproc-per-node", ranks, *command)


def finish(process, expected_code=0):
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.terminate()
    assert process.returncode == expected_code, output
    return output


def weights_of(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=tolerance)
