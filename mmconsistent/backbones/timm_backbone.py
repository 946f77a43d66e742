"""Any timm model as a backbone."""

from collections.abc import Iterable, Mapping, Sequence
from math import isqrt
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmconsistent.backbones.creation import create_timm_model, is_plain_vit, required_size
from mmconsistent.backbones.folding import fold_frozen_norms, is_depthwise
from mmconsistent.backbones.layouts import load_backbone_file
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.engine.units import Pixels, Unit
from mmconsistent.errors import UserError

PLAIN_STRIDE = 16
_PROBE_SIDE = 64
_PYRAMIDS = "Take a pyramid such as a ResNet, EfficientNet, ConvNeXt or Swin, or a plain ViT."


@MODELS.register_module()
class TimmBackbone(nn.Module):
    """Maps normalised images (B, 3, H, W) to a tuple of maps (B, channels[i], H / strides[i], W / strides[i]).

    A ViT interpolates its position table to the input's size in every pass, so the size may change during a run.

    Args:
        name: A timm architecture, with or without a weights tag, such as "resnet50.tv_in1k".
        weights: What ``init_weights`` loads: "pretrained" for timm's own, a file, or None for a random start.
        strides: The maps to return, finest first. None returns one map, the one that timm's classifier pools;
            for a ViT, its patch tokens. That works for any architecture, on square images.
            A plain ViT has no such maps. It returns three of its later blocks' instead, for ``ViTPyramid``, with the
            image resized so that they have stride 16.
        frozen_stages: As in MMDetection: -1 freezes nothing, 0 the stem, and k all up to stride 2^(k+1).
        norm_eval: Batch norm keeps its running statistics, also in training.
        frozen_norm_affine: Batch norm keeps its scale and shift too.
        frozen_depthwise: Depthwise convolutions keep their kernels. On a CPU, their gradients take half of a step.
        mean, std: The input normalisation that the weights expect, for pixels in [0, 1]. None takes timm's.
        timm_args: Further arguments of ``timm.create_model`` that shape the network.
        new_positions: ``dict(image_size=...)`` makes a ViT learn a new position table for that size.
    """

    def __init__(
        self,
        name: str,
        weights: str | None = "pretrained",
        strides: Annotated[Sequence[int] | None, Unit.MEANING] = (8, 16, 32),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        frozen_norm_affine: bool = False,
        mean: Annotated[Sequence[float] | None, Unit.MEANING] = None,
        std: Annotated[Sequence[float] | None, Unit.MEANING] = None,
        timm_args: Mapping[str, Any] | None = None,
        new_positions: Mapping[str, Pixels] | None = None,
        frozen_depthwise: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.weights, self.norm_eval = name, weights, norm_eval
        self.strides, self.is_plain = strides, strides is not None and is_plain_vit(name)
        self.timm_args, self.new_positions = dict(timm_args or {}), new_positions
        self.model: Any = create_timm_model(name, self.timm_args)
        self.mean = tuple(mean or self.model.pretrained_cfg["mean"])
        self.std = tuple(std or self.model.pretrained_cfg["std"])
        self._required_size = required_size(self.model)
        if new_positions:
            call_with_settings(self._lay_out_positions, new_positions, "new_positions")

        # Widths, strides and what each map depends on are read off a small input.
        with torch.enable_grad():
            probe = torch.zeros(1, 3, *(self._required_size or (_PROBE_SIDE, _PROBE_SIDE)))
            maps = self._block_maps(probe)
            map_strides = [round(probe.shape[-1] / feature.shape[-1]) for feature in maps]
            if self.is_plain:
                map_strides = [PLAIN_STRIDE] * len(maps)
            self._indices = None if strides is None else self._pyramid_indices(map_strides, strides)
            outputs = [self._final_map(probe)] if self._indices is None else [maps[index] for index in self._indices]
        self.channels = [output.shape[1] for output in outputs]
        self._behind_block = [self._names_behind([feature]) for feature in maps]

        early = [
            feature for feature, stride in zip(maps, map_strides, strict=True) if stride <= 2 ** (frozen_stages + 1)
        ]
        self._trainable = self._names_behind(outputs) - self._names_behind(early)
        if self.is_plain and not early:  # the last norm, which the probed maps have not passed
            self._trainable |= {key for key, _ in self.model.named_parameters() if key.startswith("norm.")}
        if frozen_stages >= 0:  # ConvNeXt's and Swin's stems have no map at stride 2
            self._trainable = {key for key in self._trainable if not key.startswith(("stem.", "patch_embed."))}
        if frozen_norm_affine:
            self._trainable -= {f"{key}.{part}" for key, _ in self._batch_norms() for part in ("weight", "bias")}
        if frozen_depthwise:
            self._trainable -= {f"{key}.weight" for key, part in self.model.named_modules() if is_depthwise(part)}
        fold_frozen_norms(self.model, lambda: self._final_map(probe + torch.linspace(-2, 2, probe.shape[-1])))
        self.training = True
        self.train_last_blocks(None)

    def init_weights(self) -> None:
        if self.weights == "pretrained":
            load_weights(self.model, self._pretrained_weights(), f"'{self.name}'")
        elif self.weights is not None:
            load_backbone_file(self.model, Path(self.weights))
        if self.new_positions:
            nn.init.trunc_normal_(self.model.pos_embed, std=0.02)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self._indices is None:
            return (self._final_map(images),)
        if self.is_plain:
            return self._plain_maps(images)
        return tuple(self.model.forward_intermediates(images, self._indices, stop_early=True, intermediates_only=True))

    def layer_depths(self) -> dict[str, int]:
        """For layer-wise rates: how many blocks lie between each parameter and the output, its own included."""
        return {
            f"model.{key}": sum(key in behind for behind in self._behind_block)
            for key, _ in self.model.named_parameters()
        }

    def train_last_blocks(self, count: int | None) -> None:
        """Freeze all but the last ``count`` blocks (a ViT's blocks, a pyramid's stages) and what follows them.

        0 freezes everything, and None only what the constructor froze. A new position table always trains.
        """
        trainable = set() if count == 0 else set(self._trainable)
        if count and not self._behind_block:
            raise UserError(f"timm does not expose the blocks of '{self.name}'. Train all of it, or none.")
        if count and count < len(self._behind_block):
            trainable -= self._behind_block[-count - 1]
        if self.new_positions:
            trainable.add("pos_embed")
        for key, parameter in self.model.named_parameters():
            parameter.requires_grad_(key in trainable)
        self.train(self.training)

    def train(self, mode: bool = True) -> "TimmBackbone":
        """Frozen parts stay in eval mode."""
        super().train(mode)
        if mode:
            for module in self.model.modules():
                if module.training and {parameter.requires_grad for parameter in module.parameters()} == {False}:
                    module.eval()
            for _, norm in self._batch_norms() if self.norm_eval else ():
                norm.eval()
        return self

    def _plain_maps(self, images: Tensor) -> tuple[Tensor, ...]:
        patch = self.model.patch_embed.patch_size[0]
        if patch != PLAIN_STRIDE:
            size = [(side + PLAIN_STRIDE - 1) // PLAIN_STRIDE * patch for side in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        blocks = self.model.forward_intermediates(
            images, self._indices, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return tuple(self._on_grid(tokens.transpose(1, 2), images).contiguous() for tokens in blocks)

    def _on_grid(self, patches: Tensor, images: Tensor) -> Tensor:
        """(B, C, h × w) -> (B, C, h, w). timm finds the grid with ``math.ceil``, which would fix a traced size."""
        embedding = self.model.patch_embed
        patch, rounds_up = embedding.patch_size[0], getattr(embedding, "dynamic_img_pad", False)
        rows = (images.shape[2] + (patch - 1 if rounds_up else 0)) // patch
        return patches.reshape(patches.shape[0], patches.shape[1], rows, -1)

    def _final_map(self, images: Tensor) -> Tensor:
        if self._required_size is not None and images.shape[-2:] != self._required_size:
            images = F.interpolate(images, self._required_size, mode="bilinear", antialias=True)
        features = self.model.forward_features(images)
        if features.ndim == 3:  # (B, prefix + patches, C)
            patches = features[:, getattr(self.model, "num_prefix_tokens", 0) :].transpose(1, 2)
            if getattr(self.model, "dynamic_img_size", False):
                return self._on_grid(patches, images)
            side = isqrt(patches.shape[2])
            return patches.unflatten(2, (side, side) if side * side == patches.shape[2] else (-1, 1))
        if features.ndim == 2:
            return features[:, :, None, None]
        channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return features.permute(0, 3, 1, 2) if channels_last else features

    def _block_maps(self, probe: Tensor) -> list[Tensor]:
        self.model.eval()
        if not hasattr(self.model, "forward_intermediates"):
            return []
        return self.model.forward_intermediates(probe, intermediates_only=True)

    def _pyramid_indices(self, map_strides: list[int], strides: Sequence[int]) -> list[int]:
        index_of_stride = {stride: index for index, stride in enumerate(map_strides)}
        if not self.is_plain and not set(strides) <= index_of_stride.keys():
            raise UserError(
                f"'{self.name}' has maps at strides {sorted(index_of_stride)}, but this model needs {list(strides)}. "
                + _PYRAMIDS
            )
        if self._required_size is not None:
            raise UserError(f"'{self.name}' takes only images of size {self._required_size}. {_PYRAMIDS}")
        if self.is_plain:  # half way, three quarters of the way, and the last
            return sorted({max(0, round(share * len(map_strides)) - 1) for share in (0.5, 0.75, 1)})
        return [index_of_stride[stride] for stride in strides]

    def _lay_out_positions(self, image_size: int) -> None:
        if not getattr(self.model, "dynamic_img_size", False) or getattr(self.model, "pos_embed", None) is None:
            raise UserError(f"new_positions needs a ViT with a position table, which '{self.name}' is not.")
        self.model.set_input_size(img_size=(image_size, image_size))

    def _pretrained_weights(self) -> dict[str, Tensor]:
        try:
            weights = create_timm_model(self.name, self.timm_args, pretrained=True).state_dict()
        except UserError:
            raise
        except Exception as error:  # the hub's client raises its HTTP library's own errors
            raise UserError(
                f"Could not get the pretrained weights of '{self.name}' ({error}). Download its model.safetensors and "
                "config.json from https://huggingface.co/timm elsewhere, and pass the first to --backbone."
            ) from error
        return weights | ({"pos_embed": self.model.pos_embed.detach()} if self.new_positions else {})

    def _batch_norms(self) -> list[tuple[str, nn.Module]]:
        return [item for item in self.model.named_modules() if isinstance(item[1], nn.modules.batchnorm._BatchNorm)]

    def _names_behind(self, outputs: Iterable[Tensor]) -> set[str]:
        """The parameters that ``outputs`` were computed from, found in the autograd graph."""
        pending: list[Any] = [output.grad_fn for output in outputs]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending.extend(source for source, _ in node.next_functions)
        leaves = {node.variable for node in seen if hasattr(node, "variable")}
        return {key for key, parameter in self.model.named_parameters() if parameter in leaves}
