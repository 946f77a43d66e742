"""The registered modules in an MMDetection user's own config, on MMEngine's own runner."""

import copy

import torch
from mmengine.config import Config
from mmengine.runner import Runner

import mmconsistent.detection  # noqa: F401  (what custom_imports does)
from mmconsistent.engine.config import read_config

CLASSES = [str(digit) for digit in range(10)]
BRANCHES = ["sup", "unsup_teacher", "unsup_student"]
PREPROCESSOR = {"type": "DetDataPreprocessor", "mean": [128] * 3, "std": [64] * 3, "pad_size_divisor": 32}


def coco_dataset(scenes, *pipeline):
    files = {"data_root": str(scenes), "ann_file": "annotations/instances_train.json", "data_prefix": {"img": "train"}}
    loading = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]
    return {"type": "CocoDataset", "metainfo": {"classes": CLASSES}, **files, "pipeline": [*loading, *pipeline]}


def train(tmp_path, model, dataloader, **more):
    settings = {
        "default_scope": "mmdet",
        "work_dir": str(tmp_path),
        "experiment_name": tmp_path.name,
        "model": model,
        "train_dataloader": dataloader,
        "train_cfg": {"by_epoch": False, "max_iters": 3},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01}},
        "default_hooks": {"checkpoint": None},
        "log_processor": {"by_epoch": False},
    }
    runner = Runner.from_cfg(Config(settings | more))
    runner.train()
    return runner


def test_the_head_assigner_and_backbone_fit_a_plain_detector(scenes, tmp_path):
    detector = copy.deepcopy(read_config("demo").model.detector)
    detector.update(data_preprocessor=PREPROCESSOR)
    detector.neck.in_channels = [32, 48]
    detector.bbox_head.update(in_channels=32, num_classes=10)
    loader = {
        "batch_size": 2,
        "sampler": {"type": "InfiniteSampler"},
        "dataset": coco_dataset(scenes, {"type": "PackDetInputs"}),
    }
    assert train(tmp_path, detector, loader).message_hub.get_scalar("train/loss_bbox").current() > 0


def test_the_wrapper_and_its_hook_take_mmdetections_branches(scenes, tmp_path):
    keys = ("img_shape", "ori_shape", "scale_factor", "homography_matrix")
    view = [
        {"type": "RandomResize", "scale": [(64, 64), (96, 96)], "keep_ratio": True},
        {"type": "RandomFlip", "prob": 0.5},
        {"type": "PackDetInputs", "meta_keys": keys},
    ]
    labeled = coco_dataset(scenes, {"type": "MultiBranch", "branch_field": BRANCHES, "sup": view})
    unlabeled = coco_dataset(
        scenes, {"type": "MultiBranch", "branch_field": BRANCHES, "unsup_teacher": view, "unsup_student": view}
    )
    loader = {
        "batch_size": 3,
        "sampler": {"type": "MultiSourceSampler", "batch_size": 3, "source_ratio": [1, 2]},
        "dataset": {"type": "ConcatDataset", "datasets": [labeled, unlabeled]},
    }
    model = read_config("demo").model
    model.update(classes=CLASSES, unlabeled={"start_step": 2})
    model.update(data_preprocessor={"type": "MultiBranchDataPreprocessor", "data_preprocessor": PREPROCESSOR})
    model.detector.test_cfg.score_thr = 0.001
    runner = train(tmp_path, model, loader, custom_hooks=[{"type": "EMATeacherHook", "decay": 0.0}])
    assert (runner.message_hub.get_scalar("train/unsup_loss_cls").data[0] > 0).tolist() == [False, False, True]
    torch.testing.assert_close(runner.model.teacher.state_dict(), runner.model.student.state_dict())
