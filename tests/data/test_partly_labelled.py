import json

import pytest

from mmconsistent.cli.main import main
from mmconsistent.data.checks import check_path
from mmconsistent.data.formats import read_classification, read_detection
from tests.data.samples import YOLO_CAT, coco, labelme, names_of, stems, tree, voc, write

EMPTY_VOC = "<annotation><filename>c.jpg</filename></annotation>"
HEADER = "image,label,xmin,ymin,xmax,ymax\n"
LIST = "images/a.jpg\nimages/b.jpg\nimages/c.jpg\n"
YOLO = {"labels/b.txt": YOLO_CAT, "labels/c.txt": ""}
# In each, b has a box, c is known to show nothing, and nobody has labelled a.
FORMATS = {
    "data.yaml": {**YOLO, "data.yaml": "train: images\nnames: [cat]"},
    "data.yaml with a list": {**YOLO, "data.yaml": "train: all.txt\nnames: [cat]", "all.txt": LIST},
    "list of the labelled": {**YOLO, "train.txt": "images/b.jpg\nimages/c.jpg", "classes.txt": "cat"},
    "yolo beside": {"images/b.txt": YOLO_CAT, "images/c.txt": "", "images/classes.txt": "cat"},
    "darknet": {**YOLO, "obj.data": "train = data/all.txt\nnames = obj.names", "obj.names": "cat", "all.txt": LIST},
    "voc beside": {"images/b.xml": voc("b.jpg"), "images/c.xml": EMPTY_VOC},
    "voc tree": {"Annotations/b.xml": voc(), "Annotations/c.xml": EMPTY_VOC, "ImageSets/Main/train.txt": "a\nb\nc"},
    "voc list": {"Annotations/b.xml": voc(), "Annotations/c.xml": EMPTY_VOC, "ImageSets/Main/train.txt": "b\nc"},
    "labelme": {"images/b.json": labelme(), "images/c.json": labelme(shapes=[])},
    "coco": {"x.json": {**coco(["b.jpg", "c.jpg"]), "annotations": coco()["annotations"]}},
    "csv": {"x.csv": HEADER + "b.jpg,cat,4,6,24,16\nc.jpg,,,,,"},
}


def partly_labelled(root, labels):
    return tree(root, dict.fromkeys(f"images/{name}.jpg" for name in "abc") | labels)


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_without_labels_is_unlabelled_and_one_with_empty_labels_is_background(tmp_path, format):
    partly_labelled(tmp_path, FORMATS[format])
    labels = read_detection(tmp_path).upright()
    assert (stems(labels.paths), labels.offsets.tolist(), stems(labels.unlabeled)) == (["b", "c"], [0, 1, 1], ["a"])
    assert (names_of(labels), labels.boxes.round(3).tolist()) == (["cat"], [[4, 6, 24, 16]])
    background = read_detection(tmp_path, missing_labels="background").upright()
    assert (sorted(stems(background.paths)), len(background.boxes), len(background.unlabeled)) == (list("abc"), 1, 0)
    assert background.paths[background.owners[0]].endswith("b.jpg")
    unlabeled = read_detection(tmp_path, missing_labels="unlabeled")
    assert (stems(unlabeled.paths), sorted(stems(unlabeled.unlabeled))) == (["b"], ["a", "c"])


@pytest.mark.parametrize(("format", "images"), [("data.yaml", "abc"), ("yolo beside", "abc"), ("voc beside", "bc")])
def test_runs_of_format_1_get_the_images_that_they_started_with(tmp_path, format, images):
    labels = read_detection(partly_labelled(tmp_path, FORMATS[format]), missing_labels="format-1")
    assert (stems(labels.paths), len(labels.unlabeled)) == (list(images), 0)


@pytest.mark.parametrize(
    ("files", "scored"),
    [({"a": YOLO_CAT, "c": YOLO_CAT}, "abc"), ({"a": YOLO_CAT, "c": ""}, "ac"), ({"a": YOLO_CAT}, "a")],
)
def test_a_validation_image_without_a_file_is_background_unless_the_set_is_unfinished(tmp_path, files, scored):
    labels = {f"labels/{name}.txt": content for name, content in files.items()}
    tree(
        partly_labelled(tmp_path / "valid", labels).parent, {"train/images/t.jpg": None, "train/labels/t.txt": YOLO_CAT}
    )
    for val in (read_detection(tmp_path, split="val"), read_detection(tmp_path / "valid", validation=True)):
        assert (stems(val.paths), len(val.unlabeled)) == (list(scored), 3 - len(scored))
    assert not read_detection(tmp_path).unlabeled
    assert ("taken to show no object (1)" if scored == "abc" else "left out of the scores") in check_path(
        tmp_path
    ).summary()


@pytest.mark.parametrize(
    ("labels", "train"),
    [
        ({"train.json": coco(["a.jpg"]), "test.json": coco(["b.jpg"])}, "train.json"),
        ({"x.csv": "split," + HEADER + "train,a.jpg,cat,4,6,24,16\ntest,b.jpg,cat,4,6,24,16"}, "x.csv"),
        ({"Annotations/a.xml": voc(), "ImageSets/train.txt": "a", "ImageSets/test.txt": "b"}, "ImageSets/train.txt"),
        ({"annotations/train/a.xml": voc(), "annotations/test/b.xml": voc()}, ""),
    ],
)
def test_the_images_of_other_splits_are_not_in_the_pool(tmp_path, labels, train):
    partly_labelled(tmp_path, labels)
    assert stems(read_detection(tmp_path).unlabeled) == stems(read_detection(tmp_path / train).unlabeled) == ["c"]
    assert "c" not in stems(read_detection(tmp_path, split="test").unlabeled)


def test_no_pool_is_guessed_beside_labels_of_an_unknown_purpose(tmp_path):
    partly_labelled(tmp_path, {"mine.json": coco(["a.jpg"]), "secret.json": coco(["b.jpg"])})
    result = check_path(tmp_path / "mine.json")
    assert (result.unlabeled, "leave out 2 of the images" in result.summary()) == (None, True)


def test_folders_that_nobody_has_begun_are_unlabelled_but_masks_and_test_images_are_not(tmp_path):
    photos = dict.fromkeys(["monday/a.jpg", "tuesday/b.jpg", "masks/a.png", "test/c.jpg"])
    assert stems(read_detection(tree(tmp_path, {**photos, "monday/a.xml": voc()})).unlabeled) == ["b"]


def test_a_folder_called_unlabelled_is_never_background(tmp_path):
    tree(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "unlabelled/c.jpg"]) | {"a.txt": YOLO_CAT})
    labels = read_detection(tmp_path, missing_labels="background")
    assert (stems(labels.paths), stems(labels.unlabeled)) == (["a", "b"], ["c"])


def test_a_damaged_label_file_does_not_make_its_image_unlabelled(tmp_path):
    result = check_path(partly_labelled(tmp_path, FORMATS["labelme"] | {"images/a.json": '{"vers'}))
    assert ([problem.file for problem in result.errors], result.unlabeled) == ([str(tmp_path / "images/a.json")], None)


def test_check_and_split_account_for_every_image(tmp_path, capsys):
    data = partly_labelled(tmp_path / "data", FORMATS["data.yaml"])
    assert main(["check", str(data), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["without_boxes"], report["unlabeled"], report["problems"]) == (2, 1, 1, [])
    assert f"Read train from {data}/data.yaml (YOLO)" in check_path(data).summary()
    assert main(["split", str(data), "--percent", "50", "--out", str(tmp_path / "fold")]) == 0
    labeled, unlabeled = (read_detection(tmp_path / f"fold/{name}.json") for name in ("labeled", "unlabeled"))
    assert (len(labeled), len(labeled.unlabeled), len(unlabeled), stems(unlabeled.paths)[-1]) == (1, 0, 2, "a")


@pytest.mark.parametrize(("attributes", "severity"), [({}, "warning"), ({"occluded": False}, "error")])
def test_mostly_empty_labels_are_questioned_and_cvats_have_to_be_explained(tmp_path, attributes, severity):
    names = [f"{number}.jpg" for number in range(11)]
    document = coco(names, ["cat"]) | {"annotations": [coco()["annotations"][0] | {"attributes": attributes}]}
    (problem,) = check_path(tree(tmp_path, dict.fromkeys(names) | {"x.json": document})).problems
    assert (problem.severity, "10 of 11 images have no boxes" in problem.message) == (severity, True)
    assert not check_path(tmp_path, missing_labels="background").problems
    assert len(read_detection(tmp_path, missing_labels="unlabeled").unlabeled) == 10


def test_partly_sorted_classes(tmp_path):
    tree(tmp_path, dict.fromkeys(["cat/a.jpg", "cat/d.jpg", "dog/b.jpg", "Unlabelled/c.jpg"]))
    samples = read_classification(tmp_path)
    assert (samples.classes, stems(samples.unlabeled)) == (("cat", "dog"), ["c"])
    samples = read_classification(write(tmp_path / "x.csv", "image,label\ncat/a.jpg,tame\ndog/b.jpg,\n"))
    assert (names_of(samples), stems(samples.unlabeled)) == (["tame"], ["b", "d"])
