import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmconsistent.data.formats import read_detection
from mmconsistent.detection import DetectionData
from mmconsistent.detection.scoring.diagnostics import best_ious, inconsistency, pseudo_box_quality
from mmconsistent.reports.run_files import read_metrics
from tests.helpers import assert_same_weights, quick_runner


@pytest.fixture
def truth(scenes):
    return read_detection(scenes)


def rows_of(truth):
    return np.column_stack([truth.owners, truth.boxes, np.full(len(truth.boxes), 0.9), truth.labels])


def test_precision_and_recall_count_each_object_once(truth):
    half_twice = rows_of(truth)[::2].repeat(2, axis=0)
    quality = pseudo_box_quality(truth, half_twice)
    assert (quality["precision"], quality["recall"]) == (0.5, 0.5)
    assert pseudo_box_quality(truth, rows_of(truth)) == pytest.approx({"precision": 1, "recall": 1, "mAP": 1})
    assert pseudo_box_quality(truth, half_twice[:0]) == {"precision": 0, "recall": 0, "mAP": 0}


def test_inconsistency_runs_from_the_same_boxes_to_other_boxes(truth):
    rows, relabelled = rows_of(truth), rows_of(truth)
    relabelled[:, 6] = (rows[:, 6] + 1) % 10
    assert inconsistency(truth, rows, rows) == pytest.approx(0)
    assert inconsistency(truth, rows, relabelled) == inconsistency(truth, rows[:0], rows) == 1
    assert (best_ious(truth, rows).min(), best_ious(truth, relabelled).max()) == (1, 0)


def test_a_plain_folder_is_probed_without_labels_or_unreadable_files(scenes, tmp_path):
    photos = shutil.copytree(scenes / "train", tmp_path / "photos")
    (photos / "a.png").write_bytes(b"no image")
    probe = DetectionData(scenes, 32, unlabeled={"images": photos}, drop_val_copies=False).probe(5)
    assert (len(probe), len(probe.boxes)) == (4, 0)


def test_the_probe_is_spread_over_the_whole_folder(scenes, tmp_path):
    for number in range(9):
        shutil.copy(next((scenes / "train").iterdir()), tmp_path / f"{number}.png")
    data = DetectionData(scenes, 32, unlabeled={"images": tmp_path}, drop_val_copies=False)
    assert [Path(path).stem for path in data.probe(5).paths] == ["0", "1", "3", "5", "7"]
    assert len(data.probe(100)) == 9


def test_hidden_labels_change_the_report_and_never_the_weights(scenes, detection_run, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "scenes")
    labeled = DetectionData(root, 32, percent=50, drop_val_copies=False).labeled.image_ids
    labels = json.loads((root / "annotations/instances_train.json").read_text())
    labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] in labeled]
    (root / "annotations/instances_train.json").write_text(json.dumps(labels))
    quick_runner(root, tmp_path / "run", {"train_cfg.val_interval": 2}).train()
    assert_same_weights(tmp_path / "run/step_4.pth", detection_run / "step_4.pth")
    assert "pseudo_box_quality/recall" in read_metrics(detection_run)
    assert "pseudo_box_quality/recall" not in read_metrics(tmp_path / "run")
    assert 0 <= read_metrics(tmp_path / "run")["inconsistency/teacher"] <= 1
    assert "Confidence against IoU" in (tmp_path / "run/report.html").read_text()
