"""Validation images have no near twin in training, and distinct images are not mistaken for twins."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.hold_out import hold_out, near_validation
from mmconsistent.data.images import PathList
from mmconsistent.errors import UserError
from tests.data.footage import boxes_on, landscape, pan, saved, shuffled_names, with_objects

CLIPS = {
    "moving camera": lambda clip: pan(clip, 8),
    "moving objects": lambda clip: [with_objects(landscape(99), clip, time) for time in range(8)],
    "still": lambda clip: [noisy(landscape(clip), seed) for seed in range(8)],
}


def noisy(picture, seed):
    noise = np.random.RandomState(seed).normal(0, 2, (64, 64, 1))
    return Image.fromarray((np.asarray(picture) + noise).clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("photos"), [landscape(seed) for seed in range(40)])


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("kind", CLIPS)
def test_clips_are_held_out_whole(tmp_path, kind, in_order):
    frames = [frame for clip in range(10) for frame in CLIPS[kind](clip)]
    train, val = hold_out(boxes_on(saved(tmp_path, frames, None if in_order else shuffled_names(80))))
    assert (len(train), len(val)) == (64, 16)
    assert not set(train // 8) & set(val // 8)


def test_the_unlabelled_frames_of_held_out_clips_are_kept_out(tmp_path):
    paths = np.array(saved(tmp_path, [frame for clip in range(5) for frame in pan(clip, 30)]))
    is_labelled, clips = np.arange(150) % 30 < 4, np.arange(150) // 30
    train, val = hold_out(boxes_on(paths[is_labelled]))
    is_near = near_validation(paths[~is_labelled], paths[is_labelled][val], paths[is_labelled][train])
    assert is_near.tolist() == (clips[~is_labelled] == val[0] // 4).tolist()


@pytest.mark.parametrize("in_order", [True, False])
def test_one_long_video_gives_up_an_end_and_the_frames_beside_it(tmp_path, in_order):
    train, val = hold_out(boxes_on(saved(tmp_path, pan(0, 100, step=1), None if in_order else shuffled_names(100))))
    assert len(val) == 20
    assert len(train) >= 70
    assert np.abs(train[:, None] - val).min() >= 3


@pytest.mark.parametrize("frames", [5, 20])
def test_one_still_scene_cannot_be_split(tmp_path, frames):
    with pytest.raises(UserError, match="too few scenes"):
        hold_out(boxes_on(saved(tmp_path, [noisy(landscape(0), seed) for seed in range(frames)])))


def test_versions_of_a_photo_stay_together_by_their_looks(tmp_path):
    changes = ImageOps.mirror, lambda photo: photo.rotate(90), lambda photo: ImageEnhance.Contrast(photo).enhance(0.6)
    versions = [change(landscape(seed)) for seed in range(15) for change in changes]
    train, val = hold_out(boxes_on(saved(tmp_path, versions, shuffled_names(45))))
    assert len(val) == 9
    assert not set(train // 3) & set(val // 3)


@pytest.mark.parametrize("name", ["s{0}_png.rf.{1}f3a.png", "s{0}_aug{1}.png", "aug_{1}_s{0}.png", "s{0}_rot{1}0.png"])
def test_versions_of_a_photo_stay_together_by_their_names(tmp_path, name):
    names = [name.format(*divmod(number, 3)) for number in range(30)]
    train, val = hold_out(boxes_on(saved(tmp_path, [landscape(seed) for seed in range(30)], names)))
    assert len(val) == 6
    assert not set(train // 3) & set(val // 3)


@pytest.mark.parametrize(("background", "objects"), [(landscape(0), 3), (Image.new("RGB", (64, 64), "grey"), 1)])
def test_distinct_scenes_on_one_background_lose_nothing(tmp_path, background, objects):
    scenes = {(scene := with_objects(background, seed, count=objects)).tobytes(): scene for seed in range(120)}
    paths = np.array(saved(tmp_path, list(scenes.values()), [f"frame_{number}.png" for number in range(len(scenes))]))
    train, val = hold_out(boxes_on(paths[:50]))
    assert (len(train), len(val)) == (40, 10)
    assert not near_validation(paths[50:], paths[val], paths[train]).any()


def test_frames_far_apart_are_known_by_the_cameras_movement(tmp_path):
    train, val = hold_out(boxes_on(saved(tmp_path, [frame for clip in range(10) for frame in pan(clip, 4, step=16)])))
    assert len(val) == 8
    assert not set(train // 4) & set(val // 4)


def test_small_digits_lose_nothing(tmp_path):
    digits = load_digits()
    paths = np.array(
        saved(tmp_path, [Image.fromarray((15 * one).astype("u1")) for one in digits.images[digits.target == 1]])
    )
    train, val = hold_out(boxes_on(paths[:100]))
    assert (len(train), len(val)) == (80, 20)
    assert not near_validation(paths[100:], paths[val], paths[train]).any()


def test_files_of_one_name_split_four_to_one(tmp_path):
    names = [f"case{number}/img.png" for number in range(60)]
    train, val = hold_out(boxes_on(saved(tmp_path, [landscape(seed) for seed in range(60)], names)))
    assert (len(train), len(val)) == (48, 12)


@pytest.mark.parametrize("folds", [None, (5, 2)])
@pytest.mark.parametrize("clips_a_class", [1, 5])
def test_every_filmed_class_is_scored_and_trained(tmp_path, folds, clips_a_class):
    length = 40 // clips_a_class
    paths = saved(tmp_path, [frame for clip in range(3 * clips_a_class) for frame in pan(clip, length)])
    train, val = hold_out(ClassificationSet(tuple("abc"), PathList(paths), np.arange(120) // 40), folds)
    assert np.bincount(val // 40, minlength=3).min() == 8
    assert np.bincount(train // 40).min() >= 20
    assert not ((np.abs(train[:, None] - val) == 1) & (train[:, None] // length == val // length)).any()


@pytest.mark.parametrize("seed", range(5))
def test_rare_classes_stay_in_training(photos, seed):
    rare = np.random.default_rng(seed).choice(40, 3, replace=False)
    detections = boxes_on(photos, [*range(40), *rare], [0] * 40 + [1, 2, 2])
    train, val = hold_out(detections)
    assert sorted([*train, *val]) == list(range(40))
    assert (set(detections.subset(train).labels), set(detections.subset(val).labels)) == ({0, 1, 2}, {0, 2})


def test_an_image_must_be_to_spare(photos):
    with pytest.raises(UserError, match="Label more images"):
        hold_out(boxes_on(photos[:2], labels=[0, 1]))
