"""Running a network over a whole set of images, shared among the ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_dist_info
from torch import Tensor

from mmconsistent.data.samplers import share_of
from mmconsistent.engine.distributed import current_device, gather_lists
from mmconsistent.engine.whole_set import each_batch
from mmconsistent.inference.squares import decoded_side, resize_square

ReadImage = Callable[[int, int], np.ndarray]  # position and least long side -> uint8 RGB (H, W, 3)


def prepare_image(image: np.ndarray, size: int) -> Tensor:
    """uint8 RGB (H, W, 3) -> uint8 (3, size, size)."""
    return torch.from_numpy(resize_square(image, size)).permute(2, 0, 1)


def probabilities_and_features(model: Any, images: Tensor, flips: bool) -> tuple[Tensor, Tensor]:
    """(B, C), averaged with the mirror images' if ``flips``; and the encoder's (B, D) for the images as they are."""
    features = model.encoder(images)
    probabilities = model.classify(features).softmax(dim=1)
    if flips:
        probabilities = (probabilities + model.predict_logits(images.flip(-1)).softmax(dim=1)) / 2
    return probabilities, features


@torch.no_grad()
def map_images(
    function: Callable[[Tensor], Sequence[Tensor]], read: ReadImage, count: int, size: int, batch_size: int = 32
) -> list[np.ndarray]:
    """Each output of ``function`` over ``count`` unaugmented images, as (count, ...), on every rank.

    Whole batches are dealt to the ranks, so the result does not depend on their number, down to the last bit.
    """
    starts = range(0, count, batch_size)
    numbers = share_of(len(starts), *get_dist_info())
    load = partial(_load_batch, read, range(count), batch_size, size)
    own = [
        [output.float().cpu().numpy() for output in function(images.to(current_device(), non_blocking=True))]
        for images in each_batch(load, numbers, "Encoding images")
    ]
    joined = [np.concatenate(outputs) for outputs in zip(*gather_lists(own), strict=True)]
    # A rehearsal computes only the first batch, which then stands for all.
    return [rows if len(rows) == count else np.resize(rows, (count, *rows.shape[1:])) for rows in joined]


def _load_batch(read: ReadImage, positions: range, batch_size: int, size: int, number: int) -> Tensor:
    own = positions[number * batch_size : (number + 1) * batch_size]
    return torch.stack([prepare_image(read(position, decoded_side(size)), size) for position in own])


def encode_images(encoder: Callable[[Tensor], Tensor], read: ReadImage, count: int, size: int) -> np.ndarray:
    """(count, D) features, from an encoder that is in eval mode."""
    return map_images(lambda images: [encoder(images)], read, count, size)[0]


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-12)
