"""What only a GPU can show. `benchmarks/gpu_check.sh` runs these."""

import math
import warnings

import pytest
import torch

from mmconsistent.detection import asa_assign, gmm_thresholds
from mmconsistent.engine.interfaces import Step
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.detection.test_asa import random_inputs
from tests.detection.test_teacher_student import model_and_batches
from tests.helpers import finish, quick_arguments, quick_runner, start

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("sync_free", [False, True])
def test_the_maths_agrees_with_the_cpus(sync_free):
    def results(priors, logits, boxes, gt_boxes, labels):
        assigned = asa_assign(priors, logits[None], boxes[None], [gt_boxes], [labels], sync_free=sync_free)
        return *assigned, gmm_thresholds(logits.T.sigmoid())

    inputs = random_inputs(0, 6)
    torch.testing.assert_close(results(*(tensor.cuda() for tensor in inputs)), results(*inputs), check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"optim_wrapper.dtype": "float16", "optim_wrapper.loss_scale": 512},
        {"optim_wrapper.dtype": "bfloat16"},
        {"train_cfg.channels_last": True, "optim_wrapper.optimizer.fused": True},
        {"train_cfg.pin_memory": False, "model.detector.train_cfg.assigner.sync_free": False},
        {"train_cfg.compile": True},
    ],
    ids=str,
)
def test_each_option_gives_nearly_float32s_first_loss(settings, scenes, detection_run, tmp_path):
    quick_runner(scenes, tmp_path, settings, amp=True).train()
    (first, *_, last), (exact, *_) = (
        [r["train"] for r in read_history(run) if "train" in r] for run in (tmp_path, detection_run)
    )
    assert first["loss"] == pytest.approx(exact["loss"], rel=0.1)
    assert 0 < last["unsup_loss_cls"] < math.inf


def test_cuda_itself_sees_the_waits_that_the_pretend_device_does(scenes, tmp_path):
    """One for the teacher's boxes and one for the score queues. The step's third comes after the gradients."""
    model, source = model_and_batches(scenes, tmp_path, {"model.ignore_above": None})
    batch = source.load(2, 0, 1)
    model.accumulate_gradients([batch], Step(2, 4))  # the libraries set themselves up
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model.accumulate_gradients([batch], Step(2, 4))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{one.filename}:{one.lineno}" for one in seen if "called a synchronizing" in str(one.message)]
    assert len(waits) == 2, waits


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_train_over_nccl(scenes, tmp_path):
    finish(start("tools/dist_train.sh", "demo", 2, *quick_arguments(scenes, tmp_path)))
    assert read_metrics(tmp_path)["hardware"].startswith("2 × ")
