import numpy as np
import pytest

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import read_image
from mmconsistent.errors import UserError
from tests.data.samples import bright_box, marked_photo, names_of

BOX = (8, 8, 24, 16)


def one_box(path, size, box, **more):
    return DetectionSet.build(classes=["x"], paths=[path], sizes=[size], owners=[0], boxes=[box], labels=[0], **more)


@pytest.fixture
def three():
    return DetectionSet.build(
        classes=["cat", "dog", "eel"],
        paths=["/a.jpg", "/b.jpg", "/c.jpg"],
        sizes=[(50, 50)] * 3,
        owners=[2, 0, 2, 2],
        boxes=[(1, 1, 1, 9), (0, 0, 5, 5), (2, 2, 8, 9), (60, 0, 70, 9)],
        labels=[0, 1, 0, 1],
    )


def test_subset_carries_the_boxes(three):
    part = three.subset([2, 1, 0])
    assert (part.offsets.tolist(), part.image_ids.tolist()) == ([0, 3, 3, 4], [3, 2, 1])
    assert part.boxes[part.span(2)].tolist() == [[0, 0, 5, 5]]
    assert three.subset([]).to_coco()["annotations"] == []


def test_empty_and_outside_boxes_go_but_images_stay(three):
    kept = three.without_empty_boxes()
    assert (kept.offsets.tolist(), kept.areas.tolist()) == ([0, 1, 1, 2], [25, 42])


def test_classes_line_up_by_name(three):
    other = three.with_classes(["ant", "dog", "cat"])
    assert (names_of(other), other.category_ids) == (names_of(three), (4, 2, 1))
    with pytest.raises(UserError, match=r"'dog'.*Did you mean 'dogs'"):
        three.with_classes(["cat", "dogs"])


def test_to_coco_has_unique_ids(three):
    document = three.subset([0, 0]).to_coco()
    assert [(box["id"], box["image_id"], box["bbox"]) for box in document["annotations"]] == [
        (1, 1, [0, 0, 5, 5]),
        (2, 2, [0, 0, 5, 5]),
    ]


@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_boxes_drawn_on_the_stored_frame_stay_on_their_object(tmp_path, orientation, scale):
    path = marked_photo(tmp_path / "a.png", BOX, orientation=orientation)
    upright = one_box(path, (80 * scale, 40 * scale), np.multiply(BOX, scale)).upright()
    assert upright.boxes.tolist() == [bright_box(read_image(path))]
    assert (tuple(upright.sizes[0]), upright.areas[0]) == (read_image(path).shape[1::-1], 128)


@pytest.mark.parametrize("size", [(40, 80), (0, 0)])
def test_boxes_drawn_upright_stay(tmp_path, size):
    upright = one_box(marked_photo(tmp_path / "a.jpg", BOX, orientation=6), size, (24, 8, 32, 24)).upright()
    assert (upright.boxes.tolist(), upright.sizes.tolist()) == ([[24, 8, 32, 24]], [[40, 80]])


def test_without_a_size_the_frame_that_holds_the_boxes_is_taken(tmp_path):
    path = marked_photo(tmp_path / "a.png", (50, 8, 70, 16), orientation=6)
    assert one_box(path, (0, 0), (50, 8, 70, 16)).upright().boxes.tolist() == [bright_box(read_image(path))]


def test_swapped_sizes_are_mended_only_when_the_boxes_tell(tmp_path):
    path = marked_photo(tmp_path / "a.png", BOX)
    assert one_box(path, (40, 80), (50, 8, 70, 16)).upright().boxes.tolist() == [[50, 8, 70, 16]]
    with pytest.raises(UserError, match="no EXIF rotation"):
        one_box(path, (40, 80), BOX).upright()


def test_upright_lists_every_missing_file(three):
    with pytest.raises(UserError, match=r"(?s)3 problems.*a\.jpg.*b\.jpg.*c\.jpg"):
        three.upright()


def test_boxes_become_classification_samples(tmp_path):
    box = (160, 80, 480, 240)
    path = marked_photo(tmp_path / "a.jpg", box, size=(800, 400))
    samples = ClassificationSet.from_boxes(one_box(path, (800, 400), box)).subset([0]).with_classes(["y", "x"])
    assert (samples.read(0).shape, samples.read(0, 80).shape, samples.labels[0]) == ((160, 320, 3), (40, 80, 3), 1)
    assert samples.read(0, 80).min() > 200
    assert len(ClassificationSet.from_boxes(one_box(path, (800, 400), box, crowd=[True]))) == 0
