"""Images with more objects than COCO's 100."""

import json
import pickle

import numpy as np
import onnxruntime
from PIL import Image

import mmconsistent
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.reports.run_files import read_metrics
from tests.helpers import quick_runner


def write_grid(root, **objects):
    """For each split, two images with that many small squares."""
    corners = 6 * np.indices((16, 20)).reshape(2, -1).T[:, ::-1]
    for seed, (split, count) in enumerate(objects.items()):
        (root / split).mkdir(parents=True)
        for number in (1, 2):
            noise = np.random.default_rng([seed, number]).integers(255, size=(96, 120, 3), dtype=np.uint8)
            Image.fromarray(noise).save(root / split / f"{number}.png")
        labels = {
            "images": [{"id": number, "file_name": f"{split}/{number}.png"} for number in (1, 2)],
            "annotations": [
                {"image_id": number, "category_id": label % 10, "bbox": [*corner, 5, 5]}
                for number in (1, 2)
                for label, corner in enumerate(corners[:count].tolist())
            ],
            "categories": [{"id": digit, "name": str(digit)} for digit in range(10)],
        }
        (root / f"{split}.json").write_text(json.dumps(labels))
    return root


def test_training_predicting_and_onnx_have_room_for_the_fullest_image(tmp_path, monkeypatch):
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *_: "left out")
    monkeypatch.setattr("mmconsistent.detection.DetectionEvaluator.figures", lambda *_: {})
    root, run = write_grid(tmp_path / "data", train=200, val=320), tmp_path / "run"
    settings = {"train_cfg.max_iters": 1, "model.unlabeled.start_step": 0, "model.unlabeled.teacher_start_step": 0}
    model = quick_runner(root, run, settings).train()
    assert model.predictor.post_processor.max_per_img == 300  # the validation labels do not reach the teacher
    assert read_metrics(run)["max_boxes"] == 480

    (found,) = mmconsistent.predict(mmconsistent.load(run, threshold=0), root / "val/1.png")
    mmconsistent.export(run, "onnx", tmp_path / "model.onnx")
    image = np.array(Image.open(root / "val/1.png"), np.float32).transpose(2, 0, 1)[None]
    scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["scores"], {"images": image})[0]
    assert 320 < len(found.scores) <= 480
    assert (scores > 0).sum() == 480


def test_a_more_crowded_set_widens_the_model_that_it_scores(detection_run, tmp_path):
    assert "max_boxes" not in load_checkpoint(detection_run).meta.facts
    root = write_grid(tmp_path, val=320, test=100)
    results = mmconsistent.test(detection_run, root / "val.json", out=tmp_path / "results.json")
    assert (results["boxes"], results["max_boxes"]) == (640, 480)
    assert len(json.loads((tmp_path / "results.json").read_text())) > 640
    assert "coco/AR100" in mmconsistent.test(detection_run, root / "test.json")


def test_what_validation_loads_can_be_sent_to_a_spawned_worker(scenes, detection_run, monkeypatch):
    def after_pickling(load, numbers):
        sent = pickle.dumps(load)
        assert len(sent) < 10_000  # without the network
        return (pickle.loads(pickle.dumps(pickle.loads(sent)(number))) for number in numbers)

    monkeypatch.setattr("mmconsistent.engine.whole_set.prefetch", after_pickling)
    assert mmconsistent.test(detection_run, scenes)["per_class"] == read_metrics(detection_run)["per_class"]
