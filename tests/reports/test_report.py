import re

import numpy as np
import pytest

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection.scoring.figures import worst_and_best
from mmconsistent.reports import curves
from mmconsistent.reports.advice import next_steps
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.scoring.box_metrics import box_confusion, precision_curves


def test_no_picture_is_among_both_the_worst_and_the_best():
    found_missed_false = np.array([[0, 15, 0], [3, 0, 0], [2, 1, 0], [0, 0, 0], [1, 2, 2]])
    assert [part.tolist() for part in worst_and_best(found_missed_false)] == [[0, 4, 2], [1]]
    assert [len(part) for part in worst_and_best(np.tile([0, 5, 0], (20, 1)))] == [6, 0]
    assert [len(part) for part in worst_and_best(np.tile([5, 0, 0], (20, 1)))] == [0, 6]


def test_confusion_and_precision_of_boxes_that_can_be_counted_by_hand():
    boxes = np.array([[0, 0, 10, 10]]) + 20 * np.arange(5)[:, None]
    truth = DetectionSet.build(
        classes="abc", paths=["x.jpg"], sizes=[100, 100], owners=[0] * 4, boxes=boxes[:4], labels=[0, 0, 2, 2]
    )
    rows = np.c_[np.zeros(4), boxes[[4, 0, 1, 2]], [0.9, 0.8, 0.7, 0.6], [0, 0, 2, 2]]  # false, right, wrong, right
    assert box_confusion(truth, rows).tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 1, 1], [1, 0, 0, 0]]
    assert box_confusion(truth, rows[:0])[:, -1].tolist() == [2, 0, 2, 0]
    precision = precision_curves(truth, rows)
    assert list(precision) == ["a", "c"]
    assert precision["a"][[0, 50, 51]] == pytest.approx([0.5, 0.5, 0])


def test_a_detectors_report_has_its_parts_in_percent_and_ends_with_advice(detection_run):
    page, metrics = (detection_run / "report.html").read_text(), read_metrics(detection_run)
    for part in ("Worst predictions", "Confusion matrix", "Precision against recall", "<th>Object size</th>"):
        assert part in page
    assert re.findall("<h2>(.*)</h2>", page)[-1] == "What to do next"
    assert not re.search(r"<td>\d\.\d{3}</td>", page)
    assert sum(row["boxes"] for row in metrics["tables"]["Object size"].values()) == metrics["boxes"]
    assert sum(metrics["outcomes"].values()) - metrics["outcomes"]["false"] == metrics["boxes"]


def test_curves_of_scores_are_in_percent_and_others_are_not(monkeypatch):
    monkeypatch.setattr(curves, "_plot", lambda lines: lines["all"][0][1])
    history = [{"step": 1, "stage": "train", "train": {"loss": 0.5}, "val": {"AP50": 0.5, "mAP": 0.25}}]
    drawn = curves.draw_curves({"run": history}, "mAP")
    assert list(drawn.items()) == [("Validation mAP (%)", 25), ("Validation AP50 (%)", 50), ("Training loss", 0.5)]


def test_advice_follows_the_measurements():
    def advice(changes, last_score=0.5):
        sound = {"per_class": {"a": {"AP": 0.5}, "b": {"AP": 0.45}}, "main_score": "mAP", "steps": 20, "images": 9}
        history = [{"step": 10, "val": {"mAP": 0.5}}, {"step": 20, "val": {"mAP": last_score}}]
        return " ".join(step.text for step in next_steps(sound | changes, history) if not step.command)

    assert advice({"interval": [0.45, 0.5], "coco/AP_small": 0.4, "coco/AP_medium": 0.5}) == ""
    assert "--max-iters 40" in advice({}, last_score=0.6)
    assert "'b' is the weakest" in advice({"delivered": {"per_class": {"a": {"AP": 0.5}, "b": {"AP": 0.1}}}})
    assert "--image-size" in advice({"coco/AP_small": 0.1, "coco/AP_medium": 0.5})
    assert "from 30.0 to 60.0" in advice({"interval": [0.3, 0.6]})
    assert "9 mistakes, 6 are boxes that fit no" in advice({"outcomes": {"missed": 2, "false": 6, "wrong_class": 1}})
    assert "take 'b' for 'a' (4" in advice({"classes": "ab", "confusion_matrix": [[9, 1], [4, 9]]})
    assert next_steps({"accuracy": 0.5}, []) == []
