import pytest
import torch

from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.loop import StepLoop
from mmconsistent.engine.runner import StepRunner
from mmconsistent.reports.run_files import read_history
from mmconsistent.workflows import comparison
from tests.helpers import quick_recipe

LABELS_FIRST = {
    "train_cfg.max_iters": None,
    "model.unlabeled.start_step": 0,
    "stages": {"first": {"steps": 2, "model": {"unlabeled": {"weight": 0.0}}}, "second": {"steps": 2}},
}


@pytest.fixture
def steps_taken(monkeypatch):
    """Also replaces scoring, by a score that is best after the first step, and the report."""
    taken, train_step = [], StepLoop.train_step

    def counted(loop, *args):
        taken.append(loop.iter)
        return train_step(loop, *args)

    monkeypatch.setattr(StepLoop, "train_step", counted)
    monkeypatch.setattr(StepRunner, "evaluate", lambda runner: Evaluation({"mAP": 1 / runner.iter}))
    monkeypatch.setattr(StepRunner, "_write_results", lambda _: None)
    monkeypatch.setattr(comparison, "deliver", lambda *_: None)
    return taken


def assert_same_run(folder, other):
    for name in ("step_4.pth", "best.pth"):
        one, two = (load_checkpoint(run / name) for run in (folder, other))
        detectors = ({k: v for k, v in own.weights.items() if not k.startswith("pseudo_filter")} for own in (one, two))
        torch.testing.assert_close(*detectors, rtol=0, atol=0)
        assert (one.meta.config, one.meta.best) == (two.meta.config, two.meta.best)
    histories = [
        [
            (line["step"], line.get("val") or line["train"]["loss"])
            for line in read_history(run)
            if "warning" not in line
        ]
        for run in (folder, other)
    ]
    assert histories[0] == histories[1]


@pytest.mark.parametrize("settings", [{}, LABELS_FIRST], ids=["within a stage", "a whole stage"])
def test_the_baseline_skips_the_shared_steps_and_ends_as_if_it_had_taken_them(settings, scenes, tmp_path, steps_taken):
    settings = settings | {"train_cfg.val_interval": 1}
    comparison.train_and_compare(quick_recipe(scenes, tmp_path / "both", settings, image_size=32), StepRunner)
    assert steps_taken == [0, 1, 2, 3, 2, 3]
    StepRunner(comparison.labeled_only(quick_recipe(scenes, tmp_path / "alone", settings, image_size=32))).train()
    assert_same_run(tmp_path / "both/labeled_only", tmp_path / "alone/labeled_only")


def test_a_head_start_from_steps_that_are_taken_again_is_dropped(scenes, tmp_path, steps_taken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StepRunner, "save_progress", lambda _: 1 / 0)  # killed before its first checkpoint
        with pytest.raises(ZeroDivisionError):
            comparison.train_and_compare(quick_recipe(scenes, tmp_path, image_size=32), StepRunner)
    assert (tmp_path / "labeled_only/step_2.pth").exists()
    steps_taken.clear()
    comparison.train_and_compare(
        quick_recipe(scenes, tmp_path, {"model.unlabeled.start_step": 0}, image_size=32), StepRunner
    )
    assert steps_taken == [0, 1, 2, 3] * 2


def test_with_a_users_hook_the_baseline_takes_every_step(scenes, tmp_path, steps_taken):
    hooks = {"custom_hooks": [{"type": "EmptyCacheHook"}]}
    comparison.train_and_compare(quick_recipe(scenes, tmp_path, hooks, image_size=32), StepRunner)
    assert steps_taken == [0, 1, 2, 3] * 2
