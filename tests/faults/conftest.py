import functools
import shutil

import pytest

from tests.classification.leaves import small_recipe, write_kaggle
from tests.faults.commands import Run
from tests.helpers import quick_recipe

STEPS = 6
EVERY_STEP = {"train_cfg.checkpoint_interval": 1, "train_cfg.keep_checkpoints": STEPS, "train_cfg.log_interval": 1}


@pytest.fixture(scope="session")
def new_run(scenes, tmp_path_factory):
    """Makes a six-step run, of "detection" or of the "staged" TSC classifier. `own_data` may be spoilt."""
    leaves = write_kaggle(tmp_path_factory.mktemp("leaves"))

    def make(task, settings=None, own_data=False):
        folder, root = tmp_path_factory.mktemp(task), scenes if task == "detection" else leaves
        root = shutil.copytree(root, folder / "data") if own_data else root
        if task == "detection":
            small = {"train_cfg.max_iters": STEPS, "batches.labeled": 2, "batches.unlabeled": 2}
            recipe = quick_recipe(root, folder / "run", EVERY_STEP | small, image_size=64)
        else:
            stages = {f"stages.{name}.epochs": 1 for name in ("kcl", "tsc", "classifier")}
            recipe = small_recipe("cassava_tsc_tiny", root, folder / "run", STEPS, **EVERY_STEP, **stages)
        recipe.merge_from_dict(settings or {})
        return Run(recipe, folder / "run")

    return make


@pytest.fixture(scope="session")
def undisturbed(new_run):
    @functools.cache
    def finished(task, ranks=1):
        run = new_run(task)
        run.train(ranks=ranks)
        return run

    return finished


@pytest.fixture(params=["detection", "staged"])
def task(request):
    return request.param
