import json
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from mmconsistent.cli.main import main
from mmconsistent.data.checks import check_path, check_sets, write_contact_sheet
from mmconsistent.data.formats import read_classification
from tests.data.samples import coco, photo, real, write


def check(capsys, *arguments):
    status = main(["check", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def assert_problems(report, expected):
    found = sorted((Path(item["file"]).name, item["severity"], item["message"]) for item in report["problems"])
    assert [item[:2] for item in found] == [item[:2] for item in sorted(expected)]
    for (_, _, message), (_, _, words) in zip(found, sorted(expected), strict=True):
        assert words in message


@pytest.fixture
def data(tmp_path):
    for offset, (split, count) in enumerate([("train", 8), ("val", 2)]):
        names = [f"{split}{index}.png" for index in range(count)]
        write(tmp_path / f"data/{split}.json", coco(names))
        for index, name in enumerate(names):
            photo(tmp_path / "data" / split / name, seed=100 * offset + index)
    return tmp_path / "data"


def test_clean_data(data, capsys, tmp_path, monkeypatch):
    status, report = check(capsys, data)
    assert (status, report["images"], report["boxes"], report["problems"]) == (0, 10, 10, [])
    assert (report["classes"], report["splits"]["val"]["images"]) == ({"cat": 5, "dog": 5}, 2)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["check", str(data / "train.json"), "--val", str(data / "val.json")]) == 0
    *_, verdict, sheet = capsys.readouterr().out.splitlines()
    assert verdict == "No problems found."
    assert Image.open(sheet.removeprefix("Contact sheet: ")).width > 1000


def test_all_problems_at_once(data, capsys, tmp_path):
    document = json.loads((data / "train.json").read_bytes())
    for index, box in enumerate([[5, 5, 0, 0], [70, 5, 9, 9], [60, 5, 9, 9]]):
        document["annotations"][index]["bbox"] = box
    document["annotations"] += [document["annotations"][3], {**document["annotations"][3], "image_id": 99}]
    write(data / "train.json", document)
    write(data / "val.json", coco(["val0.png", "val1.png"], classes=["cat", "eel"]))
    (data / "train/train4.png").unlink()
    write(data / "train/train5.png", (data / "train/train5.png").read_bytes()[:200])
    photo(data / "train/train6.png", seed=100)
    photo(data / "train/train7.png", (128, 96), seed=7)
    photo(data / "train/extra.png", seed=50)
    photo(tmp_path / "pool/leak.jpg", seed=101)
    write(tmp_path / "pool/broken.jpg", "text")
    status, report = check(capsys, data, "--unlabeled", tmp_path / "pool", "--sheet", tmp_path / "sheet.png")
    assert (status, (tmp_path / "sheet.png").is_file(), report["unlabeled"]) == (1, True, 3)
    expected = [
        ("train.json", "error", "image_id 99"),
        ("train0.png", "warning", "is empty"),
        ("train1.png", "warning", "outside"),
        ("train2.png", "warning", "beyond"),
        ("train3.png", "warning", "twice"),
        ("train4.png", "error", "missing"),
        ("train5.png", "error", "truncated"),
        ("train6.png", "warning", "also in val"),
        ("train7.png", "warning", "128x96"),
        ("val", "error", "'eel'"),
        ("val", "warning", "no boxes of 'dog'"),
        ("leak.jpg", "warning", "also in val"),
        ("broken.jpg", "warning", "corrupt"),
    ]
    assert_problems(report, expected)


def test_labels_without_their_images(tmp_path, capsys):
    file = write(tmp_path / "data/x.json", coco([f"{index}.jpg" for index in range(30)], ["\x1b[2Jcat"]))
    status, report = check(capsys, file, "--sheet", tmp_path / "sheet.png")
    assert (status, report["images"], len(report["problems"]), report["sheet"]) == (1, 30, 30, None)
    assert main(["check", str(file)]) == 1
    text = capsys.readouterr().out
    assert "20 more files" in text
    assert "\x1b" not in text


def test_the_sheet_stays_out_of_the_data(data, capsys):
    before = set(data.rglob("*"))
    for path, sheet in [(data, data / "sheet.png"), (data / "train.json", data / "train/sheet.png")]:
        assert main(["check", str(path), "--sheet", str(sheet)]) == 2
        assert "Put the sheet elsewhere" in capsys.readouterr().err
    assert set(data.rglob("*")) == before


def test_classification(tmp_path):
    for seed, name in enumerate(["cat/a.jpg", "Cat./a.jpg", "dog/a.jpg"]):
        photo(tmp_path / "data" / name, seed=seed)
    samples = read_classification(tmp_path / "data")
    result = check_sets({"train": samples})
    assert_problems(result.to_json(), [("train", "warning", "'Cat.', 'cat' are separate classes")])
    assert "boxes" not in result.to_json()
    assert write_contact_sheet(result, tmp_path / "sheet.jpg")
    assert "at least two" in check_sets({"train": samples.subset([0])}).errors[0].message


def test_real_blood_cells(capsys):
    status, report = check(capsys, real("bccd"))
    assert (status, report["images"], report["classes"]) == (0, 364, {"Platelets": 361, "RBC": 4155, "WBC": 372})
    assert_problems(report, [(f"BloodImage_00{number}.jpg", "warning", "is empty") for number in (338, 343)])


def test_each_split_finds_its_own_images(tmp_path, capsys):
    for seed, split in enumerate(["train", "val"]):
        write(tmp_path / f"labels/{split}.json", coco(classes=["cat"]))
        photo(tmp_path / f"far/away/{split}/a.jpg", seed=seed)
    write(tmp_path / "far/away/val.json", coco(classes=["cat"]))
    assert check(capsys, tmp_path / "labels", "--images", tmp_path / "far/away")[1]["problems"] == []
    options = ("--images", tmp_path / "far/away/train", "--val", tmp_path / "far/away/val.json")
    assert check(capsys, tmp_path / "labels/train.json", *options)[1]["problems"] == []


def test_the_sizes_of_the_boxes(tmp_path):
    Image.new("RGB", (400, 200)).save(tmp_path / "a.png")
    labels = coco(["a.png"])
    labels["images"][0] |= {"width": 400, "height": 200}
    sides = [(5, 20), (40, 40), (100, 100), (0, 9)]  # the last is empty
    box = labels["annotations"][0]
    labels["annotations"] = [box | {"id": n, "bbox": [0, 0, *own]} for n, own in enumerate(sides, 1)]
    result = check_path(write(tmp_path / "labels.json", labels))
    row = {"min": 10, "median": 40, "max": 100, "median_share": 0.1, "small": 1, "medium": 1, "large": 1}
    assert result.to_json()["box_sizes"] == {"cat": row}
    assert "cat 10 40 100 10.0% 1 1 1" in " ".join(result.summary().split())
