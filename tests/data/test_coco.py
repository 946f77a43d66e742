import json

import numpy as np
import pytest

from mmconsistent.data.formats import detect_task, has_split, read_detection
from mmconsistent.data.formats.files import MAX_DATA_SET_BYTES
from mmconsistent.data.problems import FaultyLabels
from mmconsistent.errors import UserError
from tests.data.samples import coco, names_of, photo, real, write


def read(tmp_path, document):
    return read_detection(write(tmp_path / "labels.json", document))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_file(tmp_path, encoding):
    labels = read(tmp_path, json.dumps(coco(["a.jpg", "b.jpg"])).encode(encoding))
    assert (labels.boxes.tolist(), names_of(labels)) == ([[4, 6, 24, 16]] * 2, ["cat", "dog"])
    assert labels.sizes.tolist() == [[64, 48]] * 2


@pytest.mark.parametrize(
    ("ids", "references", "kept"),
    [
        ([0, 2**40], [0, 2**40], [0, 2**40]),
        (["7", 8.0], [7, "8"], [7, 8]),
        (["x", "y"], ["x", "y"], [1, 2]),
        ([2**70, 1], [2**70, 1], [1, 2]),
    ],
)
def test_ids_of_any_kind(tmp_path, ids, references, kept):
    document = coco(["a.jpg", "b.jpg"])
    for image, box, image_id, reference in zip(
        document["images"], document["annotations"], ids, references, strict=True
    ):
        image["id"], box["image_id"], box["id"] = image_id, reference, 0
    document["annotations"].reverse()
    labels = read(tmp_path, document)
    assert (labels.image_ids.tolist(), names_of(labels)) == (kept, ["cat", "dog"])


@pytest.mark.parametrize(("stated", "used"), [(120.5, 120.5), (64 * 48, 200), (0, 200), (0.07, 200), (None, 200)])
def test_only_a_plausible_area_is_kept(tmp_path, stated, used):
    document = coco()
    document["annotations"][0]["area"] = stated
    assert read(tmp_path, document).areas.tolist() == [used]


def test_a_polygon_stands_in_for_the_box(tmp_path):
    document = coco()
    document["annotations"][0].update(bbox=[], segmentation=[[1, 2, 9, 3, 5, 8]], iscrowd="1")
    labels = read(tmp_path, document)
    assert (labels.boxes.tolist(), labels.crowd.tolist()) == ([[1, 2, 9, 8]], [True])


@pytest.mark.parametrize(
    ("name", "is_used", "classes"),
    [
        ("pets", False, ("cat", "dog")),
        ("_background_", False, ("cat", "dog")),
        ("background", True, ("background", "cat", "dog")),
        ("eel", False, ("eel", "cat", "dog")),
    ],
)
def test_only_unused_placeholders_are_dropped(tmp_path, name, is_used, classes):
    document = coco()
    document["categories"][0]["supercategory"] = "pets"
    document["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})
    document["annotations"][0]["category_id"] = 0 if is_used else 1
    assert read(tmp_path, document).classes == classes


def test_all_faulty_records_are_listed(tmp_path):
    document = coco([f"{i}.jpg" for i in range(7)])
    changes = [{"image_id": 99}, {"category_id": 9}, {"bbox": [1, 2, 3]}, {"bbox": [1, 2, 3, float("nan")]}]
    for record, change in zip(document["annotations"], changes, strict=False):
        record.update(change)
    document["images"].append({"id": 5, "file_name": "other.jpg"})
    with pytest.raises(FaultyLabels, match=r"(?s)image_id 99.*category_id 9.*bbox.*nan.*several images") as caught:
        read(tmp_path, document)
    assert len(caught.value.readable.boxes) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a COCO"),
        ('{"images": [1]}', "list of objects"),
        ('{"images": [], "Annotations": []}', "spells"),
        (b'{"images": "\xe9"}', "UTF-8"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "labels.json").open("wb") as file:
        file.truncate(MAX_DATA_SET_BYTES + 1)
    with pytest.raises(UserError, match="limit of 2048 MiB"):
        read_detection(tmp_path / "labels.json")


@pytest.mark.parametrize(
    "name", ["é.jpg", "images/é.jpg", "..\\..\\upload\\3\\é.jpg", "C:\\x\\é.jpg", "/gone/é.jpg", "É.JPG", "e\u0301"]
)
def test_images_are_found_however_they_are_named(tmp_path, name):
    image = photo(tmp_path / "images/é.jpg")
    assert list(read(tmp_path, coco([name])).paths) == [str(image)]


def test_two_names_never_share_a_guessed_file(tmp_path):
    photo(tmp_path / "1.jpg")
    assert list(read(tmp_path, coco(["a/1.jpg", "b/1.jpg"])).paths) == [f"{tmp_path}/a/1.jpg", f"{tmp_path}/b/1.jpg"]


def test_a_given_image_folder_is_searched_in_depth(tmp_path):
    image = photo(tmp_path / "elsewhere/day1/a.jpg")
    assert list(read_detection(write(tmp_path / "x.json", coco()), tmp_path / "elsewhere").paths) == [str(image)]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/{}.json", "images/{}"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/images"),
        ("unpacked/{}.json", "unpacked/{}"),
    ],
)
def test_usual_layouts(tmp_path, labels, images):
    for split in ("train", "valid"):
        write(tmp_path / labels.format(split), coco())
        photo(tmp_path / images.format(split) / "a.jpg")
    write(tmp_path / "annotations/captions_train2017.json", coco())
    assert read_detection(tmp_path).paths[0] == str(tmp_path / images.format("train") / "a.jpg")
    assert read_detection(tmp_path, split="val").paths[0] == str(tmp_path / images.format("valid") / "a.jpg")
    assert (has_split(tmp_path, "val"), has_split(tmp_path, "test"), detect_task(tmp_path)) == (
        True,
        False,
        "detection",
    )
    with pytest.raises(UserError, match="no 'test' part"):
        read_detection(tmp_path, split="test")


def test_a_choice_of_files_is_never_guessed(tmp_path):
    write(tmp_path / "val.json", coco(["v.jpg"]))
    write(tmp_path / "labels.json", coco(["t.jpg"]))
    assert read_detection(tmp_path).paths[0].endswith("t.jpg")
    write(tmp_path / "old.json", coco())
    with pytest.raises(UserError, match=r"(?s)labels\.json.*old\.json"):
        read_detection(tmp_path)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("roboflow_chess.coco.json", (29, 376, 13)),
        ("cvat_voc100.coco.json", (100, 273, 20)),
        ("converter_voc100.coco.json", (100, 273, 20)),
        ("labelstudio_path.coco.json", (25, 26, 2)),
        ("mediapipe_android.coco.json", (10, 17, 2)),
        ("birds_no_iscrowd.coco.json", (6, 11, 1)),
        ("dragons_quoted_names.coco.json", (10, 10, 1)),
        ("sahi_wrong_area.coco.json", (1, 5, 1)),
        ("wheat_no_annotations.coco.json", (674, 0, 2)),
        ("taco_duplicate_ids.coco.json", (1500, 4784, 60)),
        ("labelme_export.coco.json", (3, 12, 20)),
        ("labelme_float.voc.xml", (1, 2, 1)),
        ("neu_no_extension.voc.xml", (1, 1, 1)),
        ("fruits.yolo.txt", (1, 2, 1)),
    ],
)
def test_files_from_real_tools(name, counts):
    labels = read_detection(real("annotation-samples") / name)
    assert (len(labels), len(labels.boxes), len(labels.classes)) == counts


def test_real_coco_keeps_what_scoring_needs():
    path = real("coco2017-mini") / "annotations/instances_val2017.json"

    def table(document):
        keys = ("image_id", "category_id", "area", "iscrowd")
        return sorted([*(record[key] for key in keys), *record["bbox"]] for record in document["annotations"])

    np.testing.assert_array_equal(table(read_detection(path).upright().to_coco()), table(json.loads(path.read_bytes())))
