"""A detector as a config and weights that MMDetection's inference API runs."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from mmengine.config import ConfigDict
from mmengine.registry import TASK_UTILS
from torch import nn

from mmconsistent.data.outputs import written_atomically
from mmconsistent.data.writers import refuse_existing
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.mmdetection.parts import LIBRARIES
from mmconsistent.engine.config import config_text, nested_dicts
from mmconsistent.engine.registry import MODELS, find_registered, is_registered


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
            **({"custom_imports": {"imports": modules}} if (modules := _modules_to_import(model)) else {}),
            "model": model,
            "test_dataloader": {"dataset": dataset},
            "visualizer": {"type": "DetLocalVisualizer", "name": "visualizer"},
        }
    )
    # The state dict also holds its layers' versions, without which some heads rename their tensors when they load.
    weights, meta = network.cpu().state_dict(), {"dataset_meta": {"classes": classes, "palette": "random"}, "cfg": text}
    with written_atomically(weights_file) as file:
        torch.save({"meta": meta, "state_dict": weights}, file)
    with written_atomically(config_file) as file:
        file.write(text.encode())
    return [weights_file, config_file]


def _modules_to_import(model: ConfigDict) -> list[str]:
    """Ours and the user's, as far as the model has their parts. A stock model runs in MMDetection alone."""
    modules = {
        find_registered(registry, part["type"]).__module__
        for part in nested_dicts(model)
        for registry in (MODELS, TASK_UTILS)
        if is_registered(registry, part.get("type"))
    }
    own = {module for module in modules if not module.startswith((*LIBRARIES, "__main__"))}
    return sorted({"mmconsistent.detection" if module.startswith("mmconsistent.") else module for module in own})
