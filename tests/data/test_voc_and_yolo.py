import numpy as np
import pytest

from mmconsistent.data.formats import has_split, read_detection
from mmconsistent.errors import UserError
from tests.data.samples import names_of, photo, real, voc, write

YOLO_LINE = "1 0.5 0.5 0.25 0.5"
YOLO_BOX = [24, 12, 40, 36]


def test_voc_tree_and_its_lists(tmp_path):
    tree = tmp_path / "VOCdevkit/VOC2007"
    for stem, name in [("a", "cat"), ("b", "dog"), ("c", "cat")]:
        write(tree / f"Annotations/{stem}.xml", voc("stale.jpg", name))
        photo(tree / f"JPEGImages/{stem}.JPG")
    for split, content in [("train", "b\r\n\r\na\r\n"), ("trainval", "a\nb\nc"), ("val", "c.jpg"), ("test", "")]:
        write(tree / f"ImageSets/Main/{split}.txt", content)
    training = read_detection(tmp_path)
    assert (names_of(training), training.paths[0]) == (["dog", "cat"], str(tree / "JPEGImages/b.JPG"))
    assert training.boxes[0].tolist() == [4, 6, 24, 16]
    assert (len(read_detection(tree, split="val")), has_split(tree, "test")) == (1, False)
    assert len(read_detection(tree / "ImageSets/Main/trainval.txt").upright()) == 3
    assert len(read_detection(tree / "Annotations/a.xml").upright()) == 1
    with pytest.raises(UserError, match="'gone', but there is no such image"):
        read_detection(write(tree / "ImageSets/Main/mine.txt", "a\ngone"))


def test_xml_beside_nested_images(tmp_path):
    part = "<part><name>ear</name><bndbox><xmin>0</xmin></bndbox></part><difficult>1</difficult>"
    for folder in ("one", "two"):
        write(tmp_path / folder / "a.xml", voc("a", "cafe\u0301\xa0cat", extra=part))
        photo(tmp_path / folder / "a.png")
    labels = read_detection(tmp_path)
    assert list(labels.paths) == [f"{tmp_path}/one/a.png", f"{tmp_path}/two/a.png"]
    assert (labels.classes, labels.crowd.tolist(), labels.boxes[0, 0]) == (("café cat",), [True, True], 4)


@pytest.mark.parametrize(("labels", "images"), [("{}", "{}"), ("annotations/{}", "images/{}")])
def test_xml_in_split_folders(tmp_path, labels, images):
    for split in ("train", "valid"):
        write(tmp_path / labels.format(split) / "a.xml", voc())
        photo(tmp_path / images.format(split) / "a.jpg")
    assert list(read_detection(tmp_path, split="val").paths) == [str(tmp_path / images.format("valid") / "a.jpg")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY a "x"><!ENTITY b "&a;&a;">]><annotation>&b;</annotation>', "entity"),
        ("<annotations><version>1.1</version></annotations>", "lists no images"),
        ("<html/>", "not Pascal VOC"),
        ("<annotation>", "not valid XML"),
        (voc(box=(1, 2, "3,5", 4)), "object 1: '3,5' is not a number"),
        (voc(name=""), "no <name>"),
    ],
)
def test_bad_xml_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_detection(write(tmp_path / "a.xml", content))


def test_real_voc():
    assert [len(read_detection(real("bccd"), split=split).boxes) for split in ("train", "val")] == [2805, 1138]


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("{kind}/{split}", "path: /another/computer\ntrain: images/train\nval: images/val\ntest:"),
        ("{split}/{kind}", "train: ../train/images\nval: ../val/images\ntest: ../test/images"),
        ("{split}/{kind}", "train: C:\\data\\train\\images\nvalid: [val/images]"),
        ("{kind}/{split}", "train: train.txt\nval: images/val"),
    ],
)
def test_yolo_layouts(tmp_path, folder, settings):
    for split in ("train", "val"):
        photo(tmp_path / folder.format(kind="images", split=split) / "a.b.jpg")
        photo(tmp_path / folder.format(kind="images", split=split) / "no objects.jpg")
        write(tmp_path / folder.format(kind="labels", split=split) / "a.b.txt", YOLO_LINE)
    write(tmp_path / "train.txt", "./images/train/a.b.jpg\n./images/train/no objects.jpg")
    write(tmp_path / "data.yaml", settings + "\nnames: {1: 007, 0: no}")
    for split in ("train", "val"):
        labels = read_detection(tmp_path, split=split, missing_labels="background")
        assert labels.paths[0] == str(tmp_path / folder.format(kind="images", split=split) / "a.b.jpg")
        assert (labels.classes, labels.offsets.tolist()) == (("no", "007"), [0, 1, 1])
        assert labels.boxes.tolist() == [YOLO_BOX]
    assert not has_split(tmp_path, "test")


@pytest.fixture
def yolo(tmp_path):
    photo(tmp_path / "images/a.jpg")
    write(tmp_path / "data.yaml", "train: images\nnames: [cat, dog]")
    return lambda content: read_detection(write(tmp_path / "labels/a.txt", content).parents[1])


@pytest.mark.parametrize("line", [YOLO_LINE + " 0.9", "\ufeff1.0\t.5 .5 .25 .5\r\n\r\n", "1 .375 .25 .625 .25 .5 .75"])
def test_yolo_lines(yolo, line):
    np.testing.assert_allclose(yolo(line).boxes, [YOLO_BOX])


@pytest.mark.parametrize(
    ("line", "message"), [("2 .5 .5 .1 .1", "0 to 1"), ("0 30 20 8 8", "not pixels"), ("0 .5 .5", "expected")]
)
def test_bad_yolo_lines(yolo, line, message):
    with pytest.raises(UserError, match=f"a.txt: line 2: .*{message}"):
        yolo(f"{YOLO_LINE}\n{line}")


def test_yolo_labels_without_an_image_are_not_lost(yolo, tmp_path):
    write(tmp_path / "labels/b.txt", YOLO_LINE)
    with pytest.raises(UserError, match=r"b\.txt: no image has this label"):
        yolo(YOLO_LINE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train: images", "'names' must list"),
        ("train: images\nnames: {1: a, 2: b}", "0 to 1"),
        ("train: images\nnc: 3\nnames: [a]", "'nc' is 3"),
        ("train: gone\nnames: [a]", "not found"),
        ("train: images\nnames: [a]", "no label files"),
        ("train: images\nx: &x [a, a]\nnames: [*x, *x]", "'names' must list"),
        ("names: [", "not valid YAML"),
    ],
)
def test_bad_yaml(tmp_path, settings, message):
    photo(tmp_path / "images/a.jpg")
    with pytest.raises(UserError, match=message):
        read_detection(write(tmp_path / "data.yaml", settings))


@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), (".", ".")])
def test_yolo_with_a_list_of_names(tmp_path, images, labels):
    photo(tmp_path / images / "a.jpg")
    write(tmp_path / "classes.txt", "cat\ndog\n")
    file = write(tmp_path / labels / "a.txt", YOLO_LINE)
    for path in (tmp_path, file):
        assert (names_of(read_detection(path)), read_detection(path).boxes.tolist()) == (["dog"], [YOLO_BOX])
