"""Frozen backbones, whose maps a training run computes only once for each view."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmconsistent.backbones.map_store import shared_store
from mmconsistent.backbones.timm_backbone import TimmBackbone
from mmconsistent.engine.distributed import cpu_has_bfloat16
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError

CELL = 32  # images are padded to multiples of this


@MODELS.register_module()
class FrozenBackbones(nn.Module):
    """Several ``TimmBackbone`` side by side, none of which trains. It returns all their maps, in order."""

    def __init__(self, backbones: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        members = [build(MODELS, settings) for settings in backbones]
        self.members: Any = nn.ModuleList(members)
        if not all(isinstance(member, TimmBackbone) for member in members):
            raise UserError("FrozenBackbones takes a list of TimmBackbone settings.")
        if len({(member.mean, member.std) for member in members}) != 1:
            raise UserError("The members of FrozenBackbones must expect the same mean and std.")
        for member in members:
            member.train_last_blocks(0)
        self.mean, self.std, self.is_plain = members[0].mean, members[0].std, False
        self.channels = [channels for member in members for channels in member.channels]
        self._store_key: str | None = None  # not the store, whose open file cannot be copied with the network

    def init_weights(self) -> None:
        for member in self.members:
            member.init_weights()

    def store_maps(self) -> None:
        """From now on, keep each image's maps on disk. Call it once the weights are loaded."""
        weights = hashlib.sha256(repr([[member.name, *member.strides] for member in self.members]).encode())
        for tensor in self.state_dict().values():
            weights.update(tensor.cpu().numpy().tobytes())
        self._store_key = weights.hexdigest()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self._store_key is None or not images.is_cpu:  # a GPU computes them faster than a disk returns them
            return self._compute(images)
        height, width = images.shape[2:]
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        store, per_image = shared_store(self._store_key), []
        for image in images:
            # Without the batch's padding, which would make an image's maps depend on its neighbours.
            own_height, own_width = (_used_length(image, axis) for axis in (1, 2))
            maps = store.get(image[:, :own_height, :own_width], self._compute_alone)
            per_image.append([_padded(one.to(dtype), height / own_height, width / own_width) for one in maps])
        stacked = (torch.stack(level) for level in zip(*per_image, strict=True))
        return tuple(maps.contiguous(memory_format=torch.channels_last) for maps in stacked)

    def _compute(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(maps for member in self.members for maps in member(images))

    @torch.no_grad()
    def _compute_alone(self, image: Tensor) -> list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
            return [maps[0] for maps in self._compute(image[None].contiguous(memory_format=torch.channels_last))]


def _used_length(image: Tensor, axis: int) -> int:
    """How far along the axis a (3, H, W) image reaches before its padding of zeros, in whole cells."""
    cells = image.shape[axis] // CELL
    while cells > 1 and not image.narrow(axis, (cells - 1) * CELL, CELL).any():
        cells -= 1
    return cells * CELL


def _padded(maps: Tensor, taller: float, wider: float) -> Tensor:
    height, width = maps.shape[1:]
    return pad(maps, (0, round(width * wider) - width, 0, round(height * taller) - height))
