from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.meaning import check_same_meaning
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.scaling import scale_schedule, scale_sizes
from mmconsistent.engine.stages import total_steps
from mmconsistent.engine.tasks import find_task
from mmconsistent.engine.units import Decay, Pixels, SettingsOf, Steps, Unit
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.engine.toy import (
    RESUME,
    TWO_STAGES,
    PowerCut,
    ToyData,
    ToyEvaluator,
    ToyModel,
    toy_config,
    toy_runner,
    train_until,
)
from tests.helpers import assert_same_weights

pytestmark = pytest.mark.usefixtures("no_report")


@dataclass
class Phase:
    length: Steps
    refine_steps: int


@MODELS.register_module()
class DeclaringHead:
    def __init__(
        self,
        ramp: Steps | None = None,
        sides: Sequence[Pixels] = (),
        decay: Decay = 0.9,
        phases: Mapping[str, Sequence[Annotated[dict, SettingsOf(Phase)]]] | None = None,
        refine_steps: int = 3,
        image_size: int = 7,
        origin: Annotated[Sequence[int], Unit.MEANING] = (0, 0),
    ):
        pass


@MODELS.register_module()
class DerivedHead(DeclaringHead):
    def __init__(self, own: "Steps" = 0, **settings):
        pass


def test_only_declared_settings_are_scaled(tmp_path):
    undeclared = {"type": "DerivedHead", "refine_steps": 3, "image_size": 7}
    head = {
        "own": 50,
        "ramp": 100,
        "sides": (8, 16),
        "decay": 0.99,
        "phases": {"a": [{"length": 30, "refine_steps": 3}]},
    }
    config = toy_config(tmp_path, {"model.head": head | undeclared, "train_cfg.max_iters": 1000})
    scale_schedule(config, 100)
    scale_sizes(config, 32)
    scaled = {
        "own": 5,
        "ramp": 10,
        "sides": [16, 32],
        "decay": 0.9,
        "phases": {"a": [{"length": 3, "refine_steps": 3}]},
    }
    assert config.model.head == scaled | undeclared


def test_stages_in_steps_are_scaled_with_what_is_inside_them(tmp_path):
    second = {
        "steps": 600,
        "model": {"start_step": 100},
        "batches": {"noise_steps": 50},
        "lr_schedule": {"warmup_steps": 20},
    }
    stages = {"first": {"steps": 400}, "unused": {"epochs": 0}, "second": second}
    config = toy_config(tmp_path, {"stages": stages, "train_cfg.max_iters": None})
    assert total_steps(config) == 1000
    scale_schedule(config, 100)
    assert (total_steps(config), config.stages.first.steps) == (100, 40)
    expected = {
        "steps": 60,
        "model": {"start_step": 10},
        "batches": {"noise_steps": 5},
        "lr_schedule": {"warmup_steps": 2},
    }
    assert config.stages.second == expected


def test_meaning_is_compared_by_declaration_with_defaults_filled_in():
    def model(**head):
        return {"type": "ToyModel", "head": {"type": "DeclaringHead", **head}}

    check_same_meaning(model(origin=[0, 0], ramp=1), model())
    with pytest.raises(UserError, match=r"model.head.origin: \[1, 0\] -> \[0, 0\]"):
        check_same_meaning(model(origin=[1, 0]), model())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"steps": 1, "epochs": 1}, "either epochs or steps"),
        ({}, "either epochs or steps"),
        ({"steps": 1, "model": {"scael": 2}}, "Did you mean 'scale'"),
        ({"steps": 1, "model": {"scale": "big"}}, "the model objects"),
        ({"steps": 1, "optim_wrapper": {"optimizer": {"lrr": 1}}}, "Did you mean 'lr'"),
    ],
)
def test_a_mistake_in_a_later_stage_is_refused_before_the_first(second, message, tmp_path, monkeypatch):
    def check_stages(self, stages):
        if stages == [{}, {"scale": "big"}]:
            raise UserError("the model objects")

    monkeypatch.setattr(ToyModel, "check_stages", check_stages)
    with pytest.raises(UserError, match=message):
        toy_runner(tmp_path, {"stages": {"first": {"steps": 1}, "second": second}})


def test_facts_survive_a_resume_and_a_finished_run_is_scored_in_its_last_stage(tmp_path):
    settings = TWO_STAGES | {"train_cfg.max_iters": None}
    train_until(3, toy_runner(tmp_path, settings))
    for _ in range(2):
        toy_runner(tmp_path, settings | RESUME).train()
        assert read_metrics(tmp_path)["scale"] == 2
    assert restore_model(load_checkpoint(tmp_path)).facts == {"steps": 6}


@pytest.mark.parametrize("step", [2, 4, 6])
def test_a_failure_in_validation_loses_no_step_and_no_score(step, tmp_path, monkeypatch):
    settings = TWO_STAGES | {"train_cfg.checkpoint_interval": 2, "evaluator.scores": [0, 0.1, 0, 0.9, 0, 0.2]}
    settings |= {"train_cfg.log_interval": 1}
    toy_runner(tmp_path / "whole", settings).train()
    evaluate = ToyEvaluator.evaluate

    def fail(self, model):
        if model.facts["steps"] == step:
            raise PowerCut
        return evaluate(self, model)

    with monkeypatch.context() as patch, pytest.raises(PowerCut):
        patch.setattr(ToyEvaluator, "evaluate", fail)
        toy_runner(tmp_path / "cut", settings).train()
    assert (tmp_path / f"cut/step_{step}.pth").exists()
    toy_runner(tmp_path / "cut", settings | RESUME).train()
    assert read_history(tmp_path / "cut") == read_history(tmp_path / "whole")
    for name in ("best.pth", "step_6.pth"):
        assert_same_weights(tmp_path / "cut" / name, tmp_path / "whole" / name)
    assert torch.load(tmp_path / f"cut/step_{step}.pth")["meta"]["scores"]["accuracy"] > 0


@pytest.mark.parametrize("name", ["__main__", "cli", "../detection", "detection.data", None])
def test_only_a_task_is_found_as_one(name):
    with pytest.raises(UserError, match="no task"):
        find_task(name)


@pytest.mark.parametrize(
    "idle",
    [
        {"optim_wrapper.dtype": "bfloat16"},
        {"optim_wrapper.loss_scale": 512},
        {"lr_schedule.gamma": 0.5},
        {"custom_hooks": [{"type": "SyncBuffersHook"}]},
    ],
)
def test_a_setting_without_effect_stops_a_new_run_but_not_a_stored_one(idle, tmp_path, capsys):
    with pytest.raises(UserError, match=r"has no effect|cannot run here") as refusal:
        toy_runner(tmp_path, idle | RESUME)
    train_until(3, toy_runner(tmp_path))
    toy_runner(tmp_path, idle | RESUME).train()
    assert capsys.readouterr().out.count(str(refusal.value)) == 1
    assert read_metrics(tmp_path)["steps"] == 6


@pytest.mark.parametrize("step", [3, 6])
def test_a_run_resumed_in_another_folder_has_a_best_model_of_its_own(step, tmp_path):
    settings = {"evaluator.scores": [0, 0.9, 0, 0.1, 0, 0.2]}
    toy_runner(tmp_path / "first", settings).train()
    toy_runner(
        tmp_path / "moved", settings | {"resume": True, "load_from": str(tmp_path / f"first/step_{step}.pth")}
    ).train()
    assert read_metrics(tmp_path / "moved")["best"] == {"step": 6, "score": 0.2}
    assert load_checkpoint(tmp_path / "moved").meta.step == 6


def test_resuming_with_other_classes_names_them(tmp_path, monkeypatch):
    train_until(1, toy_runner(tmp_path))
    monkeypatch.setattr(ToyData, "classes", ("a", "other"))
    with pytest.raises(UserError, match=r"the classes changed.*'other'"):
        toy_runner(tmp_path, RESUME).train()
