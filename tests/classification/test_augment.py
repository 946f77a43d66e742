"""Field augmentation, cutout and elastic deformation."""

import math

import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from scipy import ndimage

from mmconsistent.classification.augment import augmented_images, blur, jitter_colour, rotate_hue
from mmconsistent.classification.cutout import Cutout
from mmconsistent.classification.elastic import deform, elastic_field
from mmconsistent.classification.views import Augmentation, stack_views
from mmconsistent.engine.config import read_config
from mmconsistent.errors import UserError

NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def views_of(image, count=1, **settings):
    """(count, S, S, 3) floats."""
    augmentation, rng = Augmentation(**settings), np.random.default_rng(0)
    views = stack_views([[augmentation.draw(image, len(image), view, rng) for view in range(count)]])
    return (
        augmented_images({"views": views, "image_size": len(image)}, torch.device("cpu"))[0].permute(0, 2, 3, 1).numpy()
    )


def test_single_operations():
    np.testing.assert_allclose(views_of(NOISE)[0], NOISE, atol=0.01)
    np.testing.assert_allclose(views_of(NOISE, flip=1)[0], NOISE[:, ::-1], atol=0.01)
    np.testing.assert_allclose(views_of(NOISE, vertical_flip=1)[0], NOISE[::-1], atol=0.01)
    assert np.ptp(views_of(NOISE, grey=1), axis=-1).max() == 0
    first, second = views_of(np.full((32, 32, 3), 200, np.uint8), 2, solarise=[0, 1], blur=[1, 0], rotation=45)
    assert (np.unique(first.round()).tolist(), np.unique(second.round()).tolist()) == ([200], [55])


def test_field_augmentation_keeps_its_limits():
    augmentation, rng = Augmentation(**read_config("cassava_ce").batches.augment), np.random.default_rng(0)
    drawn = stack_views([[augmentation.draw(NOISE[:2, :2], 2, 0, rng) for _ in range(2000)]])
    warps, colours = drawn["warp"][0], drawn["colour"][0]
    torch.testing.assert_close(warps[:, :, :2].norm(dim=1), torch.full((2000, 2), 480 / 512), atol=1e-4, rtol=0)
    angles = torch.atan2(-warps[:, 0, 1], warps[:, 1, 1]).rad2deg()
    assert (angles.min().item(), angles.max().item()) == pytest.approx((-15, 15), abs=0.1)
    assert (warps[:, 0, 0] < 0).float().mean() == pytest.approx(0.5, abs=0.03)
    assert (colours - 1).abs().amax(dim=0).tolist() == pytest.approx([0.15, 0.2, 0.3], abs=0.002)


def test_batched_colour_and_blur_match_torchvision():
    images = torch.from_numpy(NOISE).permute(2, 0, 1).float().expand(2, -1, -1, -1)
    factors = torch.tensor([[1.15, 0.8, 1.3], [0.85, 1.2, 0.7]])
    for image, result, (brightness, contrast, saturation) in zip(
        images, jitter_colour(images, *factors.T), factors.tolist(), strict=True
    ):
        expected = TF.adjust_saturation(
            TF.adjust_contrast(TF.adjust_brightness(image / 255, brightness), contrast), saturation
        )
        torch.testing.assert_close(result, 255 * expected, atol=0.05, rtol=0)
    torch.testing.assert_close(
        blur(images, torch.tensor([0, 0.5])),
        torch.stack([images[0], TF.gaussian_blur(images[1], 5, 0.5)]),
        atol=0.01,
        rtol=0,
    )
    torch.testing.assert_close(
        rotate_hue(images, torch.tensor([0, 1 / 3])), torch.stack([images[0], images[1].roll(1, 0)]), atol=0.01, rtol=0
    )


def test_vein_cutout_stays_near_the_edges_of_the_finished_view():
    step = np.zeros((256, 256, 3), np.uint8)
    step[:, 90:] = 200
    geometry = {"flip": 1, "rotation": 15}
    plain = views_of(step, **geometry)[0]
    distances = ndimage.distance_transform_edt(cv2.Canny(plain[..., 0].round().astype(np.uint8), 50, 150) == 0)
    for whole_squares in (False, True):
        cutout = {"probability": 1, "along_veins": True, "whole_squares": whole_squares}
        changed = (views_of(step, **geometry, cutout=cutout)[0] != plain).any(axis=-1)
        assert changed.any()
        assert (distances[changed].max() > 5) == whole_squares


def test_a_flat_image_takes_ordinary_cutout():
    assert (
        0
        < Cutout(along_veins=True).near_edges(np.zeros((64, 64), np.uint8), np.random.default_rng(0)).sum()
        <= 4 * 4**2
    )


def test_cutout_changes_at_most_its_square():
    rng = np.random.default_rng(0)
    areas = [Cutout(count=1, side=50 / 384).anywhere(384, rng).sum() for _ in range(100)]
    assert 625 <= min(areas) < max(areas) == 2500


def test_elastic_deformation():
    rng = np.random.default_rng(0)
    assert np.array_equal(deform(NOISE, elastic_field(64, 64, rng, sigma=8, alpha=0)), NOISE)
    assert np.array_equal(deform(NOISE, np.tile(np.float32([1, 0]), (64, 64, 1)))[:, :-1], NOISE[:, 1:])
    inside = elastic_field(512, 512, rng, sigma=8, alpha=36)[32:-32, 32:-32]
    assert np.sqrt((inside**2).mean(axis=(0, 1))) == pytest.approx([36 / (16 * math.sqrt(3 * math.pi))] * 2, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [{"flip": 2}, {"crop_area": 0.5}, {"crop_area": [1, 0.5]}, {"rand_augment": "strong"}, {"cutout": {"size": 3}}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=f"augment.{next(iter(settings))}"):
        Augmentation(**settings)
