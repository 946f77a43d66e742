"""What every pretrained detector must do, whichever library it comes from."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import onnxruntime
import torch
from PIL import Image

import mmconsistent
from mmconsistent.detection.data.views import Photo, plain_view
from mmconsistent.detection.detectors.kinds import build_detector, open_foreign
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.engine.interfaces import Step
from mmconsistent.engine.opening import open_model
from tests.helpers import assert_same_weights, quick_runner

EVERY_BOX_TEACHES = {
    "model.pseudo_filter": {"_delete_": True, "type": "FixedThreshold", "threshold": 0.0},
    "model.unlabeled.start_step": 1,
    "model.unlabeled.teacher_start_step": 1,
    "model.detector.test_cfg.max_per_img": 5,
    "batches.views.min_visible": 0.0,
    "batches.strong_view.warps": (),
    "batches.labeled": 2,
    "batches.unlabeled": 2,
    "train_cfg.max_iters": 2,
    "train_cfg.checkpoint_interval": 1,
    "train_cfg.workers": 0,
}


def runner_of(name, scenes, work_dir, settings=None, **options):
    return quick_runner(scenes, work_dir, EVERY_BOX_TEACHES | (settings or {}), detector=name, image_size=64, **options)


def train(runner):
    with patch.object(runner, "_write_results"):  # the report takes longer than the steps
        runner.train()
    return runner


def started(name, classes=None, **settings):
    """The detector in a library's file, for its own classes or for others."""
    foreign = open_foreign(str(name))
    detector = build_detector(foreign.settings | settings, classes or foreign.weights.classes)
    detector.take_weights(detector.read_weights(str(name)) if classes else foreign.weights)
    return detector


def picture(scenes, width=64, height=64):
    return np.array(Image.open(scenes / "val/val_0001.png").convert("RGB").resize((width, height)))


def view_of(pixels, boxes=(), labels=()):
    view = plain_view(Photo.of(pixels), max(pixels.shape))
    return view._replace(boxes=np.array(boxes, np.float32).reshape(-1, 4), labels=np.array(labels, np.int64))


def predictor_of(model):
    return DetectorPredictor(open_model(model), threshold=0.0)


def predicted(predictor, pixels):
    found, negative = predictor.detect([predictor.prepare(image) for image in (pixels, 255 - pixels)])
    assert abs(found.scores[:3] - negative.scores[:3]).max() > 1e-3, "these random weights do not see the image"
    return found


def assert_pseudo_boxes_change_the_gradient(runner):
    model, stage = runner.model, runner.train_loop.stages[0]
    batch, box_losses, gradients = stage.source.load(1, 0, 1), [], []
    for threshold, least_boxes in ((0.0, 1), (1.0, 0)):
        model.pseudo_filter.thresholds.fill_(threshold)
        labels = model.pseudo_labels([model.learner.student.prepare(batch["unsup_teacher"])])
        assert [min(1, len(found.boxes)) for found in labels] == [least_boxes] * 2
        torch.manual_seed(0)
        model.zero_grad()
        box_losses.append(model.accumulate_gradients([batch], Step(1, 2))["unsup_loss_bbox"])
        gradients.append(torch.cat([p.grad.flatten() for p in model.student.parameters() if p.grad is not None]))
    assert box_losses[0] > 10 * box_losses[1] >= 0  # D-FINE's layers learn from each other even without boxes
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (gradients[0] - gradients[1]).norm() > 0.05 * gradients[1].norm()


def assert_resumes_exactly(name, scenes, run, work_dir, settings=None):
    shutil.copytree(run, work_dir)
    _, last = sorted(work_dir.glob("step_*.pth"))
    last.unlink()
    train(runner_of(name, scenes, work_dir, settings, resume=True))
    assert_same_weights(run / last.name, last)


def assert_onnx_gives_predicts_boxes(model, predictor, pixels, out):
    """``pixels`` have the long side that the model is scored at."""
    assert "any batch and image size" in mmconsistent.export(model, "onnx", out)
    session, expected = onnxruntime.InferenceSession(out), predicted(predictor, pixels)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(predictor.classes)
    images = pixels.transpose(2, 0, 1)[None].astype("f4")
    boxes, scores, labels = (values[0] for values in session.run(["boxes", "scores", "labels"], {"images": images}))
    kept = (boxes[:, 2:] > boxes[:, :2]).all(1)  # ``predict`` drops a box that lies wholly outside
    assert_same_boxes(expected, boxes[kept], scores[kept], labels[kept])


def assert_same_boxes(expected, boxes, scores, labels, tolerance=1e-4):
    """Our best five are another program's best five."""
    assert len(expected.scores) >= 3
    count = min(5, len(expected.scores))
    np.testing.assert_allclose(scores[:count], expected.scores[:count], atol=tolerance)
    np.testing.assert_allclose(boxes[:count], expected.boxes[:count], atol=200 * tolerance)
    np.testing.assert_array_equal(labels[:count], expected.labels[:count])
