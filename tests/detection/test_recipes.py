import json
import math
import shutil
import sys
from pathlib import Path

import mmdet
import pytest
import torch

from mmconsistent.backbones.files import export_backbone
from mmconsistent.data.formats import read_detection
from mmconsistent.data.writers import write_detections
from mmconsistent.engine.config import plain_settings, read_config, shipped_configs
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.updater import Updater
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_history, read_metrics
from tests.detection.stock import shrink
from tests.helpers import finish, quick_arguments, quick_runner, small_and_offline, start

DETECTION_CONFIGS = [
    name
    for name, path in shipped_configs().items()
    if "teacher" in name or name.startswith(("labeled", "demo", "ablation", "small_objects"))
]


@pytest.fixture(scope="module")
def benchmark_root(scenes, tmp_path_factory):
    """The scenes in the layouts of COCO and of VOCdevkit, with enough images for a 1% fold."""
    root = tmp_path_factory.mktemp("benchmarks")
    (root / "annotations").mkdir()
    for split, source, copies in (("train", "train", 5), ("unlabeled", "train", 1), ("val", "val", 1)):
        labels = json.loads((scenes / f"annotations/instances_{source}.json").read_text())
        shutil.copytree(scenes / source, root / f"{split}2017")
        labels["images"] = [image | {"id": image["id"] + 100 * n} for n in range(copies) for image in labels["images"]]
        labels["annotations"] = [
            a | {"image_id": a["image_id"] + 100 * n} for n in range(copies) for a in labels["annotations"]
        ]
        if split == "unlabeled":
            del labels["annotations"]
        name = "image_info" if split == "unlabeled" else "instances"
        (root / f"annotations/{name}_{split}2017.json").write_text(json.dumps(labels))
    images = read_detection(scenes)
    for year in ("VOC2007", "VOC2012"):
        write_detections(images, None, root / year, "voc", input_root=scenes / "train")
        names = sorted(path.stem for path in (root / year / "Annotations").iterdir())
        (root / year / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
        (root / year / "ImageSets/Main/trainval.txt").write_text("\n".join(names[2:]))
        (root / year / "ImageSets/Main/test.txt").write_text("\n".join(names[:2]))
    return root


@pytest.mark.parametrize("name", DETECTION_CONFIGS)
def test_every_detection_config_takes_a_training_step(name, benchmark_root, scenes, tmp_path):
    root = benchmark_root if "coco" in name or "voc" in name else scenes
    recipe = load_recipe(name, data_root=root, work_dir=tmp_path, max_iters=1, image_size=64)
    recipe.data.percent = 50 if root == scenes else recipe.data.percent
    small_and_offline(recipe)
    detector = recipe.model.detector
    detector.neck.out_channels = detector.bbox_head.in_channels = detector.bbox_head.feat_channels = 64
    batches = recipe.batches
    parts = batches.pop("micro_batches", 1)  # one device's share is enough
    batches.update(labeled=batches.labeled // parts, unlabeled=batches.unlabeled // parts)
    runner = StepRunner(recipe)
    runner.val = runner.save_progress = runner._write_results = lambda: None  # hundreds of megabytes each
    before = runner.model.student.bbox_head.cls_out.bias.clone()
    runner.train()
    values = read_history(tmp_path)[0]["train"]
    assert math.isfinite(values["loss"])
    assert (values["unsup_loss_cls"] > 0) == ("labeled_only" not in name)
    assert not torch.equal(runner.model.teacher.bbox_head.cls_out.bias, before)


@pytest.mark.parametrize("name", ["faster_rcnn_coco10", "dino_coco10"])
def test_the_recipes_for_stock_detectors_take_a_training_step(name, benchmark_root, tmp_path):
    recipe = load_recipe(name, data_root=benchmark_root, work_dir=tmp_path, max_iters=1, image_size=64)
    assert recipe.model.detector.backbone.init_cfg.checkpoint == "torchvision://resnet50"
    shrink(recipe.model.detector)
    recipe.model.pseudo_filter.threshold = 0.0
    recipe.batches.update(labeled=1, unlabeled=4, micro_batches=1)
    StepRunner(recipe).train()
    values = read_history(tmp_path)[0]["train"]
    assert values["pseudo_boxes_per_image"] > 0
    assert 0 < values["grad_norm"] < math.inf


def test_fits_recipe_for_gpus_takes_a_step_in_each_stage(scenes, tmp_path):
    settings = {"data.percent": 50, "model.pseudo_filter.threshold": 0.0, "evaluator.probe_images": 0}
    recipe = load_recipe("few_labels_base", data_root=scenes, work_dir=tmp_path, max_iters=3, image_size=64)
    recipe.model.other_detectors.vit.test_cfg.score_thr = 0.001
    model = StepRunner(load_recipe(small_and_offline(recipe), cfg_options=settings)).train()
    logged = [record["train"] for record in read_history(tmp_path) if "train" in record]
    assert [values.get("pseudo_boxes_per_image", 0) > 0 for values in logged] == [False, True, True]
    assert model.students == ["vit", "vit", "main"]


def test_a_vit_backbone_brings_a_pyramid_and_layer_wise_rates(scenes, tmp_path):
    options = {"data_root": scenes, "work_dir": tmp_path, "backbone": "vit_small_patch14_dinov2.lvd142m"}
    recipe = small_and_offline(load_recipe("consistent_teacher_coco10", **options))
    model = build(MODELS, recipe.model, classes="ab")
    levels = model.student.extract_feat(torch.zeros(1, 3, 128, 256))
    assert [level.shape[1:] for level in levels] == [
        (256, 128 // stride, 256 // stride) for stride in (8, 16, 32, 64, 128)
    ]
    updater = Updater(model, **recipe.optim_wrapper)
    factors = {
        parameter: group["lr_factor"] for group in updater.optimizer.param_groups for parameter in group["params"]
    }
    blocks = model.student.backbone.model.blocks
    assert [factors[block.mlp.fc1.weight] for block in blocks] == pytest.approx([0.8**3, 0.8**2, 0.8])
    assert (type(updater.optimizer).__name__, factors[model.student.bbox_head.cls_out.bias]) == ("AdamW", 1)


def test_the_papers_recipe_is_as_published():
    recipe = read_config("consistent_teacher_coco10")
    assert (recipe.batches.labeled, recipe.batches.unlabeled, recipe.train_cfg.max_iters) == (8, 32, 180_000)
    assert recipe.model.unlabeled == {"weight": 2.0, "start_step": 10_000}
    assert recipe.optim_wrapper.optimizer == {"type": "SGD", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}
    assert [read_config(f"consistent_teacher_coco{percent}").data.percent for percent in (1, 2, 5, 10)] == [1, 2, 5, 10]


@pytest.mark.parametrize(
    "name",
    [name for name in DETECTION_CONFIGS if name.startswith(("ablation", "mean_teacher", "consistent_teacher_coco"))],
)
def test_the_papers_methods_inherit_none_of_our_additions(name):
    model = read_config(name).model
    assert not any(model.get(key) for key in ("close_up", "ignore_above", "mixup", "mosaic_weight"))
    assert model.pseudo_filter.type != "CountThreshold"


@pytest.mark.parametrize(
    ("name", "baseline"),
    [("consistent_teacher_tiny", "labeled_only_tiny"), ("small_objects_tiny", "small_objects_labeled_only_tiny")],
)
def test_a_baseline_lacks_only_the_unlabelled_images(name, baseline):
    recipe = read_config(name)
    recipe.batches.unlabeled, recipe.model.unlabeled.weight = 0, 0.0
    assert plain_settings(recipe) == plain_settings(read_config(baseline))


def test_a_config_runs_under_mmdetections_own_scripts(scenes, tmp_path):
    script = Path(mmdet.__file__).parent / ".mim/tools/train.py"
    finish(
        start(sys.executable, script, "configs/demo.py", *quick_arguments(scenes, tmp_path)[2:], f"data.root={scenes}")
    )
    assert read_metrics(tmp_path)["steps"] == 4
    # test.py imports mmcv's ops before it reads the config, so the stand-in for them must come first.
    with_ops = "import runpy, sys, mmconsistent; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = "configs/demo.py", tmp_path / "step_4.pth", "--cfg-options", f"data.root={scenes}"
    output = finish(start(sys.executable, "-c", with_ops, script.with_name("test.py"), *arguments))
    assert f'"mAP": {read_metrics(tmp_path)["mAP"]}' in output


def test_a_teacher_without_unlabelled_images_is_not_probed(scenes, tmp_path):
    settings = {"data.percent": 100, "batches.unlabeled": 0, "model.pseudo_filter.type": "FixedThreshold"}
    runner = quick_runner(scenes, tmp_path, settings)
    runner.folder.release()
    assert runner.evaluator.diagnostics(runner.model.eval()) == {}


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "convnext_atto", "swin_tiny_patch4_window7_224"])
def test_a_backbone_file_starts_teacher_and_student_and_trains(name, scenes, tmp_path):
    pretrained = build(MODELS, {"type": "TimmBackbone", "name": name, "mean": (0.1, 0.2, 0.3), "std": (0.5, 0.5, 0.5)})
    export_backbone(pretrained, tmp_path / "scl.safetensors")
    small = {
        "batches.labeled": 2,
        "batches.unlabeled": 2,
        "data.percent": 50,
        "train_cfg.max_iters": 1,
        "model.unlabeled.start_step": 0,
        "model.detector.backbone.frozen_stages": 1,
    }
    options = {"image_size": 64, "backbone": tmp_path / "scl.safetensors", "cfg_options": small}
    runner = StepRunner(load_recipe("consistent_teacher_tiny", data_root=scenes, work_dir=tmp_path / "run", **options))
    runner.load_or_resume()
    for detector in (runner.model.student, runner.model.teacher):
        torch.testing.assert_close(detector.backbone.state_dict(), pretrained.state_dict(), rtol=0, atol=0)
        assert detector.data_preprocessor.mean.flatten().tolist() == pytest.approx([25.5, 51, 76.5])
    runner.val = runner.save_progress = runner._write_results = lambda: None
    runner.train()
    assert read_history(tmp_path / "run")[0]["train"]["grad_norm"] > 0
    assert any(
        not torch.equal(*pair)
        for pair in zip(runner.model.student.backbone.parameters(), pretrained.parameters(), strict=True)
    )


FOCAL = {"type": "FocalLoss", "use_sigmoid": True}
MMDET_HEADS = {
    "FCOS": ({"type": "FCOSHead", "strides": [8, 16], "regress_ranges": [(-1, 24), (24, 1e8)], "norm_cfg": None}, None),
    "ATSS": (
        {
            "type": "ATSSHead",
            "anchor_generator": {"type": "AnchorGenerator", "ratios": [1.0], "scales": [3], "strides": [8, 16]},
            "loss_cls": FOCAL,
            "loss_bbox": {"type": "GIoULoss"},
        },
        {"type": "ATSSAssigner", "topk": 9},
    ),
    "RTMDet": (
        {
            "type": "RTMDetSepBNHead",
            "anchor_generator": {"type": "MlvlPointGenerator", "offset": 0, "strides": [8, 16]},
            "bbox_coder": {"type": "DistancePointBBoxCoder"},
            "loss_cls": {"type": "QualityFocalLoss", "use_sigmoid": True},
            "loss_bbox": {"type": "GIoULoss"},
            "with_objectness": False,
            "exp_on_reg": True,
        },
        {"type": "ASAAssigner"},
    ),
}


@pytest.mark.parametrize("name", MMDET_HEADS)
def test_mmdetections_dense_heads_train_in_the_wrapper(name, scenes, tmp_path):
    head, assigner = MMDET_HEADS[name]
    train_cfg = assigner and {"_delete_": True, "assigner": assigner, "allowed_border": -1, "pos_weight": -1}
    settings = {
        "model.detector.bbox_head": {
            "_delete_": True,
            "in_channels": 32,
            "feat_channels": 32,
            "stacked_convs": 1,
            **head,
        },
        "model.detector.train_cfg": train_cfg,
        "model.close_up": {"_delete_": True},
        # Whether so young a teacher passes a fitted threshold turns on the last bit of a pixel.
        "model.pseudo_filter": {"_delete_": True, "type": "FixedThreshold", "threshold": 0.0},
    }
    quick_runner(scenes, tmp_path, settings).train()
    last = [record["train"] for record in read_history(tmp_path) if "train" in record][-1]
    assert last["unsup_loss_cls"] > 0
    assert last["unsup_loss_bbox"] > 0
    assert last["pseudo_boxes_per_image"] > 0
    assert "mAP" in read_metrics(tmp_path)
