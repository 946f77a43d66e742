import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from sklearn.mixture import GaussianMixture

from mmconsistent.detection import GMMThreshold, gmm_thresholds
from mmconsistent.detection.teaching.filters import shortlist
from mmconsistent.detection.teaching.gmm import fit_mixtures
from mmconsistent.errors import UserError
from tests.detection.recorded import every_case, floats, longs


def sklearn_thresholds(queue):
    scores = queue[queue > 0].astype(np.float64)[:, None]
    start = {
        "weights_init": [0.5, 0.5],
        "means_init": [[scores.min()], [scores.max()]],
        "precisions_init": [[[1.0]], [[1.0]]],
    }
    mixture = GaussianMixture(2, **start).fit(scores)
    positive = scores[mixture.predict(scores) == 1]
    return (positive[mixture.score_samples(positive).argmax(), 0], positive.min()) if len(positive) else (0, 0)


@every_case("gmm")
def test_thresholds_and_fits_are_the_released_ones(case):
    queue, expected = floats([case["queue"]]), case["expected"]
    for policy in ("high", "middle"):
        assert gmm_thresholds(queue, policy=policy).item() == pytest.approx(expected[policy], abs=1e-6)
    if expected.get("fit"):
        for name, values in fit_mixtures(queue)._asdict().items():
            assert values.flatten().tolist() == pytest.approx(expected["fit"][name], abs=1e-4)


@every_case("gmm", "sequences")
def test_the_whole_filter_is_the_released_one(case):
    pseudo_filter = GMMThreshold(case["num_classes"], case["queue_size"], case["policy"], case["dynamic_ratio"])
    for step in case["steps"]:
        detections = [
            InstanceData(
                bboxes=floats(image["boxes"], -1, 4),
                scores=floats(image["scores"]),
                labels=longs(image["labels"]),
                number=torch.arange(len(image["scores"])),
            )
            for image in step["images"]
        ]
        expected = step["expected"]
        listed = [found.number[shortlist(found.scores, found.bboxes, case["dynamic_ratio"])] for found in detections]
        assert [numbers.tolist() for numbers in listed] == expected["shortlist"]
        assert [found.number.tolist() for found in pseudo_filter(detections)] == expected["kept"]
        for label, threshold in expected["thresholds"].items():
            assert pseudo_filter.thresholds[int(label)].item() == pytest.approx(threshold, abs=1e-6)
        for queue, scores in zip(pseudo_filter.queues, expected["queues"], strict=True):
            assert queue[queue > 0].tolist() == pytest.approx(scores, abs=1e-6)


def test_one_batched_fit_equals_scikit_learn_class_by_class():
    rng = np.random.default_rng(0)
    queues = np.zeros((120, 100), np.float32)
    for queue in queues:
        count = rng.integers(4, 101)
        queue[:count] = 0.05 + 0.95 * rng.beta(*rng.uniform(0.4, 3, 2), count)
    ours = [gmm_thresholds(torch.tensor(queues), policy=policy) for policy in ("high", "middle")]
    np.testing.assert_allclose(torch.stack(ours, 1), [sklearn_thresholds(queue) for queue in queues], atol=1e-7)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40))
def test_a_threshold_is_zero_or_a_score_and_ignores_other_classes(numbers):
    queue = floats(numbers) / 1000
    alone = gmm_thresholds(queue[None])
    assert alone == 0 or alone in queue
    assert gmm_thresholds(torch.stack([torch.linspace(0.1, 1, len(queue)) ** 3, queue]))[1] == alone


def test_each_class_has_its_own_threshold_and_eval_mode_leaves_the_queues():
    pseudo_filter = GMMThreshold(2)
    pseudo_filter.queues.copy_(torch.linspace(-0.05, 0.05, 100) + floats([[0.2], [0.8]]))
    found = InstanceData(bboxes=floats([[0, 0, 9, 9]] * 2), scores=floats([0.5, 0.5]), labels=longs([0, 1]))
    pseudo_filter([])
    before = pseudo_filter.queues.clone()
    assert pseudo_filter.eval()([found])[0].labels.tolist() == [0]
    assert pseudo_filter.thresholds[0] < 0.3 < 0.7 < pseudo_filter.thresholds[1]
    assert torch.equal(pseudo_filter.queues, before)


@pytest.mark.parametrize(("ratio", "count"), [(1.0, 3), (0.5, 2)])
def test_the_shortlist_ratio(ratio, count):
    assert shortlist(floats([0.9, 0.8, 0.3, 0.1, 0.06]), floats([[0, 0, 1, 1]] * 5), ratio).sum() == count


def test_an_unknown_policy_is_refused():
    with pytest.raises(UserError, match="'high' or 'middle'"):
        GMMThreshold(2, policy="low")
