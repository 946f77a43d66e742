import csv
import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_detection
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import doubt
from mmconsistent.reports.run_files import read_metrics


@pytest.fixture(scope="module")
def model(detection_run):
    return mmconsistent.load(detection_run, threshold=0.0)


@pytest.fixture
def photos(scenes, tmp_path):
    """Nested, with equal stems, awkward names and a system file."""
    folder = tmp_path / "photos"
    (folder / "día 2").mkdir(parents=True)
    for number, name in enumerate(["a.png", "a.JPG", "día 2/a.png", "=1+1.png"], 1):
        Image.open(scenes / f"val/val_000{number}.png").resize((200, 100 + 20 * number)).save(folder / name)
    (folder / "._a.png").write_bytes(b"resource fork")
    return folder


@pytest.mark.parametrize(
    ("format", "out"), [("coco", "p.json"), ("csv", "p.csv"), ("yolo", "p"), ("voc", "p"), ("coco", "p"), ("csv", "p")]
)
def test_predictions_read_back_as_labels(model, photos, tmp_path, format, out):
    predictions = mmconsistent.predict(model, photos, tmp_path / out, format=format, draw=True)
    labels = read_detection(tmp_path / out).upright()
    assert len(labels) == len(predictions) == 4
    by_height = {height: index for index, height in enumerate(labels.sizes[:, 1])}
    for prediction in predictions:
        span = labels.span(by_height[Image.open(prediction.path).height])
        assert len(prediction.names) > 0
        assert [labels.classes[label] for label in labels.labels[span]] == prediction.names
        np.testing.assert_allclose(labels.boxes[span], prediction.boxes, atol=0.02)
    assert len([path for path in tmp_path.rglob("*.jpg") if "drawn" in str(path)]) == 4


def test_the_command_ranks_images_names_broken_ones_and_overwrites_nothing(detection_run, photos, tmp_path, capsys):
    (photos / "broken.jpg").write_bytes(b"not a picture")
    command = ["predict", str(detection_run), str(photos), "--out", str(tmp_path / "found.json")]
    assert main(command) == 0
    assert "broken.jpg" in capsys.readouterr().err
    rows = list(csv.DictReader((tmp_path / "found_label_next.csv").open(encoding="utf-8")))
    values = [float(row["uncertainty"]) for row in rows]
    assert len(values) == 4
    assert values == sorted(values, reverse=True)
    assert all((tmp_path / row["image"]).is_file() for row in rows)
    before = (tmp_path / "found.json").read_bytes()
    assert main(command) == 2
    assert (tmp_path / "found.json").read_bytes() == before


def test_default_thresholds_come_from_the_run(detection_run, model, scenes):
    from_run, thresholds = mmconsistent.load(detection_run), read_metrics(detection_run)["class_thresholds"]
    assert from_run.predictor.thresholds.tolist() == list(thresholds.values())
    image = np.array(Image.open(scenes / "val/val_0001.png"))
    everything = model(image)
    from_run.predictor.thresholds[:] = np.sort(everything.scores)[-3]
    assert from_run(image).names == everything.names[:3]


def test_doubt_is_highest_at_the_threshold():
    thresholds = np.full(5, 0.4)
    assert [doubt(np.full(5, score), thresholds) for score in (0.1, 0.4, 0.85)] == pytest.approx([0.25, 1, 0.25])
    assert doubt(np.zeros(0), np.zeros(0)) == 0


def test_a_rotated_photo_gets_the_boxes_of_the_upright_one(model, scenes, tmp_path):
    upright, exif = Image.open(scenes / "val/val_0001.png").resize((150, 100)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(
        mmconsistent.predict(model, tmp_path / "turned.png")[0].boxes, model(np.array(upright)).boxes
    )


def test_a_videos_frames_become_labelled_images(model, scenes, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, (96, 96))
    for path in sorted((scenes / "val").iterdir()):
        writer.write(cv2.imread(str(path)))
    writer.release()
    mmconsistent.predict(model, tmp_path / "clip.avi", tmp_path / "clip.json", every=2)
    names = [image["file_name"] for image in json.loads((tmp_path / "clip.json").read_text())["images"]]
    assert names == ["frame_000000.jpg", "frame_000002.jpg", "frame_000004.jpg"]
    assert len(read_detection(tmp_path / "clip.json").upright()) == 3


def test_inputs_without_images_are_refused(model, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copy(__file__, tmp_path / "clip.mp4")
    for name, message in (("empty", "no images"), ("absent", "There is no"), ("clip.mp4", "no frame")):
        with pytest.raises(UserError, match=message):
            mmconsistent.predict(model, tmp_path / name, tmp_path / "out.json")
