import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.engine.onnx_file import write_onnx
from mmconsistent.errors import UserError
from tests.helpers import quick_runner


def test_the_onnx_detector_gives_predicts_boxes(detection_run, scenes, tmp_path):
    assert "any batch and image size" in mmconsistent.export(detection_run, "onnx", tmp_path / "model.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "model.onnx").graph.node} == {""}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    image = np.array(Image.open(scenes / "val/val_0001.png"))[:64]
    boxes, scores, labels = session.run(
        ["boxes", "scores", "labels"], {"images": image.transpose(2, 0, 1)[None].astype("f4")}
    )
    expected = mmconsistent.load(detection_run, threshold=0.0)(image)
    assert len(expected.scores) == 20
    np.testing.assert_allclose(scores[0], expected.scores, atol=1e-5)
    np.testing.assert_allclose(boxes[0], expected.boxes, atol=0.01)
    assert [str(label) for label in labels[0]] == expected.names


def test_the_baseline_head_exports_too(scenes, tmp_path):
    head = {"_delete_": True, "type": "IoUAnchorHead", "in_channels": 32, "feat_channels": 32, "strides": (8, 16)}
    settings = {"model.detector.bbox_head": head, "model.detector.train_cfg": None, "train_cfg.max_iters": 1}
    quick_runner(scenes, tmp_path, settings).train()
    assert "any batch and image size" in mmconsistent.export(tmp_path, "onnx", tmp_path / "model.onnx")


def test_a_graph_that_onnx_runtime_does_not_reproduce_is_not_written(tmp_path):
    class CountsItsCalls(torch.nn.Module):
        calls = itertools.count(1)

        def forward(self, images):
            return (images * next(self.calls),)

    with pytest.raises(UserError, match="differs from PyTorch"):
        write_onnx(CountsItsCalls(), {"out": {0: "batch"}}, 32, {}, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_fault_in_the_network_is_not_taken_for_a_refusal_to_export(tmp_path):
    class Faulty(torch.nn.Module):
        def forward(self, images):
            return (self.misspelt(images),)

    with pytest.raises(AttributeError, match="misspelt"):
        write_onnx(Faulty(), {"out": {0: "batch"}}, 32, {}, tmp_path / "model.onnx")


def test_a_network_tied_to_its_size_gets_a_fixed_one(tmp_path):
    class Tied(torch.nn.Linear):
        def forward(self, images):
            return (super().forward(images.flatten(1)),)

    assert "any batch of 32 × 32" in write_onnx(
        Tied(3 * 32 * 32, 2), {"out": {0: "batch"}}, 32, {}, tmp_path / "m.onnx"
    )
    assert [axis.dim_value for axis in onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape.dim] == [
        0,
        3,
        32,
        32,
    ]


def test_mmdetections_inference_api_runs_the_exported_teacher(detection_run, scenes, tmp_path):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    command = ["export", str(detection_run), "--format", "detector", "--out", str(tmp_path / "teacher.pth")]
    assert main(command) == 0
    image, files = str(tmp_path / "wide.png"), (str(tmp_path / "teacher.py"), str(tmp_path / "teacher.pth"))
    Image.open(scenes / "val/val_0001.png").resize((150, 120)).save(image)
    (expected,) = mmconsistent.predict(mmconsistent.load(detection_run, threshold=0.0), image)
    found = inference_detector(init_detector(*files, device="cpu"), image).pred_instances
    np.testing.assert_allclose(found.bboxes, expected.boxes, atol=0.01)
    (result,) = DetInferencer(*files, device="cpu", show_progress=False)(image, out_dir=str(tmp_path / "out"))[
        "predictions"
    ]
    np.testing.assert_allclose(result["scores"], expected.scores, atol=1e-5)
    assert main(command) == 2  # the files exist now
