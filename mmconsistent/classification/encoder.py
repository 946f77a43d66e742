"""From pixels to one feature vector for each image."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmconsistent.backbones import TimmBackbone
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.checks import check_choice, check_count
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.errors import UserError

USUAL_BLOCKS = 10


def trained_blocks(part: str, blocks: int) -> int | None:
    """How many of the last blocks a stage's ``encoder`` and ``blocks`` train; None for all."""
    counts = {"full": None, "partial": blocks, "frozen": 0}
    check_choice("The stage's encoder", part, counts)
    check_count("blocks", blocks)
    if part != "partial":
        check_idle(f"with encoder='{part}'", blocks=(blocks, USUAL_BLOCKS))
    return counts[part]


class GridPooling(nn.Module):
    """A 1×1 convolution, ReLU, and the mean of each of ``cells`` × ``cells`` regions: it keeps where a lesion lies."""

    def __init__(self, in_channels: int, channels: int = 512, cells: int = 4) -> None:
        super().__init__()
        check_count("grid_pooling.channels", channels)
        check_count("grid_pooling.cells", cells)
        self.reduce = nn.Conv2d(in_channels, channels, 1)
        self.cells = cells
        self.width = channels * cells * cells

    def forward(self, feature_map: Tensor) -> Tensor:
        reduced = F.relu(self.reduce(feature_map))  # (B, channels, H, W)
        # Adaptive average pooling as two products, since ONNX has it only for sizes that the cells divide.
        rows, columns = (self._cell_weights(size, reduced) for size in reduced.shape[2:])
        return (rows @ reduced @ columns.T).flatten(1)

    def _cell_weights(self, size: int, like: Tensor) -> Tensor:
        """(cells, size). Cell i averages positions ⌊i·size/cells⌋ to ⌈(i + 1)·size/cells⌉ − 1."""
        cell = torch.arange(self.cells, device=like.device)[:, None]
        position = torch.arange(size, device=like.device)
        inside = (((position + 1) * self.cells > cell * size) & (position * self.cells < (cell + 1) * size)).to(like)
        return inside / inside.sum(dim=1, keepdim=True)


class Encoder(nn.Module):
    """Maps RGB pixels (B, 3, H, W) in 0..255 to features (B, width), by global average or grid pooling."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Mapping[str, Any], grid_pooling: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.backbone: TimmBackbone = build(MODELS, backbone, strides=None)
        self.grid, self.width = None, self.backbone.channels[0]
        if grid_pooling is not None:
            self.grid = call_with_settings(GridPooling, grid_pooling, "grid_pooling", in_channels=self.width)
            self.width = self.grid.width
        for name, values in (("mean", self.backbone.mean), ("std", self.backbone.std)):
            self.register_buffer(name, 255 * torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        feature_map = self.feature_map(images)
        return feature_map.mean(dim=(2, 3)) if self.grid is None else self.grid(feature_map)

    def feature_map(self, images: Tensor) -> Tensor:
        normalised = (images.float() - self.mean) / self.std
        if self.training and images.is_cpu:
            normalised = normalised.contiguous(memory_format=torch.channels_last)  # faster convolutions
        return self.backbone(normalised)[0]

    @torch.no_grad()
    def positions(self, image_size: int) -> int:
        """How many cells the map of a square image has."""
        training = self.training
        cells = self.eval().feature_map(self.mean.new_zeros(1, 3, image_size, image_size)).shape[2:].numel()
        self.train(training)
        return cells

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        own_normalisation = torch.cat([self.mean, self.std])
        load_weights(self, weights, "The earlier model's encoder")
        if not torch.allclose(own_normalisation, torch.cat([self.mean, self.std])):
            raise UserError("The earlier model normalises its input differently. Pass it to --backbone as well.")

    def train_part(self, part: str, blocks: int) -> None:
        """``part`` is "full", "frozen", or "partial" for the last ``blocks`` blocks and the final norm."""
        self.train_last_blocks(trained_blocks(part, blocks))

    def train_last_blocks(self, count: int | None) -> None:
        """As the backbone's. Grid pooling is frozen only with all of it."""
        self.backbone.train_last_blocks(count)
        if self.grid is not None:
            self.grid.requires_grad_(count != 0)

    @property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())
