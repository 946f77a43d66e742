"""The close-up and the count-matching thresholds."""

from types import SimpleNamespace

import pytest
import torch
from mmengine.structures import InstanceData

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection import CountThreshold
from mmconsistent.detection.detectors.base import InputFormat
from mmconsistent.detection.teaching import close_up
from mmconsistent.errors import UserError


def found(scores, labels, boxes=None):
    boxes = torch.tensor(boxes or [[0, 0, 9, 9]] * len(scores)).float().view(-1, 4)
    return InstanceData(bboxes=boxes, scores=torch.tensor(scores), labels=torch.tensor(labels, dtype=torch.long))


def test_small_boxes_come_from_the_enlarged_image_and_large_ones_from_the_plain_one():
    by_width = {
        64: found([0.9, 0.6, 0.5], [0, 0, 1], [[0, 0, 10, 10], [20, 20, 60, 60], [0, 30, 24, 54]]),
        128: found([0.7, 0.8, 0.4], [0, 0, 1], [[4, 4, 24, 24], [30, 30, 120, 120], [0, 60, 48, 106]]),
    }
    detector = SimpleNamespace(input_format=InputFormat(), find_boxes=lambda batch: [by_width[batch[0].shape[3]]])
    (merged,) = close_up.CloseUp(zoom=2, below=24)(detector, (torch.zeros(1, 3, 64, 64), []))
    assert merged.bboxes.tolist() == [[2, 2, 12, 12], [20, 20, 60, 60], [0, 30, 24, 54]]


def matched_filter(**settings):
    """Two boxes an image of class 0, and a half of class 1. A crowd is no box."""
    labels, crowd = [0, 0, 0, 0, 1, 1], [False] * 5 + [True]
    labeled = DetectionSet.build(
        classes="abc",
        paths="xy",
        sizes=[[9, 9]] * 2,
        owners=[0] * 6,
        boxes=[[0, 0, 9, 9]] * 6,
        labels=labels,
        crowd=crowd,
    )
    pseudo_filter = CountThreshold(3, **settings)
    pseudo_filter.match(labeled)
    return pseudo_filter


def test_each_class_keeps_the_labelled_images_number_of_boxes():
    images = [found([0.91, 0.81, 0.71, 0.51, 0.61], [0, 0, 0, 1, 2]), found([0.76, 0.41, 0.31], [0, 0, 1])]
    kept = matched_filter()(images)
    assert [own.scores.tolist() for own in kept] == [pytest.approx([0.91, 0.81, 0.71, 0.51]), pytest.approx([0.76])]


def test_thresholds_stop_at_the_floor_on_empty_images_forget_and_rest_in_eval_mode():
    pseudo_filter = matched_filter(memory_steps=1)
    pseudo_filter([found([0.9] * 9, [0] * 9)])
    assert pseudo_filter.thresholds[0] > 0.9
    pseudo_filter.eval()([found([], [])] * 20)
    assert pseudo_filter.thresholds[0] > 0.9
    kept = pseudo_filter.train()([found([0.1], [0])] + [found([], [])] * 2)
    assert (pseudo_filter.thresholds.tolist(), len(kept[0])) == (pytest.approx([0.2] * 3), 0)


def test_without_the_labelled_counts_it_refuses_to_run():
    with pytest.raises(UserError, match="StepRunner"):
        CountThreshold(3)([found([], [])])
