import shutil

import pytest
from PIL import Image

from mmconsistent.data.split_history import SplitHistory
from mmconsistent.detection import DetectionData
from mmconsistent.detection.data.scouting import Scout
from tests.helpers import SHRUNK

BACKBONE = {"type": "TimmBackbone", "name": "resnet18", "weights": None, "timm_args": SHRUNK["resnet18"]}


@pytest.fixture(scope="module")
def pool(scenes, tmp_path_factory):
    """Twelve scenes among twenty images without objects and a broken file."""
    folder = tmp_path_factory.mktemp("pool")
    for number, path in enumerate(list(DetectionData(scenes, 128).labeled.paths)[:12]):
        shutil.copy(path, folder / f"objects_{number}.jpg")
    with Image.open(folder / "objects_0.jpg") as scene:
        colour = scene.resize((1, 1)).getpixel((0, 0))
        for number in range(20):
            Image.new("RGB", scene.size, colour).save(folder / f"empty_{number}.jpg")
    (folder / "broken.jpg").write_bytes(b"no image")
    return folder


def scouted(scenes, pool, images):
    scouting = {"images": images, "backbone": BACKBONE}
    return DetectionData(scenes, 128, unlabeled={"images": str(pool)}, drop_val_copies=False, scouting=scouting)


def test_of_a_large_pool_the_images_with_objects_are_kept_and_a_resumed_run_keeps_the_same(scenes, pool, monkeypatch):
    data = scouted(scenes, pool, 6)
    assert [path.rsplit("/", 1)[1][:7] for path in data.unlabeled.paths] == ["objects"] * 6
    assert "27 unlabelled that the teacher has no time for" in data.describe()

    monkeypatch.delattr(Scout, "evidence")
    resumed = scouted(scenes, pool, 6)
    resumed.follow(SplitHistory("resume", data.stored_split()))
    assert resumed.split_hash() == data.split_hash()


def test_hidden_images_that_are_left_out_can_still_be_chosen_for_labelling(scenes, monkeypatch):
    monkeypatch.setattr(Scout, "evidence", lambda *_: 1.0)
    data = DetectionData(scenes, 128, percent=50, drop_val_copies=False, scouting={"images": 2, "backbone": BACKBONE})
    assert len(data.unlabeled.paths) == 2
    assert len(data.stored_split().trained.labelled) == len(data.labeled) + len(data.val)


def test_a_pool_within_the_limit_is_kept_whole_without_a_look(scenes, pool, monkeypatch):
    monkeypatch.delattr(Scout, "evidence")
    assert len(scouted(scenes, pool, 33).unlabeled.paths) == 33


def test_the_scout_looks_at_no_more_than_ten_images_for_each_that_it_keeps(scenes, pool, monkeypatch):
    looks = []
    monkeypatch.setattr(Scout, "evidence", lambda _, views: looks.append(views) or -1.0)
    assert len(scouted(scenes, pool, 2).unlabeled.paths) == 2
    assert 19 <= len(looks) <= 20
