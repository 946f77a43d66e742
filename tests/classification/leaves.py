"""Generated leaves, and recipes shrunk to train on them in a moment."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from PIL import Image

from mmconsistent.engine.config import nested_dicts
from mmconsistent.recipes import load_recipe

CLASSES = ("blight", "mosaic", "healthy")
_COLOURS = ((190, 70, 50), (60, 80, 200), (60, 180, 60))


def leaf(label: int, rng: np.random.Generator) -> Image.Image:
    """Coarse random blotches in the class's colour, so that no two are copies."""
    blotches = (_COLOURS[label] + rng.normal(0, 35, (6, 8, 1))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blotches).resize((48, 36), Image.Resampling.NEAREST)


def write_kaggle(root: Path, counts: Sequence[int] = (20, 10, 5), first_number: int = 0, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    (root / "train_images").mkdir(parents=True)
    rows = ["image_id,label"]
    for index, label in enumerate(np.repeat(range(len(counts)), counts)):
        leaf(label, rng).save(root / "train_images" / f"{index}.png")
        rows.append(f"{index}.png,{label + first_number}")
    (root / "train.csv").write_text("\n".join(rows) + "\n")
    label_map = {label + first_number: name for label, name in enumerate(CLASSES)}
    (root / "label_num_to_disease_map.json").write_text(json.dumps(label_map))
    return root


def write_folders(root: Path, count: int, classes: Sequence[str] = CLASSES, seed: int = 1) -> Path:
    rng = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            leaf(label, rng).save(root / name / f"{index}.png")
    return root


def small_recipe(name: str, root: Path, work_dir: Path, max_iters: int, **cfg_options: Any) -> Config:
    """A shipped config on one of timm's test networks, untrained, at 32 px, with batches of 8."""
    recipe = load_recipe(name, data_root=root, work_dir=work_dir, max_iters=max_iters, image_size=32)
    backbone = recipe.model.backbone
    backbone.update(name="test_vit" if "vit" in backbone.name else "test_efficientnet", weights=None)
    for part in nested_dicts(dict(recipe)):
        if "batch_size" in part:
            part["batch_size"] = 8
        if "micro_batches" in part:
            part["micro_batches"] = min(part["micro_batches"], 2)
        if part.get("subclusters"):
            part["subclusters"].update(backbone="test_resnet", download=False)
        for key in part.keys() & {"hidden", "channels", "queue_size"}:
            part[key] = 16
    recipe.merge_from_dict(cfg_options)
    return recipe


def assert_same_weights(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> None:
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)
