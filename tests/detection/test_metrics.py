import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmconsistent.data.formats import read_detection
from mmconsistent.detection.scoring.metrics import COCO_SCORES, score_boxes
from mmconsistent.detection.scoring.significance import map_difference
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


def test_thresholds_part_true_from_false_detections_in_each_class(scenes):
    truth = read_detection(scenes)
    true, false = perfect(truth), perfect(truth)
    true[:, 5] = 0.3 + 0.05 * truth.labels
    false[:, 1:5], false[:, 5] = (0, 0, 2, 2), true[:, 5] - 0.02
    result = score_boxes(truth, np.vstack([true, false]))
    assert result.thresholds == pytest.approx(0.3 + 0.05 * np.arange(10), abs=2e-4)
    assert result.per_class["3"]["best F1"] == 1


def test_the_interval_tells_a_real_difference_from_luck(scenes):
    truth = read_detection(scenes)
    real = map_difference(truth, noisy(truth, spread=0.02), noisy(truth, spread=0.1))
    luck = map_difference(truth, noisy(truth, seed=1), noisy(truth, seed=2))
    assert 0 < real.interval[0] < real.value < real.interval[1]
    assert luck.interval[0] < 0 < luck.interval[1]
    assert map_difference(truth.subset([0]), *[noisy(truth.subset([0]))] * 2) == (0, None)
