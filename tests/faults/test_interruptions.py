"""A run is ended from outside, and `--resume` finishes it as if nothing had happened."""

import os
import signal

import numpy as np
import pytest
import torch

from mmconsistent.reports.run_files import read_history, read_metrics
from tests.faults.conftest import STEPS
from tests.helpers import assert_same_weights, finish, start

KILLS = 20 if os.environ.get("ALL_KILLS") else 3


def assert_finishes_alike(run, reference, ranks=1):
    output = run.train("--resume", ranks=ranks)
    assert_same_weights(run.step(STEPS), reference.step(STEPS), 1e-6)
    assert read_history(run.folder) == read_history(reference.folder)
    assert read_metrics(run.folder)["per_class"] == read_metrics(reference.folder)["per_class"]
    assert (run.folder / "best.pth").exists()
    assert (run.folder / "last_checkpoint").read_text() == str(run.step(STEPS))
    assert not list(run.folder.glob(".*partial"))
    return output


@pytest.mark.parametrize("moment", range(KILLS))
def test_kill_9(task, moment, new_run, undisturbed):
    rng, ranks = np.random.default_rng(moment), 1 + moment % 2
    if moment % 3 == 1:
        fault = {"fault": "kill_while_saving", "share": rng.random()}
    else:
        fault = {"fault": "kill", "after_seconds": 0.2 * rng.random(), "rank": int(rng.integers(ranks))}
    run = new_run(task, {"train_cfg.workers": int(moment % 4 == 2)})
    run.train(
        fault=fault | {"steps": [int(rng.integers(STEPS))]}, ranks=ranks, codes=lambda codes: -signal.SIGKILL in codes
    )
    assert_finishes_alike(run, undisturbed(task, ranks), ranks)


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 1)])
def test_a_signal_to_one_rank_stops_all_at_one_saved_step(task, number, ranks, new_run, undisturbed):
    run = new_run(task, {"train_cfg.checkpoint_interval": 100})
    fault = {"fault": "send", "number": int(number), "steps": [2], "rank": ranks - 1}
    assert run.train(fault=fault, ranks=ranks, codes=[2] * ranks).count("saved after step 3") == ranks
    assert_finishes_alike(run, undisturbed(task, ranks), ranks)


def test_the_launcher_passes_pre_emption_on_and_waits_for_the_checkpoint(new_run):
    run = new_run("staged", {"train_cfg.checkpoint_interval": 100})
    config = run.config({"fault": "send", "number": int(signal.SIGTERM), "to_launcher": True, "steps": [2]})
    output = finish(start("tools/dist_train.sh", config, 2, "--work-dir", run.folder), 128 + signal.SIGTERM)
    assert "saved after step 3" in output
    assert run.step(3).exists()


def test_when_a_rank_dies_the_other_says_so_and_fails(task, new_run):
    output = new_run(task).train(fault={"fault": "kill", "steps": [2], "rank": 1}, ranks=2, codes=[2, -signal.SIGKILL])
    assert "Another rank" in output


def test_a_full_disk_keeps_the_last_good_checkpoint(task, new_run, undisturbed):
    run = new_run(task)
    assert "disk full" in run.train(fault={"fault": "fill_disk", "steps": [3]}, codes=[2])
    assert "Resuming after step 3" in assert_finishes_alike(run, undisturbed(task))


def test_a_cut_off_checkpoint_gives_way_to_the_one_before(task, new_run, undisturbed):
    run = new_run(task)
    run.train(fault={"fault": "send", "number": int(signal.SIGINT), "steps": [3]}, codes=[2])
    os.truncate(run.step(4), run.step(4).stat().st_size // 2)
    assert "step_4.pth is cut off or damaged. Using the checkpoint before" in assert_finishes_alike(
        run, undisturbed(task)
    )


def test_resuming_at_step_170000_replays_nothing(task, new_run):
    """Replaying the batches would count as a hang."""
    run, stop = new_run(task, {"train_cfg.max_iters": 10**6}), {"fault": "send", "number": int(signal.SIGINT)}
    run.train(fault=stop | {"steps": [0]}, codes=[2])
    checkpoint = torch.load(run.step(1))
    checkpoint["meta"]["step"] = 170_000
    torch.save(checkpoint, run.step(170_000))
    assert "saved after step 170001" in run.train("--resume", fault=stop | {"steps": [170_000]}, codes=[2])


def test_a_run_moves_to_another_number_of_ranks(task, new_run):
    backbone = "model.detector.backbone" if task == "detection" else "model.backbone"
    settings = {
        f"{backbone}.norm_eval": True,  # live batch norm sees each pass apart
        "batches.micro_batches": 2,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.001},
    }
    moved, stayed = new_run(task, settings), new_run(task, settings)
    assert "accumulating 2 micro-batches" in stayed.train()
    moved.train(fault={"fault": "send", "number": int(signal.SIGINT), "steps": [1]}, codes=[2])
    moved.train("--resume", ranks=2)
    assert_same_weights(moved.step(4), stayed.step(4), 1e-4)
    assert read_metrics(moved.folder)["global_batch"] == read_metrics(stayed.folder)["global_batch"]


def test_two_ranks_resume_stock_hooks_and_stop_early_together(new_run):
    hooks = [
        {"type": "EMAHook", "momentum": 0.3},
        {"type": "EarlyStoppingHook", "monitor": "accuracy", "patience": 2, "min_delta": 2.0},
        {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "max_keep_ckpts": 1},
    ]
    settings = {"custom_hooks": hooks, "train_cfg.max_iters": 12, "train_cfg.val_interval": 1}
    cut = new_run("staged", settings)
    cut.train(fault={"fault": "send", "number": int(signal.SIGTERM), "steps": [9], "rank": 1}, ranks=2, codes=[2, 2])
    cut.train("--resume", ranks=2)
    assert read_metrics(cut.folder)["steps"] == 11  # the last stage has steps 9 to 12
    assert [path.name for path in cut.folder.glob("iter_*")] == ["iter_11.pth"]
    assert torch.load(cut.step(11))["ema_state_dict"]["steps"] == 3
