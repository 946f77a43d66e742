"""Augmentation that gradients pass through, to the pixels (Zhao and Bilen, ICML 2021)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

# Maps normalised (B, 3, S, S) images and (3, B) or (3, 1) uniform draws from −1 to 1.
Family = Callable[[Tensor, Tensor], Tensor]


def _colour(images: Tensor, draws: Tensor) -> Tensor:
    brightness, saturation, contrast = draws[..., None, None, None]
    images = images + brightness / 2
    images = torch.lerp(images.mean(1, keepdim=True), images, 1 + saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, 1 + contrast / 2)


def _cutout(images: Tensor, draws: Tensor) -> Tensor:
    places = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    in_rows, in_columns = (places - draws[:2, :, None]).abs() <= 0.5  # each (B, S)
    return images * ~(in_rows[:, None, :, None] & in_columns[:, None, None, :])


def _flip(images: Tensor, draws: Tensor) -> Tensor:
    return torch.where(draws[0, :, None, None, None] > 0, images.flip(3), images)


def _shift(images: Tensor, draws: Tensor) -> Tensor:
    side = images.shape[-1]
    x, y = 2 * (draws[:2] * side / 8).round() / side  # whole pixels, so nothing blurs
    return _warped(images, 1, 0, x, 0, 1, y)


def _scale(images: Tensor, draws: Tensor) -> Tensor:
    return _warped(images, 1.2 ** draws[0], 0, 0, 0, 1.2 ** draws[1], 0)


def _rotate(images: Tensor, draws: Tensor) -> Tensor:
    angles = math.radians(15) * draws[0]
    return _warped(images, angles.cos(), -angles.sin(), 0, angles.sin(), angles.cos(), 0)


def _warped(images: Tensor, *entries: Tensor | float) -> Tensor:
    matrices = torch.stack([torch.as_tensor(entry).to(images).expand(len(images)) for entry in entries], 1)
    return grid_sample(
        images, affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False), align_corners=False
    )


FAMILIES: dict[str, Family] = {
    "colour": _colour,
    "shift": _shift,
    "cutout": _cutout,
    "flip": _flip,
    "scale": _scale,
    "rotate": _rotate,
}
