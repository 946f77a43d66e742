import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mmconsistent.data.splits import draw_fold
from mmconsistent.detection import DetectionBatches, DetectionData
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.config import read_config
from mmconsistent.engine.loading import StepBatches
from mmconsistent.engine.registry import DATA, build
from mmconsistent.errors import UserError


def batches_of(root, labeled=2, unlabeled=4, micro_batches=1, seed=0, tiling=1, **settings):
    data = DetectionData(root, 32, percent=50, drop_val_copies=False, tiling=tiling)
    strong = {"colour": True, "warps": ["rotate"], "erase": True}
    views = {"views": {"long_side": 48, "short_side": (24, 48)}, "labeled_view": {"colour": True}, "weak_view": {}}
    settings |= {**views, "strong_view": strong, "micro_batches": micro_batches}
    return DetectionBatches(data, seed, labeled, unlabeled, **settings)


def images_of(micro_batches):
    return [
        view.image
        for key in ("sup", "unsup_teacher", "unsup_student")
        for batch in micro_batches
        for view in batch[key]
    ]


def same(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.mark.parametrize(("labeled", "unlabeled"), [(1, 1), (1, 4), (2, 3), (2, 8), (5, 5), (16, 2)])
def test_every_batch_has_the_stated_composition(scenes, labeled, unlabeled):
    batches = batches_of(scenes, labeled, unlabeled)
    assert batches.describe() == f"{labeled} labelled + {unlabeled} unlabelled images"
    for step in range(0, 100, 9):
        counts = [len(batches.load(step, 0, 1)[key]) for key in ("sup", "unsup_teacher", "unsup_student")]
        assert counts == [labeled, unlabeled, unlabeled]


@pytest.mark.parametrize("sizes", [(0, 4, 1), (2, 4, 4), (6, 5, 2)])
def test_a_batch_that_cannot_be_composed_is_refused(scenes, sizes):
    with pytest.raises(UserError, match=r"batches\.labeled"):
        batches_of(scenes, *sizes)


def test_a_batch_is_a_function_of_the_seed_and_the_step(scenes):
    step = 170_000
    alone = images_of([batches_of(scenes).load(step, 0, 1)])
    assert same(alone, images_of([batches_of(scenes).load(step, part, 2) for part in range(2)]))
    assert same(
        alone, images_of(list(StepBatches(batches_of(scenes)).iterate(range(step - 2, step + 1), workers=2))[-1])
    )
    assert not same(alone, images_of([batches_of(scenes, seed=1).load(step, 0, 1)]))


def test_views_load_only_once_they_are_used(scenes):
    batches = batches_of(scenes)
    batches.schedule = UnlabeledSchedule(start_step=5, teacher_start_step=3)
    loaded = [batches.load(step, 0, 1) for step in (2, 4, 5)]
    assert [(len(batch["unsup_teacher"]), len(batch["unsup_student"])) for batch in loaded] == [(0, 0), (4, 0), (4, 4)]


def test_hidden_labels_reach_no_batch(scenes):
    batch = batches_of(scenes).load(0, 0, 1)
    assert not any(len(view.boxes) for view in batch["unsup_teacher"] + batch["unsup_student"])


def test_an_unreadable_unlabelled_image_is_replaced_but_a_labelled_one_stops_the_run(own_scenes):
    batches = batches_of(own_scenes, labeled=12, unlabeled=12)
    (own_scenes / batches.data.unlabeled.paths[0]).write_bytes(b"broken")
    batch = batches.load(0, 0, 1)
    assert len(batch["unsup_student"]) == 12
    assert batches.data.unlabeled.paths[0] in batch["unreadable"][0]
    (own_scenes / batches.data.labeled.paths[0]).unlink()
    with pytest.raises(UserError, match=r"^/.*the image is missing$"):
        next(StepBatches(batches).iterate(range(1), workers=1))


def test_the_fold_is_drawn_when_the_data_loads(scenes):
    data = DetectionData(scenes, 96, percent=25, fold=3)
    assert (data.labeled.image_ids - 1).tolist() == draw_fold(24, 25, 3).tolist()
    assert len({*data.labeled.paths, *data.unlabeled.paths}) == 24
    assert data.split_hash() != DetectionData(scenes, 96, percent=25, fold=4).split_hash()


def test_validation_images_and_their_copies_stay_out_of_both_pools(own_scenes):
    shutil.copy(own_scenes / "val/val_0001.png", own_scenes / "train/train_0001.png")
    Image.open(own_scenes / "val/val_0002.png").save(own_scenes / "copy.jpg", quality=90)
    Image.fromarray(np.zeros((50, 50, 3), np.uint8)).save(own_scenes / "other.jpg")
    data = DetectionData(own_scenes, 96, unlabeled={"images": "."})
    assert len(data.labeled) == 23
    assert {path.rsplit("/", 1)[1] for path in data.unlabeled.paths if "train_" not in path} == {"other.jpg"}
    assert "1 labelled that are validation images or their copies" in data.describe()


def test_without_a_validation_split_some_labels_are_held_out(own_scenes):
    (own_scenes / "annotations/instances_val.json").unlink()
    data = DetectionData(own_scenes, 96, unlabeled={"images": "train"})
    assert "held out from the labels" in data.describe()
    assert len(data.val) + len(data.labeled) == 24
    assert not set(data.val.paths) & {*data.labeled.paths, *data.unlabeled.paths}


def test_crowds_are_no_targets_and_empty_images_stay_unless_the_recipe_says(own_scenes):
    file = own_scenes / "annotations/instances_train.json"
    labels = json.loads(file.read_text())
    for annotation in labels["annotations"][:4]:
        annotation["iscrowd"] = 1
    file.write_text(json.dumps(labels))
    assert len(DetectionData(own_scenes, 96).labeled) == 24
    assert len(DetectionData(own_scenes, 96, keep_empty=False).labeled) == 23


def test_missing_data_shows_the_expected_layout(tmp_path):
    data = build(DATA, {**read_config("consistent_teacher_coco10").data, "root": tmp_path})
    with pytest.raises(UserError, match=r"(?s)--data-root.*annotations/instances_train2017.json   <- missing.*val2017"):
        data.describe()


def test_views_that_share_a_pass_can_share_a_size_however_many_ranks_split_it(scenes):
    source = batches_of(scenes, labeled=4, unlabeled=4, micro_batches=2)
    source.shared_size = True
    sizes = [{view.image.shape for view in source.load(step, 0, 2)["unsup_student"]} for step in range(5)]
    assert {len(own) for own in sizes} == {1}
    assert len(set.union(*sizes)) > 1
    halves = [source.load(3, part, 4) for part in (2, 3)]
    assert same(images_of(halves), images_of([source.load(3, 1, 2)]))


@pytest.mark.parametrize("labeled_views", [None, 2])
def test_tiled_photos_are_decoded_once_in_a_stage_and_give_the_same_batches(scenes, monkeypatch, labeled_views):
    stage, opened = StepBatches(batches_of(scenes, tiling=2, labeled_views=labeled_views)), []
    open_image = Image.open
    monkeypatch.setattr(Image, "open", lambda *args, **named: opened.append(1) or open_image(*args, **named))

    def load():
        images, opened_by_step = [], []
        for batch in stage.iterate(range(80), workers=0):
            images += [image.clone() for image in images_of(batch)]
            opened_by_step.append(len(opened))
            opened.clear()
            batch[0]["sup"][0].image.zero_()
        return images, opened_by_step

    (kept, first), (_, again) = load(), load()
    monkeypatch.setattr("mmconsistent.data.kept.MAX_BYTES", 0)
    fresh, without_room = load()
    assert same(kept, fresh)
    assert sum(first[-10:]) == 0 < min(without_room)
    assert again == first  # the stage's end freed them
