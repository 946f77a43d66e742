import json
import multiprocessing
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmconsistent.cli.main import main
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import plain_settings, read_config
from mmconsistent.engine.loading import prefetch
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.helpers import assert_same_weights, quick_runner


def copy_of_run(run, target, until_step):
    shutil.copytree(run, target, dirs_exist_ok=True)
    for name in ("metrics.json", "best.pth", *(f"step_{step}.pth" for step in range(until_step + 1, 5))):
        (target / name).unlink()


def test_a_run_folder_holds_what_a_fair_comparison_needs(detection_run):
    assert {"config.py", "best.pth", "report.html", "last_checkpoint"} <= {
        path.name for path in detection_run.iterdir()
    }
    assert (detection_run / "last_checkpoint").read_text() == str(detection_run / "step_4.pth")
    metrics = read_metrics(detection_run)
    assert {"mAP", "AP50", "split_hash", "versions"} <= metrics.keys()
    assert [metrics[key] for key in ("steps", "seed", "global_batch", "score_threshold")] == [4, 0, 8, 0.001]
    assert plain_settings(read_config(detection_run / "config.py")) == load_checkpoint(detection_run).meta.config
    events = EventAccumulator(str(detection_run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4]


@pytest.mark.parametrize("step", [1, 3])
def test_resume_is_exact_before_and_after_the_unlabelled_start(scenes, detection_run, tmp_path, step):
    copy_of_run(detection_run, tmp_path, step)
    quick_runner(scenes, tmp_path, {"train_cfg.workers": 1}, resume=True).train()
    assert_same_weights(tmp_path / "step_4.pth", detection_run / "step_4.pth")
    assert read_history(tmp_path) == read_history(detection_run)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"data.fold": 2}, "data.fold was 1"), ({"seed": 1}, "seed"), ({"batches.unlabeled": 2}, "global batch")],
)
def test_resume_refuses_another_run_by_name(scenes, detection_run, tmp_path, change, message):
    copy_of_run(detection_run, tmp_path, 2)
    with pytest.raises(UserError, match=f"Cannot resume.*{message}"):
        quick_runner(scenes, tmp_path, change, resume=True).train()
    assert (tmp_path / "config.py").read_text() == (detection_run / "config.py").read_text()


def test_resume_gives_each_parameter_its_own_moments_when_the_groups_change(scenes, detection_run, tmp_path):
    copy_of_run(detection_run, tmp_path, 3)
    quick_runner(scenes, tmp_path, {"optim_wrapper.lr_factors.backbone": 0.5}, resume=True).train()
    regrouped, usual = (load_checkpoint(run / "step_4.pth").updater["optimizer"] for run in (tmp_path, detection_run))
    torch.testing.assert_close(regrouped, usual)


def test_a_fault_in_a_worker_leaves_no_worker_running():
    with pytest.raises(ZeroDivisionError) as _kept_alive:
        list(prefetch(lambda number: 1 / number, range(9), workers=1))
    assert not multiprocessing.active_children()


def test_resume_takes_a_named_checkpoint_as_mmdetections_script_passes_it(scenes, detection_run, tmp_path):
    quick_runner(scenes, tmp_path, {"resume": True, "load_from": str(detection_run / "step_3.pth")}).train()
    assert_same_weights(tmp_path / "step_4.pth", detection_run / "step_4.pth")


def test_a_folder_holds_one_run(scenes, detection_run, tmp_path):
    with pytest.raises(UserError, match="already holds a run"):
        quick_runner(scenes, detection_run)
    first = quick_runner(scenes, tmp_path)
    with pytest.raises(UserError, match="Another run is writing"):
        quick_runner(scenes, tmp_path, resume=True)
    first.folder.release()
    (tmp_path / "config.py").write_text("# mine")
    with pytest.raises(UserError, match="would overwrite"):
        quick_runner(scenes, tmp_path)


def test_mixed_precision_trains(scenes, detection_run, tmp_path):
    settings = {"optim_wrapper.dtype": "bfloat16", "train_cfg.max_iters": 1, "model.unlabeled.start_step": 0}
    quick_runner(scenes, tmp_path, settings, amp=True).train()
    half, full = (read_history(run)[0]["train"]["sup_loss_cls"] for run in (tmp_path, detection_run))
    assert half != full
    assert half == pytest.approx(full, rel=0.1)


def test_the_gpu_options_change_no_result(scenes, detection_run, tmp_path):
    settings = {
        "train_cfg.channels_last": True,
        "train_cfg.pin_memory": True,
        "model.detector.train_cfg.assigner.sync_free": True,
    }
    quick_runner(scenes, tmp_path, settings | {"train_cfg.max_iters": 1}).train()
    fast, usual = (read_history(run)[0]["train"] for run in (tmp_path, detection_run))
    assert fast == pytest.approx(usual, rel=1e-3)


def test_the_test_command_scores_either_detector(scenes, detection_run, capsys):
    results = []
    for name in ("teacher", "student"):
        options = ["--data-root", str(scenes), "--cfg-options", f"model.predict_with={name}"]
        assert main(["test", "demo", str(detection_run / "step_4.pth"), *options]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0]["per_class"] == read_metrics(detection_run)["per_class"]
    assert [result["scored_model"] for result in results] == ["teacher", "student"]


def test_a_checkpoint_of_a_later_format_is_refused(detection_run, tmp_path):
    torch.save(torch.load(detection_run / "best.pth") | {"format_version": 99}, tmp_path / "later.pth")
    with pytest.raises(UserError, match="Upgrade"):
        load_checkpoint(tmp_path / "later.pth")
