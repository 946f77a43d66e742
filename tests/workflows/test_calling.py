"""A loaded model in Python, and what it makes of videos."""

import csv
import io
import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.data.drawing import label_colour
from mmconsistent.data.formats import read_detection
from mmconsistent.errors import UserError
from tests.data.test_videos import FRAMES, write_video


@pytest.fixture(scope="module")
def model(detection_run):
    return mmconsistent.load(detection_run, threshold=0.0, device="cpu")


@pytest.fixture
def photo(scenes, tmp_path):
    """It is stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(scenes / "val/val_0001.png").resize((150, 100))
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    return tmp_path / "turned.png", np.array(upright)


def test_a_path_a_picture_and_an_array_give_one_result(model, photo):
    path, pixels = photo
    expected = model(pixels)
    results = [model(path), *model([str(path), Image.open(path), pixels]), *model(pixels[None])]
    for found in results:
        assert (found.size, found.names) == ((150, 100), expected.names)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)
    assert [found.path for found in results] == [str(path), str(path), "", "", ""]
    assert [model.classes[number] for number in expected.class_ids] == expected.names
    assert np.array_equal(results[0].draw(), expected.draw())
    assert model([]) == []


def test_a_threshold_holds_for_one_call(detection_run, photo):
    model = mmconsistent.load(detection_run)
    model.predictor.min_score = model.predictor.detector.post_processor.score_thr = 0.9
    everything = model(photo[1], threshold=0)
    assert len(everything.names) == 20
    assert model(photo[1], threshold=float(everything.scores[2:4].mean())).names == everything.names[:3]
    assert model(photo[1]).to_table() == []
    assert model.predictor.detector.post_processor.score_thr == 0.9


def test_a_result_draws_itself_and_becomes_plain_values(model, photo):
    found = model(photo[0])
    first, (x1, y1, x2, y2) = found.to_table()[0], found.boxes[0].tolist()
    corners = {"xmin": x1, "ymin": y1, "xmax": x2, "ymax": y2}
    about = {"label": found.names[0], "class_id": found.class_ids[0], "score": found.scores[0]}
    assert first == pytest.approx({"image": str(photo[0]), **about, **corners}, abs=0.006)
    document = json.loads(found.to_json())
    assert (document["width"], len(document["objects"])) == (150, 20)
    assert {"image": document["image"], **document["objects"][0]} == first
    assert (np.array(found.draw()) == label_colour(found.class_ids[0])).all(2).any()
    assert Image.open(io.BytesIO(found._repr_jpeg_())).size == (384, 256)


def test_mistakes_get_a_message(model, photo, tmp_path):
    for source, options, message in [
        (None, {}, "takes a path"),
        (np.zeros((3, 40, 40), np.uint8), {}, r"shape \(3, 40, 40\)"),
        (tmp_path / "absent.jpg", {}, "missing"),
        ([tmp_path], {}, "by itself"),
        (photo[1], {"threshold": 2}, "from 0 to 1"),
        (photo[1], {"device": "cuda:99"}, "cannot run on the device"),
        (photo[1], {"device": "gpu"}, "cannot run on the device"),
    ]:
        with pytest.raises(UserError, match=message):
            model(source, **options)


def test_a_stream_reads_no_further_than_it_is_asked(model, scenes, tmp_path, capsys):
    folder = shutil.copytree(scenes / "val", tmp_path / "photos")
    results = model.stream(folder, batch_size=2)
    assert next(results).path == str(min(folder.iterdir()))
    max(folder.iterdir()).unlink()
    assert len(list(results)) == 3
    assert "left out" in capsys.readouterr().err
    frames = iter(np.zeros((4, 40, 40), np.uint8))
    next(model(frames))
    assert len(list(frames)) == 3


def test_a_video_streams_without_writing(model, tmp_path):
    video = write_video(tmp_path / "clip.mkv", "libx264", pause=17)
    found = list(model(video, every=10))
    assert [(one.frame, one.time) for one in found] == [(0, 0), (10, 1.08), (20, 2.16)]
    assert found[1].to_table()[0]["frame"] == 10 and found[1].draw().size == (384, 288)
    assert list(tmp_path.iterdir()) == [video]
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    results = model.stream(video, every=10)
    assert [next(results).frame for _ in range(2)] == [0, 10]
    with pytest.raises(UserError, match="cut off"):
        next(results)


@pytest.mark.parametrize(
    ("out", "options", "drawn", "table", "others"),
    [
        ("a.mp4", [], "a.mp4", "a.csv", []),
        ("a.json", ["--draw"], "a_drawn.mp4", "a_by_frame.csv", ["a.json", "a_frames", "a_label_next.csv"]),
    ],
)
def test_a_drawn_video_keeps_its_times(detection_run, scenes, tmp_path, out, options, drawn, table, others):
    video, folder = write_video(tmp_path / "clip.mkv", "libx264", pause=17), tmp_path / "out"
    command = ["predict", str(detection_run), str(video), "--out", str(folder / out), "--every", "10", *options]
    assert main([*command, "--threshold", "0"]) == 0
    assert {path.name for path in folder.iterdir()} == {drawn, table, *others}
    with av.open(str(folder / drawn)) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 1.08, 2.16])
    rows = list(csv.DictReader((folder / table).open()))
    assert len(rows) == 20 * FRAMES // 10
    assert (rows[20]["frame"], rows[20]["time"]) == ("10", "1.08") and float(rows[20]["xmax"]) <= 64
    assert main(command) == 2

    shutil.copytree(scenes, folder, dirs_exist_ok=True)
    assert len(read_detection(folder)) == 24  # the table is not taken for labels


def test_an_interrupted_video_leaves_nothing(model, tmp_path, monkeypatch):
    video, predict_prepared = write_video(tmp_path / "clip.avi", "mjpeg"), model.predict_prepared
    answers = iter([predict_prepared, lambda _: 1 / 0])
    monkeypatch.setattr(model, "predict_prepared", lambda prepared: next(answers)(prepared))
    with pytest.raises(ZeroDivisionError):
        mmconsistent.predict(model, video, tmp_path / "a.mp4", batch_size=1)
    assert list(tmp_path.iterdir()) == [video]


def test_dir_shows_the_api():
    assert {"fit", "load", "predict", "test", "export", "Prediction"} <= set(dir(mmconsistent))
    assert all(getattr(mmconsistent, name) for name in dir(mmconsistent))
    assert "importlib" not in dir(mmconsistent)
