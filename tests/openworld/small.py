"""The shipped recipes, shrunk to train in a moment on generated images."""

import numpy as np
from PIL import Image

from mmconsistent.engine.config import nested_dicts
from mmconsistent.recipes import load_recipe

SETTINGS = {
    "fewshot": {
        "data": {"min_classes": 3, "min_images": 5},
        "batches": {"ways": 3, "shots": 2, "queries": 2},
        "evaluator": {
            "ways": 3,
            "shots": [2, 1],
            "queries": 2,
            "episodes": 4,
            "val_episodes": 2,
            "attacked_episodes": 2,
        },
    },
    "discovery": {
        "data": {"new_classes": 3, "drop_val_copies": False},
        "model": {"hidden": 16, "projected": 8, "heads": 2, "overclustering": 2},
    },
    "distill": {"data": {"drop_val_copies": False}, "model": {"per_class": 2, "pupils": 2, "guides": 1}},
}


def small_recipe(name, root, work_dir, steps, settings=None, **options):
    recipe = load_recipe(name, data_root=root, work_dir=work_dir, max_iters=steps, image_size=16, **options)
    recipe.merge_from_dict(SETTINGS[name.partition("_")[0]])
    for part in nested_dicts(dict(recipe)):
        if "batch_size" in part:
            part["batch_size"] = 16
        if part.get("type") == "TimmBackbone" and part["name"] != "conv64f":
            part.update(name="convnet3", weights=None, timm_args={"width": 8})
    recipe.merge_from_dict(settings or {})
    return recipe


def write_colours(root, classes, count, seed=0):
    """Class folders of blotches, each class in a colour of its own."""
    rng = np.random.default_rng(seed)
    for label in classes:
        colour = np.random.default_rng(label).uniform(30, 225, 3)
        (root / f"c{label:02}").mkdir(parents=True)
        for index in range(count):
            blotches = (colour + rng.normal(0, 20, (6, 6, 1))).clip(0, 255).astype(np.uint8)
            Image.fromarray(blotches).resize((24, 24), Image.Resampling.NEAREST).save(
                root / f"c{label:02}/{seed}_{label}_{index}.png"
            )
    return root
