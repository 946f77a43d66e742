"""Real launches, on loopback. Each process imports torch, so there are few of them."""

import json
import os
import shutil
import socket
import sys

import pytest
import torch

from mmconsistent.engine.distributed import _export_slurm_ranks
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.helpers import finish, quick_arguments, quick_runner, start, weights_of

# Three micro-batches, so that the ranks' shares are unequal. With frozen norm the split cannot matter otherwise.
SETTINGS = {
    "batches.labeled": 3,
    "batches.unlabeled": 3,
    "batches.micro_batches": 3,
    "model.detector.backbone.norm_eval": True,
    "model.unlabeled.start_step": 0,
    "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.01, "momentum": 0.9},
    "train_cfg.max_iters": 2,
    "train_cfg.checkpoint_interval": 1,
}


@pytest.fixture(scope="module")
def one_process(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    quick_runner(scenes, folder, SETTINGS).train()
    return folder


def assert_same_run(run, reference):
    torch.testing.assert_close(weights_of(run / "step_2.pth"), weights_of(reference / "step_2.pth"), rtol=0, atol=1e-5)
    assert read_history(run)[1]["train"]["grad_norm"] == pytest.approx(
        read_history(reference)[1]["train"]["grad_norm"], 1e-3
    )
    assert read_metrics(run)["mAP"] == pytest.approx(read_metrics(reference)["mAP"], abs=1e-6)


def test_two_ranks_give_one_processs_gradients_queues_and_scores(scenes, one_process, tmp_path):
    finish(start("tools/dist_train.sh", "configs/demo.py", 2, *quick_arguments(scenes, tmp_path, SETTINGS)))
    two, one = (torch.load(run / "step_1.pth")["updater"]["optimizer"] for run in (tmp_path, one_process))
    # After one step, the momentum is the gradient.
    gradient, expected = (torch.cat([state["momentum_buffer"].flatten() for state in s.values()]) for s in (two, one))
    assert (gradient - expected).norm() < 1e-5 * expected.norm()
    assert weights_of(tmp_path / "step_2.pth")["pseudo_filter.queues"].any()
    assert_same_run(tmp_path, one_process)


def test_two_nodes_resume_one_processs_run(scenes, one_process, tmp_path):
    for name in ("step_1.pth", "history.jsonl"):
        shutil.copy(one_process / name, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "PORT": str(probe.getsockname()[1])}
    command = ["tools/dist_train.sh", "demo", 1, "--resume", *quick_arguments(scenes, tmp_path, SETTINGS)]
    for node in [start(*command, NODE_RANK=str(rank), **meeting) for rank in range(2)]:
        finish(node)
    assert_same_run(tmp_path, one_process)


def test_two_ranks_score_as_one(scenes, detection_run, tmp_path):
    command = f"tools/dist_test.sh {detection_run} 2 --data {scenes} --out {tmp_path}/found.json 2>/dev/null"
    results = json.loads(finish(start("bash", "-c", command)))
    assert results["per_class"] == read_metrics(detection_run)["per_class"]
    assert len({box["image_id"] for box in json.loads((tmp_path / "found.json").read_text())}) == results["images"] == 5


def test_a_mistake_on_two_ranks_gets_one_message_and_no_traceback(tmp_path):
    output = finish(start("tools/dist_train.sh", tmp_path / "nothing.py", 2), expected_code=2)
    assert output.count("error: ") == 1
    assert "Traceback" not in output


def test_slurm_tasks_become_ranks(tmp_path, monkeypatch):
    for name, script in {"srun": 'printf "%s " "$@"', "scontrol": "echo 127.0.0.1; echo 127.0.0.2"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    request = finish(start("tools/slurm_train.sh", "gpus", "demo", 16, "--resume", PATH=path))
    assert "--ntasks 16 --ntasks-per-node 8 --gres gpu:8" in request
    assert f"{sys.executable} -m mmconsistent train demo --launcher slurm --resume" in request

    task = {
        "SLURM_PROCID": "11",
        "SLURM_NTASKS": "16",
        "SLURM_LOCALID": "3",
        "SLURM_JOB_ID": "77",
        "SLURM_NODELIST": "n",
    }
    monkeypatch.setattr(os, "environ", task)
    monkeypatch.setattr(os, "get_exec_path", lambda _=None: [str(tmp_path)])
    _export_slurm_ranks()
    assert [task[key] for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")] == ["11", "16", "3", "127.0.0.1"]
