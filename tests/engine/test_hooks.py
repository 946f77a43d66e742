import importlib
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import EMAHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmconsistent.engine import hooks
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.stock_hooks import ADAPTERS
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.engine.toy import RESUME, TWO_STAGES, ToyModel, toy_runner, train_until
from tests.helpers import assert_same_weights, quick_runner, weights_of

pytestmark = pytest.mark.usefixtures("no_report")
EMA = {"type": "EMAHook", "momentum": 0.25}


@HOOKS.register_module()
class Listener(Hook):
    def __init__(self):
        self.calls = []
        for stage in Hook.stages:
            setattr(self, stage, lambda runner, stage=stage, **_: self.calls.append(stage))


@HOOKS.register_module()
class OwnEMAHook(EMAHook):
    def after_val_iter(self, runner, **_):
        pass


def hook_of(runner, name):
    return next(hook for hook in runner.hooks if name in type(hook).__name__)


def test_every_stock_hook_works_or_is_refused_with_its_reason(tmp_path):
    importlib.import_module("mmdet.engine.hooks")
    registered = {**HOOKS.module_dict, **HOOKS.children["mmdet"].module_dict}
    stock = {name for name, kind in registered.items() if hooks._is_stock(kind) and ".testing" not in kind.__module__}
    assert stock == {*hooks.WORK_UNCHANGED, *hooks.REFUSED, *(kind.__name__ for kind in ADAPTERS)}
    for name, reason in hooks.REFUSED.items():
        with pytest.raises(UserError) as refusal:
            toy_runner(tmp_path / "run", type=name)
        assert str(refusal.value) == f"{name} cannot run here: {reason}"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ({"type": "EMAHook", "begin_epoch": 2}, "use begin_iter"),
        ({"type": "EMAHook", "begin_iter": 7}, "has 6 steps"),
        ({"type": "EMAHook", "momentun": 0.1}, "Did you mean 'momentum'"),
        ({"type": "EMAHook", "momentum": 2.0}, "must be in range"),
        ({"type": "EMAHook", "priority": "SOON"}, "VERY_HIGH"),
        ({"type": "EarlyStoppingHook", "monitor": "coco/bbox_mAP"}, "not a score of this run"),
        ({"type": "LoggerHook", "log_metric_by_epoch": True}, "counted in steps"),
        ({"type": "CheckpointHook", "interval": 1}, "by_epoch=False"),
        ({"type": "CheckpointHook", "by_epoch": False, "intervall": 1}, "Did you mean 'interval'"),
        ({"type": "CheckpointHook", "by_epoch": False, "save_best": "top1"}, "not a score of this run"),
        ({"type": "CheckpointHook", "by_epoch": False, "published_keys": "state_dict"}, "would not open"),
        ({"type": "ProfilerHook"}, "by_epoch=False"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_first_step(hook, message, tmp_path):
    with pytest.raises(UserError, match=message):
        toy_runner(tmp_path, **hook).train()
    assert not list(tmp_path.glob("*.pth"))


def test_hooks_get_mmengines_calls_in_its_order(tmp_path, monkeypatch):
    class Stock(ToyModel):
        def train_step(self, *_, **__):
            return {}

        def val_step(self, *_):
            return [0]

    ours = toy_runner(tmp_path / "ours", {"train_cfg.max_iters": 4}, type="Listener")
    ours.train()
    loader, listener = {"dataset": [0], "sampler": {"type": "DefaultSampler"}}, Listener()
    monkeypatch.setattr(Runner, "_log_env", lambda *_: None)  # it calls compilers
    runner = Runner(
        Stock(()),
        str(tmp_path / "stock"),
        train_dataloader=loader,
        val_dataloader=loader,
        train_cfg={"by_epoch": False, "max_iters": 4, "val_interval": 2},
        val_cfg={},
        val_evaluator=[],
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": None, "logger": None},
        custom_hooks=[listener],
        default_scope=None,
    )
    runner.train()
    expected = [call for call in listener.calls if "val_iter" not in call]
    assert [call for call in hook_of(ours, "Listener").calls if call != "before_save_checkpoint"] == expected

    resumed = toy_runner(tmp_path / "ours", RESUME, type="Listener")
    resumed.train()
    assert hook_of(resumed, "Listener").calls[:3] == ["before_run", "after_load_checkpoint", "before_train"]


def test_priority_orders_the_hooks(tmp_path):
    listed = [{"type": "EmptyCacheHook", "priority": "LOWEST"}, {"type": "IterTimerHook", "priority": 5}]
    runner = toy_runner(tmp_path, {"custom_hooks": listed})
    runner.train()
    assert [type(runner.hooks[place]).__name__ for place in (1, -1)] == ["IterTimerHook", "EmptyCacheHook"]


def test_own_hooks_read_mmengines_usual_places_and_keep_state(tmp_path):
    class Own(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch, outputs):
            assert runner.message_hub.get_scalar("train/loss").current() == outputs["loss"]
            assert runner.optim_wrapper.get_lr() == {"lr": [0.05]}

        def before_save_checkpoint(self, runner, checkpoint):
            checkpoint["own"], checkpoint["meta"]["note"] = torch.ones(1), runner.iter

        def after_load_checkpoint(self, runner, checkpoint):
            self.found = checkpoint["own"].item(), checkpoint["meta"]["note"]

    first, hook = toy_runner(tmp_path), Own()
    first.register_hook(Own())
    train_until(3, first)
    second = toy_runner(tmp_path, RESUME)
    second.register_hook(hook)
    second.train()
    assert hook.found == (1, 3)


def test_a_required_hook_is_added_unless_the_config_has_one(tmp_path, monkeypatch):
    monkeypatch.setattr(ToyModel, "required_hooks", lambda self: [Listener()])
    for name in ("EmptyCacheHook", "Listener"):
        runner = toy_runner(tmp_path / name, type=name)
        runner.folder.release()
        assert sum(isinstance(hook, Listener) for hook in runner.hooks) == 1


@pytest.mark.parametrize("name", ["EMAHook", "OwnEMAHook"])
def test_ema_scores_and_saves_the_average_and_leaves_training_alone(name, tmp_path, capsys):
    toy_runner(tmp_path / "plain", TWO_STAGES).train()
    model = toy_runner(tmp_path / "ema", TWO_STAGES, **EMA | {"type": name}).train()
    biases = [weights_of(tmp_path / f"plain/step_{step}.pth")["head.bias"] for step in range(3, 7)]
    average = biases[0]  # it starts anew with the second stage
    for bias in biases[1:]:
        average = 0.75 * average + 0.25 * bias
    assert (average - biases[-1]).abs() > 1e-3
    for found in (
        weights_of(tmp_path / "ema/best.pth")["head.bias"],
        model.head.bias,
        read_metrics(tmp_path / "ema")["bias"],
    ):
        assert float(torch.as_tensor(found).detach()) == pytest.approx(average.item(), abs=1e-6)
    assert torch.equal(torch.load(tmp_path / "ema/step_6.pth")["ema_state_dict"]["module.head.bias"], biases[-1])
    assert ("never calls OwnEMAHook's after_val_iter" in capsys.readouterr().out) == (name == "OwnEMAHook")


@pytest.mark.parametrize("step", [2, 3, 4])
def test_ema_resumes_exactly(step, tmp_path):
    toy_runner(tmp_path / "whole", TWO_STAGES, **EMA).train()
    train_until(step, toy_runner(tmp_path / "cut", TWO_STAGES, **EMA))
    for _ in range(2):  # the second time, it is finished
        toy_runner(tmp_path / "cut", TWO_STAGES | RESUME, **EMA).train()
        assert_same_weights(tmp_path / "cut/best.pth", tmp_path / "whole/best.pth")
        assert read_metrics(tmp_path / "cut")["bias"] == read_metrics(tmp_path / "whole")["bias"]


def test_ema_leaves_a_teacher_and_student_as_they_would_be(scenes, detection_run, tmp_path):
    hook = {"type": "EMAHook", "ema_type": "ExpMomentumEMA", "update_buffers": True, "priority": 49}
    settings = {"custom_hooks": [hook], "train_cfg.val_interval": 2, "train_cfg.max_iters": 4}
    runner = quick_runner(scenes, tmp_path, settings)
    runner._write_results = lambda: None
    runner.train()
    trained = torch.load(tmp_path / "step_4.pth")["ema_state_dict"]
    for key, expected in weights_of(detection_run / "step_4.pth").items():
        assert torch.equal(trained[f"module.{key}"], expected), key


def test_early_stopping_finishes_the_run_and_counts_across_a_resume(tmp_path):
    settings = {"train_cfg.val_interval": 1, "evaluator.scores": [0.1, 0.5, 0.4, 0.3, 0.9, 0.9]}
    hook = {"type": "EarlyStoppingHook", "monitor": "accuracy", "patience": 2, "min_delta": 0.01}
    train_until(3, toy_runner(tmp_path, settings, **hook))
    for _ in range(2):  # it stays finished
        toy_runner(tmp_path, settings | RESUME, **hook).train()
        assert [read_metrics(tmp_path)[key] for key in ("steps", "best")] == [4, {"step": 2, "score": 0.5}]
    toy_runner(tmp_path, settings | RESUME, **hook | {"patience": 9}).train()
    assert read_metrics(tmp_path)["steps"] == 6


def test_early_stopping_waits_for_the_last_stage(tmp_path):
    settings = TWO_STAGES | {"train_cfg.val_interval": 1, "train_cfg.checkpoint_interval": 99}
    settings |= {"evaluator.scores": [0.9, 0.1, 0.2, 0.1, 0.1, 0.1]}
    toy_runner(tmp_path, settings, type="EarlyStoppingHook", monitor="accuracy", patience=1, min_delta=0.0).train()
    assert read_metrics(tmp_path)["steps"] == load_checkpoint(tmp_path / "step_4.pth").meta.step == 4


def test_the_logger_hook_sets_the_interval_and_copies_the_logs(tmp_path):
    toy_runner(tmp_path / "run", type="LoggerHook", interval=3, out_dir=str(tmp_path / "copies")).train()
    assert [record["step"] for record in read_history(tmp_path / "run") if "train" in record] == [1, 3, 6]
    assert "train 3/6" in next((tmp_path / "copies/run").glob("*.log")).read_text()


def test_the_checkpoint_hook_keeps_its_files_across_a_resume_in_a_copied_folder(tmp_path):
    settings = {"evaluator.scores": [0, 0.5, 0, 0.4, 0, 0.6], "train_cfg.checkpoint_interval": 4}
    hook = {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "max_keep_ckpts": 2, "save_best": "accuracy"}
    train_until(4, toy_runner(tmp_path / "first", settings, **hook))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    toy_runner(tmp_path / "copy", settings | RESUME, **hook).train()
    files = {run: sorted(path.stem for path in (tmp_path / run).glob("*iter_*")) for run in ("first", "copy")}
    assert files["first"] == ["best_accuracy_iter_2", "iter_3", "iter_4"]
    assert files["copy"] == ["best_accuracy_iter_6", "iter_5", "iter_6"]

    from_file = {"resume": True, "load_from": str(tmp_path / "first/iter_3.pth")}
    toy_runner(tmp_path / "again", settings | from_file).train()
    assert_same_weights(tmp_path / "again/step_6.pth", tmp_path / "copy/iter_6.pth")


def test_the_profiler_traces_the_first_steps_of_a_resumed_run(tmp_path):
    train_until(3, toy_runner(tmp_path))
    trace = tmp_path / "trace.json"
    toy_runner(
        tmp_path, RESUME, type="ProfilerHook", by_epoch=False, profile_times=2, json_trace_path=str(trace)
    ).train()
    assert [event["name"] for event in json.loads(trace.read_text())["traceEvents"]].count(
        "Optimizer.step#SGD.step"
    ) == 2


def test_the_hooks_that_need_no_change_have_their_effect(tmp_path, monkeypatch, capsys):
    emptied = []
    monkeypatch.setattr("mmengine.hooks.empty_cache_hook.is_cuda_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setitem(sys.modules, "memory_profiler", None)
    with pytest.raises(UserError, match="pip install memory_profiler"):
        toy_runner(tmp_path, type="MemoryProfilerHook")
    monkeypatch.setitem(sys.modules, "memory_profiler", SimpleNamespace(memory_usage=lambda: [77]))
    listed = [{"type": "EmptyCacheHook"}, {"type": "IterTimerHook"}, {"type": "MemoryProfilerHook", "interval": 3}]
    assert {hook["type"] for hook in listed} == set(hooks.WORK_UNCHANGED)
    runner = toy_runner(tmp_path, {"custom_hooks": listed})
    runner.train()
    assert len(emptied) == 4  # after three validations, and at the end
    assert len(runner.message_hub.get_scalar("train/time").data[0]) == 6
    assert capsys.readouterr().out.count("current_process_memory: 77 MB") == 2
