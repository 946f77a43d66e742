"""Exported files in ``predict``, ``test`` and ``load``."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

import mmconsistent
from mmconsistent.engine.checkpoint import load_checkpoint, save_checkpoint
from mmconsistent.errors import UserError
from mmconsistent.inference.cutting import ArrayView
from mmconsistent.inference.merging import SAME_OBJECT_IOU, Found, join_views
from tests.helpers import ROOT

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")


@pytest.fixture(scope="module")
def tiled(detection_run, tmp_path_factory):
    """A checkpoint that cuts larger photos into tiles, its ONNX file, and what the export said."""
    folder, checkpoint = tmp_path_factory.mktemp("tiled"), load_checkpoint(detection_run)
    checkpoint.meta.config["data"]["tiling"] = 2.0
    save_checkpoint(folder / "best.pth", checkpoint)
    return folder, folder / "model.onnx", mmconsistent.export(folder, "onnx", folder / "model.onnx")


@pytest.fixture(scope="module")
def photos(scenes, tmp_path_factory):
    folder, scene = tmp_path_factory.mktemp("photos"), Image.open(scenes / "val/val_0001.png")
    scene.resize((230, 150)).save(folder / "large.jpg")
    Image.fromarray(7000 + 3 * np.array(scene.convert("L"), np.uint16)[:70]).save(folder / "grey16.png")
    scene.putalpha(Image.linear_gradient("L").resize(scene.size))
    scene.save(folder / "transparent.png")
    return folder


@pytest.fixture(scope="module")
def own_labels(tiled, photos, tmp_path_factory):
    """The checkpoint's own boxes, on which it scores well."""
    file = tmp_path_factory.mktemp("labels") / "own.json"
    mmconsistent.predict(mmconsistent.load(tiled[0], threshold=0), photos, file)
    return file


def assert_same_boxes(first, second, photos):
    for expected, found in zip(
        *(mmconsistent.load(model)(photos, threshold=0) for model in (first, second)), strict=True
    ):
        assert len(expected.names) > 15
        assert sorted(found.names) == sorted(expected.names)  # near-ties may swap places
        np.testing.assert_allclose(np.sort(found.boxes, 0), np.sort(expected.boxes, 0), atol=0.01)
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_tiled_deep_and_transparent_photos_get_the_checkpoints_boxes(tiled, photos):
    assert len(mmconsistent.load(tiled[1]).read(photos / "large.jpg")) > 1
    assert_same_boxes(*tiled[:2], photos)


def test_the_export_compares_on_the_runs_validation_images(tiled):
    assert "On 5 of the run's 5 validation images" in tiled[2]
    assert len(re.findall(r"\d mAP +[\d.]+ ms an image", tiled[2])) == 2


def test_the_commands_run_it_and_refuse_mistakes_without_torch(tiled, photos, own_labels, tmp_path):
    script = """if True:
        import sys
        from mmconsistent.cli.main import main
        run, model, photos, labels, out = sys.argv[1:]
        assert main(["test", model, "--data", labels]) == 0
        print("<END>")
        assert main(["predict", model, photos, "--out", out]) == 0
        for mistake in (
            ["predict", run, photos, "--out", out],
            ["predict", run, "absent", "--out", "a.json"],
            ["predict", "absent", photos, "--out", "a.json"],
            ["test", run, "--data", labels, "--out", out],
            ["fit", "detection", "--labeled", labels, "--work-dir", run],
            ["fit", "detection", "--labeled", "absent", "--work-dir", out + "_run"],
            ["export", run, "--format", "onnx", "--out", model],
            ["export", model, "--format", "onnx", "--out", "a.onnx"],
        ):
            assert main(mistake) == 2
        assert not {"torch", "mmengine"} & sys.modules.keys()
    """
    command = [sys.executable, "-c", script, *tiled[:2], photos, own_labels, tmp_path / "found.json"]
    done = subprocess.run(command, capture_output=True, cwd=ROOT, text=True)
    assert done.returncode == 0, done.stderr
    scores = json.loads(done.stdout.partition("<END>")[0])
    assert 0.9 < scores["mAP"] == pytest.approx(mmconsistent.test(tiled[0], own_labels)["mAP"], abs=1e-3)
    assert len(json.loads((tmp_path / "found.json").read_text())["images"]) == 3


def test_other_files_and_options_are_refused(tiled, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(tiled[1].read_bytes()[:5000])
    bare = onnx.load(tiled[1])
    del bare.metadata_props[:]
    onnx.save(bare, tmp_path / "bare.onnx")
    for models, options, message in [
        ([tmp_path / "cut.onnx"], {}, "cannot open"),
        ([tmp_path / "bare.onnx"], {}, "lacks the classes"),
        ([tiled[1], tiled[1]], {}, "run folder or checkpoint"),
        ([tiled[1]], {"flips": True}, "classifiers only"),
        ([tiled[1]], {"device": "mps"}, "runs on 'cpu'"),
    ]:
        with pytest.raises(UserError, match=message):
            mmconsistent.load(*models, **options)


def test_int8_is_smaller_and_its_printed_score_is_that_of_test(tiled, photos, own_labels, tmp_path):
    said = mmconsistent.export(tiled[0], "onnx", tmp_path / "int8.onnx", int8=photos, data=own_labels)
    assert [path.name for path in tmp_path.iterdir()] == ["int8.onnx"]
    assert "calibrated on 3 images" in said
    assert (tmp_path / "int8.onnx").stat().st_size < 0.7 * tiled[1].stat().st_size
    score = mmconsistent.test(tmp_path / "int8.onnx", own_labels)["mAP"]
    assert re.findall(r"([\d.]+) mAP", said) == ["100.0", f"{100 * score:.1f}"]
    image = mmconsistent.load(tiled[1]).read(photos / "transparent.png")[0].image
    exact, rounded = (
        mmconsistent.load(file).predictor.runtime.run(image, ["anchor_logits"])[0].ravel()
        for file in (tiled[1], tmp_path / "int8.onnx")
    )
    assert np.corrcoef(exact, rounded)[0, 1] > 0.98


@needs_openvino
def test_openvino_gives_the_checkpoints_boxes_and_reports_to_nobody(tiled, photos, tmp_path):
    assert "OpenVINO, CPU" in mmconsistent.export(tiled[0], "openvino", tmp_path / "model.xml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.bin", "model.xml"]
    assert_same_boxes(tiled[0], tmp_path / "model.xml", photos)
    assert "openvino_telemetry" not in sys.modules


def test_tiles_merge_as_torchvisions_nms_does():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 20, (200, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 40, (200, 2))]).astype(np.float32)
    found = Found(boxes, rng.random(200, np.float32), rng.integers(3, size=200))
    view = ArrayView(np.zeros((3, 64, 64)), np.eye(3), (64, 64))
    expected = batched_nms(*map(torch.from_numpy, found), SAME_OBJECT_IOU).numpy()
    assert 20 < len(expected) < 100
    for limit in (20, 100):
        merged = join_views([view, view], [found.take(slice(90)), found.take(slice(90, None))], 0, limit)
        np.testing.assert_array_equal(merged.boxes, boxes[expected[:limit]])
