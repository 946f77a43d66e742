"""Weights from outside: pretrained backbones, MMDetection's checkpoints, and Consistent-Teacher's released ones."""

import os

import numpy as np
import pytest
import timm
import torch
import torchvision
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image

import mmconsistent
from mmconsistent.backbones import TimmBackbone
from mmconsistent.detection.detectors.base import Weights
from mmconsistent.detection.detectors.kinds import build_detector, choose_detector, open_foreign
from mmconsistent.detection.detectors.mmdetection.pretrained import TIMM_COPIES
from mmconsistent.engine.config import read_config
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from tests.detection.stock import SHIPPED, small_detector, small_recipe, small_settings, view

CLASSES = tuple("0123456789")


@pytest.fixture
def hub(monkeypatch):
    """timm's hub, with random weights. It keeps the models that were asked for."""
    models = {}

    def fetch(backbone):
        return models.setdefault(backbone.name, timm.create_model(backbone.name, num_classes=0).eval()).state_dict()

    monkeypatch.setattr(TimmBackbone, "_pretrained_weights", fetch)
    return models


@pytest.mark.parametrize(
    ("name", "copy"),
    [
        (SHIPPED["RetinaNet"], "resnet18.tv_in1k"),
        ("retinanet_swin-t-p4-w7_fpn_1x_coco", "swin_tiny_patch4_window7_224.ms_in1k"),
    ],
)
def test_a_stock_backbone_computes_what_timms_copy_does(name, copy, hub):
    detector, images = build_detector(choose_detector(name, 4).settings, "a"), torch.randn(1, 3, 224, 224)
    detector.init_weights()
    assert list(hub) == [copy]
    with torch.no_grad():
        own, wanted = detector.twin().network.backbone(images)[-2], hub[copy].forward_intermediates(images)[1][-2]
    if "swin" in copy:  # MMDetection adds a norm to each output
        wanted = torch.layer_norm(wanted.movedim(1, 3), wanted.shape[1:2]).movedim(3, 1)
    torch.testing.assert_close(own, wanted, atol=1e-4, rtol=1e-4)


def test_timm_has_every_copy():
    assert set(TIMM_COPIES.values()) <= set(timm.list_pretrained())


def test_nothing_is_downloaded_from_mmdetections_host():
    detector = build_detector(choose_detector(SHIPPED["RTMDet"], 4).settings, "a")
    with pytest.raises(UserError, match=r"(?s)download\.openmmlab.*--backbone.*--init.*backbone\.init_cfg=None"):
        detector.init_weights()
    recipe = load_recipe("demo", detector=SHIPPED["RTMDet"], cfg_options={"model.detector.backbone.init_cfg": None})
    build_detector(recipe.model.detector, "a").init_weights()


def test_a_local_backbone_file_loads_whole_or_stops_the_run(tmp_path):
    def started_from(tensors):
        torch.save(tensors, tmp_path / "weights.pth")
        settings = small_settings("RetinaNet")
        settings["backbone"]["init_cfg"] = {"type": "Pretrained", "checkpoint": str(tmp_path / "weights.pth")}
        detector = build_detector(settings, "a")
        detector.init_weights()
        return detector.network.backbone.state_dict()

    saved = {key: value + 1 for key, value in small_detector("RetinaNet").network.backbone.state_dict().items()}
    torch.testing.assert_close(dict(started_from(saved | {"fc.bias": torch.ones(3)})), saved)
    shallower = {key: value for key, value in saved.items() if not key.startswith("layer4.1")}
    for misfit in (shallower, saved | {"layer4.2.conv1.weight": torch.ones(1)}, saved | {"bn1.bias": torch.ones(1)}):
        with pytest.raises(UserError, match="does not fit the config's ResNet"):
            started_from(misfit)


def test_backbone_takes_a_file_for_the_configs_own_architecture(tmp_path):
    network = small_detector("RTMDet").network
    torch.save({"state_dict": network.state_dict()}, tmp_path / "cspnext.pth")
    settings = load_recipe("demo", detector=SHIPPED["RTMDet"], backbone=tmp_path / "cspnext.pth").model.detector
    settings.update({key: small_settings("RTMDet")[key] for key in ("neck", "bbox_head")})
    settings.backbone.widen_factor = 0.125
    detector = build_detector(settings, "a")
    detector.init_weights()
    torch.testing.assert_close(detector.network.backbone.state_dict(), network.backbone.state_dict())


@pytest.fixture(scope="module")
def trained_by_mmengine(scenes, tmp_path_factory):
    """A Faster R-CNN's checkpoint with the log's history, the optimiser's state and a moving average."""
    folder, model = tmp_path_factory.mktemp("mmengine"), small_settings("Faster R-CNN")
    model["roi_head"]["bbox_head"]["num_classes"] = len(CLASSES)
    resize = {"type": "Resize", "scale": (96, 64), "keep_ratio": True}
    pipeline = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}, resize, {"type": "PackDetInputs"}]
    files = {"data_root": str(scenes), "ann_file": "annotations/instances_train.json", "data_prefix": {"img": "train"}}
    dataset = {"type": "CocoDataset", "metainfo": {"classes": CLASSES}, **files, "pipeline": pipeline}
    settings = {
        "default_scope": "mmdet",
        "work_dir": str(folder),
        "experiment_name": folder.name,
        "model": model,
        "train_dataloader": {"batch_size": 2, "sampler": {"type": "InfiniteSampler"}, "dataset": dataset},
        "train_cfg": {"by_epoch": False, "max_iters": 2},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}},
        "param_scheduler": {"type": "MultiStepLR", "by_epoch": False, "milestones": [1]},
        "default_hooks": {"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 2}},
        "custom_hooks": [{"type": "EMAHook", "momentum": 0.5}],
        "log_processor": {"by_epoch": False},
    }
    runner = Runner.from_cfg(Config(settings))
    runner.cfg.test_dataloader = {"dataset": dataset}
    runner.message_hub.update_info("best_score", np.float64(0.5))
    runner.train()
    average = next(hook.ema_model.module for hook in runner.hooks if hasattr(hook, "ema_model"))
    return folder / "iter_2.pth", average.eval()


def test_mmengines_checkpoint_predicts_with_its_moving_average(trained_by_mmengine, scenes):
    path, average = trained_by_mmengine
    assert "mmengine.logging.history_buffer.HistoryBuffer" in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    checkpoint = open_model(path)
    assert checkpoint.meta.classes == CLASSES
    assert checkpoint.meta.config["data"] == {"image_size": 96, "short_side": 64}
    for key, tensor in average.state_dict().items():
        assert torch.equal(checkpoint.weights[f"teacher.{key}"], tensor)
    assert len(mmconsistent.load(path, threshold=0.0)(np.array(Image.open(scenes / "val/val_0001.png"))).scores) > 0


def test_init_takes_it_for_other_classes(trained_by_mmengine, scenes, tmp_path):
    path, average = trained_by_mmengine
    runner = StepRunner(small_recipe("Faster R-CNN", scenes, tmp_path, init=path))
    runner.load_or_resume()
    runner.folder.release()
    torch.testing.assert_close(runner.model.student.state_dict(), average.state_dict())
    detector = small_detector("Faster R-CNN", ["cat", "7"])
    detector.take_weights(detector.read_weights(str(path)))
    own, earlier = (network.roi_head.bbox_head.fc_cls.weight for network in (detector.network, average))
    assert torch.equal(own[1:], earlier[[7, 10]])


def test_init_refuses_weights_that_saw_other_colours(trained_by_mmengine):
    with pytest.raises(UserError, match="colours: 'RGB' -> 'BGR'"):
        small_detector("faster-rcnn_r50-caffe_fpn_1x_coco").read_weights(str(trained_by_mmengine[0]))


def test_a_published_mask_rcnn_starts_a_box_detector(tmp_path):
    """Published files are in torch's old format, and may name no classes."""
    settings = small_settings("mask-rcnn_r50_fpn_1x_coco")
    settings["data_preprocessor"]["type"] = "mmdet.DetDataPreprocessor"
    tensors = MODELS.build(Config({"model": settings | {"_scope_": "mmdet"}}).model).state_dict()
    torch.save({"state_dict": tensors}, tmp_path / "zoo.pth", _use_new_zipfile_serialization=False)
    detector = small_detector("mask-rcnn_r50_fpn_1x_coco", ["Car"])
    detector.take_weights(detector.read_weights(str(tmp_path / "zoo.pth")))
    key = "roi_head.bbox_head.fc_cls.weight"
    assert torch.equal(detector.network.state_dict()[key], tensors[key][[2, 80]])

    with pytest.raises(UserError, match="no config"):
        open_model(tmp_path / "zoo.pth")
    (tmp_path / "zoo.pth").rename(named := tmp_path / "mask_rcnn_r50_fpn_1x_coco_20200205-d4b0c5d6.pth")
    settings, weights, framing = open_foreign(str(named))
    assert (settings["type"], weights.classes[0], framing.image_size) == ("MaskRCNN", "person", 1333)


def test_no_code_in_a_file_runs(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    tensors = small_detector("RetinaNet").network.state_dict()
    text = f"model = dict(type=__import__('os').mkdir({str(tmp_path / 'ran')!r}))\ntest_dataloader = dict()"
    (tmp_path / "model.py").write_text(text)
    for extra in ({"message_hub": Harmful()}, {"meta": {"cfg": text}}):
        torch.save({"state_dict": tensors, **extra}, tmp_path / "model.pth")
        with pytest.raises(UserError):
            open_model(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_our_own_checkpoints_are_left_to_us(detection_run):
    assert open_foreign(str(detection_run / "best.pth")) is None


def test_a_head_that_renames_old_tensors_loads_its_own():
    earlier, detector = small_detector("vfnet_r50_fpn_1x_coco"), small_detector("vfnet_r50_fpn_1x_coco")
    tensors = {key: value + 1 for key, value in earlier.network.state_dict().items()}
    detector.take_weights(Weights(tensors, tuple("abc")))
    torch.testing.assert_close(dict(detector.network.state_dict()), tensors)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A file like the authors', from parts that share no code with ours, and the teacher's parts."""
    torch.manual_seed(0)
    resnet = torchvision.models.resnet50(zero_init_residual=True).eval()
    neck = {"in_channels": [256, 512, 1024, 2048], "start_level": 1, "add_extra_convs": "on_output", "num_outs": 5}
    fpn = MODELS.build({"type": "mmdet.FPN", "out_channels": 256, **neck})
    layers = {"tood_cls": (80, 256, 3), "tood_reg": (4, 256, 3), "pyramid_mapping_module.0": (64, 2048, 1)}
    layers |= {"reg_offset_module": (8, 192, 3), "pyramid_offset": (4, 192, 3)}
    head = {f"scales.{level}.scale": torch.rand(()) for level in range(5)}
    for name, (outputs, inputs, size) in layers.items():
        head |= {
            f"{name}.weight": 0.01 * torch.randn(outputs, inputs, size, size),
            f"{name}.bias": torch.randn(outputs),
        }
    for name in (f"{tower}_convs.{layer}" for tower in ("cls", "reg") for layer in range(4)):
        head[f"{name}.conv.weight"] = torch.randn(256, 256, 3, 3)
        head |= {f"{name}.gn.weight": torch.rand(256), f"{name}.gn.bias": torch.rand(256)}
    parts = {"backbone": resnet.state_dict(), "neck": fpn.state_dict(), "bbox_head": head}
    teacher = {f"{part}.{key}": value for part, own in parts.items() for key, value in own.items() if key[:3] != "fc."}
    tensors = {f"teacher.{key}": value for key, value in teacher.items()}
    tensors |= {f"student.{key}": torch.zeros(()) for key in teacher} | {"scores": torch.zeros(80, 100)}
    path = tmp_path_factory.mktemp("released") / "iter_180000.pth"
    torch.save({"state_dict": tensors}, path, _use_new_zipfile_serialization=False)
    yield path, resnet, fpn, head
    path.unlink()


def test_a_released_checkpoint_computes_what_its_parts_do(released):
    path, resnet, fpn, head = released
    settings, weights, framing = open_foreign(str(path))
    assert (weights.classes[:2], framing.image_size, framing.short_side) == (("person", "bicycle"), 1333, 800)
    detector = build_detector(settings, weights.classes).twin()
    detector.network.load_state_dict(weights.tensors)
    hidden = (view().image[None] - torch.tensor([123.675, 116.28, 103.53])[:, None, None]) / torch.tensor(
        [58.395, 57.12, 57.375]
    )[:, None, None]
    stages = []
    with torch.no_grad():
        for layer in list(resnet.children())[:-2]:
            stages.append(hidden := layer(hidden))
        wanted = fpn(stages[-4:])
    torch.testing.assert_close(detector.network.extract_feat(detector.prepare([view()])[0]), wanted, atol=1e-4, rtol=0)
    own = detector.network.bbox_head
    assert torch.equal(own.spatial_offset.bias, head["reg_offset_module.bias"])
    assert torch.equal(own.scale_offset.bias, head["pyramid_offset.bias"])
    assert torch.equal(own.reg_out.bias, head["tood_reg.bias"])
    assert torch.equal(own.reg_tower[3].gn.bias, head["reg_convs.3.gn.bias"])


def test_predict_and_init_take_a_released_checkpoint(released):
    path, head = released[0], released[3]
    assert len(mmconsistent.load(path, threshold=0.5, image_size=64)(np.zeros((48, 64, 3), "u1")).scores) > 0
    settings = read_config("consistent_teacher_coco10").model.detector
    detector = build_detector(settings, ["weed", "Car"])
    detector.take_weights(detector.read_weights(str(path)))
    assert detector.network.bbox_head.cls_out.bias[1] == head["tood_cls.bias"][2]
    detector.config.bbox_head.anchor_scale = 4.0
    with pytest.raises(UserError, match="anchor_scale"):
        detector.read_weights(str(path))


def test_a_released_files_meta_gives_its_classes_and_its_kind_of_boxes(tmp_path):
    def opened(count, **meta):
        names = "backbone.conv1.weight", "bbox_head.tood_cls.bias", "bbox_head.pyramid_offset.bias"
        tensors = {f"teacher.{name}": torch.zeros(count) for name in names}
        torch.save({"state_dict": tensors, "meta": meta}, tmp_path / "model.pth")
        return open_foreign(str(tmp_path / "model.pth"))

    assert opened(2, CLASSES=("hat", "head")).weights.classes == ("hat", "head")
    assert (opened(20).weights.classes[0], opened(20).framing.image_size) == ("train", 1000)
    config = "model = dict(type='ConsistentTeacher', model=dict(bbox_head=dict(type='FAM3DHead', anchor_type='{}')))"
    assert opened(80, config=config.format("anchor_based"))
    with pytest.raises(UserError, match="earlier recipe"):
        opened(80, config=config.format("anchor_free"))
