"""Faults that a cluster brings, with stand-ins for the hardware."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from mmconsistent.classification.inference import map_images
from mmconsistent.engine import distributed, folder_lock, loading
from mmconsistent.engine.checkpoint import Checkpoint, Meta, save_checkpoint
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.errors import UserError
from tests.engine.toy import ToyEvaluator, toy_runner
from tests.helpers import ROOT


def pixels(number):
    return {"image": torch.full((3, 8, 8), number), "names": [str(number)]}


def pixels_without_space(number):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))  # of this worker; shared memory is a file
    return pixels(number)


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, **environment):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(os, "environ", environment)

    return pretend


@pytest.mark.parametrize("full", [False, True])
def test_batches_arrive_whether_or_not_shared_memory_is_full(full, recwarn):
    loaded = list(loading.prefetch(pixels_without_space if full else pixels, range(3), workers=1))
    torch.testing.assert_close([batch["image"] for batch in loaded], [pixels(n)["image"] for n in range(3)])
    assert loaded[2]["names"] == ["2"]
    assert any("--shm-size" in str(warning.message) for warning in recwarn) == full


def test_a_batch_that_cannot_be_sent_is_an_error_and_no_hang():
    with pytest.raises(AttributeError, match="local object"):
        list(loading.prefetch(lambda number: lambda: number, range(1), workers=1))
    assert not multiprocessing.active_children()


def test_what_validation_loads_can_be_sent_to_a_spawned_worker(monkeypatch):
    def after_pickling(load, numbers):
        yield from map(pickle.loads(pickle.dumps(load)), numbers)

    monkeypatch.setattr("mmconsistent.engine.whole_set.prefetch", after_pickling)
    (means,) = map_images(lambda images: [images.float().mean((1, 2, 3))], grey, count=5, size=4, batch_size=2)
    assert means.tolist() == [0, 1, 2, 3, 4]


def grey(position, _side):
    return torch.full((4, 4, 3), position, dtype=torch.uint8).numpy()


STUCK_RUN = """
import os, signal, time
from mmconsistent.engine.stopping import StopRequest
with StopRequest().listening():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as inside a collective, no handler runs here
    print(flush=True)
    time.sleep(60)
"""


def test_a_second_signal_ends_a_stuck_run_but_an_echo_of_the_first_does_not():
    with subprocess.Popen([sys.executable, "-c", STUCK_RUN], cwd=ROOT, stdout=subprocess.PIPE) as run:
        try:
            run.stdout.readline()
            for pause in (0.05, 2):
                run.terminate()
                time.sleep(pause)
            assert run.poll() is None
            run.terminate()
            assert run.wait(30) == 128 + signal.SIGTERM
        finally:
            run.kill()


def test_a_gpu_that_torch_cannot_use_stops_a_launch_with_the_cause(gpus, monkeypatch):
    def old_driver(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(distributed, "_has_nvidia_device", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: joined.append(backend))
    joined = []
    gpus(0, WORLD_SIZE="8")
    with pytest.raises(UserError, match=r"driver on your system is too old.*CUDA_VISIBLE_DEVICES"):
        distributed.join_job()
    gpus(0)
    with pytest.warns(UserWarning, match=r"too old.*uses the CPU"):
        distributed.join_job()
    gpus(0, WORLD_SIZE="8", CUDA_VISIBLE_DEVICES="")
    distributed.join_job()
    assert joined == ["gloo"]


def test_a_gpu_without_kernels_is_refused(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(UserError, match=r"cannot run on this GPU.*no kernel image"):
        distributed.join_job()


@pytest.mark.parametrize(
    ("count", "request_", "device"),
    [
        (1, {"SLURM_GPUS_PER_TASK": "1"}, 0),
        (1, {"SLURM_TRES_PER_TASK": "cpu=5,gres/gpu=1"}, 0),
        (8, {}, 3),
        (1, {}, None),
    ],
)
def test_a_slurm_task_finds_its_gpu(count, request_, device, gpus, monkeypatch):
    task = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_LOCALID": "3", "SLURM_JOB_ID": "1"}
    gpus(count, MASTER_ADDR="127.0.0.1", **task, **request_)
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(distributed, "_check_kernels", lambda: None)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    if device is None:
        with pytest.raises(UserError, match="more ranks"):
            distributed.join_job("slurm")
    else:
        distributed.join_job("slurm")
        assert chosen == [device] == [int(os.environ["LOCAL_RANK"])]


@pytest.mark.parametrize(
    ("cores", "environment", "workers"),
    [(4, {}, 3), (64, {}, 8), (32, {"LOCAL_WORLD_SIZE": "8"}, 3), (64, {"SLURM_CPUS_PER_TASK": "5"}, 4), (1, {}, 1)],
)
def test_workers_follow_the_cores_that_a_rank_may_use(cores, environment, workers, gpus, monkeypatch):
    gpus(8, **environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert loading.default_workers() == workers


def test_validation_follows_the_configs_workers(tmp_path, monkeypatch, no_report):
    seen, evaluate = [], ToyEvaluator.evaluate
    monkeypatch.setenv("MMCONSISTENT_WORKERS", "3")
    monkeypatch.setattr(
        ToyEvaluator, "evaluate", lambda *args: seen.append(loading.default_workers()) or evaluate(*args)
    )
    toy_runner(tmp_path, {"train_cfg.workers": 0}).train()
    assert (seen, loading.default_workers()) == ([0, 0, 0], 3)


def test_without_flock_a_live_run_keeps_its_folder_and_a_dead_one_does_not(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(folder_lock, "BEAT_SECONDS", 0.1)
    (tmp_path / ".lease").write_text("a job that died on another node")
    holder = RunFolder(tmp_path)
    holder.claim(resume=True)
    with pytest.raises(UserError, match="Another run is writing"):
        RunFolder(tmp_path).claim(resume=True)
    holder.release()
    assert not list(tmp_path.iterdir())


def test_every_tensor_of_a_checkpoint_goes_to_the_cpu(tmp_path):
    class OnDevice(torch.Tensor):
        """`weights_only` refuses it, as a machine without a GPU refuses a CUDA tensor."""

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    tensor = torch.ones(2).as_subclass(OnDevice)
    updater, extras = {"optimizer": {"w": {"moment": tensor}}}, {"own": [tensor]}
    save_checkpoint(tmp_path / "a.pth", Checkpoint(Meta("classification", (), {}), {"w": tensor}, updater, extras))
    assert torch.load(tmp_path / "a.pth", weights_only=True)["own"][0].tolist() == [1, 1]


def test_a_dead_rank_is_recognised_under_nccl_and_other_errors_are_not(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 8)
    with pytest.raises(UserError, match=r"Another rank.*remote process exited"), distributed.naming_lost_ranks():
        raise dist.DistBackendError("NCCL error: remote process exited or there was a network error\nframes")
    with pytest.raises(RuntimeError, match="shapes"), distributed.naming_lost_ranks():
        raise RuntimeError("shapes cannot be multiplied")
