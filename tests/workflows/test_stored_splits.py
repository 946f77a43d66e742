"""Whole commands on a run's stored split: joined sets, other data, new photos, and a run folder without one."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.data import duplicates, likeness
from mmconsistent.data.data_root import move_root
from mmconsistent.data.formats import reading
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.earlier_run import data_after, training_data
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.training import evaluate
from tests.data.footage import landscape, saved
from tests.data.samples import write


def yolo(folder, seeds, labelled, classes):
    saved(folder / "images", [landscape(seed) for seed in seeds], [f"p{seed}.png" for seed in seeds])
    for seed in seeds[:labelled]:
        write(folder / f"labels/p{seed}.txt", f"{seed % 2} .5 .5 .4 .4\n")
    write(folder / "classes.txt", "\n".join(classes))


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """Two labelled sets, one of them in part, and two unlabelled folders; and how often the slow work was done."""
    root, calls = tmp_path_factory.mktemp("joined"), Counter()
    yolo(root / "data/A", range(14), 10, "ab")
    yolo(root / "data/B", range(20, 30), 10, "ca")
    for name, seed in (("U", 40), ("V", 41)):
        saved(root / "data" / name, [landscape(seed)])
    command = (
        "fit detection --labeled A --labeled B --unlabeled U --unlabeled V --config demo --max-iters 2 --image-size 64"
    )
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((reading, "read_yolo"), (duplicates, "nearest"), (likeness, "_links")):
            work = getattr(module, name)
            patch.setattr(module, name, lambda *args, name=name, work=work: calls.update([name]) or work(*args))
        assert main([*command.split(), "--data-root", str(root / "data"), "--work-dir", str(root / "run")]) == 0
    return root, calls


@pytest.fixture
def moved(joined, tmp_path):
    return Path(shutil.copytree(joined[0], tmp_path / "moved"))


def test_sets_are_joined_and_images_without_labels_are_unlabelled(joined):
    metrics = read_metrics(joined[0] / "run")
    assert metrics["data"].startswith("16 labelled, 6 unlabelled and 4 validation images")
    assert load_checkpoint(joined[0] / "run").meta.classes == ("a", "b", "c")
    assert metrics["delivered"]["mAP"] == metrics["comparison"][metrics["comparison"]["best"]]


def test_each_set_is_read_once_and_each_search_made_once(joined):
    assert joined[1] == {"read_yolo": 2, "nearest": 2, "_links": 2}  # the labelled, and the unlabelled


def test_a_run_resumes_past_new_files_and_names_changed_labels(moved):
    saved(moved / "data/U", [landscape(50)], ["new.png"])
    write(moved / "data/A/labels/p12.txt", "0 .5 .5 .2 .2\n")
    again = {"unlabeled": ["U", "V"], "data_root": moved / "data", "work_dir": moved / "run", "resume": True}
    before = read_metrics(moved / "run")
    after = mmconsistent.fit("detection", ["A", "B"], compare=False, **again)
    assert after["split_hash"] == before["split_hash"]
    assert "1 added since the run started" in after["data"]
    write(moved / "data/A/labels/p3.txt", "0 .5 .5 .2 .2\n")
    with pytest.raises(UserError, match=r"(?s)Cannot resume.*p3.png: the image or its labels changed"):
        mmconsistent.fit("detection", ["A", "B"], **again)


def test_a_runs_config_takes_the_other_data_or_refuses(joined, tmp_path):
    run = joined[0] / "run"
    with pytest.raises(UserError, match=r"There is no .*A\. "):
        evaluate(run / "config.py", run, data_root=tmp_path)
    yolo(tmp_path / "A", range(60, 63), 3, "ab")
    yolo(tmp_path / "B", range(70, 73), 3, "ca")
    assert evaluate(run / "config.py", run, data_root=tmp_path)["images"] == 6


def test_absolute_paths_move_with_the_root_or_are_refused():
    data = {"root": "/old", "train": {"labels": "/old/labels.json"}, "unlabeled": {"images": "/photos"}}
    with pytest.raises(UserError, match=r"data\.unlabeled\.images"):
        move_root(data, "/new")
    move_root(data, "/new", replaced=["data.unlabeled"])
    assert (data["root"], data["train"]) == ("/new", {"labels": "labels.json"})


def test_a_checkpoint_away_from_its_folder_still_knows_its_training_images(joined, moved):
    model = shutil.copy(moved / "run/best.pth", moved / "model.pth")
    for seed in range(10, 14):  # the model saw these without labels
        write(moved / f"data/A/labels/p{seed}.txt", "0 .5 .5 .2 .2\n")
    data = training_data(load_recipe(moved / "run/config.py", data_root=moved / "data", init=model))
    earlier = StoredSplit.load(joined[0] / "run").labelled["val"]
    assert [Path(path).name for path in data.val.paths] == [Path(path).name for path, _ in earlier]


@pytest.mark.parametrize("run", ["detector", "classifier"])
def test_a_run_folder_without_a_stored_split_is_scored_on_the_split_that_it_had(run, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/checkpoint1_backbone1.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    checkpoint, metrics = load_checkpoint(run), json.loads(Path(run, "metrics.json").read_text())
    data = data_after(checkpoint, "score", checkpoint.meta.config["data"])
    assert "those that the model's run held out" in data.describe_val()
    assert data.split_hash() == metrics["split_hash"]
