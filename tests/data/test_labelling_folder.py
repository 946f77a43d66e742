import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from mmconsistent.data.checks import check_path
from mmconsistent.data.formats import read_classification, read_detection
from mmconsistent.data.images import read_image
from mmconsistent.data.labelling_folder import Suggestion, write_labelling_folder
from mmconsistent.errors import UserError
from tests.data.footage import landscape, saved

CLASSES = ("=<b> & é", "$5 note")
BOXES = np.array([[8, 16, 40, 48], [50.5, 2, 90, 30.25]], np.float32)
NAMES = ["a.jpg", "day 2/a.png", "b #1.tif"]


def written(tmp_path, boxes):
    paths = saved(tmp_path / "photos", [landscape(seed, 96) for seed in range(3)], NAMES)
    counts = [2, 1, 0] if boxes else [1, 1, 1]
    suggestions = [
        Suggestion(path, CLASSES[:count], np.full(count, 0.5), BOXES[:count] if boxes else None, 0.5)
        for path, count in zip(paths, counts, strict=True)
    ]
    write_labelling_folder(tmp_path / "next", "next", suggestions, CLASSES)
    return tmp_path / "next"


@pytest.fixture
def folder(tmp_path):
    return written(tmp_path, boxes=True)


def objects(labels):
    spans = {path.split("/")[-1]: labels.span(index) for index, path in enumerate(labels.paths)}
    return {
        name: [(labels.classes[c], *b) for c, b in zip(labels.labels[own], labels.boxes[own].round(2), strict=True)]
        for name, own in spans.items()
    }


def submit(folder, count):
    """Label Studio's export, once the first tasks' predictions have been submitted as they are."""
    tasks = json.loads((folder / "label-studio/tasks.json").read_text())[:count]
    export = [{"annotations": task["predictions"], "data": task["data"]} for task in tasks]
    (folder / "project-1.json").write_text(json.dumps(export))


SUGGESTED = {"a.jpg": [(CLASSES[0], *BOXES[0]), (CLASSES[1], *BOXES[1])], "a_2.png": [(CLASSES[0], *BOXES[0])]}


def test_the_images_are_files_that_a_browser_shows(folder, tmp_path):
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert (folder / "images/a.jpg").read_bytes() == (tmp_path / "photos/a.jpg").read_bytes()
    assert Image.open(folder / "images/b #1.png").format == "PNG"
    assert np.array_equal(read_image(folder / "images/b #1.png"), read_image(tmp_path / "photos/b #1.tif"))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in folder.rglob("*.*") if path.is_file())
    labels = ElementTree.parse(folder / "label-studio/interface.xml").iter("Label")
    assert tuple(label.get("alias") or label.get("value") for label in labels) == CLASSES


@pytest.mark.parametrize("missing_labels", ["auto", "background"])
@pytest.mark.parametrize("name", ["", "data.yaml", "labels", "images", "unchecked.json", "cvat/annotations.xml"])
def test_untouched_suggestions_are_never_labels(folder, name, missing_labels):
    with pytest.raises(UserError, match="none has been corrected"):
        read_detection(folder / name, folder / "images" if "cvat" in name else None, missing_labels=missing_labels)


def test_a_search_of_the_folder_above_passes_them_over(folder, tmp_path):
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(UserError, match="no labels found"):
        read_detection(tmp_path)


def test_a_folder_corrected_in_place_gives_the_corrected_images(folder):
    (folder / "labels/a.txt").write_text("1 0.5 0.5 0.5 0.5\n")
    (folder / "labels/a_2.txt").write_text("0 0.253 0.5 0.33 0.5\n")  # only saved again, with a tool's rounding
    for missing_labels in ("auto", "background"):
        assert objects(read_detection(folder, missing_labels=missing_labels)) == {
            "a.jpg": [(CLASSES[1], 24, 16, 72, 48)]
        }
    assert "2 of 3 images still have the labels" in check_path(folder).problems[0].message


def test_deleting_the_record_accepts_them_all_in_a_folder_that_has_moved(folder, tmp_path):
    (folder / "unchecked.json").unlink()
    shutil.rmtree(tmp_path / "photos")
    assert objects(read_detection(folder.rename(tmp_path / "moved"))) == SUGGESTED | {"b #1.png": []}


def test_what_is_submitted_in_label_studio_counts_unchanged(folder):
    submit(folder, 2)
    assert objects(labels := read_detection(folder)) == SUGGESTED
    assert list(labels.unlabeled) == [str(folder / "images/b #1.png")]
    submit(folder, 3)
    assert not check_path(folder).problems
    assert objects(read_detection(folder)) == SUGGESTED | {"b #1.png": []}


def test_an_export_from_cvat_gives_the_images_that_were_changed(folder):
    text = (folder / "cvat/annotations.xml").read_text()
    (folder / "annotations.xml").write_text(text.replace('xbr="90.00"', 'xbr="80.00"'))
    assert objects(read_detection(folder)) == {"a.jpg": [SUGGESTED["a.jpg"][0], (CLASSES[1], 50.5, 2, 80, 30.25)]}


def test_classes_come_back_from_the_table_and_from_both_tools(tmp_path):
    def classes():
        labels = read_classification(folder)
        return [labels.classes[label] for label in labels.labels]

    folder = written(tmp_path, boxes=False)
    with pytest.raises(UserError, match="none has been corrected"):
        classes()
    submit(folder, 2)
    assert classes() == [CLASSES[0]] * 2
    (folder / "project-1.json").unlink()
    text = (folder / "cvat/annotations.xml").read_text()
    (folder / "annotations.xml").write_text(text.replace("=&lt;b&gt; &amp; é", "other", 1))
    assert classes() == ["other"]
    (folder / "annotations.xml").unlink()
    (folder / "labels.csv").write_text((folder / "labels.csv").read_text().replace(f"'{CLASSES[0]}", CLASSES[1], 1))
    assert classes() == [CLASSES[1]]
    (folder / "unchecked.csv").unlink()
    assert classes() == [CLASSES[1], CLASSES[0], CLASSES[0]]
