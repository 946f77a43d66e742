import json
from dataclasses import replace

import numpy as np
import pytest

from mmconsistent.cli.main import main
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.data.images import PathList
from mmconsistent.data.splits import draw_fold, split_hash, stratified_fold
from mmconsistent.errors import UserError
from tests.data.samples import coco, photo, voc, write


def boxes_on(owners, labels, folder="/data"):
    count = max(owners) + 1
    return DetectionSet.build(
        classes=list("abcdef"),
        paths=[f"{folder}/{index}.jpg" for index in range(count)],
        sizes=[(9, 9)] * count,
        owners=owners,
        boxes=[(0, 0, 5, 5)] * len(owners),
        labels=labels,
    )


@pytest.mark.parametrize(
    ("percent", "count", "smallest", "total"),
    [
        (1, 1182, [91, 142, 293, 439, 603], 68_109_903),
        (2, 2365, [76, 91, 142, 248, 293], 137_731_810),
        (5, 5914, [1, 76, 85, 91, 105], 344_496_080),
        (10, 11_828, [1, 38, 66, 76, 77], 692_108_723),
    ],
)
def test_coco_folds_are_those_of_the_reference(percent, count, smallest, total):
    positions = draw_fold(118_287, percent, 1)
    assert (len(positions), positions[:5].tolist(), positions.sum()) == (count, smallest, total)


def test_fold_sizes():
    assert len(draw_fold(100, 29.0, 1)) == 29
    for percent, fold in [(0.5, 1), (0, 1), (101, 1), (float("nan"), 1), (10, -1)]:
        with pytest.raises(UserError):
            draw_fold(100, percent, fold)


def test_stratified_folds_share_out_each_class():
    labels = np.random.RandomState(0).permutation(np.repeat([0, 1, 2], [50, 10, 1]))
    folds = [stratified_fold(labels, 5, fold) for fold in range(5)]
    for train, val in folds:
        assert np.bincount(labels[val]).tolist() == [10, 2]
        assert sorted([*train, *val]) == list(range(61))
    assert len(np.unique([val for _, val in folds])) == 60
    assert stratified_fold(labels, 5, 0, seed=1)[1].tolist() != folds[0][1].tolist()


def test_groups_stay_in_one_fold_and_change_nothing_when_they_are_single():
    labels, groups = np.repeat([0, 1], 30), np.arange(60) // 3
    folds = [stratified_fold(labels, 5, fold, groups=groups) for fold in range(5)]
    assert all(not set(groups[train]) & set(groups[val]) and len(val) == 12 for train, val in folds)
    assert stratified_fold(np.repeat([0, 1, 2], [7, 3, 4]), 3, 1)[1].tolist() == [3, 4, 8, 11, 12]  # as before groups


def test_hash_follows_the_content_and_not_the_place():
    base, moved = boxes_on([0, 1], [0, 1]), boxes_on([0, 1], [0, 1], "/elsewhere")
    assert split_hash(base, base.paths) == split_hash(moved, moved.paths)
    changes = [{"boxes": base.boxes + 1}, {"labels": base.labels[::-1]}, {"classes": tuple("uvwxyz")}, {}]
    hashes = {split_hash(replace(base, **change)) for change in changes}
    hashes |= {split_hash(base.paths, PathList()), split_hash(PathList(), base.paths)}
    assert len(hashes) == 6


@pytest.fixture
def split(tmp_path):
    """Runs the command on ten images with the ids 10 down to 1, of which number 2 has no box."""
    document = coco([f"{index}.jpg" for index in range(1, 11)])
    document["images"].reverse()
    del document["annotations"][1]
    for record in document["annotations"]:
        record["segmentation"] = [[1, 2, 3, 4, 5, 6]]
    for record in document["images"]:
        photo(tmp_path / "data/train" / record["file_name"])
    source = write(tmp_path / "data/annotations/instances_train.json", document)
    return lambda *options: main(["split", str(source), "--out", str(tmp_path / "out"), *map(str, options)])


def ids_in(file):
    return [record["id"] for record in json.loads(file.read_bytes())["images"]]


def test_split_command(split, tmp_path, capsys):
    assert split("--percent", 30, "--fold", 2) == 0
    labeled, unlabeled = (read_detection(tmp_path / f"out/{name}.json").upright() for name in ("labeled", "unlabeled"))
    assert labeled.image_ids.tolist() == (10 - draw_fold(10, 30, 2)).tolist()
    assert (len(unlabeled), len(unlabeled.boxes), unlabeled.classes) == (7, 0, ("cat", "dog"))
    assert "segmentation" in (tmp_path / "out/labeled.json").read_text()
    assert split_hash(labeled, unlabeled.paths) in capsys.readouterr().out
    assert split("--percent", 50) == 2
    assert "exists already" in capsys.readouterr().err


def test_unbiased_teacher_counts_images_with_boxes_by_id(split, tmp_path, capsys):
    folds = write(tmp_path / "folds.txt", {"25.0": {"1": [1, 0], "2": [0, 1, 2]}})
    options = ("--protocol", "unbiased-teacher", "--protocol-file", folds, "--percent", 25)
    assert split(*options, "--fold", 2) == 2
    assert "not 25% of the 9 images" in capsys.readouterr().err
    assert split(*options) == 0
    assert (ids_in(tmp_path / "out/labeled.json"), len(ids_in(tmp_path / "out/unlabeled.json"))) == ([3, 1], 7)


@pytest.mark.parametrize("content", ["[4, 9]", "4\r\n9\r\n", "9, 4", "4.jpg\n9.jpg"])
def test_listed_ids(split, tmp_path, content):
    assert split("--protocol", "ids", "--protocol-file", write(tmp_path / "ids.txt", "4\n77")) == 2
    assert split("--protocol", "ids", "--protocol-file", write(tmp_path / "ids.txt", content)) == 0
    assert ids_in(tmp_path / "out/labeled.json") == [9, 4]


def test_voc_is_split_into_coco(tmp_path):
    for name in "abcd":
        photo(tmp_path / f"voc/{name}.jpg")
        write(tmp_path / f"voc/{name}.xml", voc(f"{name}.jpg"))
    assert main(["split", str(tmp_path / "voc"), "--percent", "50", "--out", str(tmp_path / "out")]) == 0
    assert read_detection(tmp_path / "out/labeled.json").upright().boxes.tolist() == [[4, 6, 24, 16]] * 2
