from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from PIL import Image

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import Photo, ViewRecipe
from mmconsistent.detection.detectors.base import InputFormat
from mmconsistent.detection.inference.detect import detect
from mmconsistent.detection.scoring import figures
from mmconsistent.detection.scoring.scorer import find_rows
from mmconsistent.inference.tiles import lay_tiles

DETECTOR = SimpleNamespace(
    input_format=InputFormat(), prepare=list, min_box_side=0, post_processor=SimpleNamespace(max_per_img=1000)
)
shares = st.floats(0, 1)


@given(st.integers(50, 5000), st.integers(50, 5000), st.floats(200, 900), shares, shares, shares, shares)
def test_every_object_lies_almost_whole_in_each_tile_that_answers_for_it(width, height, side, x, y, wide, high):
    sides = np.array([wide**3 * width, high**3 * height])
    corner = np.array([x, y]) * ([width, height] - sides)
    box = np.array([[*corner, *(corner + sides)]])
    windows = [np.array(tile.window) for tile in lay_tiles((width, height), side) if tile.answers_for(box)[0]]
    assert windows
    for window in windows:
        assert max(*(window[:2] - box[0, :2]), *(box[0, 2:] - window[2:])) <= 0.07 * sides.max() + 1e-6


def white_squares(_, views):
    """A perfect detector of what it is shown, which also reports squares that a tile has cut."""
    results = []
    for view in views:
        stats = cv2.connectedComponentsWithStats((view.image[0].numpy() > 127).astype(np.uint8))[2][1:]
        boxes = torch.tensor(np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])).float()
        results.append(InstanceData(bboxes=boxes, scores=torch.ones(len(boxes)), labels=torch.zeros(len(boxes)).long()))
    return results


@pytest.fixture
def scene():
    small = [[x, y, x + 14, y + 14] for x in range(3, 560, 53) for y in range(5, 570, 47)]
    boxes = np.array([*small, [600, 20, 660, 80], [610, 200, 890, 560]], np.float32)
    pixels = np.zeros((600, 900, 3), np.uint8)
    for x1, y1, x2, y2 in boxes.astype(int):
        pixels[y1:y2, x1:x2] = 255
    return Photo(pixels, (900, 600), boxes, np.zeros(len(boxes), np.int64))


def test_objects_of_every_size_are_found_once_across_the_seams(scene):
    boxes = detect(DETECTOR, [Framing(96, tiling=9).views(scene)], white_squares)[0].bboxes.numpy()
    errors = np.abs(boxes[:, None] - scene.boxes).max(2).min(0) / (scene.boxes[:, 2] - scene.boxes[:, 0])
    assert len(boxes) == len(scene.boxes)
    assert errors.max() < 0.1


@pytest.mark.parametrize(("tiling", "expected"), [(1, [3]), (2, [2, 1]), (9, [1, 1, 1])])
def test_scoring_holds_fewer_photos_at_once_the_more_tiles_they_have(scene, tmp_path, tiling, expected):
    cv2.imwrite(path := str(tmp_path / "scene.png"), scene.pixels)
    held = []

    def find(images):
        held.append(len(images))
        return white_squares(None, [views[0] for views in images])

    find_rows([path] * 3, Framing(96, tiling=tiling), find, batch_size=8)
    assert held == expected


def test_the_reports_pseudo_boxes_are_found_in_one_tile_and_drawn_on_their_objects(scene, tmp_path, monkeypatch):
    cv2.imwrite(path := str(tmp_path / "scene.png"), scene.pixels)
    shown, drawn = [], []

    def pseudo_boxes_of(views):
        shown.extend(views)
        return detect(DETECTOR, [views], white_squares)[0]

    def draw_boxes(pixels, boxes, *_):
        drawn.extend(pixels[(y1 + y2) // 2, (x1 + x2) // 2, 0] for x1, y1, x2, y2 in boxes.astype(int))
        return Image.fromarray(pixels)

    monkeypatch.setattr(figures, "draw_boxes", draw_boxes)
    data = SimpleNamespace(unlabeled=SimpleNamespace(paths=[path] * 6), framing=Framing(96, tiling=9), image_size=96)
    figures.pseudo_box_sheet(SimpleNamespace(pseudo_boxes_of=pseudo_boxes_of, classes=["square"]), data)
    assert len(shown) == 6
    assert len(drawn) > 6
    assert min(drawn) > 127


def test_a_training_tile_keeps_its_objects_size_and_place(scene):
    framing, recipe, sizes = Framing(100, tiling=9), ViewRecipe(100, (100, 100), min_visible=0.99), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        view = recipe(framing.draw_tile(scene, rng), rng)
        for x1, y1, x2, y2 in view.boxes.round().astype(int):
            sizes.append(x2 - x1)
            assert view.image[0, (y1 + y2) // 2, (x1 + x2) // 2] > 127
    assert sizes.count(14) > 20


def test_an_image_that_fits_one_tile_is_not_cut():
    assert len(Framing(384, tiling=10).tiles((400, 300))) == len(Framing(384).tiles((4000, 3000))) == 1
