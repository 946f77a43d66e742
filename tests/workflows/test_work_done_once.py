import shutil
from collections import Counter

import pytest

import mmconsistent
from mmconsistent.data import duplicates, images, likeness, thumbnails
from mmconsistent.data.formats import reading
from mmconsistent.engine.runner import StepRunner
from mmconsistent.workflows import fitting
from tests.helpers import QUICK


class Started(Exception):
    pass


@pytest.fixture
def calls(monkeypatch):
    """Counts slow work by its name and arguments, up to the first step."""
    counts = Counter()

    def count(module, name, key):
        original = getattr(module, name)

        def counted(*args):
            counts[name, key(*args)] += 1
            return original(*args)

        monkeypatch.setattr(module, name, counted)

    def stop(*_):
        raise Started

    count(reading, "read_coco", lambda path, _: path.name)
    count(images, "walk_files", str)
    count(thumbnails, "_record", str)
    count(duplicates, "nearest", lambda ours, theirs, _: (ours.tobytes(), theirs.tobytes()))
    count(likeness, "_links", lambda pictures, _: tuple(pictures.paths))
    monkeypatch.setattr(fitting, "measured", lambda runs, *_, **__: runs)
    monkeypatch.setattr(StepRunner, "steps", stop)
    return counts


def test_fit_reads_and_compares_everything_once_and_a_second_start_decodes_nothing(scenes, tmp_path, calls):
    labels = shutil.copytree(scenes, tmp_path / "labels")
    photos = shutil.copytree(scenes / "train", tmp_path / "photos", ignore=shutil.ignore_patterns("*_0001.png"))
    settings = {key: value for key, value in QUICK.items() if not key.startswith("data.")}
    work = []
    for run in ("first", "second"):
        with pytest.raises(Started):
            mmconsistent.fit(
                "detection", labels, unlabeled=photos, config="demo", work_dir=tmp_path / run, cfg_options=settings
            )
        assert [call for call, times in calls.items() if times > 1] == []
        work.append(Counter(name for name, _ in calls))
        calls.clear()
    assert (work[0]["read_coco"], work[0]["_record"]) == (2, 24 + 5 + 23)
    assert work[0]["_links"] > 0
    assert work[1]["_record"] == work[1]["_links"] == 0
