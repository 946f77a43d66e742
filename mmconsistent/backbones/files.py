"""Moving a backbone from one model to another through a file."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from mmconsistent.backbones.creation import create_timm_model, is_timm_name
from mmconsistent.backbones.layouts import FORMAT, FORMAT_VERSION, read_backbone_file
from mmconsistent.backbones.positions import resize_position_table
from mmconsistent.backbones.seen_labels import FOLD_KEY, LabelledFold
from mmconsistent.backbones.timm_backbone import TimmBackbone
from mmconsistent.data.outputs import written_atomically
from mmconsistent.errors import UserError

_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")


def backbone_settings(name_or_file: str) -> dict[str, Any]:
    """The settings of ``TimmBackbone`` that ``--backbone`` replaces.

    Takes a timm name, or whatever ``read_backbone_file`` opens. Where a file does not tell its architecture, the
    config's own stays, and the weights must fit that.
    """
    path = Path(name_or_file).expanduser()
    is_file_name = path.suffix.lower() in _FILE_SUFFIXES or len(path.parts) > 1
    if not is_file_name and (is_timm_name(name_or_file) or not path.exists()):
        return {"name": name_or_file, "weights": "pretrained", "mean": None, "std": None, "timm_args": None}
    return {**read_backbone_file(path).settings, "weights": str(path.absolute())}


def export_backbone(model: nn.Module, out: Path, fold: LabelledFold | None = None) -> None:
    """Write the model's backbone, or its teacher's, for ``--backbone`` and for plain timm with ``num_classes=0``."""
    if out.suffix != ".safetensors":
        raise UserError(f"A backbone file's name must end in .safetensors, by which timm knows it; got {out.name}.")
    owner = getattr(model, "teacher", model)
    backbone = next((module for module in owner.modules() if isinstance(module, TimmBackbone)), None)
    if backbone is None:
        raise UserError("This model has no TimmBackbone to export.")
    weights = {key: value.detach().cpu().contiguous().clone() for key, value in backbone.model.state_dict().items()}
    if backbone.new_positions:  # plain timm expects the architecture's own grid
        usual_grid = create_timm_model(backbone.name, backbone.timm_args).patch_embed.grid_size
        weights["pos_embed"] = resize_position_table(
            weights["pos_embed"], backbone.model.patch_embed.grid_size, usual_grid
        )
    metadata = {
        "format": "pt",  # the Hugging Face libraries' tag for PyTorch tensors
        "layout": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "architecture": backbone.name.partition(".")[0],
        "mean": json.dumps(backbone.mean),
        "std": json.dumps(backbone.std),
        "timm_args": json.dumps(backbone.timm_args),
    } | ({} if fold is None else {FOLD_KEY: json.dumps(fold._asdict())})
    out.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(out) as file:
        file.write(save(weights, metadata))
