"""Stock detectors through whole jobs: training with pseudo boxes, resuming, predicting and exporting."""

import math
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import mmconsistent
from mmconsistent.engine.config import config_text, plain_settings
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history
from tests.detection.stock import SHIPPED, small_detector, small_recipe
from tests.faults.commands import command
from tests.helpers import assert_same_weights, weights_of

EVERY_BOX = {
    "model.pseudo_filter": {"_delete_": True, "type": "FixedThreshold", "threshold": 0.0},
    "model.mixup": True,
    "train_cfg.checkpoint_interval": 1,
    "train_cfg.keep_checkpoints": 4,
}


@pytest.fixture(scope="module", params=SHIPPED)
def run(request, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    StepRunner(small_recipe(request.param, scenes, folder, EVERY_BOX)).train()
    return request.param, folder


def resumed_after_two_steps(run, scenes, folder):
    shutil.copytree(run[1], folder)
    for step in (3, 4):
        (folder / f"step_{step}.pth").unlink()
    return StepRunner(small_recipe(run[0], scenes, folder, EVERY_BOX, resume=True))


def test_resuming_is_exact(run, scenes, tmp_path):
    resumed_after_two_steps(run, scenes, tmp_path / "run").train()
    assert_same_weights(tmp_path / "run/step_4.pth", run[1] / "step_4.pth")


def test_pseudo_boxes_exist_and_change_the_gradient(run, scenes, tmp_path):
    first, *_, last = (record["train"] for record in read_history(run[1]) if "train" in record)
    assert last["pseudo_boxes_per_image"] >= 1
    assert last["unsup_loss_bbox"] > 0 == first["unsup_loss_bbox"]

    def relabel(_filter, _detections, accepted):  # as many boxes, so that nothing but their content can matter
        for found in accepted:
            found.labels = (found.labels + 1) % 10

    runner = resumed_after_two_steps(run, scenes, tmp_path / "run")
    runner.model.pseudo_filter.register_forward_hook(relabel)
    runner.train()
    own, other = (weights_of(folder / "step_3.pth") for folder in (run[1], tmp_path / "run"))
    assert any(not torch.equal(own[key], other[key]) for key in own if key.endswith("weight"))


def test_init_refuses_weights_that_would_mean_something_else(run, scenes, tmp_path):
    def start(changes):
        recipe = small_recipe(run[0], scenes, tmp_path, {f"model.detector.{key}": value for key, value in changes})
        model = build(MODELS, recipe.model, classes=list("abc"))
        model.start_from_source(str(run[1]), plain_settings(recipe)["model"])

    start([])
    key, value = {
        "RetinaNet": ("bbox_head.anchor_generator.octave_base_scale", 2),
        "RTMDet": ("data_preprocessor.bgr_to_rgb", True),
        "Faster R-CNN": ("roi_head.bbox_head.bbox_coder.target_stds", [1, 1, 1, 1]),
        "DINO": ("data_preprocessor.std", [1, 1, 1]),
    }[run[0]]
    with pytest.raises(UserError, match="trained with other settings"):
        start([(key, value)])


def assert_same_boxes(boxes, scores, labels, expected):
    """Boxes of nearly the same score may swap places."""
    assert len(scores) == len(expected.scores) >= 5
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    own = np.column_stack([boxes, labels])
    wanted = np.column_stack([expected.boxes, list(map(int, expected.names))])
    assert np.abs(wanted[:, None] - own).max(2).min(1)[:-1].max() < 0.02  # the last may tie with one that is cut


def test_both_exports_give_predicts_boxes(run, scenes, tmp_path):
    from mmdet.apis import DetInferencer

    photo = Image.open(scenes / "val/val_0001.png").resize((96, 75))  # which needs padding
    photo.save(tmp_path / "photo.png")
    expected = mmconsistent.load(run[1], threshold=0.001)(np.array(photo))

    assert "any batch and image size" in mmconsistent.export(run[1], "onnx", tmp_path / "model.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = np.array(photo).transpose(2, 0, 1)[None].astype("f4")
    (boxes,), (scores,), (labels,) = session.run(["boxes", "scores", "labels"], {"images": pixels})
    assert_same_boxes(boxes[scores > 0], scores[scores > 0], labels[scores > 0], expected)

    mmconsistent.export(run[1], "detector", tmp_path / "teacher.pth")
    assert "mmconsistent" not in (tmp_path / "teacher.py").read_text()
    inferencer = DetInferencer(str(tmp_path / "teacher.py"), str(tmp_path / "teacher.pth"), "cpu", show_progress=False)
    (found,) = inferencer(str(tmp_path / "photo.png"))["predictions"]
    boxes, scores, labels = (np.array(found[key]) for key in ("bboxes", "scores", "labels"))
    visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
    assert_same_boxes(boxes[visible], scores[visible], labels[visible], expected)

    reopened = mmconsistent.load(tmp_path / "teacher.pth", threshold=0.001)(np.array(photo))
    np.testing.assert_array_equal(reopened.boxes, expected.boxes)


@pytest.mark.parametrize(
    "name", ["cascade-mask-rcnn_r50_fpn_1x_coco", "atss_r50_fpn_1x_coco", "detr_r18_8xb2-500e_coco"]
)
def test_the_graph_follows_mmdetection_in_other_families(name):
    detector, images = small_detector(name), 255 * torch.rand(2, 3, 70, 90)
    for parameter in detector.network.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    graph = detector.graph().eval().requires_grad_(False)
    outputs = graph(images)
    assert (outputs[1] > 0).sum() >= 20
    for own, wanted in graph.comparable(images, [output.numpy() for output in outputs], outputs):
        np.testing.assert_allclose(own, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("paa_r50_fpn_1x_coco", "PAAHead predicts in a way of its own"),
        ("vfnet_r50_fpn_1x_coco", "ONNX has no DeformConv2d"),
        ("faster-rcnn_r50_fpn_soft-nms_1x_coco", "plain NMS only"),
    ],
)
def test_what_onnx_cannot_follow_is_refused(name, reason):
    with pytest.raises(UserError, match=reason):
        small_detector(name).graph()


def test_two_ranks_train_a_config_with_synchronised_norms(scenes, tmp_path):
    recipe = small_recipe("RTMDet", scenes, tmp_path / "run", EVERY_BOX)
    (tmp_path / "recipe.py").write_text(config_text(plain_settings(recipe)))
    command("train", tmp_path / "recipe.py", "--work-dir", tmp_path / "run", ranks=2)
    last = [record["train"] for record in read_history(tmp_path / "run") if "train" in record][-1]
    assert math.isfinite(last["loss"])
    assert last["unsup_loss_bbox"] > 0
