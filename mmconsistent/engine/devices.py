"""The device that a user names."""

import torch

from mmconsistent.engine.distributed import current_device
from mmconsistent.errors import UserError


def chosen_device(name: str | int | None) -> torch.device:
    """None is the GPU if there is one, and a number is that GPU."""
    if name is None:
        return current_device()
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdigit() else name)
        torch.ones(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # the first from a build without CUDA
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"torch cannot run on the device '{name}' ({cause}). Try 'cpu' or 'cuda:0'.") from error
    return device
