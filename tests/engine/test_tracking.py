import sys
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.engine.toy import RESUME, toy_runner, train_until

pytestmark = pytest.mark.usefixtures("no_report")


def cut_and_resume(folder, backends, changes=None):
    """Step 4 is logged, lost, and taken again."""
    settings = {"vis_backends": backends, "train_cfg.log_interval": 1, "train_cfg.checkpoint_interval": 3}
    train_until(4, toy_runner(folder, settings))
    toy_runner(folder, settings | RESUME | (changes or {})).train()
    return {record["step"]: record["train"]["loss"] for record in read_history(folder) if "train" in record}


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", MagicMock())
    return sys.modules["wandb"]


def test_tensorboard_forgets_the_steps_that_are_taken_again(tmp_path):
    losses = cut_and_resume(tmp_path, "TensorboardVisBackend")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(losses) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_resumed_run_stays_one_mlflow_run(shared_store, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"MLFLOW_DISABLE_TELEMETRY": "true"})
    mlflow = pytest.importorskip("mlflow")
    store = (tmp_path / ("store" if shared_store else "run/mlflow")).as_uri()
    backend = {"type": "MLflowVisBackend"} | ({"tracking_uri": store, "exp_name": "hats"} if shared_store else {})
    losses = cut_and_resume(tmp_path / "run", [backend], {"train_cfg.keep_checkpoints": 1})

    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("hats" if shared_store else "Default").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/loss")} == losses
    assert run.data.metrics["val/accuracy"] == read_metrics(tmp_path / "run")["accuracy"]
    assert run.data.metrics["share/hat _red_"] == 0.5
    assert run.data.params["optim_wrapper.optimizer.lr"] == "0.05"
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"config.py", "metrics.json"}


def test_weights_and_biases_gets_steps_one_id_and_no_source_files(wandb, tmp_path):
    losses = cut_and_resume(tmp_path, [{"type": "WandbVisBackend", "init_kwargs": {"project": "hats"}}])
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second
    assert (first["project"], first["resume"]) == ("hats", "allow")
    logged = [call.args[0] for call in wandb.log.call_args_list]
    assert {values["step"]: values["train/loss"] for values in logged if "train/loss" in values} == losses
    assert (wandb.finish.call_count, wandb.run.log_code.call_count) == (2, 0)


def test_a_service_that_fails_later_does_not_end_the_run(wandb, tmp_path, capsys):
    wandb.log.side_effect = ConnectionError("down")
    toy_runner(tmp_path, {"vis_backends": "WandbVisBackend"}).train()
    assert read_metrics(tmp_path)["steps"] == 6
    assert capsys.readouterr().out.count("vis_backends failed (down)") == 1


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ("WandbVisBackend", "pip install wandb"),
        ("MLFlowVisBackend", "Did you mean 'MLflowVisBackend'"),
        ([{"type": "MLflowVisBackend", "trackng_uri": "x"}], "Did you mean 'tracking_uri'"),
    ],
)
def test_a_back_end_that_cannot_start_is_refused(backends, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=message):
        toy_runner(tmp_path, {"vis_backends": backends}).train()
