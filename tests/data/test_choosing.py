from itertools import islice

import numpy as np
from PIL import Image

from mmconsistent.data.choosing import by_worth, sketch
from tests.data.footage import landscape, saved, with_objects


def first(count, doubts, sketches, labelled=None):
    sketches = np.array(sketches, np.float32)
    labelled = sketches[:0] if labelled is None else np.array(labelled, np.float32)
    return list(islice(by_worth(np.array(doubts), sketches, labelled), count))


def test_among_unlike_images_the_doubt_alone_decides():
    assert first(9, [0.2, 0.9, 0.0, 0.5], [[0], [200], [9000], [400]]) == [1, 3, 0, 2]


def test_an_image_like_a_labelled_or_a_chosen_one_waits():
    assert first(4, [1.0, 0.9, 0.8, 0.3], [[10], [500], [510], [-500]], labelled=[[0]]) == [1, 3, 0, 2]


def test_each_still_of_a_noisy_fixed_camera_is_chosen_once(tmp_path):
    """Nearly all frames show the first still, and the model doubts those alone."""
    rng, stills = np.random.default_rng(0), [0] * 30 + [1, 1, 2, 2]
    scenes = [np.array(with_objects(landscape(0), seed)) for seed in range(3)]
    frames = [(scenes[still] + rng.normal(0, 3, (64, 64, 3))).clip(0, 255).astype(np.uint8) for still in stills]
    _, sketches = sketch(saved(tmp_path, list(map(Image.fromarray, frames))))
    assert sorted(stills[row] for row in first(3, [1.0] * 30 + [0.1] * 4, sketches)) == [0, 1, 2]
