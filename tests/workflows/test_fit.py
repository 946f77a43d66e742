import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import mmconsistent
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_classification, read_detection
from mmconsistent.data.writers import write_detections
from mmconsistent.detection.inference.alone import detector_alone
from mmconsistent.detection.inference.exports import export_onnx
from mmconsistent.detection.scoring.evaluator import DetectionEvaluator
from mmconsistent.engine.checkpoint import load_checkpoint, save_checkpoint
from mmconsistent.engine.config import config_text, plain, read_config
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.stages import total_steps
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from mmconsistent.reports.summary import summary
from mmconsistent.scoring.significance import Difference
from mmconsistent.workflows import comparison, demo, fitting
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import PLANS, plan
from mmconsistent.workflows.verdict import verdict
from tests.helpers import assert_same_weights, labeled_noise, offline_recipe, quick_recipe, quick_runner

OFFLINE = {"max_iters": 3, "image_size": 64, "size": "tiny"}
NAMES = ["<script>alert(1)</script>", "=cmd()", "{{ fileDirname }}", "$x^$", "_é猫", *"56789"]


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "load_recipe", offline_recipe)
        yield


@pytest.fixture(scope="module")
def fitted(scenes, tmp_path_factory):
    """A YOLO set with awkward class names and no validation split, fitted with unlabelled images."""
    root = tmp_path_factory.mktemp("fit")
    labels = replace(read_detection(scenes), classes=tuple(NAMES))
    write_detections(labels, None, root / "labels", "yolo", input_root=scenes / "train")
    shutil.copytree(scenes, root / "photos")  # holds copies of the labelled images too
    metrics = mmconsistent.fit(
        "detection", root / "labels", unlabeled=root / "photos", work_dir=root / "run", **OFFLINE
    )
    return root, metrics


def test_fit_holds_out_labels_and_compares_on_the_same_split(fitted):
    root, metrics = fitted
    baseline = read_metrics(root / "run/labeled_only")
    assert "held out from the labels" in metrics["data"]
    assert "unlabelled that are validation images or their copies" in metrics["data"]
    assert [metrics[key] for key in ("split_hash", "steps", "seed")] == [
        baseline[key] for key in ("split_hash", "steps", "seed")
    ]
    stages = [read_config(root / run / "config.py").stages.values() for run in ("run", "run/labeled_only")]
    assert [[stage.batches.unlabeled for stage in run] for run in stages] == [[0, 8, 6], [0, 0, 0]]
    low, high = metrics["comparison"]["interval"]
    assert low <= metrics["comparison"]["difference"] <= high
    assert load_checkpoint(root / "run").meta.classes == tuple(NAMES)


def test_the_report_is_one_page_in_which_names_stay_text(fitted):
    root, metrics = fitted
    page = (root / "run/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:') > 5
    assert page.index(metrics["verdict"][:30]) < page.index("<table")


def test_fit_refuses_a_used_folder_and_resumes_only_the_same_run(fitted):
    root, _ = fitted
    with pytest.raises(UserError, match="already holds a run"):
        mmconsistent.fit("detection", root / "labels", work_dir=root / "run", **OFFLINE)
    again = {"unlabeled": root / "photos", "work_dir": root / "run", "resume": True, **OFFLINE}
    with pytest.raises(UserError, match="seed changed"):
        mmconsistent.fit("detection", root / "labels", seed=7, **again)


def test_a_run_resumes_with_its_own_recipe_when_the_shipped_one_has_changed(fitted, monkeypatch):
    root, metrics = fitted
    settings = (root / "run/config.py").read_text()
    monkeypatch.setitem(PLANS, ("detection", "tiny"), PLANS["detection", "tiny"]._replace(recipe="demo"))
    again = {"unlabeled": root / "photos", "work_dir": root / "run", "resume": True, **OFFLINE}
    assert mmconsistent.fit("detection", root / "labels", **again)["comparison"] == metrics["comparison"]
    assert (root / "run/config.py").read_text() == settings


def test_fit_takes_over_an_earlier_models_network_and_finds_validation_images(detection_run, scenes, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(scenes / split, tmp_path / "pictures", dirs_exist_ok=True)
        shutil.copy(scenes / f"annotations/instances_{split}.json", tmp_path / f"{split[0]}.json")
    paths = {"val": tmp_path / "v.json", "images": tmp_path / "pictures", "work_dir": tmp_path / "run"}
    metrics = mmconsistent.fit(
        "detection", tmp_path / "t.json", **paths, init=detection_run, size="tiny", max_iters=3, image_size=64
    )
    assert "5 validation images" in metrics["data"]
    assert read_config(tmp_path / "run/config.py").model.detector.bbox_head.anchor_scale == 3


def test_best_is_the_better_model_also_after_a_resume(scenes, tmp_path, monkeypatch):
    for value, resume in ((-0.1, False), (0.1, True)):
        monkeypatch.setattr(comparison, "map_difference", lambda *_, value=value: Difference(value, None))
        comparison.train_and_compare(quick_recipe(scenes, tmp_path, resume=resume), StepRunner)
        assert_same_weights(
            tmp_path / "best.pth", tmp_path / ("labeled_only/step_4.pth" if value < 0 else "step_4.pth")
        )
        before = (tmp_path / "best.pth").read_bytes()
        with pytest.raises(UserError, match="Cannot resume"):
            comparison.train_and_compare(quick_recipe(scenes, tmp_path, resume=True, seed=1), StepRunner)
        assert (tmp_path / "best.pth").read_bytes() == before


@pytest.mark.parametrize(
    ("value", "interval", "words"),
    [(0.03, (0.01, 0.05), "helped"), (-0.03, (-0.05, -0.01), "hurt"), (0.03, (-0.01, 0.07), "no clear difference")],
)
def test_the_verdict_follows_the_interval(value, interval, words):
    assert words in verdict(0.3 + value, 0.3, Difference(value, interval))


def test_a_model_from_before_the_unlabelled_loss_stands_only_for_the_baseline(scenes, tmp_path, monkeypatch):
    def falling(runner):
        return Evaluation({"mAP": (1 - runner.iter / 10) / (1 if runner.cfg.batches.unlabeled else 2)})

    monkeypatch.setattr(StepRunner, "evaluate", falling)
    monkeypatch.setattr(DetectionEvaluator, "figures", lambda *_: {})
    monkeypatch.setattr(comparison, "map_difference", lambda *_: Difference(-0.1, None))
    comparison.train_and_compare(quick_recipe(scenes, tmp_path, {"train_cfg.val_interval": 1}), StepRunner)
    metrics = read_metrics(tmp_path)
    assert metrics["comparison"]["steps"] == {"with_unlabeled": 3, "labeled_only": 1}  # the loss begins after step 2
    assert metrics["delivered"] == {"step": 1, "mAP": 0.9}  # which both runs share
    assert load_checkpoint(tmp_path).meta.step == 1
    first = "best.pth is the model from step 1 of 4, trained on the labels alone: mAP 90.0."
    assert summary(metrics)[0] == first
    assert (tmp_path / "report.html").read_text().split('class="verdict">')[1].startswith(first)


def test_faulty_data_is_listed_and_nothing_is_trained(scenes, tmp_path, capsys):
    root = shutil.copytree(scenes, tmp_path / "scenes")
    for number in (1, 2):
        (root / f"train/train_000{number}.png").unlink()
    assert main(["fit", "detection", "--labeled", str(root), "--work-dir", str(tmp_path / "run")]) == 2
    assert capsys.readouterr().out.count("missing") == 2
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["contact-sheet.jpg"]


def test_without_unlabelled_images_no_stage_asks_for_them(scenes):
    recipe = plan("tiny", FitData("detection", [scenes]), {})
    assert (total_steps(recipe), recipe.model.unlabeled.weight, recipe.batches.unlabeled) == (2200, 0, 0)
    assert recipe.stages.main.batches.unlabeled == 0


@pytest.mark.parametrize(
    ("photo", "side", "options", "expected"),
    [
        ((640, 480), 200, {}, (256, 1)),
        ((640, 480), 56, {}, (320, 1)),
        ((640, 480), 30, {}, (384, 1)),
        ((400, 300), 8, {}, (384, 1)),  # it has no more pixels to show
        ((4000, 3000), 22, {}, (384, 10.42)),
        ((4000, 3000), 112, {}, (384, 2.6)),
        ((4000, 3000), 112, {"image_size": 1024}, (1024, 1)),
    ],
)
def test_the_smallest_class_sets_the_image_size_and_the_tiles(photo, side, options, expected, tmp_path):
    for name in ("train", "val"):
        Image.new("L", photo, 40 * len(name)).save(tmp_path / f"{name}.png")
        rows = [f"{name}.png,{label},0,0,{size},{size}" for label, size in (("a", 250), ("a", 250), ("b", side))]
        (tmp_path / f"{name}.csv").write_text("\n".join(["image,label,xmin,ymin,xmax,ymax", *rows]))
    recipe = plan("tiny", FitData("detection", [tmp_path / "train.csv"], val=[tmp_path / "val.csv"]), options)
    assert (recipe.data.image_size, recipe.data.tiling) == expected
    assert recipe.batches.views.long_side == expected[0]


@pytest.mark.parametrize(("labeled", "expected"), [(10, 600), (150, 1875), (400, 4000)])
def test_a_users_detector_goes_through_the_labels_fifty_times_within_the_plans_limit(labeled, expected, tmp_path):
    data = labeled_noise(tmp_path, labeled)
    assert plan("tiny", data, {"detector": "retinanet_r18_fpn_1x_coco"}).stages.main.steps == expected


def test_fast_is_the_small_detector_alone_with_its_own_score(fitted):
    root, metrics = fitted
    fast = load_checkpoint(root / "run/fast.pth")
    assert not any(key.startswith("others.") for key in fast.weights)
    assert fast.meta.details["scored_detector"] == "main"
    assert metrics["models"]["best.pth"]["mAP"] == metrics["delivered"]["mAP"]
    assert metrics["models"]["fast.pth"]["mAP"] == fast.meta.scores["mAP"]
    assert "fast.pth scores" in (root / "run/report.html").read_text()
    assert "any batch and image size" in mmconsistent.export(root / "run/fast.pth", "onnx", root / "fast.onnx")


def test_the_small_detector_has_a_comparison_of_its_own(fitted):
    root, metrics = fitted
    last_steps = {"with_unlabeled": metrics["mAP"], "labeled_only": read_metrics(root / "run/labeled_only")["mAP"]}
    assert metrics["fast_comparison"] == last_steps
    lines = summary(metrics | {"fast_comparison": {"with_unlabeled": 0.3, "labeled_only": 0.2}})
    assert "The small detector ends at 30.0 mAP with the unlabelled images, and at 20.0 on the labels alone." in lines


def test_the_vit_detector_exports_for_any_size(fitted, scenes, tmp_path):
    checkpoint = detector_alone(load_checkpoint(max((fitted[0] / "run").glob("step_*.pth"))), "vit")
    save_checkpoint(tmp_path / "vit.pth", checkpoint)
    assert "any batch and image size" in export_onnx(checkpoint, tmp_path / "vit.onnx")
    wide = Image.open(scenes / "val/val_0001.png").resize((90, 40))
    expected, found = (mmconsistent.load(tmp_path / name)(wide, threshold=0) for name in ("vit.pth", "vit.onnx"))
    assert len(expected.scores) > 5
    assert found.scores == pytest.approx(expected.scores, abs=1e-5)


def test_a_users_detector_joins_the_teachers_and_is_delivered(scenes, detection_run, tmp_path):
    own = plain(read_config(detection_run / "config.py").model.detector)
    settings = {"model": own, "optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 1e-3}}}
    (tmp_path / "own.py").write_text(config_text(settings))
    options = {"work_dir": tmp_path / "run", "detector": tmp_path / "own.py", "unlabeled": scenes / "train", **OFFLINE}
    labels = read_detection(scenes).subset(range(12))
    write_detections(labels, None, tmp_path / "some.json", "coco", input_root=scenes)
    mmconsistent.fit("detection", tmp_path / "some.json", val=scenes / "annotations/instances_val.json", **options)
    assert load_checkpoint(tmp_path / "run/step_3.pth").meta.facts["students"] == ["vit", "tuned", "main"]
    assert load_checkpoint(tmp_path / "run/labeled_only").meta.facts["students"] == ["main"]
    assert "fast_comparison" not in read_metrics(tmp_path / "run")  # the verdict is about the same network
    assert load_checkpoint(tmp_path / "run").meta.details["scored_detector"] == "main"
    stages = read_config(tmp_path / "run/config.py").stages
    assert stages.vit.optim_wrapper.optimizer.lr == 3e-3
    assert "optim_wrapper" not in stages.tuned


def test_a_tiled_run_trains_scores_and_predicts_alike(scenes, tmp_path):
    runner = quick_runner(scenes, tmp_path, {"data.tiling": 2, "evaluator.probe_images": 2}, image_size=48)
    runner.train()
    model, path = mmconsistent.load(tmp_path, threshold=0), runner.data.val.paths[0]
    assert len(model.predictor.read(path)) == 10
    scored = runner.evaluator.detections
    assert mmconsistent.predict(model, path)[0].boxes == pytest.approx(scored[scored[:, 0] == 0, 1:5], abs=1e-3)
    assert "tiles" in mmconsistent.export(tmp_path, "detector", tmp_path / "plain.pth")


def test_the_demo_prints_both_scores(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "TRAIN_SCENES", 200)
    monkeypatch.setattr(demo, "VAL_SCENES", 6)
    assert main(["demo", "--work-dir", str(tmp_path), "--max-iters", "3"]) == 0
    printed = capsys.readouterr().out
    assert "Labelled only:" in printed
    assert "Semi-supervised:" in printed
    assert "Pseudo boxes on unlabelled images" in (tmp_path / "report.html").read_text()


def test_report_compares_runs_and_flags_unfair_ones(fitted, detection_run, tmp_path):
    assert main(["report", str(fitted[0] / "run"), str(detection_run), "--out", str(tmp_path / "both.html")]) == 0
    assert "different steps, splits" in (tmp_path / "both.html").read_text()
    assert main(["report", str(tmp_path)]) == 2


def test_class_folders_go_from_fit_to_predict_to_onnx(tmp_path):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["=red", "green"]):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(10):
            pixels = rng.integers(0, 120, (40, 50, 3), dtype=np.uint8)
            pixels[..., channel] += 120
            Image.fromarray(pixels).save(tmp_path / f"data/{name}/{name[-1]}{number}.png")
    run, options = tmp_path / "run", ["--size", "tiny", "--max-iters", "6", "--image-size", "32"]
    command = ["fit", "classification", "--data", str(tmp_path / "data"), "--work-dir", str(run), *options]
    assert main(command) == 0
    assert {"accuracy", "macro_f1"} <= read_metrics(run).keys()
    assert read_history(run)[-1]["step"] == 6

    predictions = mmconsistent.predict(run, tmp_path / "data", tmp_path / "found.csv", draw=True)
    labels = read_classification(tmp_path / "found.csv")
    assert list(labels.paths) == [prediction.path for prediction in predictions]
    assert [labels.classes[label] for label in labels.labels] == [prediction.names[0] for prediction in predictions]
    kaggle = ["--out", str(tmp_path / "submission.csv"), "--format", "kaggle", "--ensemble", str(run), "--flips"]
    assert main(["predict", str(run), str(tmp_path / "data"), *kaggle]) == 0
    assert next(csv.reader((tmp_path / "submission.csv").open())) == ["image_id", "label"]

    assert "any batch and image size" in mmconsistent.export(run, "onnx", tmp_path / "model.onnx")
    session, image = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        rng.integers(256, size=(32, 32, 3), dtype=np.uint8),
    )
    (probabilities,) = session.run(["probabilities"], {"images": image.transpose(2, 0, 1)[None].astype("f4")})[0]
    expected = mmconsistent.load(run)(image)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [probabilities[classes.index(name)] for name in expected.names] == pytest.approx(expected.scores, abs=1e-4)
    own, exported = (mmconsistent.load(file, flips=True)(labels.paths[0]) for file in (run, tmp_path / "model.onnx"))
    assert exported.to_table() == [pytest.approx(row, abs=1e-4) for row in own.to_table()]
    own, exported = (mmconsistent.test(file, tmp_path / "data") for file in (run, tmp_path / "model.onnx"))
    assert exported["confusion_matrix"] == own["confusion_matrix"]
