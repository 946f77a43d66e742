"""mmcv's compiled kernels on torch and torchvision, under mmcv's names and with its arguments, for any device.

Like the originals, most write into tensors that they are given. A backward kernel repeats its forward pass under
autograd. All compute in float32, since torchvision has no kernels for bfloat16.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchvision import ops

from mmconsistent.errors import UserError


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return ops.nms(_grown(boxes, offset), scores.float(), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    found: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Methods 0, 1 and 2 lower an overlapping box's score to nothing, linearly, and by a Gaussian."""
    grown, scores, left = _grown(boxes, offset), scores.float().clone(), torch.arange(len(boxes))
    kept = []
    while len(left):
        best = left[scores[left].argmax()]
        kept.append(int(best))
        left = left[left != best]
        iou = ops.box_iou(grown[best, None], grown[left])[0].nan_to_num()
        if method == 2:
            scores[left] *= (-iou.square() / sigma).exp()
        else:
            scores[left] *= torch.where(iou < iou_threshold, 1, method * (1 - iou))
        left = left[scores[left] >= min_score]
    found[: len(kept)] = torch.cat([boxes[kept], scores[kept, None]], 1)
    return torch.tensor(kept, dtype=torch.long)


def nms_match(found: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each box of (N, 5) that NMS keeps, followed by those that it suppresses, best first."""
    left, groups = found[:, 4].argsort(descending=True), []
    while len(left):
        together = ops.box_iou(found[left[:1], :4], found[left, :4])[0] >= iou_threshold
        together[0] = True
        groups.append(left[together].tolist())
        left = left[~together]
    return groups


def _grown(boxes: Tensor, offset: int) -> Tensor:
    return boxes.float() + boxes.new_tensor([0, 0, offset, offset])


def sigmoid_focal_loss_forward(logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **shape: Any) -> None:
    output.copy_(_focal_loss(labels, weight, logits, **shape))


def sigmoid_focal_loss_backward(logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, **shape: Any) -> None:
    _write_gradients(partial(_focal_loss, labels, weight, **shape), [logits], torch.ones_like(logits), [grad])


def _focal_loss(labels: Tensor, class_weights: Tensor, logits: Tensor, gamma: float, alpha: float) -> Tensor:
    """(N, C) losses. The label C means background; empty ``class_weights`` mean none."""
    targets = one_hot(labels, logits.shape[1] + 1)[:, :-1].float()
    losses = ops.sigmoid_focal_loss(logits.float(), targets, alpha, gamma)
    return losses * pad(class_weights, (0, 1), value=1.0)[labels, None] if class_weights.numel() else losses


def roi_align_forward(maps: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **layout: Any) -> None:
    output.copy_(_roi_align(rois, maps, **layout))


def roi_align_backward(upstream: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, grad: Tensor, **layout: Any) -> None:
    """The op is linear, so any maps of the right shape give its gradient."""
    _write_gradients(partial(_roi_align, rois, **layout), [grad], upstream, [grad])


def _roi_align(
    rois: Tensor, maps: Tensor, aligned_height: int, aligned_width: int, pool_mode: int, **sampling: Any
) -> Tensor:
    if pool_mode != 1:
        raise UserError("RoIAlign with pool_mode='max' needs compiled mmcv.")
    return ops.roi_align(maps.float(), rois.float(), (aligned_height, aligned_width), **sampling)


def deform_conv_forward(maps: Tensor, weight: Tensor, offsets: Tensor, output: Tensor, *_: Any, **layout: int) -> None:
    output.copy_(_deform_conv(layout, maps, offsets, weight))


def deform_conv_backward_input(
    maps: Tensor,
    offsets: Tensor,
    upstream: Tensor,
    maps_grad: Tensor,
    offsets_grad: Tensor,
    weight: Tensor,
    _buffer: Tensor,
    **layout: int,
) -> None:
    convolve = partial(_deform_conv, layout, weight=weight.detach())
    _write_gradients(convolve, [maps, offsets], upstream, [maps_grad, offsets_grad])


def deform_conv_backward_parameters(
    maps: Tensor, offsets: Tensor, upstream: Tensor, grad: Tensor, *_buffers: Tensor, **layout: int
) -> None:
    """The op is linear in its weight, so any of the right shape gives that gradient."""
    _write_gradients(partial(_deform_conv, layout, maps.detach(), offsets.detach()), [grad], upstream, [grad])


def _deform_conv(layout: dict[str, int], maps: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    stride, padding, dilation = ((layout[f"{name}H"], layout[f"{name}W"]) for name in ("d", "pad", "dilation"))
    return ops.deform_conv2d(maps.float(), offsets.float(), weight.float(), None, stride, padding, dilation)


def modulated_deform_conv_forward(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offsets: Tensor,
    mask: Tensor,
    output: Tensor,
    _columns: Tensor,
    **layout: int,
) -> None:
    output.copy_(_modulated_conv(layout, maps, weight, bias, offsets, mask))


def modulated_deform_conv_backward(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offsets: Tensor,
    mask: Tensor,
    _columns: Tensor,
    *grads_and_upstream: Tensor,
    **layout: int,
) -> None:
    *grads, upstream = grads_and_upstream
    _write_gradients(partial(_modulated_conv, layout), [maps, weight, bias, offsets, mask], upstream, grads)


def _modulated_conv(layout: dict[str, int], *tensors: Tensor) -> Tensor:
    maps, weight, bias, offsets, mask = (tensor.float() for tensor in tensors)
    stride, padding, dilation = ((layout[f"{name}_h"], layout[f"{name}_w"]) for name in ("stride", "pad", "dilation"))
    # mmcv's kernel reads the first values of offsets that are larger than its output, and DyHead counts on that.
    size = [
        (side + 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1) - 1) // stride[axis] + 1
        for axis, side in enumerate(maps.shape[2:])
    ]
    offsets, mask = (
        each.flatten(1)[:, : each.shape[1] * size[0] * size[1]].unflatten(1, (-1, *size)) for each in (offsets, mask)
    )
    return ops.deform_conv2d(maps, offsets, weight, bias if len(bias) else None, stride, padding, dilation, mask)


def ms_deform_attn_forward(
    values: Tensor, shapes: Tensor, _starts: Tensor, places: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return _deformable_attention(shapes, values, places, weights).to(values.dtype)


def ms_deform_attn_backward(
    values: Tensor,
    shapes: Tensor,
    _starts: Tensor,
    places: Tensor,
    weights: Tensor,
    upstream: Tensor,
    *grads: Tensor,
    im2col_step: int,
) -> None:
    _write_gradients(partial(_deformable_attention, shapes), [values, places, weights], upstream, grads)


def _deformable_attention(shapes: Tensor, values: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """What mmcv itself takes on a CPU. It calls the kernel on a GPU."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch  # mmcv.ops imports this file

    return multi_scale_deformable_attn_pytorch(values.float(), shapes.tolist(), places.float(), weights.float())


def _write_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor, grads: Sequence[Tensor]
) -> None:
    with torch.enable_grad():
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, upstream.float(), materialize_grads=True)
    for grad, value in zip(grads, found, strict=True):
        grad.copy_(value)


KERNELS = (
    *(nms, softnms, nms_match, sigmoid_focal_loss_forward, sigmoid_focal_loss_backward),
    *(roi_align_forward, roi_align_backward, ms_deform_attn_forward, ms_deform_attn_backward),
    *(deform_conv_forward, deform_conv_backward_input, deform_conv_backward_parameters),
    *(modulated_deform_conv_forward, modulated_deform_conv_backward),
)
