"""Any timm model as a backbone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError, suggest

_PROBE_SIDE = 64


@MODELS.register_module()
class TimmBackbone(nn.Module):
    """Maps normalised images (B, 3, H, W) to a tuple of maps (B, channels[i], H / strides[i], W / strides[i]).

    Args:
        name: A timm architecture, with or without a weights tag, such as "resnet50.tv_in1k".
        weights: What ``init_weights`` loads: "pretrained" for timm's own, or None for a random start.
        strides: The maps to return, finest first.
        frozen_stages: As in MMDetection: -1 freezes nothing, 0 the stem, and k all up to stride 2^(k+1).
        norm_eval: Batch norm keeps its running statistics, also in training.
        frozen_norm_affine: Batch norm keeps its scale and shift too.
        mean, std: The input normalisation that the weights expect, for pixels in [0, 1]. None takes timm's.
        timm_args: Further arguments of ``timm.create_model``.
    """

    def __init__(
        self,
        name: str,
        weights: str | None = "pretrained",
        strides: Sequence[int] = (8, 16, 32),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        frozen_norm_affine: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        timm_args: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.name, self.weights, self.norm_eval = name, weights, norm_eval
        self.timm_args = dict(timm_args or {})
        self.model: Any = self._create(pretrained=False)
        self.mean = tuple(mean or self.model.pretrained_cfg["mean"])
        self.std = tuple(std or self.model.pretrained_cfg["std"])

        maps = self._probe()
        index_of_stride = {_PROBE_SIDE // feature.shape[-1]: index for index, feature in enumerate(maps)}
        if not set(strides) <= index_of_stride.keys():
            raise UserError(
                f"'{name}' has maps at strides {sorted(index_of_stride)}, but this model needs {list(strides)}. "
                "Take a pyramid such as a ResNet, EfficientNet, ConvNeXt or Swin."
            )
        self._indices = [index_of_stride[stride] for stride in strides]
        self.channels = [maps[index].shape[1] for index in self._indices]

        early_maps = [maps[index] for stride, index in index_of_stride.items() if stride <= 2 ** (frozen_stages + 1)]
        trainable = _parameters_behind(maps[index] for index in self._indices) - _parameters_behind(early_maps)
        self._norms = [module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        if frozen_norm_affine:
            trainable -= {parameter for norm in self._norms for parameter in norm.parameters()}
        for parameter in self.parameters():
            parameter.requires_grad_(parameter in trainable)
        self.train()

    def init_weights(self) -> None:
        if self.weights is None:
            return
        try:
            weights = self._create(pretrained=True).state_dict()
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Could not get the pretrained weights of '{self.name}' ({error}). Download its model.safetensors "
                "from https://huggingface.co/timm elsewhere, and pass that file to --backbone."
            ) from error
        load_weights(self.model, weights, f"'{self.name}'")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.forward_intermediates(images, self._indices, stop_early=True, intermediates_only=True))

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for norm in self._norms:
            if self.norm_eval or not any(parameter.requires_grad for parameter in norm.parameters()):
                norm.eval()
        return self

    def _create(self, pretrained: bool) -> Any:
        architecture, _, tag = self.name.partition(".")
        if ":" in self.name or not timm.is_model(architecture):
            raise UserError(f"'{self.name}' is no timm model or file. {suggest(architecture, timm.list_models())}")
        if tag and self.name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
            raise UserError(f"timm has no weights named '{self.name}'. {suggest(self.name, tagged)}")
        any_size = {"strict_img_size": False} if architecture.startswith("swin") else {}
        return timm.create_model(self.name, pretrained=pretrained, num_classes=0, **any_size | self.timm_args)

    @torch.enable_grad()
    def _probe(self) -> list[Tensor]:
        """Every map of a small input. Widths, strides and what each map depends on are read off them."""
        if not hasattr(self.model, "forward_intermediates"):
            raise UserError(f"timm's '{self.name}' does not give intermediate feature maps.")
        return self.model.eval().forward_intermediates(
            torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE), intermediates_only=True
        )


def _parameters_behind(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The parameters that ``outputs`` were computed from, found in the autograd graph."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(source for source, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}
