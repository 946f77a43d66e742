"""What ``predict`` refuses beforehand, keeps when it is stopped, and never takes for input."""

import csv
import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_classification, read_detection
from mmconsistent.data.images import find_images
from mmconsistent.errors import UserError
from mmconsistent.workflows import models
from mmconsistent.workflows.models import ClassificationModel
from tests.data.full_disk import files_limited_to
from tests.data.samples import photo
from tests.data.test_videos import write_video


@pytest.fixture(scope="module")
def loaded(detection_run):
    return mmconsistent.load(detection_run, threshold=0.0)


@pytest.fixture
def model(loaded, monkeypatch):
    """It lists the images that it has seen, and gets a Ctrl-C once they are ``stop_at``."""
    predict_prepared = loaded.predict_prepared

    def watched(prepared):
        if len(loaded.seen) == loaded.stop_at:
            loaded.stop_at = None
            raise KeyboardInterrupt
        loaded.seen += [Path(path).name for path in prepared]
        return predict_prepared(prepared)

    loaded.seen, loaded.stop_at = [], None
    monkeypatch.setattr(loaded, "predict_prepared", watched)
    return loaded


@pytest.fixture
def classifier():
    def probabilities(images):
        predictor.seen += len(images)
        return np.tile([0.7, 0.3], (len(images), 1))

    predictor = SimpleNamespace(classes=("a", "b"), image_size=16, pixel_ranges=[None], label_numbers=[3, 4], seen=0)
    predictor.probabilities = probabilities
    return ClassificationModel(predictor)


@pytest.fixture
def photos(scenes, tmp_path):
    return shutil.copytree(scenes / "val", tmp_path / "photos")


def interrupt(model, *arguments, **options):
    model.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        mmconsistent.predict(model, *arguments, batch_size=1, **options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("format", "name"), [("coco", "p.json"), ("csv", "p"), ("yolo", "p"), ("voc", "p")])
def test_an_interrupted_run_continues_to_the_same_files(model, photos, tmp_path, monkeypatch, format, name):
    options = {"format": format, "draw": format == "yolo"}
    interrupt(model, photos, tmp_path / "a" / name, **options)
    with pytest.raises(UserError):
        read_detection(tmp_path / "a" / name)
    with next((tmp_path / "a").rglob("*.unfinished")).open("a") as journal:
        journal.write('{"path": "cut by a kill')
    with monkeypatch.context() as patch:
        patch.setattr(models, "IMAGES_PER_PART", 2)
        continued = mmconsistent.predict(model, photos, tmp_path / "a" / name, batch_size=1, **options)
    assert model.seen == sorted(path.name for path in photos.iterdir())
    whole = mmconsistent.predict(model, photos, tmp_path / "b" / name, batch_size=1, **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert not [path for path in contents(tmp_path / "a") if path.suffix in (".unfinished", ".lock", ".partial")]
    np.testing.assert_array_equal(continued[0].boxes, whole[0].boxes)


def test_changed_and_new_images_are_predicted_and_removed_ones_dropped(model, photos, tmp_path):
    interrupt(model, photos, tmp_path / "p.json")
    first, second, *rest = sorted(photos.iterdir())
    photo(first, (50, 40))
    second.rename(photos / "z.png")
    predictions = mmconsistent.predict(model, photos, tmp_path / "p.json")
    assert [Path(prediction.path) for prediction in predictions] == [first, *rest, photos / "z.png"]
    assert predictions[0].size == (50, 40)


def test_another_model_or_option_does_not_continue_it(model, detection_run, photos, tmp_path):
    interrupt(model, photos, tmp_path / "p.json")
    before = contents(tmp_path)
    for other, options, message in [
        (mmconsistent.load(detection_run / "step_1.pth", threshold=0.0), {}, "another model"),
        (mmconsistent.load(detection_run, threshold=0.1, image_size=64), {}, "another --threshold and --image-size"),
        (model, {"draw": True}, "another --draw"),
    ]:
        with pytest.raises(UserError, match=message):
            mmconsistent.predict(other, photos, tmp_path / "p.json", **options)
    assert contents(tmp_path) == before
    copy = shutil.copy(detection_run / "best.pth", tmp_path / "copy.pth")
    assert main(["predict", str(copy), str(photos), "--threshold", "0", "--out", str(tmp_path / "p.json")]) == 0


def test_a_full_disk_loses_no_finished_image(classifier, tmp_path, capsys):
    for number in range(30):
        photo(tmp_path / f"photos/{number}.png", (20, 20))
    arguments = (classifier, tmp_path / "photos", tmp_path / "p.csv")
    with files_limited_to(3000), pytest.raises(OSError, match="p_progress"):
        mmconsistent.predict(*arguments, batch_size=1)
    assert not (tmp_path / "p.csv").exists()
    assert len(mmconsistent.predict(*arguments)) == len(read_classification(tmp_path / "p.csv")) == 30
    assert classifier.predictor.seen == 31


def test_a_second_process_is_refused(model, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "write", lambda *_: mmconsistent.predict(model, photos, tmp_path / "p.json"))
    with pytest.raises(UserError, match="Another process"):
        mmconsistent.predict(model, photos, tmp_path / "p.json")


def test_what_cannot_be_written_is_refused_before_any_work(model, classifier, photos, tmp_path, monkeypatch):
    shutil.copytree(photos, photos / "again")
    (tmp_path / "file").touch()
    (tmp_path / "folder.json").mkdir()
    for name in ("café.png", os.fsdecode(b"caf\xe9.png")):
        photo(photos / name)
    monkeypatch.setattr(model, "classes", ("bell\a", *model.classes[1:]))
    before = set(tmp_path.rglob("*"))
    for chosen, out, format, message in [
        (model, "file/p.json", None, "cannot be written"),
        (model, "x" * 245 + ".json", None, "cannot be written"),
        (model, "folder.json", None, "is a folder"),
        (model, "p", "voc", "cannot hold the class name"),
        (model, "p.csv", None, "cannot tell them apart"),
        (classifier, "p.csv", "kaggle", "several are named"),
    ]:
        with pytest.raises(UserError, match=message):
            mmconsistent.predict(chosen, photos, tmp_path / out, format=format)
    assert (model.seen, classifier.predictor.seen, set(tmp_path.rglob("*"))) == ([], 0, before)


@pytest.mark.parametrize("format", ["coco", "csv", "yolo", "voc"])
def test_latin_1_file_names_read_back(model, tmp_path, format):
    image = photo(tmp_path / os.fsdecode(b"photos/d\xeda 1/caf\xe9.png"))
    mmconsistent.predict(model, tmp_path / "photos", tmp_path / "p", format=format, draw=True)
    assert Path(read_detection(tmp_path / "p").upright().paths[0]).samefile(image)
    with (tmp_path / "p/label_next.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["image"] == "../photos/día 1/café.png"


def test_what_we_write_inside_the_input_is_no_input(model, photos, detection_run):
    images = find_images(photos)
    mmconsistent.predict(model, images[0], photos / "found.json", draw=True)
    mmconsistent.predict(model, images[0], photos / "tree", format="yolo", draw=True)
    mmconsistent.predict(model, write_video(photos / "clip.avi", "mjpeg"), photos / "clip.json", every=30)
    photo(shutil.copytree(detection_run, photos / "run", ignore=shutil.ignore_patterns("*.pth")) / "figures/9.jpg")
    assert find_images(photos) == images
    assert [len(find_images(photos / name)) for name in ("found_drawn", "tree", "clip_frames")] == [1, 1, 1]


def test_pictures_keep_their_stems_unless_they_collide(classifier, tmp_path):
    for name in ("a.jpg", "b.png", "c.jpg", "C.png", "c.jpg.png", "sub/a.png"):
        photo(tmp_path / "photos" / name)
    mmconsistent.predict(classifier, tmp_path / "photos", tmp_path / "p.csv", draw=True)
    names = [str(Path(path).relative_to(tmp_path / "p_drawn")) for path in find_images(tmp_path / "p_drawn")]
    assert names == ["C.png.jpg", "a.jpg", "b.jpg", "c.jpg.jpg", "c.jpg_2.jpg", "sub/a.jpg"]


def test_a_cut_video_is_an_error_that_keeps_what_was_readable(model, tmp_path):
    video = write_video(tmp_path / "clip.avi", "mjpeg")
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    interrupt(model, video, tmp_path / "clip.json", every=5)
    with pytest.raises(UserError, match=r"cut off.*of the 30.*predictions for 4 frames"):
        mmconsistent.predict(model, video, tmp_path / "clip.json", every=5)
    assert len(read_detection(tmp_path / "clip.json").upright()) == len(model.seen) == 4


def test_workers_get_a_reader_without_the_network(model, classifier, photos):
    for reader in (model.read, classifier.read):
        assert len(sent := pickle.dumps(reader)) < 1000
        assert len(pickle.loads(sent)(find_images(photos)[0])) == 1


def test_a_detector_looks_at_the_size_asked_for(detection_run, photos):
    model = mmconsistent.load(detection_run, image_size=160)
    (view,) = model.prepare(np.array(Image.open(find_images(photos)[0])))
    assert max(view.image.shape) == 160
