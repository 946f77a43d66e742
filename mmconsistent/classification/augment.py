"""Augmentation of a whole batch on the model's device. Every random number comes with the batch, from ``views.py``."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mmconsistent.engine.interfaces import MicroBatch

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


def augmented_images(batch: MicroBatch, device: torch.device) -> Tensor:
    """The V views of a micro-batch's n images, (n, V, 3, S, S) floats in 0..255: geometry, colour, then cutout."""
    views: Mapping[str, Tensor] = batch["views"]
    draws = {name: values.to(device, non_blocking=True).flatten(0, 1) for name, values in views.items()}
    images = warp(draws["pixels"].permute(0, 3, 1, 2).float(), draws["warp"], batch["image_size"])
    if "colour" in draws:
        images = jitter_colour(images, *draws["colour"].unbind(dim=1))
    if "hue" in draws:
        images = rotate_hue(images, draws["hue"])
    if "grey" in draws:
        images = torch.where(_per_image(draws["grey"]), to_grey(images), images)
    if "blur" in draws:
        images = blur(images, draws["blur"])
    if "solarise" in draws:
        images = torch.where(_per_image(draws["solarise"]) & (images >= 128), 255 - images, images)
    if "erased" in draws:
        images = torch.where(draws["erased"][:, None], images.mean(dim=(2, 3), keepdim=True), images)
    return images.unflatten(0, views["pixels"].shape[:2])


def warp(images: Tensor, matrices: Tensor, size: int) -> Tensor:
    """Sample (B, C, size, size) bilinearly, with reflected borders. (B, 2, 3) map output to input, both in [−1, 1]."""
    grid = F.affine_grid(matrices, [*images.shape[:2], size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def to_grey(images: Tensor) -> Tensor:
    """(B, 3, H, W) -> (B, 1, H, W)."""
    return _LUMA[0] * images[:, :1] + _LUMA[1] * images[:, 1:2] + _LUMA[2] * images[:, 2:]


def jitter_colour(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """torchvision's three adjustments, with a factor (B,) for each image."""
    images = (images * _per_image(brightness)).clamp_(0, 255)
    images = torch.lerp(to_grey(images).mean(dim=(2, 3), keepdim=True), images, _per_image(contrast)).clamp_(0, 255)
    return torch.lerp(to_grey(images), images, _per_image(saturation)).clamp_(0, 255)


def rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn each image's colours about the grey axis. A third of a turn makes red green."""
    angles = _per_image(2 * math.pi * turns)
    grey = images.mean(dim=1, keepdim=True)
    across = (images.roll(1, dims=1) - images.roll(-1, dims=1)) / math.sqrt(3)  # the axis × the colour
    return (grey + (images - grey) * angles.cos() + across * angles.sin()).clamp_(0, 255)


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """A Gaussian blur with σ (B,) in pixels, up to a hundredth of the side. σ = 0 leaves an image as it is."""
    radius = math.ceil(0.03 * images.shape[-1])
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas.clamp(min=1e-3)[:, None]) ** 2).softmax(dim=1).repeat_interleave(3, dim=0)
    planes = F.pad(images, (radius,) * 4, mode="reflect").flatten(0, 1)[None]  # (1, 3B, H + 2r, W + 2r)
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
