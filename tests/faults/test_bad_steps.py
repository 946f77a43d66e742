"""Something goes wrong inside a run, perhaps on one rank alone."""

import json
import re

import pytest
import torch

from mmconsistent.reports.run_files import read_history, read_metrics
from tests.faults.commands import command
from tests.faults.conftest import STEPS
from tests.helpers import weights_of

LONG = {"train_cfg.max_iters": 90, "train_cfg.checkpoint_interval": 90}


def test_a_nan_on_one_rank_is_skipped_by_all_and_reaches_no_state(task, new_run):
    run = new_run(task)
    assert "Step 4 is skipped" in run.train(fault={"fault": "poison", "steps": [3], "rank": 1}, ranks=2)
    before, after = weights_of(run.step(3)), weights_of(run.step(4))
    followers = re.compile("teacher|momentum|key_")  # these still move towards the unchanged model
    assert [key for key in before if not torch.equal(before[key], after[key]) and not followers.search(key)] == []
    assert all(tensor.isfinite().all() for tensor in weights_of(run.step(STEPS)).values())
    assert "Step 4 is skipped" in (run.folder / "report.html").read_text()


def test_repeated_nans_stop_the_run_with_a_diagnosis(task, new_run):
    output = new_run(task, LONG).train(fault={"fault": "poison", "steps": list(range(21))}, codes=[2])
    assert re.search(r"diverged: 20 steps in a row were not finite \(loss.*Lower optim_wrapper", output)


def test_spoilt_unlabelled_images_are_named_once_and_counted_whichever_rank_meets_them(new_run):
    run = new_run("detection", {"batches.unlabeled": 8}, own_data=True)
    output = run.train(fault={"fault": "spoil_files", "pool": "unlabeled", "count": 2, "steps": [0]}, ranks=2)
    assert re.findall(r"Skipping an unlabelled image \((\d) so far", output) == ["1", "2"]
    assert sum("warning" in record for record in read_history(run.folder)) == 2


def test_many_spoilt_unlabelled_images_stop_every_rank(new_run):
    run = new_run("detection", LONG | {"data.percent": 5, "batches.unlabeled": 4}, own_data=True)
    output = run.train(
        fault={"fault": "spoil_files", "pool": "unlabeled", "count": 21, "steps": [0]}, ranks=2, codes=[2, 2]
    )
    assert "could not be read" in output


@pytest.mark.parametrize(
    ("task", "pool"), [("detection", "labeled"), ("detection", "val"), ("staged", "train_set"), ("staged", "val_set")]
)
def test_a_spoilt_labelled_or_validation_image_stops_the_run_by_name(task, pool, new_run):
    run = new_run(task, own_data=True)
    output = run.train(fault={"fault": "spoil_files", "pool": pool, "count": 1, "steps": [0]}, ranks=2, codes=[2, 2])
    assert re.search(r"\.png: the image is missing", output)


def test_a_rank_without_boxes_or_pseudo_boxes_trains_on(new_run):
    run = new_run("detection")
    run.train(fault={"fault": "no_boxes", "steps": list(range(STEPS)), "rank": 1}, ranks=2)
    last = [record["train"] for record in read_history(run.folder) if "train" in record][-1]
    assert min(last["sup_loss_bbox"], last["unsup_loss_bbox"], last["pseudo_boxes_per_image"]) > 0


@pytest.mark.parametrize(("first", "warning"), [(-30.0, "almost no pseudo boxes"), (0.0, "of one class")])
def test_a_failing_teacher_is_warned_of_in_the_log_and_the_report(first, warning, new_run):
    run = new_run("detection", LONG | {"train_cfg.max_iters": 22, "train_cfg.log_interval": 11, "batches.labeled": 1})
    output = run.train(fault={"fault": "bias_teacher", "biases": [first] + [-30.0] * 9, "steps": list(range(22))})
    for text in (output, (run.folder / "report.html").read_text()):
        assert re.search(f"{warning}.*model.unlabeled.start_step", text)


def test_more_ranks_than_validation_batches_score_as_one_process(task, undisturbed):
    run = undisturbed(task)
    output = command("test", run.config(), run.step(STEPS), ranks=6 if task == "detection" else 2)  # of 5 and 7 images
    results, _ = json.JSONDecoder().raw_decode(output[output.index("{\n") :])
    assert results["per_class"] == read_metrics(run.folder)["per_class"]


def test_no_predictions_score_zero(new_run):
    run = new_run("detection", {"model.detector.test_cfg.score_thr": 1.0})
    run.train(ranks=2)
    assert (read_metrics(run.folder)["mAP"], read_metrics(run.folder)["AP50"]) == (0, 0)
