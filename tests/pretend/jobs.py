"""The smallest run of each task and kind of detector, and what the tests do with them on the pretend device."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils.pin_memory import pin_memory

import mmconsistent
from mmconsistent.detection.detectors import levels, yolo
from mmconsistent.engine.runner import StepRunner
from tests.classification import leaves
from tests.detection import pretrained, stock
from tests.helpers import quick_recipe
from tests.openworld import small
from tests.pretend.device import DeviceTensor, counting

ONE_STEP = pretrained.EVERY_BOX_TEACHES | {
    "model.unlabeled.start_step": 0,
    "train_cfg.max_iters": 1,
    "evaluator.probe_images": 0,
}
HEAD = {"_delete_": True, "feat_channels": 8, "stacked_convs": 1, "norm_groups": 2, "strides": (8, 16)}
ADDITIONS = {
    "model.pseudo_filter": {"_delete_": True, "type": "CountThreshold", "min_score": 0.0, "ratio": 9.0},
    "model.close_up": {"_delete_": True},
    "model.mixup": True,
    "train_cfg.channels_last": True,
    "model.mosaic_weight": 0.5,
}
ANCHORS = {"model.detector.bbox_head": HEAD | {"type": "IoUAnchorHead"}, "model.detector.train_cfg": None}
FLOAT16 = {"optim_wrapper": {"type": "AmpOptimWrapper", "dtype": "float16", "loss_scale": 512, "max_grad_norm": 0.01}}
FUSED = {
    "type": "FusedTeacher",
    "teachers": [{"type": "FrozenTeacher", "student": "vit"}, {"type": "MovingAverageTeacher", "image_size": 64}],
}
VIT = {"type": "TimmBackbone", "name": "test_vit", "weights": None, "timm_args": {"depth": 3}}
AS_IN_FIT = {
    "model.other_detectors.vit": {
        "type": "RefinedDetector",
        "refiner": {"type": "BoxRefiner", "backbone": {**VIT, "name": "test_resnet", "timm_args": {}}, "crop_size": 16},
        "mosaic": 1.0,
        "backbone": VIT,
        "neck": {"type": "ViTPyramid", "out_channels": 8, "width": 32, "blocks": 1},
        "bbox_head": {"type": "FAM3DHead", "feat_channels": 8, "norm_groups": 2, "stacked_convs": 1},
        "test_cfg": {"score_thr": 0.001, "max_per_img": 5},
    },
    "model.other_detectors.vit.bbox_head.strides": (8, 16, 32),
    "train_cfg.max_iters": 2,
    "stages": {
        "vit": {"steps": 1, "evaluate": False, "model": {"student": "vit", "unlabeled": {"weight": 0.0}}},
        "main": {"steps": 1, "model": {"teacher": FUSED}},
    },
}
FEW_EPISODES = {"evaluator": {"shots": [1], "episodes": 2, "epsilons": [0.01]}}


def dense(settings, inputs, folder):
    return quick_recipe(inputs["scenes"], folder, ONE_STEP | settings, image_size=64)


def of_mmdetection(name, inputs, folder):
    settings = {key: value for key, value in ONE_STEP.items() if not key.startswith("model.detector")}
    return stock.small_recipe(name, inputs["scenes"], folder, settings, image_size=64)


def of_a_library(name, inputs, folder):
    return quick_recipe(inputs["scenes"], folder, ONE_STEP, detector=inputs[name], image_size=64)


def classifier(name, steps, inputs, folder):
    recipe = leaves.small_recipe(name, inputs["leaves"], folder, steps)
    recipe.model.backbone.update(VIT if "vit" in name else {"name": "convnet3", "timm_args": {"width": 8}})
    return recipe


def on_boxes(inputs, folder):
    sizes = {"batches.window": 32, "evaluator.window": 32, "evaluator.windows": 4}
    settings = sizes | {"data.percent": 50, "data.drop_val_copies": False}
    return leaves.small_recipe("boxes_supcon_tiny", inputs["scenes"], folder, 1, **settings)


def open_world(name, steps, settings, inputs, folder):
    return small.small_recipe(name, inputs["colours"], folder, steps, settings)


RECIPES = {
    "our additions": partial(dense, ADDITIONS),
    "anchors in float16": partial(dense, ANCHORS | FLOAT16),
    "fit's stages": partial(dense, AS_IN_FIT),
    "Faster R-CNN": partial(of_mmdetection, "Faster R-CNN"),
    "Ultralytics": partial(of_a_library, "Ultralytics"),
    "Transformers": partial(of_a_library, "Transformers"),
    "classifier": partial(classifier, "cassava_vit", 1),
    "SupCon": partial(classifier, "cassava_supcon", 3),
    "TSC": partial(classifier, "cassava_tsc", 3),
    "UniCLR": partial(classifier, "folder_uniclr", 1),
    "SupCon on boxes": on_boxes,
    "few-shot": partial(open_world, "fewshot_defensive", 1, FEW_EPISODES),
    "discovery": partial(open_world, "discovery_iic", 3, {}),
    "distillation": partial(open_world, "distill_iid", 3, {}),
}


class QuickRunner(StepRunner):
    def build_model(self, model):
        with _disable_current_modes():  # it is built on the host, which the device need not watch
            return super().build_model(model)


def train(recipe, validates=True, draws=False):
    """Returns the tally of the last step. It leaves out what takes longer than the steps do."""
    runner, tallies = QuickRunner(recipe, log_level="ERROR"), []
    take_step = runner.train_loop.train_step

    def counted_step(micro_batches, *args):
        with counting() as tally:
            tallies.append(tally)
            return take_step(pin_memory(micro_batches), *args)  # as the loader does for a GPU

    runner.train_loop.train_step, runner.save_progress = counted_step, lambda: None
    if not validates:
        runner.val = lambda: None
    if not draws:
        runner._write_results = lambda: None
    with patch("mmconsistent.engine.runner.write_report"):
        model = runner.train()
    assert all(isinstance(tensor, DeviceTensor) for tensor in model.state_dict().values())
    return tallies[-1]


def train_named(name, inputs, folder, validates):
    with patch.object(yolo, "_check_same_results"):
        with _disable_current_modes():
            recipe = RECIPES[name](inputs, folder)
        return train(recipe, validates)


def resume_demo(scenes, folder):
    train(quick_recipe(scenes, folder, resume=True), draws=True)


def take_the_papers_step(images, inputs, folder):
    paper = {"model.pseudo_filter": {"_delete_": True, "type": "GMMThreshold"}, "model.ignore_above": None}
    return train(dense(paper | {"batches.unlabeled": images}, inputs, folder), validates=False)


def train_with_a_grid_on_the_host(inputs, folder):
    with patch.object(levels, "cell_grid", partial(lambda grid, maps: grid(maps.cpu()), levels.cell_grid)):
        train(dense({}, inputs, folder))


def predict(model):
    return mmconsistent.load(model)(np.zeros((40, 60, 3), np.uint8)).scores


def outcome_of(expression):
    """How often a line of Python waits, unless the device refuses it."""
    on_host = torch.ones(3)
    names = {"torch": torch, "host": on_host, "x": on_host.to("pretend"), "large": torch.ones(2**15)}
    try:
        with counting() as tally:
            exec(expression, names)
    except (RuntimeError, TypeError) as error:
        assert "device" in str(error)
        return "refused"
    return tally.waits.total()
