"""The time forecast, on clocks that the tests move themselves."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.engine import whole_set
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.errors import UserError
from mmconsistent.workflows import rehearsal
from mmconsistent.workflows.comparison import baseline_run, labeled_only
from mmconsistent.workflows.forecast import Run, forecast, steps_within, total_seconds
from mmconsistent.workflows.rehearsal import Seconds, StageCost
from mmconsistent.workflows.watching import TimeLeft, watching
from tests.helpers import quick_recipe

LONG = {"train_cfg.max_iters": 1000, "train_cfg.val_interval": 400, "model.unlabeled.start_step": 250}
COST = StageCost(7.0, {0.0: Seconds(1.0, 1.0), 0.25: Seconds(2.0, 2.0)}, Seconds(30.0, 10.0))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    return Run(quick_recipe(scenes, tmp_path_factory.mktemp("forecast"), LONG), costs={"train": COST})


@pytest.fixture(scope="module")
def data(run):
    return training_data(run.recipe)


def test_a_rehearsal_times_each_phase_and_scores_one_batch(scenes, data, tmp_path, monkeypatch):
    clock, step, read, images = Clock(), ConsistentTeacher.accumulate_gradients, Framing.read, []

    def timed_step(model, micro_batches, *rest):
        clock.now += 1 + 2 * bool(micro_batches[0]["unsup_student"])
        return step(model, micro_batches, *rest)

    def timed_read(*arguments):
        clock.now += 1
        images.append(arguments)
        return read(*arguments)

    for module in (rehearsal, whole_set):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(ConsistentTeacher, "accumulate_gradients", timed_step)
    monkeypatch.setattr(Framing, "read", timed_read)
    monkeypatch.setattr(rehearsal, "TIMED_STEPS", 1)
    settings = LONG | {"evaluator.batch_size": 1, "evaluator.probe_images": 0}
    cost = rehearsal.rehearse(quick_recipe(scenes, tmp_path / "run", settings), data)["train"]
    assert cost.steps == {0.0: (1, 1), 0.001: (1, 1), 0.25: (3, 3)}
    assert (cost.validation, len(images)) == ((5, 5), 2)
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_is_rehearsed_from_its_checkpoint(scenes, data, detection_run, tmp_path, monkeypatch):
    monkeypatch.setattr(ConsistentTeacher, "init_weights", lambda _: pytest.fail("it would download weights"))
    recipe, (last, *_, first) = quick_recipe(scenes, tmp_path), RunFolder(detection_run).checkpoints()
    assert list(rehearsal.rehearse(recipe, data, first)) == ["train"]
    assert rehearsal.rehearse(recipe, data, last) == {}


def test_the_forecast_adds_set_up_phases_and_validations(run, data):
    assert total_seconds(forecast([run], data)) == 7 + 250 * 1 + 750 * 2 + 30 + 2 * 10
    assert total_seconds(forecast([replace(run, first_step=900)], data)) == 7 + 100 * 2 + 30


def test_stored_views_are_paid_for_once_in_a_process(run, data):
    stored = replace(run, costs={"train": StageCost(0.0, {0.0: Seconds(5.0, 1.0)}, Seconds(0.0, 0.0))})
    first, second = forecast([stored, stored], data)
    assert len(data.unlabeled.paths) == 12  # three steps' worth
    assert (first.seconds.sum(), second.seconds.sum()) == (3 * 5 + 997, 1000)


@pytest.mark.parametrize("hours", [0.5, 10])
def test_a_time_budget_is_filled_by_all_runs_together(hours, run, data):
    runs = [run, Run(labeled_only(run.recipe), costs=run.costs)]
    steps = steps_within(hours, runs, data, time.monotonic())
    fixed = 2 * 7 + 30 + 5 * 10 + 2 * 30  # set-ups, validations, and the verdict
    assert 2 * 1.75 * steps + fixed == pytest.approx(0.9 * 3600 * hours, rel=0.02)


def test_too_small_a_budget_is_refused(run, data):
    with pytest.raises(UserError, match="no time to train"):
        steps_within(0.01, [run], data, time.monotonic())


def test_the_time_left_follows_a_machine_that_has_become_slower(run, data):
    clock, legs = Clock(), forecast([run, run], data)
    left = TimeLeft(legs, clock)
    assert left.seconds() == pytest.approx(total_seconds(legs))
    clock.now = 2 * legs[0].seconds[:500].sum()
    left.move_to(0, 500)
    assert left.seconds() == pytest.approx(2 * total_seconds(legs) - clock.now, rel=0.01)


def test_the_plan_names_both_runs_and_losses_go_to_the_log_file(scenes, data, tmp_path, capsys):
    recipe = quick_recipe(scenes, tmp_path, {"evaluator.probe_images": 0})
    with watching([Run(recipe), baseline_run(recipe, data)], data) as make_runner:
        make_runner(recipe).train()
    printed = capsys.readouterr().out
    assert "1. Stage 'train': 4 steps of 4 labelled + 4 unlabelled images" in printed
    assert "2. Stage 'train' on the labels alone, to compare: 2 steps" in printed
    assert "1/2 train, step 3 of 4" in printed
    assert "grad_norm" not in printed
    assert "grad_norm" in next(tmp_path.rglob("*.log")).read_text()
