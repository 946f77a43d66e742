"""A run's stored split: resuming on it, starting from its model, and scoring that model."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mmconsistent.data.split_history import SplitHistory
from mmconsistent.data.splitter import Splitter, Unlabeled
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.errors import UserError
from tests.data.footage import boxes_on, landscape, pan, saved


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    names = [f"case{number}/img.png" for number in range(90)]
    return saved(tmp_path_factory.mktemp("photos"), [landscape(seed) for seed in range(90)], names)


def split(labelled, unlabeled=(), val=None, after=None, purpose="new", **settings):
    labelled = boxes_on(labelled) if isinstance(labelled, list) else labelled
    history = SplitHistory(purpose, after and after.stored)
    read_val = val and (lambda _: boxes_on(val))
    return Splitter(history, lambda _: labelled, read_val, lambda: Unlabeled.of(unlabeled), **settings)


def trained_on(run):
    return {*run.labeled.paths, *run.unlabeled.paths}


@pytest.mark.parametrize("seed", range(5))
def test_nothing_that_an_ancestor_trained_on_validates(photos, seed):
    photos = np.random.default_rng(seed).permutation(photos).tolist()
    first = split(photos[:20], unlabeled=photos[20:30])
    second = split(photos[15:45], after=first, purpose="init")  # has lost some of the first's labels
    third = split(photos[:70], after=second, purpose="init")
    assert not set(second.val.paths) & trained_on(first)
    assert not set(third.val.paths) & (trained_on(first) | trained_on(second))
    assert set(second.val.paths) <= set(third.val.paths)
    assert (len(second.val), len(third.val), len(third.labeled)) == (6, 14, 56)


def test_trained_photos_are_known_after_an_export_renamed_and_compressed_them(photos, tmp_path):
    first = split(photos[:30])
    exported = saved(
        tmp_path, [Image.open(path).resize((80, 80)) for path in photos[:40]], [f"{n}.jpg" for n in range(40)]
    )
    originals = dict(zip(exported, photos, strict=False))
    for later in (
        split(exported, after=first, purpose="init"),
        split(photos[50:], val=exported, after=first, purpose="init"),
    ):
        assert len(later.val) >= 8
        assert not {originals[path] for path in later.val.paths} & trained_on(first)
    assert len(later.val) == 16
    assert "24 images that cannot validate the model" in later.remarks()


@pytest.mark.parametrize("val", [False, True])
def test_a_model_that_saw_every_image_is_refused(photos, val):
    first = split(photos[:20], val=photos[80:], search=not val)
    with pytest.raises(UserError, match="trained on"):
        _ = split(photos[:20], val=photos[:5] if val else None, after=first, purpose="init").val


def test_a_model_is_scored_on_its_own_validation_images_or_on_all_that_are_new(photos):
    run = split(photos[:30])
    assert set(split(photos[:60], after=run, purpose="score").val.paths) == set(run.val.paths)
    other = split([*photos[30:60], run.labeled.paths[0]], after=run, purpose="score")
    assert list(other.val.paths) == photos[30:60]
    assert "all the labelled images" in other.origin


def test_a_run_resumes_on_its_own_files_when_they_have_moved_and_others_were_added(photos, tmp_path):
    run = split(photos[:30], unlabeled=photos[30:40], percent=50)
    run.stored.save(tmp_path)
    folder = shutil.copytree(photos[0].rsplit("/", 2)[0], tmp_path / "moved")
    moved = {path: str(folder / path.split("/", path.count("/") - 1)[-1]) for path in photos}
    now = list(moved.values())
    run.stored = StoredSplit.load(tmp_path)
    resumed = split(now[:35][::-1], unlabeled=now[35:], percent=50, after=run, purpose="resume")
    for part in ("labeled", "val", "unlabeled"):
        assert list(getattr(resumed, part).paths) == [moved[path] for path in getattr(run, part).paths]
    np.testing.assert_array_equal(resumed.unlabeled.sizes, run.unlabeled.sizes)
    assert "50 added since the run started" in resumed.remarks()
    with pytest.raises(UserError, match=r"data\.percent was 50"):
        split(now, after=run, purpose="resume")


def test_changed_and_missing_labelled_files_are_named(photos):
    run = split(photos[:30], val=photos[80:])
    today = boxes_on(photos[1:30])
    today = replace(today, boxes=today.boxes + (np.arange(29) == 4)[:, None])
    with pytest.raises(UserError, match=r"(?s)2 problems.*case0/img.png: .* missing.*case5/img.png: .* changed"):
        _ = split(today, val=photos[80:], after=run, purpose="resume").labeled


def test_a_renamed_class_is_named(photos):
    run = split(photos[:30], val=photos[80:])
    with pytest.raises(UserError, match=r"classes changed: \['a', 'b', 'c'\] -> \['x', 'b', 'c'\]"):
        _ = split(
            replace(boxes_on(photos[:30]), classes=tuple("xbc")), val=photos[80:], after=run, purpose="resume"
        ).labeled


def test_a_given_validation_set_is_kept_and_only_unlabelled_neighbours_go(photos, tmp_path):
    frames = saved(tmp_path, [*pan(100, 12), *pan(101, 12)])
    run = split([*photos[:20], *frames[1:12]], unlabeled=frames[12:], val=[frames[0], frames[18]])
    assert (len(run.labeled), len(run.val), len(run.unlabeled.paths)) == (31, 2, 0)
    assert "1 is much like a labelled training image" in run.remarks()
