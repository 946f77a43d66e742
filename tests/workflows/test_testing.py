"""`mmconsistent test`, on sets that the model was not trained on."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import mmconsistent
from mmconsistent import test
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_detection
from mmconsistent.data.writers import write_detections
from mmconsistent.engine.checkpoint import Checkpoint, Meta, load_checkpoint
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.training import evaluate, train
from mmconsistent.workflows.scenes import write_scenes
from tests.classification.leaves import small_recipe, write_folders, write_kaggle


@pytest.fixture
def command(capfd):
    def run(*arguments):
        capfd.readouterr()
        code, printed = main(["test", *map(str, arguments)]), capfd.readouterr()
        return (json.loads(printed.out) if code == 0 else None), printed.err

    return run


@pytest.fixture(scope="module")
def found_labels(scenes, detection_run):
    """A COCO document whose boxes lie near some of the model's own, so that it scores well above 0."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number, found in enumerate(mmconsistent.predict(mmconsistent.load(detection_run, threshold=0), scenes / "val")):
        images.append({"id": 900 - 7 * number, "file_name": found.path, "width": 96, "height": 96})
        for box, name in zip(found.boxes[::3] + rng.uniform(0, 2, 4), found.names[::3], strict=True):
            size = (box[2:] - box[:2]).round(2)
            ids = {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": 50 - 3 * int(name)}
            annotations.append(ids | {"bbox": [*box[:2].round(2), *size], "area": size.prod(), "iscrowd": 0})
    categories = [{"id": 50 - 3 * digit, "name": str(digit)} for digit in reversed(range(10))]
    return json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})


def pycocotools_map(results):
    coco = COCO(results["results_labels"])
    evaluation = COCOeval(coco, coco.loadRes(results["results"]), "bbox")
    for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        stage()
    return evaluation.stats[0]


def unchanged(labels, folder):
    pass


def text_ids(labels, folder):
    for key, reference in (("images", "image_id"), ("categories", "category_id")):
        for record in labels[key]:
            record["id"] = f"id{record['id']}"
        for box in labels["annotations"]:
            box[reference] = f"id{box[reference]}"


def drawn_on_a_larger_copy(labels, folder):
    for image in labels["images"]:
        image.update(width=288, height=288)
    for box in labels["annotations"]:
        box.update(bbox=[3 * value for value in box["bbox"]], area=9 * box["area"])


def drawn_before_the_exif_turn(labels, folder):
    """On a copy that is not square, so that the stated size tells the frame."""
    exif = Image.Exif()
    exif[0x0112] = 6
    for image in labels["images"]:
        picture = Image.open(image["file_name"]).resize((96, 90)).rotate(90, expand=True)
        image.update(file_name=str(folder / f"{image['id']}.png"), width=90, height=96)
        picture.save(image["file_name"], exif=exif)
    for box in labels["annotations"]:
        x, y, width, height = box["bbox"]
        box["bbox"] = [y, 96 - x - width, height, width]


@pytest.mark.parametrize("change", [unchanged, text_ids, drawn_on_a_larger_copy, drawn_before_the_exif_turn])
def test_pycocotools_gives_the_results_the_same_map(change, found_labels, detection_run, tmp_path, command):
    labels, file = json.loads(found_labels), tmp_path / "labels.json"
    change(labels, tmp_path)
    file.write_text(json.dumps(labels))
    results, _ = command(detection_run, "--data", file, "--out", tmp_path / "out/results.json")
    assert (results["split"], results["images"], results["boxes"]) == ("all", 5, len(labels["annotations"]))
    assert results["results_labels"] == str(file)
    assert results["interval"][0] < results["mAP"] < results["interval"][1]
    if change is text_ids:  # pycocotools cannot score these
        written = json.loads((tmp_path / "out/results.json").read_text())
        assert {box["image_id"] for box in written} == {image["id"] for image in labels["images"]}
        assert {box["category_id"] for box in written} >= {box["category_id"] for box in labels["annotations"]}
    else:
        assert 0.02 < results["mAP"] == pytest.approx(pycocotools_map(results), abs=1e-6)


def test_boxes_in_fractions_get_labels_in_pixels_beside_the_results(found_labels, detection_run, tmp_path):
    labels = json.loads(found_labels)
    for box in labels["annotations"]:
        x1, y1, x2, y2 = np.cumsum(np.reshape(box["bbox"], (2, 2)), axis=0).ravel().clip(0, 96) / 96
        box["bbox"] = [x1, y1, x2 - x1, y2 - y1]
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    results = test(detection_run, tmp_path / "labels.json", out=tmp_path / "results.json")
    assert 0.02 < results["mAP"] == pytest.approx(pycocotools_map(results), abs=1e-6)
    assert COCO(results["results_labels"]).getImgIds() == [image["id"] for image in labels["images"]]


def test_other_formats_get_coco_labels_beside_the_results(found_labels, scenes, detection_run, tmp_path):
    (tmp_path / "labels.json").write_text(found_labels)
    write_detections(read_detection(tmp_path / "labels.json"), None, tmp_path / "yolo", "yolo", input_root=scenes)
    results = test(detection_run, tmp_path / "yolo", out=tmp_path / "results.json")
    assert results["mAP"] == pytest.approx(pycocotools_map(results), abs=1e-6)
    assert results["mAP"] == pytest.approx(test(detection_run, tmp_path / "labels.json")["mAP"], abs=0.02)


def test_a_class_that_the_model_lacks_counts_as_missed(found_labels, detection_run, tmp_path, command):
    labels, file = json.loads(found_labels), tmp_path / "labels.json"
    file.write_text(found_labels)
    before = test(detection_run, file)
    name = max(before["per_class"], key=lambda name: before["per_class"][name]["AP"])
    next(category for category in labels["categories"] if category["name"] == name)["name"] = "bird"
    file.write_text(json.dumps(labels))
    results, warnings = command(detection_run, "--data", file, "--out", tmp_path / "results.json")
    assert (results["classes_model_lacks"], results["classes_set_lacks"]) == (["bird"], [name])
    assert results["mAP"] == pytest.approx(pycocotools_map(results), abs=1e-6)
    assert results["mAP_shared_classes"] == pytest.approx(
        np.mean([row["AP"] for other, row in before["per_class"].items() if other != name])
    )
    assert "the model lacks 'bird'" in warnings
    assert command(detection_run, "--data", file, "--rename", f"{name}=bird")[0]["mAP"] == pytest.approx(before["mAP"])


def test_both_forms_repeat_the_runs_scores(scenes, detection_run, tmp_path, command):
    metrics = read_metrics(detection_run)
    on_data = command(detection_run, "--data", scenes)[0]
    on_config = command(detection_run / "config.py", detection_run, "--out", tmp_path / "results.json")[0]
    for key in ("mAP", "interval", "images", "boxes", "per_class", "class_thresholds", "scored_detector"):
        assert on_data[key] == on_config[key] == metrics[key]
    assert (on_data["split"], on_data["images"], on_data["boxes"]) == ("val", 5, 20)
    assert on_config["mAP"] == pytest.approx(pycocotools_map(on_config))
    assert on_config["results_labels"] == str(scenes / "annotations/instances_val.json")


def test_images_that_the_model_was_trained_on_are_told_apart(found_labels, scenes, detection_run, tmp_path, command):
    labels, file = json.loads(found_labels), tmp_path / "labels.json"
    file.write_text(found_labels)
    unseen = test(detection_run, file)
    labels["images"].append({"id": 1, "file_name": str(scenes / "train/train_0001.png")})
    file.write_text(json.dumps(labels))
    results, warnings = command(detection_run, "--data", file)
    assert (results["images"], results["images_trained_on"]) == (6, 1)
    assert results["mAP"] < results["mAP_unseen_images"] == pytest.approx(unseen["mAP"])
    assert "trained on 1 of these images" in warnings


@pytest.fixture
def new_set(tmp_path):
    """Ten scenes without a validation part, one of whose classes has another name."""
    write_scenes(tmp_path / "new", train=10, val=0, seed=1)
    (tmp_path / "new/annotations/instances_val.json").unlink()
    file = tmp_path / "new/annotations/instances_train.json"
    file.write_text(file.read_text().replace('"name": "3"', '"name": "three"'))
    return tmp_path / "new"


@pytest.mark.parametrize("is_shipped", [False, True])
def test_another_data_root_is_scored_whole(is_shipped, new_set, detection_run, command):
    config = "demo" if is_shipped else detection_run / "config.py"
    results, _ = command(config, detection_run, "--data-root", new_set)
    assert (results["images"], results["boxes"], results["classes_model_lacks"]) == (10, 40, ["three"])
    assert "all the labelled images" in results["split"]
    assert "There is no" in command(config, detection_run, "--data-root", new_set / "nothing")[1]


def test_a_config_scores_another_librarys_model_in_its_own_framing(new_set, detection_run, monkeypatch):
    own = load_checkpoint(detection_run)
    settings = {"model": own.meta.config["model"], "data": {"image_size": 128, "short_side": 64}}
    foreign = Checkpoint(Meta("detection", own.meta.classes, settings), own.weights)
    monkeypatch.setattr("mmconsistent.workflows.testing.open_model", lambda name: foreign)
    monkeypatch.chdir(new_set.parent)
    (new_set.parent / "theirs.pth").touch()
    recipe = load_recipe("demo", cfg_options={"evaluator.score_student": True})
    results = evaluate(recipe, "theirs.pth", data_root=new_set, out=new_set.parent / "config.json")
    test("theirs.pth", new_set, out=new_set.parent / "data.json")
    assert results["images"] == 10 and "student_mAP" not in results
    assert (new_set.parent / "config.json").read_text() == (new_set.parent / "data.json").read_text()


def test_the_image_size_changes_both_forms_alike(found_labels, scenes, detection_run, tmp_path):
    (tmp_path / "labels.json").write_text(found_labels)
    options = {"data_root": scenes, "cfg_options": {"data.val": {"labels": str(tmp_path / "labels.json")}}}
    larger = test(detection_run, tmp_path / "labels.json", image_size=128)
    assert larger["mAP"] == evaluate("demo", detection_run, image_size=128, **options)["mAP"]
    assert larger["mAP"] != test(detection_run, tmp_path / "labels.json")["mAP"]


def test_mistakes_are_refused_before_any_work(scenes, detection_run, tmp_path, command):
    (tmp_path / "taken.json").write_text("mine")
    for arguments, message in [
        ([], "Say which images"),
        (["--data", scenes, "--data-root", scenes], "--data-root goes with a config"),
        ([detection_run, "--data", scenes], "--data goes without a config"),
        (["--data", tmp_path / "nothing"], "no such file"),
        (["--data", scenes, "--split", "test"], "no 'test' part"),
        (["--data", scenes, "--image-size", 0], "at least 32"),
        (["--data", scenes, "--out", tmp_path / "taken.json"], "never overwritten"),
        (["--data", scenes, "--out", tmp_path / "a.csv"], "a new .json file"),
    ]:
        assert message in command(detection_run, *arguments)[1]
    assert (tmp_path / "taken.json").read_text() == "mine"


def test_a_classifier_is_scored_by_class_name(tmp_path, command, monkeypatch):
    monkeypatch.setattr("mmconsistent.classification.ClassificationEvaluator.figures", lambda *_: {})
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *_: "left out")
    options = {"stages.classifier.epochs": 2, "stages.classifier.optim_wrapper.optimizer.lr": 0.02}
    run = tmp_path / "run"
    metrics = train(small_recipe("cassava_ce_tiny", write_kaggle(tmp_path / "data"), run, 70, **options))
    assert metrics["interval"] == pytest.approx([0.646, 1], abs=1e-3)  # Wilson's, for 7 of 7

    folder = write_folders(tmp_path / "new", 4, ["Blight", "rust", "HEALTHY"])
    results, _ = command(run, "--data", folder)
    assert (results["images"], results["accuracy_shared_classes"]) == (12, 1)
    assert results["accuracy"] == pytest.approx(8 / 12)
    assert results["classes"] == ["Blight", "HEALTHY", "rust", "mosaic"]
    assert results["confusion_matrix"][2] == [0, 0, 0, 4]
    assert command(run, "--data", folder, "--rename", "mosaic=rust")[0]["accuracy"] == 1
    assert command(run, "--data", folder, "--image-size", 40)[0]["image_size"] == 40
    assert "mmconsistent predict" in command(run, "--data", folder, "--out", tmp_path / "a.json")[1]
    for name in ("Blight", "HEALTHY"):
        shutil.move(folder / name, folder / f"other {name}")
    assert "knows none of the classes" in command(run, "--data", folder)[1]
