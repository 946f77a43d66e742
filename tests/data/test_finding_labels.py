import pytest

from mmconsistent.data.checks import check_path
from mmconsistent.data.formats import detect_task, has_split, read_classification, read_detection
from mmconsistent.data.outputs import OUTPUT_MARK
from mmconsistent.data.writers import write_detections
from mmconsistent.errors import UserError
from tests.data.samples import YOLO_CAT, coco, labelme, names_of, photo, stems, tree, voc, write

VOC_TREE = {"JPEGImages/a.jpg": None, "Annotations/a.xml": voc()}
CLASS_FOLDERS = dict.fromkeys(["cat/a.jpg", "dog/b.jpg"])
YOLO_DOG = "1" + YOLO_CAT[1:]


def photos(names):
    return dict.fromkeys(f"{name}.jpg" for name in names.split())


@pytest.mark.parametrize(
    ("format", "out"), [("coco", "found.json"), ("csv", "JPEGImages/found.csv"), ("voc", "found"), ("yolo", "found")]
)
def test_predictions_never_displace_or_join_labels(tmp_path, format, out):
    tree(tmp_path, VOC_TREE)
    found = read_detection(write(tmp_path / "x.json", coco(classes=["eel"])))
    (tmp_path / "x.json").unlink()
    write_detections(found, [0.9], tmp_path / out, format, input_root=tmp_path / "JPEGImages")
    if format == "yolo":
        write(tmp_path / out / OUTPUT_MARK, "")
    result = check_path(tmp_path)
    assert (result.to_json()["classes"], result.unlabeled, result.problems) == ({"cat": 1}, None, ())
    assert any(path.startswith(str(tmp_path / out)) for path in result.not_read)
    assert names_of(read_detection(tmp_path / out)) == ["eel"]
    (tmp_path / "Annotations/a.xml").unlink()
    assert names_of(read_detection(tmp_path)) == ["eel"]
    assert "predictions of a model" in check_path(tmp_path).summary()


@pytest.mark.parametrize(
    "outputs",
    [
        {"pred.csv": "image,label,score\ncat/a.jpg,dog,0.6"},
        {"pred.csv": "image_id,label\na.jpg,1", "pred_label_next.csv": "image,uncertainty\ncat/a.jpg,0.4"},
        {"drawn/a.jpg": None, f"drawn/{OUTPUT_MARK}": "", "cat/drawn/a.jpg": None, f"cat/drawn/{OUTPUT_MARK}": ""},
        {"run/config.py": "", "run/history.jsonl": "", "run/sheet.jpg": None, "run/x.csv": "image,label\na.jpg,eel"},
        {"found.json": {"info": {"generator": "mmconsistent predict"}, **coco(), "annotations": []}},
    ],
)
def test_outputs_among_class_folders(tmp_path, outputs):
    tree(tmp_path, CLASS_FOLDERS | outputs)
    assert (names_of(read_classification(tmp_path)), detect_task(tmp_path)) == (["cat", "dog"], "classification")


@pytest.mark.parametrize("name", ["mine.csv", "valid/_annotations.csv"])
def test_nothing_takes_the_place_of_a_damaged_table(tmp_path, name):
    damaged = "image,label\na.jpg,café".encode("cp1252")
    tree(tmp_path, CLASS_FOLDERS | {"pred.csv": "image,label,score\ncat/a.jpg,dog,0.6", name: damaged})
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_classification(tmp_path)


def test_corrected_predictions_named_after_a_split_are_labels(tmp_path):
    train = coco()
    train["annotations"][0]["score"] = 0.9
    tree(tmp_path, {"train.json": train, "val.json": coco(["b.jpg"]), **photos("a b")})
    assert stems(read_detection(tmp_path).paths) == ["a"]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"x.json": coco()}, None),
        ({"labels/a.txt": YOLO_CAT, "classes.txt": "cat"}, None),
        ({"x.json": coco(classes=["dog"])}, "labels a.jpg differently"),
        ({"JPEGImages/a.json": labelme(shapes=[("cat", "rectangle", [[9, 9], [30, 30]])])}, "labels a.jpg differently"),
        ({"more/b.jpg": None, "more/b.xml": voc()}, "also labels b.jpg"),
        ({"more/b.jpg": None, "more/x.csv": "image,label,x,y,w,h\nb.jpg,cat,1,1,5,5"}, "also labels b.jpg"),
        ({"Annotations_old/a.xml": voc(name="dog")}, "labels the same image differently"),
    ],
)
def test_a_second_set_of_labels_has_to_agree(tmp_path, other, difference):
    tree(tmp_path, VOC_TREE | other)
    if difference:
        with pytest.raises(UserError, match=difference):
            read_detection(tmp_path)
    assert names_of(read_detection(tmp_path / "Annotations" if difference else tmp_path)) == ["cat"]


def test_two_splits_of_the_same_labels_are_not_chosen_between(tmp_path):
    rows = "image,label,split\ncat/a.jpg,cat,{}\ndog/b.jpg,dog,{}"
    tree(tmp_path, CLASS_FOLDERS | {"one.csv": rows.format("train", "val")})
    assert stems(read_classification(tmp_path, split="val").paths) == ["b"]
    write(tmp_path / "two.csv", rows.format("val", "train"))
    with pytest.raises(UserError, match=r"puts a\.jpg in val"):
        read_classification(tmp_path)


def test_tables_beside_folders(tmp_path):
    tree(tmp_path, CLASS_FOLDERS | {"cameras.csv": "file,camera\ncat/a.jpg,x1\ndog/b.jpg,x2"})
    with pytest.raises(UserError, match=r"(?s)cameras\.csv.*class folders"):
        read_classification(tmp_path)
    (tmp_path / "cameras.csv").rename(tmp_path / "labels.csv")
    assert names_of(read_classification(tmp_path)) == ["x1", "x2"]
    tree(tmp_path, {"cat/a.xml": voc()})
    assert (detect_task(tmp_path), names_of(read_classification(tmp_path))) == ("detection", ["x1", "x2"])


@pytest.mark.parametrize(
    ("image", "label_file"),
    [
        ("IMG_2.PNG", "img_2.txt"),
        ("c.png", "c.png.txt"),
        ("Images/a.jpg", "label/a.TXT"),
        ("train_images/a.jpg", "train_labels/a.txt"),
        ("img/monday/a.jpg", "yolo annotations/monday/a.txt"),
        ("cellar/a.jpg", "boxes/a.txt"),
        ("a.jpg", "labels/a.txt"),
        ("images/my photo (1).jpg", "labels/0a1b2c3d-my_photo_1.txt"),
    ],
)
def test_label_files_find_their_images(tmp_path, image, label_file):
    labels = read_detection(tree(tmp_path, {image: None, label_file: YOLO_CAT, "README.txt": "About 3 cats"}))
    assert (list(labels.paths), labels.boxes.round(3).tolist()) == ([str(tmp_path / image)], [[4, 6, 24, 16]])


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": None, "a.txt": YOLO_CAT, "gone.txt": YOLO_CAT},
        {"images/monday/a.jpg": None, "images/friday/gone.jpg": None, "labels/sunday/gone.txt": YOLO_CAT},
        {
            "train/images/a.jpg": None,
            "train/labels/a.txt": YOLO_CAT,
            "train/labels/gone.txt": YOLO_CAT,
            "test/images/gone.jpg": None,
        },
    ],
)
def test_a_label_file_without_its_image_takes_no_other(tmp_path, files):
    with pytest.raises(UserError, match=r"gone\.txt: no image"):
        read_detection(tree(tmp_path, files))


def test_images_given_apart_pair_by_their_subfolders(tmp_path):
    tree(tmp_path, {"boxes/one/a.txt": YOLO_CAT, "boxes/two/a.txt": YOLO_DOG, "boxes/classes.txt": "cat\ndog"})
    tree(tmp_path, photos("far/one/a far/two/a far/two/b"))
    labels = read_detection(tmp_path / "boxes", tmp_path / "far")
    assert (names_of(labels), labels.paths[1]) == (["cat", "dog"], str(tmp_path / "far/two/a.jpg"))
    assert stems(labels.unlabeled) == ["b"]


def test_check_accounts_for_files_that_no_split_takes(tmp_path):
    files = {"a/a.txt": YOLO_CAT, "b/b.txt": YOLO_CAT, "data.yaml": "train: a\nnames: [cat]", "about.json": {"a": 1}}
    for path in (tree(tmp_path, photos("a/a b/b c/1 c/2") | files), tmp_path / "data.yaml"):
        result = check_path(path)
        assert [problem.file for problem in result.problems] == [str(tmp_path / "b/b.txt")]
        assert set(result.not_read) == {str(tmp_path / name) for name in ("about.json", "b/b.jpg", "c")}


@pytest.mark.parametrize("data_file", [{}, {"data.yaml": "train: [monday, tuesday]\nnames: [cat, dog]"}])
def test_each_folder_counts_by_its_own_class_list(tmp_path, data_file):
    lists = {"monday/classes.txt": "cat\ndog", "tuesday/classes.txt": "dog\ncat"}
    tree(
        tmp_path,
        photos("monday/a tuesday/b") | lists | {"monday/a.txt": YOLO_CAT, "tuesday/b.txt": YOLO_CAT} | data_file,
    )
    assert names_of(read_detection(tmp_path)) == ["cat", "dog"]


@pytest.mark.parametrize("other", [{"data.yaml": "train: images\nnames: [dog, cat]"}, {"obj.names": "dog\ncat"}])
def test_class_lists_that_contradict_each_other_stop_the_reading(tmp_path, other):
    tree(tmp_path, {"images/a.jpg": None, "labels/a.txt": YOLO_CAT, "labels/classes.txt": "cat\ndog"} | other)
    with pytest.raises(UserError, match=r"classes\.txt: class 0 is 'cat' here, but 'dog' in"):
        read_detection(tmp_path)


@pytest.mark.parametrize(
    ("train", "val", "more"),
    [
        ("obj_Train_data/a", "obj_Validation_data/b", {}),
        ("obj/a", "obj/b", {"train.txt": "data/obj/a.jpg", "valid.txt": "C:\\darknet\\data\\obj\\b.jpg"}),
        ("obj/a", "obj/b", {"splits/train.txt": "a", "splits/val.txt": "b"}),
        ("training_data/train/a", "training_data/val/b", {}),
        ("monday/a", "val/b", {}),
        ("obj/a", "val/b", {"train.txt": "obj/a.jpg"}),
        (
            "data/obj/a",
            "data/obj/b",
            {
                "cfg/obj.data": "classes= 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = obj.names\n",
                "data/train.txt": "data/obj/a.jpg",
                "data/test.txt": "data/obj/b.jpg",
            },
        ),
    ],
)
def test_the_users_split_is_kept(tmp_path, train, val, more):
    tree(
        tmp_path,
        photos(f"{train} {val}") | {f"{train}.txt": YOLO_CAT, f"{val}.txt": YOLO_CAT, "obj.names": "cat"} | more,
    )
    parts = [read_detection(tmp_path, split=split) for split in ("train", "val")]
    assert [(stems(part.paths), names_of(part), len(part.unlabeled)) for part in parts] == [
        (["a"], ["cat"], 0),
        (["b"], ["cat"], 0),
    ]


@pytest.mark.parametrize(
    ("images", "train", "val"),
    [
        ("car/a train/b", ["car", "train"], None),
        ("train/car/a train/train/b val/train/c", ["car", "train"], ["train"]),
        ("set/set/car/a set/set/bus/b", ["bus", "car"], None),
        ("train/train/car/a train/train/bus/b val/val/car/c", ["bus", "car"], ["car"]),
        ("seg_train/seg_train/car/a seg_train/seg_train/bus/b seg_val/car/c seg_pred/d", ["bus", "car"], ["car"]),
        ("train/images/car/a train/images/bus/b val/images/car/c", ["bus", "car"], ["car"]),
        ("car/train/a car/val/b bus/train/c", ["bus", "car"], ["car"]),
        ("labeled/car/a labeled/bus/b unlabeled/c", ["bus", "car"], None),
    ],
)
def test_class_folder_layouts(tmp_path, images, train, val):
    tree(tmp_path, photos(images))
    assert (names_of(read_classification(tmp_path)), has_split(tmp_path, "val")) == (train, bool(val))
    if val:
        assert names_of(read_classification(tmp_path, split="val")) == val


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (photos("images/a masks/a"), "no labels found"),
        (photos("train/a test/b"), "no labels found"),
        (photos("labelled/a unlabelled/b"), "no labels found"),
        (photos("may/cat/a may/dog/b june/cat/c june/dog/d"), "could be 'june', 'may', or .* 'cat', 'dog'"),
        (photos("car/a train/steam/b train/diesel/c"), "could be 'car', 'train', or .* 'diesel', 'steam'"),
        (CLASS_FOLDERS | {"cat/a.json": {"objects": []}, "dog/b.json": {"objects": []}}, "seems to hold labels"),
        (CLASS_FOLDERS | {"via.json": {"a": {"filename": "a.jpg", "regions": []}}}, "via.json seems to hold labels"),
        (photos("car/a bus/b train/c test/d"), "could be classes, or splits"),
    ],
)
def test_not_all_folders_are_classes(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        check_path(tree(tmp_path, files))
    if "could be" in message:
        write(tmp_path / "classes.txt", "may\njune\ncar\ntrain\nbus\ntest")
    if "no labels" not in message:
        folders = {name.partition("/")[0] for name in files if name.endswith(".jpg")}
        assert set(check_path(tmp_path, task="classification").to_json()["classes"]) == folders


def test_a_validation_list_alone_is_not_dropped(tmp_path):
    with pytest.raises(UserError, match=r"val\.txt: there is no list of the other images"):
        read_detection(tree(tmp_path, photos("a b") | {"a.txt": YOLO_CAT, "b.txt": YOLO_CAT, "val.txt": "b.jpg"}))


def test_ultralytics_predictions_do_not_join_the_labels(tmp_path):
    run = "runs/detect/predict"
    labels = read_detection(
        tree(tmp_path, photos(f"a b {run}/b") | {"a.txt": YOLO_CAT, f"{run}/labels/b.txt": YOLO_CAT})
    )
    assert (stems(labels.paths), list(labels.unlabeled)) == (["a"], [str(tmp_path / "b.jpg")])


def test_only_a_data_file_above_labels_has_to_be_right(tmp_path):
    tree(tmp_path, {"set/a.jpg": None, "set/a.txt": YOLO_CAT, "yolov5/coco.yaml": "train: train2017\nnames: [person]"})
    assert names_of(read_detection(tmp_path)) == ["0"]
    with pytest.raises(UserError, match="'gone', are not found"):
        read_detection(write(tmp_path / "set/data.yaml", "train: gone\nnames: [cat]").parents[1])


def test_splits_in_different_formats(tmp_path):
    tree(tmp_path, photos("train/a val/b") | {"train/x.json": coco(), "val/b.xml": voc()})
    assert [stems(read_detection(tmp_path, split=split).paths) for split in ("train", "val")] == [["a"], ["b"]]


def test_boxes_in_a_folder_called_train_beside_other_folders(tmp_path):
    tree(tmp_path, photos("car/a train/b") | {"car/a.xml": voc(name="car"), "train/b.xml": voc(name="train")})
    assert names_of(read_detection(tmp_path)) == ["car", "train"]


def test_sets_are_joined_by_class_name(tmp_path):
    first = tree(tmp_path / "one", photos("a b v") | {"train.json": coco(), "val.json": coco(["v.jpg"])})
    second = tree(tmp_path / "two", photos("c") | {"c.txt": YOLO_CAT, "classes.txt": "eel\ncat"})
    third = write(tmp_path / "x.csv", "image,label,x,y,w,h\none/a.jpg,cat,4,6,20,10\none/b.jpg,dog,4,6,20,10")
    joined = read_detection([first, second, third])
    assert (stems(joined.paths), names_of(joined)) == (["a", "c", "b"], ["cat", "eel", "dog"])
    assert (joined.image_ids.tolist(), stems(read_detection([first, second], split="val").paths)) == ([1, 2, 4], ["v"])
    counts = check_path([second, first]).to_json()["splits"]
    assert (counts["train"]["images"], counts["train"]["unlabeled"], counts["val"]["images"]) == (2, 1, 1)
    with pytest.raises(UserError, match="different boxes"):
        read_detection([first, write(third, "image,label,x,y,w,h\none/a.jpg,dog,4,6,20,10")])
    (second / "classes.txt").unlink()
    with pytest.raises(UserError, match="numbers its classes"):
        read_detection([first, second])


def test_class_folders_are_joined(tmp_path):
    folders = [tree(tmp_path / "one", CLASS_FOLDERS), tree(tmp_path / "two", photos("ant/c dog/d"))]
    assert names_of(read_classification(folders)) == ["cat", "dog", "ant", "dog"]
    photo(tmp_path / "e.jpg")
    with pytest.raises(UserError, match="both 'cat' and 'dog'"):
        read_classification([folders[0], write(tmp_path / "x.csv", "image,label\none/cat/a.jpg,dog\ne.jpg,cat")])
