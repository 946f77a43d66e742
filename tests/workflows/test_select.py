import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import mmconsistent
from mmconsistent.classification import ClassificationData
from mmconsistent.cli.main import main
from mmconsistent.data.choosing import sketch
from mmconsistent.data.formats import read_detection
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.engine.checkpoint import load_checkpoint, save_checkpoint
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.workflows import selecting
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import plan
from mmconsistent.workflows.selecting import select
from tests.classification.leaves import small_recipe, write_folders


def chosen(folder):
    return sorted(path.name for path in (folder / "images").iterdir())


def hidden(run):
    return sorted(Path(row[0]).name for row in StoredSplit.load(run).unlabeled)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifier")
    recipe = small_recipe("cassava_ce_tiny", write_folders(root / "classes", 6), root / "run", 2)
    recipe.data = {"type": recipe.data.type, "root": str(root / "classes"), "train": "", "image_size": 32}
    runner = StepRunner(recipe)
    runner.evaluator.figures = lambda model: {}
    runner.train()
    return root


def test_the_command_writes_unlabelled_images_with_the_models_boxes(detection_run, scenes, tmp_path, capsys):
    out = tmp_path / "next"
    command = ["predict", str(detection_run), str(scenes), "--select", "99", "--threshold", "0", "--out", str(out)]
    assert main(command) == 0
    assert "Chose 12 of 29 images (labelled already, excluded or copies: 17)" in capsys.readouterr().out
    assert chosen(out) == hidden(detection_run)
    assert main(command) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["next"]
    (out / "unchecked.json").unlink()
    labels = read_detection(out)
    (prediction,) = mmconsistent.predict(mmconsistent.load(detection_run, threshold=0), labels.paths[3])
    np.testing.assert_allclose(labels.boxes[labels.span(3)], prediction.boxes, atol=0.01)


def test_copies_excluded_and_broken_images_are_not_chosen(detection_run, scenes, tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    wanted, excluded = (scenes / "train" / name for name in hidden(detection_run)[:2])
    for source, name in ((wanted, "a.png"), (wanted, "b.png"), (excluded, "c.png")):
        shutil.copy(source, photos / name)
    Image.open(StoredSplit.load(detection_run).labelled["labeled"][0][0]).save(photos / "d.jpg", quality=95)
    (photos / "e.jpg").write_bytes(b"not a picture")
    select([detection_run], photos, tmp_path / "next", 5, exclude=[excluded])
    assert chosen(tmp_path / "next") == ["a.png"]
    assert "e.jpg" in capsys.readouterr().err
    with pytest.raises(UserError, match="has labels already"):
        select([detection_run], scenes / "val", tmp_path / "none", 5)
    with pytest.raises(UserError, match="--exclude takes images"):
        select([detection_run], photos, tmp_path / "none", 5, exclude=[tmp_path / "next/unchecked.json"])


def test_a_video_gives_a_frame_of_each_still_also_after_an_interruption(detection_run, scenes, tmp_path, monkeypatch):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"mp4v"), 5, (96, 96))
    for name in np.repeat(hidden(detection_run)[:3], 4):
        writer.write(cv2.imread(str(scenes / "train" / name)))
    writer.release()
    arguments = [detection_run], tmp_path / "clip.avi", tmp_path / "next", 3
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(selecting, "write_labelling_folder", lambda *_: 1 / 0)
        select(*arguments)
    assert not (tmp_path / "next/images").exists()
    select(*arguments)
    assert [int(name[-10:-4]) // 4 for name in chosen(tmp_path / "next")] == [0, 1, 2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.avi", "next"]


def test_a_checkpoint_alone_knows_its_labelled_images_wherever_they_are(classifier, tmp_path):
    shutil.copytree(classifier / "classes", tmp_path / "photos")
    write_folders(tmp_path / "photos", 2, ["new"], seed=5)
    checkpoint = load_checkpoint(classifier / "run")
    checkpoint.meta.config["data"]["root"] = str(tmp_path / "gone")
    save_checkpoint(model := tmp_path / "model.pth", checkpoint)
    assert select([model], tmp_path / "photos", tmp_path / "next", 5)[1:] == (2, 20, 18)
    tasks = json.loads((tmp_path / "next/label-studio/tasks.json").read_text())
    (prediction,) = mmconsistent.predict(model, tmp_path / tasks[0]["data"]["image"].partition("=")[2])
    assert tasks[0]["predictions"][0]["result"][0]["value"] == {"choices": prediction.names[:1]}

    del checkpoint.extras["trained_images"]["labelled"]  # as in an older release
    save_checkpoint(model, checkpoint)
    with pytest.raises(UserError, match="does not say which images have labels"):
        select([model], tmp_path / "photos", tmp_path / "old", 5)
    assert select([model], tmp_path / "photos", tmp_path / "old", 5, exclude=[classifier / "classes"]).chosen == 2


@pytest.mark.parametrize(
    "options", ["--select 0", "--select 2 --draw", "--select 2 --format yolo", "--exclude x", "--select 2 --exclude x"]
)
def test_options_that_cannot_work_are_refused(detection_run, scenes, tmp_path, options):
    assert main(["predict", str(detection_run), str(scenes), "--out", str(tmp_path / "next"), *options.split()]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ({"image_size": 512, "tiling": 1.5}, {}, (512, 1.5)),
        ({"image_size": 320, "tiling": 1.0}, {"detector": "retinanet_r18_fpn_1x_coco"}, (320, 1.0)),
        ({"image_size": 128}, {}, (128, 1.0)),
        ({"image_size": 1333}, {}, (256, 1.0)),  # a paper's recipe
    ],
)
def test_the_next_round_keeps_the_image_size(detection_run, scenes, tmp_path, data, options, expected):
    checkpoint = load_checkpoint(detection_run)
    checkpoint.meta.config["data"].update(data)
    save_checkpoint(tmp_path / "model.pth", checkpoint)
    recipe = plan("tiny", FitData("detection", [scenes]), options | {"init": tmp_path / "model.pth"})
    assert (recipe.data.image_size, recipe.data.tiling) == expected
    assert recipe.batches.views.long_side == expected[0]


def test_a_classifiers_next_round_keeps_the_image_size(classifier):
    recipe = plan("tiny", FitData("classification", [classifier / "classes"]), {"init": classifier / "run"})
    assert recipe.data.image_size == 32


def test_labelled_images_are_known_also_if_the_unlabelled_folder_holds_them(classifier):
    data = ClassificationData(str(classifier), 32, train="classes", unlabeled="classes")
    paths = data.train_set.paths
    assert set(paths) & set(data.unlabeled_paths)
    assert data.stored_split().trained.had_labels(paths, sketch(paths)[0]).all()
