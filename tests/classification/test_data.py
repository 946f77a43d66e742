"""Splits: nothing that is scored is trained on."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from mmconsistent.classification import ClassificationData
from mmconsistent.classification.corruption import long_tail, with_wrong_labels
from mmconsistent.errors import UserError
from tests.classification.leaves import CLASSES, write_folders, write_kaggle


def names(samples):
    return {path.rsplit("/", 1)[1] for path in samples.paths}


def test_folds_are_stratified_and_cover_every_image_once(leaves):
    folds = [ClassificationData(str(leaves), 32, fold=fold) for fold in range(5)]
    assert all(data.classes == CLASSES and data.class_counts.tolist() == [16, 8, 4] for data in folds)
    assert len(set().union(*(names(data.val_set) for data in folds))) == 35
    assert len({data.split_hash() for data in folds}) == 5


def test_named_splits_and_explicit_paths(leaves, tmp_path):
    for seed, (split, count) in enumerate({"train": 4, "val": 2, "test": 1}.items(), start=1):
        write_folders(tmp_path / split, count, seed=seed)
    assert len(ClassificationData(str(tmp_path), 32).val_set) == 6
    assert len(ClassificationData(str(tmp_path), 32, val_split="test").val_set) == 3
    mixed = ClassificationData(str(tmp_path), 32, train=str(leaves / "train.csv"), val="val")
    assert len(mixed.train_set) == 35
    assert all(
        f"/{mixed.classes[label]}/" in path
        for path, label in zip(mixed.val_set.paths, mixed.val_set.labels, strict=True)
    )
    with pytest.raises(UserError, match="no 'test' part"):
        ClassificationData(str(leaves), 32, val_split="test").split_hash()


def test_a_copy_of_a_validation_image_is_not_trained_on(tmp_path):
    write_folders(tmp_path / "train", 3)
    write_folders(tmp_path / "val", 1, seed=2)
    shutil.copy(tmp_path / "val/mosaic/0.png", tmp_path / "train/healthy/copy.png")
    data = ClassificationData(str(tmp_path), 32)
    assert "copy.png" not in names(data.train_set)
    assert "Left out: 1 labelled" in data.describe()


def test_the_hard_set_takes_blurred_overexposed_and_listed_images(tmp_path):
    root = write_kaggle(tmp_path, (50, 10, 5))
    train = ClassificationData(str(root), 32).train_set
    blurred, glaring, listed = train.paths[3], train.paths[4], train.paths[-1]
    Image.open(blurred).filter(ImageFilter.GaussianBlur(4)).save(blurred)
    Image.open(glaring).point(lambda value: min(255, 5 * value)).save(glaring)
    (root / "occluded.txt").write_text(f"\ufefftrain_images\\{listed.rsplit('/', 1)[1]}\r\n", encoding="utf-8")

    data = ClassificationData(str(root), 32, hard_images=2, hard_list="occluded.txt")
    assert set(data.hard_set.paths) == {blurred, glaring, listed}
    parts = [names(data.train_set), names(data.val_set), names(data.hard_set)]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 65
    (root / "occluded.txt").write_text("absent.png")
    with pytest.raises(UserError, match="absent"):
        ClassificationData(str(root), 32, hard_list="occluded.txt").split_hash()


def test_long_tails_and_wrong_labels_touch_only_training(leaves):
    labels = np.repeat(range(5), [765, 341, 190, 332, 445])
    assert np.bincount(labels[long_tail(labels, 50)]).tolist() == [765, 108, 15, 41, 288]
    assert (with_wrong_labels(labels, 0.2, 5) != labels).sum() == round(0.2 * len(labels))
    clean, harder = (
        ClassificationData(str(leaves), 32),
        ClassificationData(str(leaves), 32, imbalance=16, wrong_labels=0.2),
    )
    assert len(harder.train_set) == 16 + 4 + 1
    assert np.array_equal(harder.val_set.labels, clean.val_set.labels)


def test_missing_data_says_where_to_put_it(tmp_path):
    data = ClassificationData(str(tmp_path / "cassava"), 32)
    with pytest.raises(UserError, match="--data-root"):
        data.describe()
