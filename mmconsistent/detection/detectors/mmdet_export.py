"""The teacher alone, as a config and weights that MMDetection's inference API runs."""

import copy
from pathlib import Path

import torch

from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.engine.checkpoint import written_atomically
from mmconsistent.engine.config import config_text


def write_plain_detector(predictor: DetectorPredictor, weights_file: Path, config_file: Path) -> None:
    model = copy.deepcopy(predictor.config)
    model.data_preprocessor["bgr_to_rgb"] = True  # MMDetection's pipelines read BGR
    if model.backbone.type == "TimmBackbone":
        model.backbone.weights = None
    pipeline = [
        {"type": "LoadImageFromFile"},
        {
            "type": "Resize",
            "scale": (predictor.image_size, predictor.short_side or predictor.image_size),
            "keep_ratio": True,
        },
        {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")},
    ]
    dataset = {"type": "CocoDataset", "metainfo": {"classes": predictor.classes}, "pipeline": pipeline}
    text = config_text(
        {
            "default_scope": "mmdet",
            "custom_imports": {"imports": ["mmconsistent.detection"]},
            "model": model,
            "test_dataloader": {"dataset": dataset},
            "visualizer": {"type": "DetLocalVisualizer", "name": "visualizer"},
        }
    )
    weights = {key: tensor.cpu() for key, tensor in predictor.detector.state_dict().items()}
    with written_atomically(weights_file) as file:
        torch.save(
            {"meta": {"dataset_meta": {"classes": predictor.classes, "palette": "random"}}, "state_dict": weights}, file
        )
    config_file.write_text(text, encoding="utf-8")
