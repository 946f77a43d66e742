import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import read_detection
from mmconsistent.data.writers import FORMATS, write_csv, write_detections
from mmconsistent.errors import UserError
from tests.data.full_disk import files_limited_to
from tests.data.samples import names_of, photo, write

CLASSES = ["=1+1", "<b>&amp;", 'a, "b"; c', "'quoted", "no", "007", "猫", "-x", "two\nlines"]
FILES = [
    *("a.jpg", "a.png", "A.jpg", "a_2.jpg", "a.jpg.jpg", "train/a.jpg", "val/a.jpg", "x/images/a.jpg", "classes.jpg"),
    *("=cmd.jpg", " é & <b>, .jpg", "back\\slash.jpg", "new\nline.jpg", ".hidden.jpg", "../outside.jpg"),
]


def random_set(root, seed, boxes=20):
    random = np.random.RandomState(seed)
    files = random.permutation(FILES)[: random.randint(8, len(FILES) + 1) if seed else None]
    sizes = random.randint(20, 90, (len(files), 2))
    owners = random.randint(1, len(files), boxes)  # the first image has no box
    corners = np.sort(random.rand(boxes, 2, 2), axis=1) * sizes[owners][:, None]
    return DetectionSet.build(
        classes=CLASSES,
        paths=[photo(root / file, tuple(size)) for file, size in zip(files, sizes, strict=True)],
        sizes=sizes,
        owners=owners,
        boxes=corners,
        labels=random.randint(0, len(CLASSES), boxes),
    )


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), boxes=st.integers(0, 30))
@example(seed=4, boxes=0)
def test_round_trip(tmp_path_factory, format, seed, boxes):
    tmp_path = tmp_path_factory.mktemp(format)
    written = random_set(tmp_path / "in/photos", seed, boxes)
    before = set(tmp_path.rglob("*"))
    out = tmp_path / "out"
    write_detections(written, np.linspace(0, 1, boxes), out, format, input_root=tmp_path / "in/photos")
    assert all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)

    back = read_detection(out).upright()
    position = {Path(path).resolve(): index for index, path in enumerate(back.paths)}
    assert len(back) == len(written)
    back = back.subset([position[Path(path).resolve()] for path in written.paths])
    assert (names_of(back), back.offsets.tolist()) == (names_of(written), written.offsets.tolist())
    np.testing.assert_allclose(back.boxes, written.boxes, atol=0.01)


@pytest.mark.parametrize(("format", "name"), [("coco", "p.json"), ("csv", "p.csv"), ("voc", "p"), ("yolo", "p")])
def test_nothing_is_overwritten(tmp_path, format, name):
    detections = random_set(tmp_path / "in", 1)
    assert write_detections(detections, None, tmp_path / name, format, input_root=tmp_path) == tmp_path / name
    assert len(read_detection(tmp_path / name).upright()) == len(detections)
    with pytest.raises(UserError, match="exists already"):
        write_detections(detections, None, tmp_path / name, format, input_root=tmp_path)
    with pytest.raises(UserError, match="is written to"):
        write_detections(detections, None, tmp_path / "p.txt", format, input_root=tmp_path)


def test_csv_text_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "a.csv", ["=h"], [["=1", "+1", "-1", "@x", "\t=1", -1.5, "plain"]])
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["'=h"], ["'=1", "'+1", "'-1", "'@x", "'\t=1", "-1.5", "plain"]]
    with pytest.raises(UserError, match="exists already"):
        write_csv(write(tmp_path / "mine.csv", "labels"), ["a"], [])
    assert (tmp_path / "mine.csv").read_text() == "labels"


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_leaves_nothing_that_blocks_the_retry(tmp_path, format, exists):
    detections, out = random_set(tmp_path / "in", 1, boxes=200), tmp_path / "out"
    if exists:
        out.mkdir()
    with files_limited_to(300), pytest.raises(OSError, match="out"):
        write_detections(detections, np.ones(200), out, format, input_root=tmp_path / "in")
    assert not [*out.rglob("*"), *tmp_path.glob(".out*")]
    write(out / ".partial/labels/a.txt" if exists else tmp_path / ".out.partial/labels/a.txt", "left by a kill")
    write_detections(detections, np.ones(200), out, format, input_root=tmp_path / "in")
    assert len(read_detection(out).boxes) == 200


@pytest.mark.parametrize("format", FORMATS)
def test_the_longest_file_names_fit(tmp_path, format):
    paths = [photo(tmp_path / f"in/{'é' * 125}.{suffix}", (20, 20)) for suffix in ("jpg", "png")]
    detections = DetectionSet.build(
        classes=["a"], paths=paths, sizes=[(20, 20)] * 2, owners=[1], boxes=[[1, 1, 9, 9]], labels=[0]
    )
    write_detections(detections, None, tmp_path / "out", format, input_root=tmp_path / "in")
    assert len(read_detection(tmp_path / "out").upright()) == 2
