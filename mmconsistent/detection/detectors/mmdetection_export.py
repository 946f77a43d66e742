"""A detector as a config and weights that MMDetection's inference API runs."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from mmengine.config import ConfigDict
from torch import nn

from mmconsistent.data.outputs import written_atomically
from mmconsistent.data.writers import refuse_existing
from mmconsistent.detection.data.framing import Framing
from mmconsistent.engine.config import config_text, nested_dicts


def write_plain_detector(
    network: nn.Module, config: ConfigDict, classes: Sequence[str], framing: Framing, weights_file: Path
) -> list[Path]:
    config_file, model = weights_file.with_suffix(".py"), copy.deepcopy(config)
    refuse_existing(config_file)
    for part in nested_dicts(model):
        if part.get("type") == "TimmBackbone":
            part["weights"] = None
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "Resize", "scale": (framing.image_size, framing.short_side or framing.image_size), "keep_ratio": True},
        {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")},
    ]
    dataset = {"type": "CocoDataset", "metainfo": {"classes": classes}, "pipeline": pipeline}
    text = config_text(
        {
            "default_scope": "mmdet",
            "custom_imports": {"imports": ["mmconsistent.detection"]},
            "model": model,
            "test_dataloader": {"dataset": dataset},
            "visualizer": {"type": "DetLocalVisualizer", "name": "visualizer"},
        }
    )
    weights = {key: tensor.cpu() for key, tensor in network.state_dict().items()}
    with written_atomically(weights_file) as file:
        torch.save({"meta": {"dataset_meta": {"classes": classes, "palette": "random"}}, "state_dict": weights}, file)
    with written_atomically(config_file) as file:
        file.write(text.encode())
    return [weights_file, config_file]
