import pytest
import torch

import mmconsistent  # noqa: F401  (supplies mmcv._ext)

# isort: split
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

from mmconsistent.errors import UserError


def test_nms_works_without_compiled_mmcv():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]])
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]


def test_the_focal_op_equals_mmdetections_python_form():
    logits, labels = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, 3, 3, 1])
    ours = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "sum")
    theirs = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], reduction="sum")
    torch.testing.assert_close((ours, torch.autograd.grad(ours, logits)), (theirs, torch.autograd.grad(theirs, logits)))


def test_any_other_op_says_how_to_get_it():
    with pytest.raises(UserError, match="'roi_align_forward' needs compiled mmcv"):
        ops.roi_align(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2)
