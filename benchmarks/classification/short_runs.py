"""Short runs of the tiny recipes in one process, without their reports."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmconsistent.classification.inference import map_images
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.distributed import cpu_has_bfloat16
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
from mmconsistent.scoring.class_metrics import overall_scores

IMAGE_SIZE = 96


class Scores(NamedTuple):
    val: float  # macro-F1 in percent, after the last step
    test: float


def short_run(config: str, data: Path, options: Mapping[str, Any], seed: int = 0) -> Scores:
    """``data`` has the splits train, val and test. ``options`` are as in --cfg-options."""
    shared = {
        "data.root": str(data.parent),
        "data.train": data.name,
        "data.drop_val_copies": False,  # the search would be repeated in every run
        "model.restore_prior": False,  # macro-F1 counts all classes the same
        "optim_wrapper.dtype": "bfloat16" if cpu_has_bfloat16() else None,
        "vis_backends": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(
            config, work_dir=folder, image_size=IMAGE_SIZE, seed=seed, cfg_options=shared | {**options}
        )
        runner = StepRunner(recipe, log_level="ERROR")
        runner.load_or_resume()
        runner.call_hook("before_train")
        for _ in runner.steps():
            pass
        runner.folder.release()
    model, test = runner.model.eval(), read_classification(data, split="test").with_classes(runner.data.classes)
    (logits,) = map_images(lambda images: [model(images)], test.read, len(test), IMAGE_SIZE)
    on_test = overall_scores(test.labels, logits.argmax(axis=1))
    return Scores(100 * runner.evaluation.scores["macro_f1"], 100 * on_test["macro_f1"])
