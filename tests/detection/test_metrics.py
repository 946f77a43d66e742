from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.detection.scoring.diagnostics import best_ious, inconsistency, pseudo_box_quality
from mmconsistent.scoring.box_metrics import COCO_SCORES, error_costs, mean_ap, score_boxes
from mmconsistent.scoring.significance import map_difference, map_interval
from tests.helpers import shared_data


def perfect(truth):
    return np.column_stack([truth.owners, truth.boxes, np.full(len(truth.boxes), 0.9), truth.labels])


def noisy(truth, seed=0, spread=0.08):
    rng = np.random.default_rng(seed)
    rows = np.repeat(perfect(truth), 2, axis=0)
    rows[:, 1:5] += rng.normal(0, spread, (len(rows), 4)) * np.tile(rows[:, 3:5] - rows[:, 1:3], 2)
    rows[:, 5] = rng.random(len(rows))
    return rows


def assert_equal_to_pycocotools(labels_file):
    truth = read_detection(labels_file).upright().without_empty_boxes()
    rows, coco = noisy(truth), COCO(labels_file)
    ids, categories = truth.image_ids[rows[:, 0].astype(int)], np.array(truth.category_ids)[rows[:, 6].astype(int)]
    results = np.column_stack([ids, rows[:, 1:3], rows[:, 3:5] - rows[:, 1:3], rows[:, 5], categories])
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        stage()
    expected = {name: value for name, value in zip(COCO_SCORES, evaluation.stats, strict=True) if value >= 0}
    assert 0.1 < expected["mAP"] < 0.9
    assert score_boxes(truth, rows).scores == pytest.approx(expected, abs=1e-9)


def test_scores_are_pycocotools_on_generated_scenes(scenes):
    assert_equal_to_pycocotools(scenes / "annotations/instances_train.json")


def test_scores_are_pycocotools_on_coco():
    assert_equal_to_pycocotools(shared_data("coco2017-mini") / "annotations/instances_val2017.json")


def test_no_detections_score_zero(scenes):
    result = score_boxes(read_detection(scenes), np.zeros((0, 7)))
    assert (result.scores["mAP"], result.scores["AP50"]) == (0, 0)
    assert result.thresholds == [0.5] * 10


def test_thresholds_and_f1_come_from_the_matches_and_leave_crowds_out(scenes):
    truth = read_detection(scenes)
    truth = replace(truth, crowd=np.arange(len(truth.boxes)) % 7 == 0)
    true, false = perfect(truth), perfect(truth)
    true[:, 5] = np.where(truth.crowd, 0.9, 0.3)
    false[:, 1:5], false[:, 5] = (0, 0, 2, 2), 0.2
    result = score_boxes(truth, np.vstack([false, true]))
    assert all(0.2 < threshold < 0.3 for threshold in result.thresholds)
    assert {row["F1"] for row in result.per_class.values()} == {1}


def test_perfect_detections_of_320_objects_an_image_score_100():
    corners = 12 * np.indices((16, 20)).reshape(2, -1).T
    boxes = np.tile(np.hstack([corners, corners + 10]), (3, 1))
    truth = DetectionSet.build(
        classes=["cell"],
        paths="abc",
        sizes=[(256, 256)] * 3,
        owners=np.arange(960) // 320,
        boxes=boxes,
        labels=[0] * 960,
    )
    rows = perfect(truth)
    result = score_boxes(truth, rows)
    assert result.scores["mAP"] == result.scores["coco/AR480"] == result.per_class["cell"]["F1"] == pytest.approx(1)
    assert map_interval(truth, rows) == pytest.approx([1, 1], abs=0.005)
    assert map_difference(truth, rows, rows[::2]).value == pytest.approx(0.5, abs=0.01)
    assert pseudo_box_quality(truth, rows) == pytest.approx({"precision": 1, "recall": 1, "mAP": 1})
    assert inconsistency(truth, rows, rows) == pytest.approx(0)


def test_the_interval_holds_the_whole_sets_map_in_most_samples():
    rng, count = np.random.default_rng(0), 1500
    owners = np.repeat(np.arange(count), rng.poisson(3, count))
    corners = rng.uniform(0, 400, (len(owners), 2))
    boxes, labels = np.hstack([corners, corners + 50]), rng.integers(2, size=len(owners))
    truth = DetectionSet.build(
        classes="ab",
        paths=map(str, range(count)),
        sizes=[(500, 500)] * count,
        owners=owners,
        boxes=boxes,
        labels=labels,
    )
    rows = noisy(truth)
    rows[:, 5] = best_ious(truth, rows) + rng.normal(0, 0.05, count)[rows[:, 0].astype(int)]  # an image's are alike
    whole, intervals = mean_ap(truth, rows), []
    for start in range(0, count, 25):
        own = rows[(rows[:, 0] >= start) & (rows[:, 0] < start + 25)] - [start, 0, 0, 0, 0, 0, 0]
        intervals.append(map_interval(truth.subset(range(start, start + 25)), own))
    assert np.mean([low <= whole <= high for low, high in intervals]) >= 0.9
    assert np.diff(intervals).mean() < 0.2


def test_few_flawless_images_still_leave_doubt(scenes):
    few = read_detection(scenes).subset(range(2))
    assert map_interval(few, perfect(few)) == pytest.approx([0.676, 1], abs=1e-3)  # Wilson's, for 8 of 8
    assert map_interval(few.subset([0]), perfect(few.subset([0]))) is None


def test_the_interval_tells_a_real_difference_from_luck(scenes):
    truth = read_detection(scenes)
    real = map_difference(truth, noisy(truth, spread=0.02), noisy(truth, spread=0.1))
    luck = map_difference(truth, noisy(truth, seed=1), noisy(truth, seed=2))
    assert 0 < real.interval[0] < real.value < real.interval[1]
    assert luck.interval[0] < 0 < luck.interval[1]
    assert map_difference(truth.subset([0]), *[noisy(truth.subset([0]))] * 2) == (0, None)


@pytest.mark.parametrize("kind", ["loose", "wrong class", "false", "missed"])
def test_a_planted_kind_of_error_is_the_only_one_that_costs(kind):
    boxes = [[0, 0, 20, 20], [40, 0, 60, 20], [80, 0, 100, 20]]
    truth = DetectionSet.build(
        classes=("a", "b"), paths=["a.jpg"], sizes=[(100, 100)], owners=[0, 0, 0], boxes=boxes, labels=[0, 0, 1]
    )
    planted = {
        "loose": [[0, 0, 0, 20, 6, 1, 0]],
        "wrong class": [[0, 0, 0, 20, 20, 1, 1]],
        "false": [[0, 0, 0, 20, 20, 0.9, 0], [0, 50, 50, 70, 70, 1, 0]],
        "missed": [],
    }
    costs = error_costs(truth, np.array([*planted[kind], *perfect(truth)[1:]]), 0.5)
    assert costs.pop("AP") + costs.pop(kind) == pytest.approx(1)
    assert not any(costs.values())
