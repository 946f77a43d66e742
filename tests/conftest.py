import gc
import os
import tempfile

import pytest
from hypothesis import settings

gc.set_threshold(50_000)  # at Python's 700, the collector goes through torch's objects again and again
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs a process on each core
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # some tests import ONNX Runtime themselves
CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = CACHE.name  # thumbnails of the tests' images

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A COCO data set of 24 training and 5 validation scenes, with ten classes."""
    from mmconsistent.workflows.scenes import write_scenes

    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, train=24, val=5)
    return root


@pytest.fixture(scope="session")
def detection_run(scenes, tmp_path_factory):
    """The folder of a finished four-step run."""
    from tests.helpers import quick_runner

    folder = tmp_path_factory.mktemp("run")
    quick_runner(scenes, folder, {"train_cfg.checkpoint_interval": 1, "train_cfg.keep_checkpoints": 4}).train()
    return folder
