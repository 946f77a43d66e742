import cv2
import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData
from PIL import Image, ImageEnhance, ImageOps

from mmconsistent.detection.data.photometric import COLOUR_OPS, FILL, erase_patches
from mmconsistent.detection.data.stock_transforms import PHOTOMETRIC
from mmconsistent.detection.data.views import WARPS, Photo, ViewRecipe, plain_view
from mmconsistent.detection.teaching.pseudo_labels import transfer_pseudo_boxes
from mmconsistent.engine.config import read_config
from mmconsistent.errors import UserError

BOX = (104, 72, 152, 112)


def photo_with_red_box(shrink=1):
    """256 × 192, decoded at 1 / shrink of that."""
    pixels = np.zeros((192, 256, 3), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2], 0] = 255
    return Photo(np.ascontiguousarray(pixels[::shrink, ::shrink]), (256, 192), np.float32([BOX]), np.array([3]))


def red_extent(view):
    x, y, width, height = cv2.boundingRect((view.image[0].int() - view.image[1] > 127).numpy().astype(np.uint8))
    return [x, y, x + width, y + height]


@pytest.mark.parametrize("warp", WARPS)
@pytest.mark.parametrize("seed", range(20))
def test_boxes_follow_their_pixels_into_a_view_and_from_view_to_view(warp, seed):
    rng, photo = np.random.default_rng(seed), photo_with_red_box(shrink=1 + seed % 2)
    weak, strong = ViewRecipe(400, (100, 300))(photo, rng), ViewRecipe(400, (100, 300), warps=[warp])(photo, rng)
    np.testing.assert_allclose(weak.boxes[0], red_extent(weak), atol=1)
    margins = (red_extent(strong) - strong.boxes[0]) * [1, 1, -1, -1]
    assert margins.min() > -1.3
    # A corner that left the canvas still counts, and interpolation blunts the sharp corners of a rotation or shear.
    if (strong.boxes[0, :2] > 0).all() and (strong.boxes[0, 2:] < strong.image.shape[:0:-1]).all():
        assert margins.max() < (4 if warp in ("rotate", "shear") else 1.3)
    found = InstanceData(bboxes=torch.tensor(weak.boxes), labels=torch.tensor(weak.labels))
    moved = transfer_pseudo_boxes(found, weak.to_sample(), strong.to_sample())
    np.testing.assert_allclose(moved.bboxes, strong.boxes, atol=1e-3)
    assert moved.labels.tolist() == [3]


@pytest.mark.parametrize("warp", WARPS)
def test_the_matrix_is_exact_to_a_fraction_of_a_pixel(warp):
    rows, columns = np.mgrid[:192, :256] + 0.5
    blob = 255 * np.exp(-((columns - 131) ** 2 + (rows - 90) ** 2) / 72)
    photo = Photo.of(np.dstack([blob, 0 * blob, 0 * blob]).round().astype(np.uint8))
    for seed in range(5):
        view = ViewRecipe(400, (150, 300), warps=[warp])(photo, np.random.default_rng(seed))
        moments = cv2.moments((view.image[0].float() - view.image[1]).numpy())
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        np.testing.assert_allclose(centre, (view.matrix @ [131, 90, 1])[:2], atol=0.1)


def test_pseudo_boxes_that_leave_the_strong_view_are_dropped():
    weak = plain_view(photo_with_red_box(), 256)
    strong = weak._replace(matrix=np.array([[1.0, 0, 100], [0, 1, 0], [0, 0, 1]]))
    found = InstanceData(bboxes=torch.tensor([[200.0, 0, 250, 50], [146, 0, 246, 50]]), labels=torch.tensor([0, 1]))
    assert transfer_pseudo_boxes(found, weak.to_sample(), strong.to_sample()).bboxes.tolist() == [[246, 0, 256, 50]]
    assert not len(transfer_pseudo_boxes(found, weak.to_sample(), strong._replace(min_visible=0.3).to_sample()))


def test_the_teachers_view_is_only_resized_and_flipped():
    batches, rng = read_config("consistent_teacher_coco10").batches, np.random.default_rng(0)
    photo = Photo.of(rng.integers(256, size=(40, 400, 3), dtype=np.uint8))
    recipe, flips = ViewRecipe(**batches.views, **batches.weak_view), 0
    for _ in range(100):
        view = recipe(photo, rng)
        resized = cv2.resize(photo.pixels, view.image.shape[:0:-1])
        flips += (flipped := view.matrix[0, 0] < 0)
        assert np.array_equal(view.image.permute(1, 2, 0), resized[:, ::-1] if flipped else resized)
    assert 30 < flips < 70


def test_colour_and_erasing_leave_the_boxes_and_the_photo_alone():
    photo = photo_with_red_box()
    for name in COLOUR_OPS:
        view = ViewRecipe(256, (192, 192), flip=0, colour=[name], erase=True)(photo, np.random.default_rng(1))
        assert view.boxes.tolist() == [list(BOX)]
    assert np.array_equal(photo.pixels, photo_with_red_box().pixels)
    erased = [erase_patches(np.zeros((100, 100, 3), np.uint8), np.random.default_rng(seed)) for seed in range(50)]
    assert 0 < max((pixels == FILL).mean() for pixels in erased) <= 4 * 0.2**2


def enhancing(enhancer):
    return lambda image, level: enhancer(image).enhance(0.1 + 0.18 * level)


PILLOWS = {
    "identity": lambda image, level: image,
    "autocontrast": lambda image, level: ImageOps.autocontrast(image),
    "equalize": lambda image, level: ImageOps.equalize(image),
    "saturation": enhancing(ImageEnhance.Color),
    "contrast": enhancing(ImageEnhance.Contrast),
    "brightness": enhancing(ImageEnhance.Brightness),
    "sharpness": enhancing(ImageEnhance.Sharpness),
    "solarize": lambda image, level: ImageOps.solarize(image, 256 * level // 10),
    "posterize": lambda image, level: ImageOps.posterize(image, 4 - 4 * level // 10),
}


@pytest.mark.parametrize("name", COLOUR_OPS)
def test_a_colour_operation_gives_pillows_pixels(name):
    noise = np.random.default_rng(0).integers(256, size=(120, 91, 3), dtype=np.uint8)
    dull, one_plain_colour = noise // (3, 5, 40) + (9, 100, 0), noise * (1, 0, 1)
    for pixels in (noise, dull, one_plain_colour, noise[:1, :1], noise[:2, :9], noise[:9, :1], noise[:3, :3]):
        for level in range(1, 10):
            expected = PILLOWS[name](Image.fromarray(pixels.astype(np.uint8)), level)
            assert np.array_equal(COLOUR_OPS[name](pixels.astype(np.uint8), level), expected)


def test_a_misspelt_operation_is_refused():
    with pytest.raises(UserError, match="Did you mean 'rotate'"):
        ViewRecipe(64, (64, 64), warps=["rotation"])


@pytest.mark.parametrize("setting", ["vertical_flip", "quarter_turn"])
@pytest.mark.parametrize("seed", range(4))
def test_a_box_follows_its_object_through_flips_and_turns(setting, seed):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[5:12, 8:30] = 255
    photo = Photo(pixels, (60, 40), np.array([[8, 5, 30, 12]], np.float32), np.array([0]))
    view = ViewRecipe(60, (40, 40), **{setting: 1.0})(photo, np.random.default_rng(seed))
    rows, columns = view.image[0].nonzero().T
    assert view.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert view.image.shape[1:] == ((60, 40) if setting == "quarter_turn" else (40, 60))
    assert setting == "quarter_turn" or rows.min() == 28


@pytest.mark.parametrize("name", PHOTOMETRIC)
def test_mmdetections_photometric_transforms_are_a_function_of_the_generator(name):
    settings = {"CutOut": {"n_holes": 3, "cutout_shape": (5, 5)}, "RandomGrayscale": {"prob": 0.5}}.get(name, {})
    recipe = ViewRecipe(32, (32, 32), flip=0.0, transforms=[{"type": name, **settings}])
    photo = Photo.of(np.random.default_rng(0).integers(30, 200, size=(32, 32, 3), dtype=np.uint8))
    first, second = ([recipe(photo, np.random.default_rng(seed)).image for seed in range(16)] for _ in range(2))
    assert all(torch.equal(*pair) for pair in zip(first, second, strict=True))
    assert any(not np.array_equal(image.permute(1, 2, 0), photo.pixels) for image in first)


def test_a_transform_that_moves_objects_is_refused():
    with pytest.raises(UserError, match="'RandomAffine' is not"):
        ViewRecipe(32, (32, 32), transforms=[{"type": "RandomAffine"}])
