"""Joining a job, and the few collectives that training needs. Each is a no-op in a single process."""

import os
import re
import subprocess
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from mmengine.dist import get_world_size
from torch import Tensor

from mmconsistent.errors import UserError

Item = TypeVar("Item")
_GLOO_FAILURE = re.compile(r"gloo/transport|by peer|Broken pipe|Connection closed")
_FIX_TORCH = "Install a build of torch that suits the GPU and its driver."


def cpu_has_bfloat16() -> bool:
    """In hardware, where it about halves the time of a frozen network. Elsewhere it is far slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def join_job(launcher: str = "none") -> None:
    """Join the ranks that torchrun, or Slurm's srun, started: over NCCL with GPUs and gloo without."""
    if launcher == "slurm":
        _export_slurm_ranks()
    if dist.is_initialized():
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        if problem := _unusable_gpu():
            warnings.warn(f"{problem} This run uses the CPU.", stacklevel=1)
        _check_kernels()
        return
    if problem := _unusable_gpu():
        raise UserError(f'{problem} To run on the CPU all the same, set CUDA_VISIBLE_DEVICES="".')
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(f"This node has {gpus} GPUs but more ranks. Start {gpus}: the global batch stays the same.")
        torch.cuda.set_device(local_rank)
    _check_kernels()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(hours=1))


def leave_job() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Turn a failed collective into a message. NCCL raises an error of its own kind, but gloo a plain one."""
    try:
        yield
    except RuntimeError as error:
        if get_world_size() == 1 or not (isinstance(error, dist.DistError) or _GLOO_FAILURE.search(str(error))):
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Another rank has stopped or cannot be reached; see its message. Then run again with --resume. ({cause})"
        ) from error


def _unusable_gpu() -> str | None:
    """Why torch cannot use this machine's NVIDIA device, if there is one that the user has not hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_nvidia_device():
        return None
    cause = "it finds no device"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # the first from a build without CUDA
        cause = str(error).strip().partition("\n")[0]
    return f"This machine has an NVIDIA GPU that torch {torch.__version__} cannot use ({cause}). {_FIX_TORCH}"


def _has_nvidia_device() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _check_kernels() -> None:
    """A build of torch may see a GPU that is too old or too new for its code."""
    try:
        torch.ones(1, device=current_device()).add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"torch {torch.__version__} cannot run on this GPU ({cause}). {_FIX_TORCH}") from error


def _export_slurm_ranks() -> None:
    if "SLURM_PROCID" not in os.environ:
        raise UserError("--launcher slurm works only under srun. Use tools/slurm_train.sh.")
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
    # Under --gpus-per-task, each task sees its own GPU as number 0. MMEngine's logger reads LOCAL_RANK so too.
    has_own_gpu = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    os.environ["LOCAL_RANK"] = "0" if has_own_gpu and torch.cuda.device_count() == 1 else os.environ["SLURM_LOCALID"]
    # Jobs that share a node must not share a port.
    os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000))
    if "MASTER_ADDR" not in os.environ:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]], text=True)
        os.environ["MASTER_ADDR"] = hosts.split()[0]


@torch.no_grad()
def average_over_ranks(tensors: Sequence[Tensor]) -> None:
    """Replace each floating-point tensor by its mean over the ranks, in one exchange."""
    if get_world_size() == 1 or not tensors:
        return
    joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(joined)
    pieces = joined.div_(get_world_size()).split([tensor.numel() for tensor in tensors])
    shaped = [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
    torch._foreach_copy_(list(tensors), shaped)


@torch.no_grad()
def gather_rows(rows: Tensor) -> Tensor:
    """Join every rank's (n, ...) tensor in rank order, without gradient. n may differ between ranks."""
    if get_world_size() == 1:
        return rows.detach()
    counts = torch.zeros(get_world_size(), dtype=torch.long, device=rows.device)
    counts[dist.get_rank()].fill_(len(rows))  # an assignment would be a copy, and wait
    dist.all_reduce(counts)
    sizes = counts.tolist()
    padded = rows.new_zeros((max(*sizes, 1), *rows.shape[1:]))
    padded[: len(rows)] = rows
    gathered = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(gathered, padded)
    return torch.cat([piece[:size] for piece, size in zip(gathered, sizes, strict=True)])


def gather_lists(items: list[Item]) -> list[Item]:
    """Join every rank's list in rank order."""
    if get_world_size() == 1:
        return items
    gathered: list[list[Item]] = [[] for _ in range(get_world_size())]
    dist.all_gather_object(gathered, items)
    return [item for per_rank in gathered for item in per_rank]
