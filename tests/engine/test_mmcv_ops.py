import math

import pytest
import torch
import torchvision

import mmconsistent  # noqa: F401  (supplies mmcv._ext)

# isort: split
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction, multi_scale_deformable_attn_pytorch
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


def assert_same_function(ours, theirs, *shapes):
    inputs = [torch.rand(shape, requires_grad=True) for shape in shapes]
    outputs = ours(*inputs), theirs(*inputs)
    upstream = torch.randn_like(outputs[0])
    own, wanted = ((output, torch.autograd.grad(output, inputs, upstream)) for output in outputs)
    torch.testing.assert_close(own, wanted)


def test_roi_align_has_torchvisions_values_and_gradient():
    rois = torch.tensor([[0, 1.0, 2, 9, 7], [1, 3, 0, 15, 11]])
    assert_same_function(
        lambda maps: ops.roi_align(maps, rois, (2, 3), 0.5, 0, "avg", True),
        lambda maps: torchvision.ops.roi_align(maps, rois, (2, 3), 0.5, 0, True),
        (2, 3, 6, 8),
    )


def test_deformable_convolutions_have_torchvisions_values_and_gradients():
    layout, shapes = ((2, 1), (1, 0), (1, 2)), [(2, 4, 6, 8), (2, 36, 3, 4), (6, 2, 3, 3)]
    assert_same_function(
        lambda *tensors: ops.deform_conv2d(*tensors, *layout, 2, 2),
        lambda *tensors: torchvision.ops.deform_conv2d(*tensors, None, *layout),
        *shapes,
    )
    assert_same_function(
        lambda maps, offsets, weight, mask, bias: ops.modulated_deform_conv2d(
            maps, offsets, mask, weight, bias, *layout, 2, 2
        ),
        lambda maps, offsets, weight, mask, bias: torchvision.ops.deform_conv2d(
            maps, offsets, weight, bias, *layout, mask
        ),
        *shapes,
        (2, 18, 3, 4),
        (6,),
    )


def test_the_attention_kernel_that_a_gpu_calls_equals_mmcvs_form_for_cpus():
    sizes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    assert_same_function(
        lambda values, *sampling: MultiScaleDeformableAttnFunction.apply(values, sizes, starts, *sampling, 64),
        lambda values, *sampling: multi_scale_deformable_attn_pytorch(values, sizes, *sampling),
        *((2, 16, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)),
    )


@pytest.mark.parametrize(
    ("method", "lowered"), [("linear", [0.4]), ("gaussian", [0.8 * math.exp(-0.5)]), ("naive", [])]
)
def test_soft_nms_lowers_the_score_of_a_box_with_an_iou_of_a_half(method, lowered):
    boxes = torch.tensor([[0.0, 0, 10, 5], [0, 0, 10, 10], [20, 20, 30, 30]])
    found, kept = ops.soft_nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.3, sigma=0.5, method=method)
    assert found[:, 4].tolist() == pytest.approx([0.9, 0.7, *lowered])
    assert torch.equal(found[:, :4], boxes[kept])


def test_nms_match_groups_boxes_under_the_best():
    found = torch.tensor([[0.0, 0, 10, 9, 0.5], [0, 0, 10, 10, 0.9], [20, 20, 30, 30, 0.7]])
    assert [group.tolist() for group in ops.nms_match(found, 0.5)] == [[1, 0], [2]]


def test_any_other_op_says_how_to_get_it():
    with pytest.raises(UserError, match="'roi_pool_forward' needs compiled mmcv"):
        ops.roi_pool(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2)
