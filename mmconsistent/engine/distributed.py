"""Joining a job, and the few collectives that training needs. Each is a no-op in a single process."""

import os
import subprocess
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from mmengine.dist import get_world_size
from torch import Tensor

from mmconsistent.errors import UserError

Item = TypeVar("Item")


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def join_job(launcher: str = "none") -> None:
    """Join the ranks that torchrun, or Slurm's srun, started: over NCCL with GPUs and gloo without."""
    if launcher == "slurm":
        _export_slurm_ranks()
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(f"This node has {gpus} GPUs but more ranks. Start {gpus}: the global batch stays the same.")
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(hours=1))


def leave_job() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _export_slurm_ranks() -> None:
    if "SLURM_PROCID" not in os.environ:
        raise UserError("--launcher slurm works only under srun. Use tools/slurm_train.sh.")
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_NTASKS"]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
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
    counts[dist.get_rank()] = len(rows)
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
