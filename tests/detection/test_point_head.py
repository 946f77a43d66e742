import pytest
import torch
from mmengine.structures import InstanceData

from mmconsistent.detection.detectors.point_head import PointHead, assign_by_alignment

CENTRES = torch.tensor([[4.0, 4], [12, 4], [20, 4], [28, 4]])


def assign(gt_boxes, predicted, valid=(True,) * 4):
    truth = InstanceData(bboxes=torch.tensor(gt_boxes).float().view(-1, 4), labels=torch.zeros(len(gt_boxes)).long())
    scores = torch.full((4, 1), 0.25)
    return assign_by_alignment(CENTRES, scores, torch.tensor(predicted).float(), truth, torch.tensor(valid), reach=6)


def test_the_best_cell_is_taught_its_iou_and_the_others_less():
    owners, quality = assign([[0, 0, 16, 8]], [[0, 0, 12, 8], [8, 0, 16, 8], [0, 0, 16, 8], [24, 0, 32, 8]])
    assert owners.tolist() == [0, 0, -1, -1]  # the third cell's box is perfect, but the cell lies outside
    assert quality.tolist() == pytest.approx([0.75, 0.75 * (0.5 / 0.75) ** 6, 0, 0])


def test_an_object_between_the_cells_middles_still_has_positives_but_none_in_the_padding():
    predicted = [[0, 0, 16, 8]] * 4
    assert assign([[7, 3, 9, 5]], predicted)[0].tolist() == [0, 0, -1, -1]
    assert assign([[7, 3, 9, 5]], predicted, (True, False, False, False))[0].tolist() == [0, -1, -1, -1]
    assert assign([], predicted)[0].tolist() == [-1] * 4


def test_a_cell_in_two_objects_goes_to_the_one_that_it_fits_better():
    owners, _ = assign([[0, 0, 16, 8], [8, 0, 32, 8]], [[0, 0, 16, 8], [8, 0, 30, 8], [8, 0, 32, 8], [8, 0, 32, 8]])
    assert owners.tolist() == [0, 1, 1, 1]


def test_the_class_loss_is_zero_where_the_score_is_the_quality():
    head = PointHead(2, 8, 8, 1, 2, strides=[8])
    logits, labels = torch.tensor([[[-30.0, 0.0], [0.0, -30.0]]]), torch.tensor([[1, -1]])
    loss = head.class_loss(logits, labels, torch.tensor([[True, True]]), torch.tensor([[0.5, 0.0]]))
    assert loss.item() == pytest.approx(0.25 * torch.tensor(2.0).log().item())  # all from the background cell
