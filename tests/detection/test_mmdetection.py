"""MMDetection's configs behind the ``Detector`` interface."""

import copy
import math

import pytest
import torch

from mmconsistent.detection.detectors.base import Weights
from mmconsistent.detection.detectors.kinds import build_detector, choose_detector
from mmconsistent.engine.checkpoint import Meta, screen_settings
from mmconsistent.engine.config import plain
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from tests.detection.stock import SHIPPED, shrink, small_detector, small_settings, view

BOXES = [[8, 8, 40, 50], [50, 10, 90, 40]]


@pytest.mark.parametrize(("name", "channel"), [("RetinaNet", 0), ("retinanet_r50-caffe_fpn_1x_coco", 2), ("RTMDet", 2)])
def test_pure_red_reaches_the_network_as_red(name, channel):
    detector, red = small_detector(name), view(colour=(255, 0, 0))
    images, _ = detector.prepare([red])
    assert images[0].mean((1, 2)).argmax() == channel
    as_mmdetection_reads_it = {"inputs": [red.image.flip(0)], "data_samples": None}
    torch.testing.assert_close(images, detector.network.data_preprocessor(as_mmdetection_reads_it)["inputs"])


@pytest.mark.parametrize(
    "name", [*SHIPPED, "cascade-mask-rcnn_r50_fpn_1x_coco", "tood_r50_fpn_1x_coco", "detr_r18_8xb2-500e_coco"]
)
def test_every_batch_gives_the_same_terms_and_stays_as_it_was(name):
    detector = small_detector(name)
    batch = detector.prepare([view(boxes=BOXES), view(width=70)])
    before = copy.deepcopy(batch)
    terms = detector.loss_sums(batch).terms
    empty = detector.loss_sums(detector.prepare([view(), view()])).terms
    assert list(terms) == list(empty) == ["loss_cls", "loss_bbox", "loss_rpn"][: 2 + ("rpn_head" in detector.config)]
    assert terms["loss_bbox"] > 0 == empty["loss_bbox"]
    assert sum(empty.values()).isfinite()
    detector.network.eval()
    detector.find_boxes(batch)
    assert torch.equal(batch[0], before[0])
    for sample, earlier in zip(batch[1], before[1], strict=True):
        assert set(sample.all_keys()) == set(earlier.all_keys())
        torch.testing.assert_close(sample.gt_instances.to_dict(), earlier.gt_instances.to_dict(), rtol=0, atol=0)


def test_the_folded_terms_sum_to_mmdetections_loss():
    detector = small_detector("DINO")
    images, samples = detector.prepare([view(boxes=BOXES)])
    torch.manual_seed(1)
    own = sum(detector.loss_sums((images, samples)).terms.values())
    torch.manual_seed(1)
    torch.testing.assert_close(own, detector.network.parse_losses(detector.network.loss(images, samples))[0])


def test_mixed_precision_keeps_coordinates_in_float32():
    detector = small_detector("Faster R-CNN")
    seen = []
    detector.network.neck.register_forward_hook(lambda _, _inputs, maps: seen.append(maps[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        sum(detector.loss_sums(detector.prepare([view(boxes=BOXES)])).terms.values()).backward()
        (found,) = detector.twin().find_boxes(detector.prepare([view()]))
    assert seen == [torch.bfloat16] * 2
    assert not torch.equal(found.bboxes, found.bboxes.bfloat16().float())


def test_dino_takes_an_image_with_fewer_cells_than_queries():
    detector = small_detector("DINO", num_queries=100).twin()
    detector.widen_limits(max_boxes=5000)
    (found,) = detector.find_boxes(detector.prepare([view(32, 40)]))
    assert len(found) == 100
    assert (found.bboxes <= torch.tensor([40, 32, 40, 32])).all()


@pytest.mark.parametrize("name", ["RetinaNet", "Faster R-CNN", "DINO"])
def test_limits_reach_the_network_and_its_export(name):
    detector = small_detector(name).twin()
    detector.set_limits(0.0, 3)
    (found,) = detector.find_boxes(detector.prepare([view()]))
    assert len(found) == 3 == build_detector(detector.config, "abc").post_processor.max_per_img
    detector.set_limits(0.99, 3)
    assert not len(detector.find_boxes(detector.prepare([view()]))[0])


@pytest.mark.parametrize(
    ("name", "key", "shape", "first"),
    [
        ("RetinaNet", "bbox_head.retina_cls.bias", (9, -1), 0),
        ("Faster R-CNN", "roi_head.bbox_head.fc_cls.bias", (1, -1), 0),
        ("Faster R-CNN", "roi_head.bbox_head.fc_reg.bias", (1, -1, 4), 0),
        ("DINO", "dn_query_generator.label_embedding.weight", (1, -1, 256), 0),
        ("ssdlite_mobilenetv2-scratch_8xb24-600e_coco", "bbox_head.cls_convs.0.1.bias", (6, -1), 0),
        ("yolov3_mobilenetv2_8xb24-320-300e_coco", "bbox_head.convs_pred.0.bias", (3, -1), 5),
    ],
)
def test_classes_of_the_same_name_keep_their_rows(name, key, shape, first):
    settings = small_settings(name) if name in SHIPPED else choose_detector(name, 4).settings
    tensors = build_detector(settings, "abc").network.state_dict()
    tensors[key] = torch.randn_like(tensors[key]) + 100
    detector = build_detector(settings, "cxab")
    detector.take_weights(Weights(tensors, tuple("abc")))
    own, earlier = detector.network.state_dict()[key].reshape(shape), tensors[key].reshape(shape)
    assert torch.equal(own[:, [first, first + 2, first + 3]], earlier[:, [first + 2, first, first + 1]])
    assert torch.equal(own[:, :first], earlier[:, :first])
    assert torch.equal(own[:, first + 4 :], earlier[:, first + 3 :])  # the background
    assert own[:, first + 1].max() < (-4 if name == "RetinaNet" else 50)  # a new class starts from its prior


@pytest.mark.parametrize(
    "name", ["retinanet_r18_fpn_1x_coco.py", "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", "FILE"]
)
def test_a_config_is_found_by_name_or_path(name, tmp_path):
    if name == "FILE":
        name = tmp_path / "mine.py"
        name.write_text("_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'")
    assert load_recipe("demo", detector=name).model.detector.backbone.depth == 18


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'faster-rcnn_r50_fpn_1x_coco'"):
        choose_detector("faster_rcnn_r50_fpn_1x_coco", 8)


def test_the_optimiser_is_the_configs_own_for_the_recipes_batch():
    rates = [choose_detector(SHIPPED["Faster R-CNN"], batch).optim_wrapper["optimizer"]["lr"] for batch in (4, 16, 40)]
    assert rates == [0.005, 0.02, 0.02]
    assert choose_detector(SHIPPED["RTMDet"], 64).optim_wrapper["optimizer"]["lr"] == 0.002  # AdamW's, from 8 × 32
    assert choose_detector(SHIPPED["DINO"], 16).optim_wrapper == {
        "optimizer": {"type": "AdamW", "lr": 1e-4, "weight_decay": 1e-4},
        "max_grad_norm": 0.1,
        "paramwise_cfg": {"custom_keys": {"backbone": {"lr_mult": 0.1}}},
    }


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("faster-rcnn_r50_fpn_dpool_1x_coco", "'DeformRoIPoolPack' needs compiled mmcv"),
        ("faster-rcnn_r50_fpn-carafe_1x_coco", "'CARAFEPack' needs compiled mmcv"),
        ("htc_r50_fpn_1x_coco", "needs masks"),
        ("dynamic-rcnn_r50_fpn_1x_coco", "could not resume"),
        ("ld_r18-gflv1-r101_fpn_1x_coco", "a teacher of its own"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, reason):
    with pytest.raises(UserError, match=reason):
        build_detector(small_settings(name), "abc")


@pytest.mark.parametrize(
    ("name", "backbone", "strides"),
    [
        ("RetinaNet", "resnet10t", (8, 16, 32)),
        ("RTMDet", "resnet10t", (8, 16, 32)),
        ("Faster R-CNN", "test_vit", (4, 8, 16, 32)),
        ("DINO", "test_vit", (8, 16, 32)),
    ],
)
def test_backbone_replaces_a_stock_one(name, backbone, strides):
    settings = load_recipe("demo", detector=SHIPPED[name], backbone=backbone).model.detector
    settings.backbone.weights = None
    detector = build_detector(shrink(settings), "abc")
    detector.init_weights()
    assert tuple(detector.network.backbone.strides) == strides
    assert not detector.input_format.bgr
    batch = detector.prepare([view(boxes=BOXES), view()])
    for maps, stride in zip(detector.network.extract_feat(batch[0]), strides, strict=False):
        assert maps.shape[2] * stride == 64
    assert math.isfinite(sum(detector.loss_sums(batch).terms.values()).item())


def test_settings_that_must_be_tuples_survive_a_checkpoint():
    settings = small_settings("RetinaNet")
    settings["train_cfg"]["assigner"]["neg_iou_thr"] = (0.1, 0.4)  # as a list, it would leave no anchor background
    assert build_detector(screened(settings), "a").network.bbox_head.assigner.neg_iou_thr == (0.1, 0.4)


def screened(settings):
    meta = Meta("detection", ("a",), {"model": {"type": "ConsistentTeacher", "detector": plain(settings)}})
    screen_settings(meta, "model.pth")
    return meta.config["model"]["detector"]


@pytest.mark.parametrize(
    "change",
    [
        {"test_cfg": {"nms": {"type": "print('run')"}}},
        {"test_cfg": {"nms": {"type": "FPN"}}},
        {"neck": {"type": "nms"}},
        {"neck": {"type": "ConvModule", "padding_mode": "builtins.print"}},
        {"neck": {"type": "ConvModule", "padding_mode": "this"}},
        {"neck": {"type": "BertModel", "name": "bert"}},
        {"neck": {"type": "LAD", "teacher_ckpt": "file"}},
        {"type": "KnowledgeDistillationSingleStageDetector", "teacher_config": "code.py"},
        {"train_cfg": {"assigner": {"type": "CameraMotionCompensation", "warp_mode": "print"}}},
        {"backbone": {"type": "ResNet", "checkpoint_path": "/a/file"}},
    ],
    ids=str,
)
def test_a_checkpoints_settings_cannot_run_code_or_open_files(change):
    with pytest.raises(UserError):
        screened(small_settings("RetinaNet") | change)


@pytest.mark.parametrize(
    "name", ["faster-rcnn_r50_fpn_soft-nms_1x_coco", "detectors_cascade-rcnn_r50_1x_coco", "yolox_tiny_8xb8-300e_coco"]
)
def test_stock_settings_pass_without_their_downloads(name):
    assert "://" not in repr(screened(choose_detector(name, 4).settings))
