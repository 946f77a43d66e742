"""The pretrained weights that a config names. They load or the run stops, and none comes from MMDetection's host."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmdet.models.backbones.pvt import PyramidVisionTransformer, pvt_convert
from mmdet.models.backbones.swin import SwinTransformer, swin_converter
from torch import Tensor, nn

from mmconsistent.backbones import TimmBackbone
from mmconsistent.detection.detectors.mmdetection.files import below, read_stored
from mmconsistent.errors import UserError

# The same weights, on timm's hub.
_TORCHVISION_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d")
_SWIN = "https://github.com/SwinTransformer/storage/releases/download/v1.0.0/"
TIMM_COPIES = {
    **{f"torchvision://{name}": f"{name}.tv_in1k" for name in (*_TORCHVISION_RESNETS, "resnext101_32x8d")},
    "https://download.pytorch.org/models/resnet50-11ad3fa6.pth": "resnet50.tv2_in1k",
    **{
        f"{_SWIN}{name}{suffix}.pth": f"{name}.{tag}"
        for sizes, window, suffix, tag in (
            (("tiny", "small", "base"), "7_224", "", "ms_in1k"),
            (("base", "large"), "12_384", "_22k", "ms_in22k"),
        )
        for name in (f"swin_{size}_patch4_window{window}" for size in sizes)
    },
}
# What detection configs add to a classifier's layers: deformable offsets, plug-ins, DetectoRS's parts, Swin's output
# norms. The last two are not learnt.
_ADDED = re.compile(
    r"conv_offset|_block\d*\.|rfp_conv|\.(weight_(diff|gamma|beta)|switch|(pre|post)_context|offset_[sl])|^norm\d\."
    r"|num_batches_tracked|relative_position_index"
)
_NOT_LEARNT = ("attn_mask", "relative_position_index")


class Source(NamedTuple):
    path: tuple[str, ...]  # of the part, in the config and in the network
    checkpoint: str
    prefix: str | None = None


def take_out_sources(part: Any, path: tuple[str, ...] = ()) -> list[Source]:
    """Remove every mention of pretrained weights from a config, so that MMEngine loads none, and return them."""
    if isinstance(part, list | tuple):
        return [source for index, item in enumerate(part) for source in take_out_sources(item, (*path, str(index)))]
    if not isinstance(part, dict):
        return []
    sources, given = [], part.get("init_cfg") or []
    steps = [given] if isinstance(given, Mapping) else given
    if isinstance(part.get("pretrained"), str):
        sources.append(Source(path, part.pop("pretrained")))
    if loading := [step for step in steps if "checkpoint" in step]:
        sources += [Source(path, step["checkpoint"], step.get("prefix")) for step in loading if step["checkpoint"]]
        part["init_cfg"] = [step for step in steps if "checkpoint" not in step] or None
    return sources + [source for key, item in part.items() for source in take_out_sources(item, (*path, key))]


def load_source(network: nn.Module, source: Source) -> None:
    if source.path == ("neck", "rfp_backbone"):  # DetectoRS builds one for each further pass
        parts = list(network.get_submodule("neck.rfp_modules").children())
    else:
        parts = [network.get_submodule(".".join(source.path))]
    tensors = _read(source, parts[0])
    for part in parts:
        _load(part, _in_own_layout(part, tensors), source)


def _read(source: Source, part: nn.Module) -> dict[str, Tensor]:
    if name := TIMM_COPIES.get(source.checkpoint):
        return timm_weights(name)
    path = Path(source.checkpoint).expanduser()
    if not path.is_file():
        own = ".".join(("model.detector", *source.path))
        thawed = f" {own}.frozen_stages=-1 {own}.norm_eval=False" if getattr(part, "norm_eval", False) else ""
        raise UserError(
            f"The config starts from '{source.checkpoint}', which is no file here, and is not downloaded. Either\n"
            "  take a backbone from timm, as in --backbone resnet50.tv_in1k,\n"
            "  start from a trained detector with --init FILE,\n"
            f"  download the file, and give --cfg-options {own}.init_cfg.checkpoint=FILE,\n"
            f"  or start from random weights with --cfg-options {own}.init_cfg=None{thawed}"
        )
    tensors = read_stored(path).tensors
    return below(f"{(source.prefix or source.path[0] if source.path else '').rstrip('.')}.", tensors) or tensors


def timm_weights(name: str) -> dict[str, Tensor]:
    """Under the names that the network's authors gave them."""
    backbone = TimmBackbone(name, strides=None)
    backbone.init_weights()
    # timm moved each of Swin's patch mergings from the end of a stage to the start of the next.
    return {
        re.sub(r"^layers\.(\d)(?=\.downsample)", lambda found: f"layers.{int(found[1]) - 1}", key): tensor
        for key, tensor in backbone.model.state_dict().items()
    }


def _in_own_layout(part: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if isinstance(part, SwinTransformer) and part.convert_weights:
        return below("backbone.", swin_converter(tensors))
    if isinstance(part, PyramidVisionTransformer) and part.convert_weights:
        return pvt_convert(tensors)
    return tensors


def _load(part: nn.Module, tensors: Mapping[str, Tensor], source: Source) -> None:
    """The file may have further stages, such as a classifier. Within the part's own, it must fit exactly."""
    own = part.state_dict()
    stages = {key.partition(".")[0] for key in own}
    tensors = {
        key: tensor
        for key, tensor in tensors.items()
        if key in own or (key.partition(".")[0] in stages and not key.endswith(_NOT_LEARNT))
    }
    misfits = [key for key in own if key not in tensors and not _ADDED.search(key)]
    misfits += [key for key, tensor in tensors.items() if key not in own or tensor.shape != own[key].shape]
    if misfits:
        raise UserError(
            f"'{source.checkpoint}' does not fit the config's {type(part).__name__}: {len(misfits)} tensors are "
            f"missing, unexpected or of another shape (first: {misfits[0]})."
        )
    part.load_state_dict(tensors, strict=False)
