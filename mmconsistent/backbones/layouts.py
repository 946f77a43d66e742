"""Reading backbone weights in the layouts that other tools write."""

import argparse
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from mmconsistent.backbones.creation import create_timm_model, is_timm_name
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, load_plain_data, load_weights
from mmconsistent.engine.config import nested_dicts
from mmconsistent.errors import UserError

FORMAT = "mmconsistent-backbone"
FORMAT_VERSION = 1
_ENCODER_PREFIXES = ("encoder_q.", "base_encoder.", "encoder.")  # MoCo v1 and v2, MoCo v3, SupContrast
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_MOCO_VITS = {"vit_small": ("vit_small_patch16_224", {"num_heads": 12}), "vit_base": ("vit_base_patch16_224", None)}
_DERIVED_BUFFERS = ("attn_mask", "relative_position_index", "relative_coords_table")  # older Swin files store them


@dataclass(frozen=True)
class BackboneFile:
    weights: dict[str, Tensor]  # under timm's names; a classifier may still be among them
    settings: dict[str, Any] = field(default_factory=dict)  # for TimmBackbone; empty if the file does not tell


def read_backbone_file(path: Path) -> BackboneFile:
    """Open a safetensors file, a PyTorch file of tensors and plain values, or one of our runs. No code in it runs."""
    if not path.exists():
        raise UserError(f"There is no backbone file at {path}.")
    if path.is_dir():
        return _from_run(load_checkpoint(path), path)
    if path.suffix.lower() == ".safetensors":
        return _from_safetensors(path)
    with torch.serialization.safe_globals([argparse.Namespace]):  # SupContrast stores its options in one
        content = load_plain_data(path)
    if isinstance(content, dict) and "format_version" in content:
        return _from_run(load_checkpoint(path), path)
    return _from_pytorch(content, path)


def load_backbone_file(model: Any, path: Path) -> None:
    """Fill every tensor of a timm model from the file, or raise an error that says what does not fit."""
    own, weights = model.state_dict(), read_backbone_file(path).weights
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
    # timm's converter renames the tensors of original checkpoints, and resizes position tables.
    convert, remark = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None), ""
    if convert and any(key not in weights or weights[key].shape != own[key].shape for key in own.keys() - counters):
        try:
            weights = convert(dict(weights), model)
        except (LookupError, ValueError, RuntimeError, AssertionError, AttributeError) as error:  # it checks nothing
            remark = f" timm could not convert the file either ({error!r})."
    classifiers = model.pretrained_cfg.get("classifier") or ()
    dropped = tuple(f"{name}." for name in ([classifiers] if isinstance(classifiers, str) else classifiers))
    kept = {
        key: value
        for key, value in weights.items()
        if key in own or not (key.startswith(dropped) or key.endswith(_DERIVED_BUFFERS))
    }
    try:
        load_weights(model, counters | kept, str(path))
    except UserError as error:
        raise UserError(
            f"{error}{remark} The model is timm's '{model.pretrained_cfg['architecture']}'. If the file holds another, "
            "put timm's config.json beside it, or name the file after it, such as convnext_tiny.fb_in1k.safetensors."
        ) from error


def _from_safetensors(path: Path) -> BackboneFile:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut off, or is no safetensors file ({error}).") from error
    if metadata.get("layout") != FORMAT:
        return _from_pytorch(weights, path)
    if metadata.get("format_version") != str(FORMAT_VERSION):
        raise UserError(f"{path} has format version {metadata.get('format_version')}. Upgrade mmconsistent to open it.")
    try:
        values = [json.loads(metadata[key]) for key in ("mean", "std", "timm_args")]
        return BackboneFile(weights, _settings(metadata["architecture"], *values))
    except (KeyError, ValueError) as error:
        raise UserError(f"The metadata of {path} is damaged ({error!r}). Export it again.") from error


def _from_run(checkpoint: Checkpoint, path: Path) -> BackboneFile:
    marker, state = "backbone.model.", checkpoint.weights
    prefixes = [key[: key.index(marker) + len(marker)] for key in state if marker in key]
    configs = [part for part in nested_dicts(checkpoint.meta.config["model"]) if part.get("type") == "TimmBackbone"]
    if not prefixes or not configs:
        raise UserError(f"The model in {path} has no TimmBackbone.")
    prefix = next((prefix for prefix in prefixes if prefix.startswith("teacher.")), prefixes[0])
    return BackboneFile(_below(prefix, state), _settings(*map(configs[0].get, ("name", "mean", "std", "timm_args"))))


def _from_pytorch(content: Any, path: Path) -> BackboneFile:
    wrapper = content if isinstance(content, dict) else {}
    state = next((wrapper[key] for key in ("state_dict", "model") if isinstance(wrapper.get(key), dict)), wrapper)
    weights = {
        re.sub(r"(^|\.)module\.", r"\1", key): value  # DataParallel adds it, around the model or around its encoder
        for key, value in state.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    if not weights:
        raise UserError(f"{path} holds no weights.")
    prefix = next((prefix for prefix in _ENCODER_PREFIXES if _below(prefix, weights)), None)
    if prefix is None:
        return BackboneFile(weights, _settings_beside(path) or _resnet_settings(weights))

    weights = {key.replace(".shortcut.", ".downsample."): value for key, value in _below(prefix, weights).items()}
    if "layer1.0.conv1.weight" in weights and "conv1.weight" in weights and weights["conv1.weight"].shape[-1] == 3:
        raise UserError(
            f"{path} holds SupContrast's ResNet for 32-pixel CIFAR images. Its 3×3 stem has no stride and no pooling, "
            "so it does not fit an ImageNet ResNet, whose stem is 7×7. Use a checkpoint trained on ImageNet."
        )
    if vit := _MOCO_VITS.get(str(wrapper.get("arch"))):
        return BackboneFile(weights, _settings(vit[0], IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, vit[1]))
    return BackboneFile(weights, _resnet_settings(weights))


def _settings_beside(path: Path) -> dict[str, Any]:
    """A file from timm's hub does not name its architecture, but its config.json, its name or its folder may."""
    if is_timm_name(path.stem):
        return _settings(path.stem)
    if (config := path.with_name("config.json")).is_file() and (settings := _settings_in(config)):
        return settings
    folder = path.absolute().parent.name
    return _settings(folder) if is_timm_name(folder) else {}


def _settings_in(path: Path) -> dict[str, Any]:
    """Nothing for another tool's config.json. A damaged one is an error, since it may hold the normalisation."""
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict) or not is_timm_name(str(config.get("architecture"))):
            return {}
        inputs = dict(config.get("pretrained_cfg", config))
        return _settings(config["architecture"], inputs.get("mean"), inputs.get("std"), config.get("model_args"))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download it again, or move it from the weights.") from error


def _resnet_settings(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The standard ResNet that has exactly these convolutions, if any."""
    shapes = {key: value.shape for key, value in weights.items() if value.ndim == 4}
    for name in _RESNETS if "layer1.0.conv1.weight" in shapes else ():
        with torch.device("meta"):
            candidate = create_timm_model(name, {}).state_dict()
        if shapes == {key: value.shape for key, value in candidate.items() if value.ndim == 4}:
            return _settings(name, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    return {}


def _settings(name: Any, mean: Any = None, std: Any = None, timm_args: Any = None) -> dict[str, Any]:
    return {"name": name, "mean": mean and list(mean), "std": std and list(std), "timm_args": timm_args or None}


def _below(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
