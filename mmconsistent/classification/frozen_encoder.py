"""Frozen encoders, whose features a training run computes once for each image."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from mmconsistent.backbones.creation import is_plain_vit
from mmconsistent.classification.encoder import Encoder
from mmconsistent.engine.distributed import cpu_has_bfloat16
from mmconsistent.errors import UserError

DEPTHS = (0.5, 0.75, 1)  # earlier blocks keep the textures that tell fine classes apart
MAX_REMEMBERED = 100_000  # images; further ones are computed each time


class RememberingEncoder(Encoder):
    """An encoder that, while nothing in it trains, can compute each image's features once."""

    _memory: dict[bytes, Tensor] | None = None

    def remember_features(self) -> None:
        """From now on, keep each image's features by its pixels. Call it once the weights are loaded."""
        weights = hashlib.sha256(repr([self.width, self.backbone.name, self.backbone.timm_args]).encode())
        for tensor in self.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy().data)
        self._memory = _shared_memory(weights.hexdigest())

    def forget_features(self) -> None:
        self._memory = None

    def forward(self, images: Tensor) -> Tensor:
        if self._memory is None:
            return self._compute(images)
        keys = [hashlib.sha256(image.tobytes()).digest() for image in images.cpu().numpy()]
        computed = {}
        if new := [row for row, key in enumerate(keys) if key not in self._memory]:
            with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16()):
                features = self._compute(images[new])
            computed = dict(zip([keys[row] for row in new], features.half().cpu(), strict=True))
        if len(self._memory) < MAX_REMEMBERED:
            self._memory.update(computed)
        return torch.stack([computed[key] if key in computed else self._memory[key] for key in keys]).to(self.mean)

    def _compute(self, images: Tensor) -> Tensor:
        return super().forward(images)


class FrozenEncoder(RememberingEncoder):
    """Joins the class token, the mean patch and the largest value of each channel, from three blocks."""

    def __init__(self, backbone: Mapping[str, Any], grid_pooling: None = None) -> None:
        super().__init__(backbone)
        if not is_plain_vit(self.backbone.name) or self.backbone.new_positions:
            raise UserError(
                f"This recipe freezes a plain ViT with its own position table, which '{self.backbone.name}' is not. "
                "Train that backbone with a recipe such as cassava_supcon_tiny."
            )
        vit = self.backbone.model
        self.blocks = sorted({max(0, round(depth * len(vit.blocks)) - 1) for depth in DEPTHS})
        self.width *= len(self.blocks) * (3 if vit.num_prefix_tokens else 2)
        self.train_last_blocks(0)

    def _compute(self, images: Tensor) -> Tensor:
        vit, pooled = self.backbone.model, []
        outputs = vit.forward_intermediates(
            (images.float() - self.mean) / self.std,
            self.blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        for output in outputs:
            patches, prefix = output if vit.num_prefix_tokens else (output, None)  # (B, tokens, channels)
            pooled += [] if prefix is None else [prefix[:, 0]]
            pooled += [patches.float().mean(dim=1), patches.max(dim=1).values]  # the ONNX tracer fails on amax
        return torch.cat(pooled, dim=1)


@lru_cache(maxsize=1)
def _shared_memory(weights_hash: str) -> dict[bytes, Tensor]:
    """All stages, validations and the labelled-only run use the same."""
    return {}
