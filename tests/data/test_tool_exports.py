import numpy as np
import pytest

from mmconsistent.data.checks import check_path
from mmconsistent.data.formats import has_split, read_classification, read_detection
from mmconsistent.errors import UserError
from tests.data.samples import YOLO_CAT, coco, labelme, marked_photo, names_of, real, stems, tree, voc

BOX = [4, 6, 24, 16]
TURNED = [9, 1, 19, 21]  # BOX after a quarter turn about its centre
PERCENT = {"x": 6.25, "y": 12.5, "width": 31.25, "height": 100 * 10 / 48}
SIZE = {"original_width": 64, "original_height": 48}


def task(image, *values, **annotation):
    results = [{"id": f"r{value.pop('id', n)}", **SIZE, "value": value} for n, value in enumerate(map(dict, values))]
    return {"id": 1, "annotations": [{"result": results, **annotation}], "data": {"image": image}}


def cvat(body, meta="<task><labels><label><name>cat</name></label></labels></task>"):
    return f"<?xml version='1.0'?><annotations><version>1.1</version><meta>{meta}</meta>{body}</annotations>"


def cvat_image(shapes, name="a.jpg", more=""):
    return f"<image id='0' name='{name}' width='64' height='48' {more}>{shapes}</image>"


def coco_with(**changes):
    return coco() | {"annotations": [coco()["annotations"][0] | changes]}


CAT = {**PERCENT, "rectanglelabels": ["cat"]}
CVAT_BOX = "<box label='cat' xtl='4' ytl='6' xbr='24' ybr='16' {}/>"
ROTATION = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"
ROTATED_VOC = "<robndbox><cx>14</cx><cy>11</cy><w>20</w><h>10</h><angle>1.570796</angle></robndbox>"
FRACTIONS = [4 / 64, 6 / 48, 24 / 64, 16 / 48]
SHAPES = [
    ("a.json", coco_with(attributes={"rotation": 90}, segmentation=[]), TURNED),
    ("a.json", coco_with(attributes={"rotation": 30}), [2.840, 1.670, 25.160, 20.330]),
    ("a.json", coco_with(attributes={"rotation": 90}, segmentation=[[4, 6, 24, 6, 24, 16]]), BOX),
    ("a.json", coco_with(attributes={"rotation": "left"}), BOX),
    ("a.json", coco_with(bbox=[4 / 64, 6 / 48, 20 / 64, 10 / 48]), BOX),
    ("a.xml", voc(extra=ROTATION.format(270)), TURNED),
    ("a.xml", voc(extra=ROTATED_VOC), TURNED),
    ("a.xml", voc(box=FRACTIONS), BOX),
    ("a.xml", voc(box=FRACTIONS).replace("64", "0"), BOX),
    ("a.json", labelme(shapes=[("cat", "rectangle", [FRACTIONS[:2], FRACTIONS[2:]])]), BOX),
    ("a.json", labelme("..\\old\\b.jpg", [("cat", None, [[4, 6], [24, 9], [8, 16]]), ("cat", "point", [[1, 1]])]), BOX),
    (
        "a.json",
        labelme(shapes=[("cat", "circle", [[14, 11], [17, 15]]), ("__ignore__", None, [[1, 1]])]),
        [9, 6, 19, 16],
    ),
    ("a.json", labelme(shapes=[("cat", "polygon", [[x, 6], [x + 5, 9], [x, 16]], 0) for x in (4, 19)]), BOX),
    ("x.xml", cvat(cvat_image(CVAT_BOX.format("rotation='90.00'"))), TURNED),
    ("x.xml", cvat(cvat_image("<polygon label='cat' points='4,6;24,9;8,16'/><points label='cat' points='1,1'/>")), BOX),
    ("x.xml", cvat(cvat_image("<ellipse label='cat' cx='14' cy='11' rx='10' ry='5' rotation='90'/>")), TURNED),
    ("x.xml", cvat(cvat_image("<mask label='cat' rle='0, 200' left='4' top='6' width='20' height='10'/>")), BOX),
    ("x.json", [task("a.jpg", CAT | {"x": 25, "rotation": 90})], [6, 6, 16, 26]),  # about its top left corner
    ("x.json", [task("a.jpg", {"points": [[6.25, 12.5], [37.5, 20], [9, 100 / 3]], "polygonlabels": ["cat"]})], BOX),
    (
        "x.json",
        [task("a.jpg", {"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "ellipselabels": ["cat"]})],
        [16, 12, 48, 36],
    ),
    ("x.json", [task("a.jpg", {**PERCENT, "id": 0}, {**PERCENT, "id": 0, "labels": ["cat"]})], BOX),
    ("x.json", [{"image": "a.jpg", "annotation_id": 3, "label": [CAT | SIZE]}], BOX),
    ("x.json", [{"data": {"img": "a.jpg"}, "completions": [{"result": [{"value": CAT}]}]}], BOX),
]


@pytest.mark.parametrize(("name", "content", "box"), SHAPES, ids=range(len(SHAPES)))
def test_every_shape_becomes_the_upright_box_around_it(tmp_path, name, content, box):
    tree(tmp_path, {"a.jpg": None, name: content})
    for path in (tmp_path, tmp_path / name):
        labels = read_detection(path).upright()
        assert names_of(labels) == ["cat"]
        np.testing.assert_allclose(labels.boxes, [box], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", coco_with(bbox=[0.8, 0.5, 0.4, 0.2]), "seem to give centres"),
        ("a.csv", "image,label,x,y,w,h,angle\na.jpg,cat,4,6,20,10,0.7", "line 2: the box is turned"),
        ("a.json", labelme(shapes=[("cat", "rectangle", [[1, 2], [3]])]), "shape 1: its points"),
        ("a.json", labelme(shapes=[("", "rectangle", [[1, 2], [3, 4]])]), "shape 1: it has no class name"),
        ("x.xml", cvat(cvat_image("<box label='cat' xtl='4'/>")), "image 'a.jpg': a <box> has no 'ytl'"),
        ("x.json", [task("a.jpg", {"rle": [1], "brushlabels": ["cat"]})], "brush masks"),
        ("x.json", [task("a.jpg", CAT, PERCENT)], "a region has no label"),
        ("x.json", [task("a.jpg", CAT | {"rectanglelabels": ["cat", "dog"]})], "several labels"),
        ("x.json", [task("a.jpg", was_cancelled=True)], "no task in it has been annotated"),
    ],
    ids=range(9),
)
def test_what_cannot_be_known_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_detection(tree(tmp_path, {"a.jpg": None, name: content}) / name)


def test_only_the_files_in_fractions_are_scaled(tmp_path):
    files = {"a.xml": voc(), "b.xml": voc(box=FRACTIONS), "c.xml": voc(box=(0, 0, 1, 1))}
    labels = read_detection(tree(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | files))
    np.testing.assert_allclose(labels.boxes, [BOX, BOX, [0, 0, 1, 1]])


def test_a_label_studio_project(tmp_path):
    redone = task("s3://bucket/raw/d%20d.jpg", CAT, updated_at="2024-01")
    redone["annotations"].insert(
        0, task("", CAT | {"rectanglelabels": ["dog"]}, updated_at="2024-02")["annotations"][0]
    )
    tasks = [
        task("/data/upload/1/0a1b2c3d-my_photo_1.jpg", CAT),
        task("/data/local-files/?d=raw%5Cb%2B.jpg"),
        task("c.jpg", CAT, was_cancelled=True),
        redone,
        {"data": {"image": "e.jpg"}, "annotations": [], "predictions": task("", CAT)["annotations"]},
        {"data": {"image": "never downloaded.jpg"}, "annotations": []},
    ]
    names = ["my photo (1)", "b+", "c", "d d", "e", "never imported"]
    tree(
        tmp_path,
        dict.fromkeys(f"cellar/{'friday/' * (name == 'b+')}{name}.jpg" for name in names)
        | {"project-1-at-2024.json": tasks},
    )
    labels = read_detection(tmp_path).upright()
    assert (stems(labels.paths), labels.offsets.tolist()) == (["my photo (1)", "b+", "d d"], [0, 1, 1, 2])
    assert (names_of(labels), stems(labels.unlabeled)) == (["cat", "dog"], ["c", "e", "never imported"])
    assert [problem.message[-18:] for problem in check_path(tmp_path).problems] == ["the latest is read"]


@pytest.mark.parametrize("path", ["", "images", "labels", "classes.txt", "notes.json"])
def test_label_studios_yolo_export_counts_by_its_notes(tmp_path, path):
    notes = {"categories": [{"id": "7", "name": "dog"}, {"id": "0", "name": "cat"}], "info": {}}
    tree(tmp_path, {"images/a.jpg": None, "labels/a.txt": YOLO_CAT, "classes.txt": "dog\ncat", "notes.json": notes})
    assert names_of(read_detection(tmp_path / path)) == ["cat"]


def test_a_cvat_project_keeps_its_subsets(tmp_path):
    images = [cvat_image(CVAT_BOX.format(""), more=f"subset='{subset}'") for subset in ("default", "Validation")]
    tree(
        tmp_path,
        {"images/default/a.jpg": None, "images/Validation/a.jpg": None, "annotations.xml": cvat("".join(images))},
    )
    paths = [list(read_detection(tmp_path, split=split).paths) for split in ("train", "val")]
    assert paths == [[str(tmp_path / f"images/{subset}/a.jpg")] for subset in ("default", "Validation")]


@pytest.mark.parametrize(
    ("labels", "listed", "data_file"),
    [
        (
            "obj_train_data",
            "obj_train_data",
            {"obj.data": 'train = "data/train.txt"\rnames = data/obj.names\r', "obj.names": "cat"},
        ),
        ("labels/train", "images/train", {"data.yaml": "path: .\ntrain: train.txt\nnames: {0: cat}"}),
    ],
)
def test_cvats_yolo_exports_come_without_images(tmp_path, labels, listed, data_file):
    export = tree(tmp_path / "export", {f"{labels}/a.txt": YOLO_CAT, "train.txt": f"data/{listed}/a.jpg"} | data_file)
    photos = tree(tmp_path / "cellar", {"a.jpg": None, "b.jpg": None})
    with pytest.raises(UserError, match="give --images"):
        read_detection(export)
    for labelled in (read_detection(export, photos), read_detection(photos.rename(export / "cellar").parent)):
        assert (stems(labelled.paths), names_of(labelled), stems(labelled.unlabeled)) == (["a"], ["cat"], ["b"])


def test_cvat_tracks(tmp_path):
    boxes = "".join(CVAT_BOX.format(f"frame='{frame}' outside='{int(frame == 2)}'") for frame in (1, 2))
    content = cvat(f"<track id='0' label='dog'>{boxes.replace('label', 'x')}</track>")
    tree(tmp_path, dict.fromkeys(f"images/frame_00000{frame}.PNG" for frame in (1, 2)) | {"annotations.xml": content})
    labels = read_detection(tmp_path)
    assert (stems(labels.paths), names_of(labels), labels.boxes.tolist()) == (["frame_000001"], ["dog"], [BOX])
    assert (stems(labels.unlabeled), has_split(tmp_path, "train")) == (["frame_000002"], False)


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": [task("a.jpg", {"choices": ["cat"]}), task("b.jpg")]},
        {"x.json": [{"image": "a.jpg", "annotation_id": 1, "choice": "cat"}]},
        {"x.csv": "annotation_id,annotator,choice,id,image\n1,1,cat,1,/data/upload/1/0a1b2c3d-a.jpg"},
        {"x.xml": cvat(cvat_image("<tag label='cat'/>") + cvat_image("", "b.jpg"))},
        {"a.json": labelme(shapes=[], flags={"cat": True, "dog": False})},
    ],
)
def test_classes_of_whole_images(tmp_path, files):
    samples = read_classification(tree(tmp_path, {"a.jpg": None, "b.jpg": None} | files))
    assert (stems(samples.paths), names_of(samples), stems(samples.unlabeled)) == (["a"], ["cat"], ["b"])


@pytest.mark.parametrize(
    ("labels", "orientation", "is_unknown"),
    [
        ({"a.txt": YOLO_CAT}, 6, True),
        ({"a.txt": YOLO_CAT}, 1, False),
        ({"a.xml": voc()}, 6, False),
        ({"a.xml": voc()}, 3, True),
        ({"x.csv": "image,label,x,y,w,h\na.jpg,cat,4,6,20,10"}, 6, True),
        ({"x.csv": "image,label,x,y,w,h\na.jpg,cat,4,6,55,10"}, 6, False),
    ],
)
def test_check_says_when_labels_cannot_tell_how_a_photo_was_turned(tmp_path, labels, orientation, is_unknown):
    marked_photo(tmp_path / "a.jpg", BOX, (64, 48), orientation)
    assert ("EXIF rotation, and its labels" in check_path(tree(tmp_path, labels)).summary()) == is_unknown


def test_real_cvat_xml_has_the_boxes_of_its_coco_export():
    ours, theirs = (
        read_detection(real("annotation-samples") / f"cvat_voc100.{end}") for end in ("cvat.xml", "coco.json")
    )
    position = {stem: index for index, stem in enumerate(stems(theirs.paths))}
    assert (len(ours), len(ours.boxes), ours.classes) == (100, 273, theirs.classes)
    assert all(ours.same_objects(index, theirs, position[stem]) for index, stem in enumerate(stems(ours.paths)))
