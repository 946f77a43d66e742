import pytest

from mmconsistent.data.formats import detect_task, has_split, read_classification, read_detection
from mmconsistent.errors import UserError
from tests.data.samples import names_of, photo, real, write

HEADER = "image,label,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "a.jpg,cat,4.5,6,24,16\n",
        "\ufeffFile Name;Class;X Min;Y Min;X Max;Y Max\r\n;;;;;\r\na.jpg;cat;4,5;6;24;16\r\n\r\n",
        "My labels, 2024\n\nimage\tlabel\tx1\ty1\tx2\ty2\na.jpg\t cat \t4.5\t6\t24\t16",
        "sep=|\nimage|label|x|y|width|height\na.jpg|cat|4.5|6|19.5|10",
        ',image_id,width,height,bbox,label\n0,a,64,48,"[4.5, 6, 19.5, 10]",cat',
        "image,label,x_center,y_center,w,h\na.jpg,cat,14.25,11,19.5,10",
        HEADER + HEADER + "a.jpg,cat,0.0703125,0.125,0.375,0.333333333333\n",
    ],
)
def test_box_tables(tmp_path, content):
    image = photo(tmp_path / "train/a.jpg")
    write(tmp_path / "train.csv", content)
    labels = read_detection(tmp_path).upright()
    assert (list(labels.paths), names_of(labels), labels.boxes.tolist()) == ([str(image)], ["cat"], [[4.5, 6, 24, 16]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg,1,2,3,4,cat", "no header"),
        (HEADER, "no rows"),
        (HEADER + 'a.jpg,cat,1,2,"1,234",4', "line 2: '1,234' is ambiguous"),
        (HEADER + 'a.jpg,cat,"1,5",2,1.234,4', "line 2: '1.234' is ambiguous"),
        (HEADER + "a.jpg,cat,1,5,2,3,4", "line 2 has more cells"),
        (HEADER + "a.jpg,cat,1,2,,4", "line 2: '' is not a number"),
        (HEADER + 'a.jpg,"cat,1,2,3,4\nb.jpg,cat,1,2,3,4', "quote"),
        ("image,animal,xmin,ymin,xmax,ymax\na.jpg,cat,1,2,3,4", "no 'label' column.*animal"),
        ("image,label,xmin,ymin,xmax\na.jpg,cat,1,2,3", "a box needs"),
        ("image,label\na.jpg,cat", "needs boxes"),
        ((HEADER + "é").encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_detection(write(tmp_path / "train.csv", content))


def test_kaggle_layout(tmp_path):
    images = [photo(tmp_path / f"train_images/{name}.jpg") for name in ("001", "002")]
    write(tmp_path / "train.csv", "image_id,label\n001.jpg,10\n002,2.0\n")
    write(tmp_path / "sample_submission.csv", "image_id,label\n9.jpg,2\n")
    write(tmp_path / "test.csv", "image_id\n9.jpg\n")
    write(tmp_path / "label_num_to_disease_map.json", {"10": "rot", "2": "healthy", "3": "rust"})
    samples = read_classification(tmp_path)
    assert (samples.classes, names_of(samples)) == (("healthy", "rust", "rot"), ["rot", "healthy"])
    assert (list(samples.paths), detect_task(tmp_path)) == (list(map(str, images)), "classification")

    splits = write(tmp_path / "splits.csv", "id,diagnosis,Split\n001,10,Train\n002,2,validation\n")
    assert names_of(read_classification(splits)) == ["rot"]
    assert list(read_classification(splits, split="val").paths) == [str(images[1])]
    assert (has_split(splits, "val"), has_split(tmp_path, "val")) == (True, False)
    with pytest.raises(UserError, match=r"(?s)line 2: label '4' is not in the label map.*line 3: a row needs"):
        read_classification(write(tmp_path / "train.csv", "image_id,label\n001.jpg,4\n,2\n"))
    with pytest.raises(UserError, match="line 2: the split 'trian'"):
        read_classification(write(splits, "image,label,split\n001,2,trian\n"))


def test_class_folders(tmp_path):
    for name in ("10/a.jpg", "2/deep/a.jpg", "test tube/a.jpg", ".cache/a.jpg"):
        photo(tmp_path / "unpacked" / name)
    assert names_of(read_classification(tmp_path)) == ["2", "10", "test tube"]
    photo(tmp_path / "unpacked/stray.jpg")
    with pytest.raises(UserError, match=r"stray\.jpg: the image is in no class folder"):
        read_classification(tmp_path)


def test_class_folders_in_splits_share_their_labels(tmp_path):
    for name in ("train/cat/a.jpg", "train/dog/a.jpg", "Valid/dog/b.jpg", "test/unknown.jpg"):
        photo(tmp_path / name)
    assert read_classification(tmp_path).labels.tolist() == [0, 1]
    assert read_classification(tmp_path, split="val").labels.tolist() == [1]
    assert not has_split(tmp_path, "test")
    with pytest.raises(UserError, match="no labels found"):
        read_classification(tmp_path / "test")


def test_real_cassava():
    folder = real("cassava-ccmt")
    assert len(read_classification(folder)) == 2899
    assert [len(read_classification(folder / "splits.csv", split=split)) for split in (None, "test")] == [2073, 412]
