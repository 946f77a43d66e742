"""MMDetection's shipped configs, made narrow enough for tests. Their structure stays."""

import numpy as np
import torch

from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.kinds import build_detector, choose_detector
from mmconsistent.engine.config import nested_dicts
from mmconsistent.recipes import load_recipe
from tests.helpers import QUICK

SHIPPED = {
    "RetinaNet": "retinanet_r18_fpn_1x_coco",
    "RTMDet": "rtmdet_tiny_8xb32-300e_coco",
    "Faster R-CNN": "faster-rcnn_r50_fpn_1x_coco",
    "DINO": "dino-4scale_r50_8xb2-12e_coco",
}
_WIDTHS = dict.fromkeys(("in_channels", "out_channels", "feat_channels"), 32)  # but for DETRs, which are tied to 256
_COUNTS = {
    **{"fc_out_channels": 64, "feedforward_channels": 64, "stacked_convs": 1, "num_layers": 2, "num_groups": 4},
    **{"num_queries": 20, "num_dn_queries": 10, "num": 32, "nms_pre": 100, "max_per_img": 20, "score_thr": 0.001},
}


def shrink(settings):
    """In place, and from a random start."""
    smaller = _COUNTS | ({} if "encoder" in settings else _WIDTHS)
    for part in nested_dicts(settings):
        part.update({key: value for key, value in smaller.items() if isinstance(part.get(key), int | float)})
        if part.get("type") == "SyncBN":
            part["momentum"] = 1.0  # or a few steps leave all scores the same
        if part.get("type") in ("FCOSHead", "ATSSHead", "VFNetHead", "TOODHead"):
            part["norm_cfg"] = {"type": "GN", "num_groups": 4}
    backbone, neck = settings["backbone"], settings["neck"]
    if backbone["type"] == "ResNet":
        backbone.update(depth=18, base_channels=8, frozen_stages=-1, norm_eval=False, norm_cfg={"type": "BN"})
        neck["in_channels"] = [8 * 2**index for index in backbone["out_indices"]]
    if backbone["type"] == "CSPNeXt":
        backbone["widen_factor"], neck["in_channels"] = 0.125, [32, 64, 128]
        settings["bbox_head"]["exp_on_reg"] = True  # or its first boxes have no size
    if "encoder" in settings:
        settings["encoder"]["num_layers"] = 1
    backbone.pop("init_cfg", None)
    return settings


def small_settings(name):
    return shrink(choose_detector(SHIPPED.get(name, name), 4).settings)


def small_detector(name, classes="abc", **settings):
    torch.manual_seed(0)
    detector = build_detector(small_settings(name) | settings, classes)
    detector.init_weights()
    return detector


def small_recipe(name, scenes, work_dir, settings=None, **options):
    """The demo's recipe around a stock detector, whose teacher's boxes count from the third of four steps."""
    own = {key: value for key, value in QUICK.items() if not key.startswith("model.detector")}
    own |= {"batches.labeled": 2, "batches.unlabeled": 2, "train_cfg.workers": 0}
    options = {"data_root": scenes, "work_dir": work_dir, **options}
    recipe = load_recipe("demo", detector=SHIPPED.get(name, name), cfg_options=own | (settings or {}), **options)
    shrink(recipe.model.detector)
    return recipe


def view(height=64, width=96, boxes=(), colour=None):
    image = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if colour:
        image[:] = torch.tensor(colour)[:, None, None]
    return View(image, np.eye(3), (width, height), np.array(boxes, "f4").reshape(-1, 4), np.arange(len(boxes)))
