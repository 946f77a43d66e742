"""SupCon on a detector's maps: its windows, its pseudo boxes, and the way of its backbone into a detector."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mmconsistent.classification.augment import augmented_images
from mmconsistent.contrastive import BoxEvaluator, SceneData, WindowBatches
from mmconsistent.contrastive.windows import WindowCutter, label_boxes
from mmconsistent.detection import DetectionData
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_history, read_metrics
from mmconsistent.workflows.exporting import export
from mmconsistent.workflows.sweeping import Sweep
from tests.classification.leaves import assert_same_weights, small_recipe

pytestmark = pytest.mark.usefixtures("no_pictures")
FOLD = {"percent": 25, "fold": 3}
CATEGORIES = [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Dark blotches, with a red and a green box of 24 × 16 pixels on each."""
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, count in (("train", 16), ("val", 3)):
        (root / split).mkdir()
        document = {"categories": CATEGORIES, "images": [], "annotations": []}
        for index in range(count):
            pixels = rng.integers(0, 100, (6, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
            for label in (0, 1):
                x, y = 64 * label + int(rng.integers(40)), int(rng.integers(80))
                pixels[y : y + 16, x : x + 24, label] = 255
                document["annotations"].append({"image_id": index, "category_id": label + 1, "bbox": [x, y, 24, 16]})
            Image.fromarray(pixels).save(root / split / f"{index}.png")
            document["images"].append({"id": index, "file_name": f"{index}.png", "width": 128, "height": 96})
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def write_predictions(file, images):
    """A sure, a doubtful and a weak box in each image, not listed by image, and with the classes in another order."""
    boxes = [
        {"image_id": number, "category_id": 1, "bbox": [left, 1, 9, 9], "score": score}
        for left, score in ((1, 0.9), (50, 0.25), (70, 0.1))
        for number in range(len(images))
    ]
    listed = [{"id": number, "file_name": str(path)} for number, path in enumerate(images)]
    categories = [{"id": 1, "name": "green"}, {"id": 2, "name": "red"}]
    file.write_text(json.dumps({"images": listed, "annotations": boxes, "categories": categories}))
    return str(file)


def recipe_for(root, folder, steps, name="boxes_supcon_tiny", **options):
    settings = {f"data.{key}": value for key, value in FOLD.items()} | {"data.image_size": 64, "data.short_side": None}
    settings |= {"batches.window": 32, "evaluator.window": 32, "train_cfg.log_interval": 1}
    return small_recipe(name, root, folder, steps, **settings | options)


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("supcon")
    pseudo = write_predictions(folder / "pool.json", sorted((root / "train").iterdir())[:2])
    own = {
        "model.backbone.mean": [0.1, 0.2, 0.3],
        "model.backbone.norm_eval": False,
        "model.backbone.frozen_stages": -1,
    }
    own |= {"train_cfg.checkpoint_interval": 10, "train_cfg.keep_checkpoints": 9, "data.pseudo_boxes": pseudo}
    runner = StepRunner(recipe_for(root, folder / "run", 20, **own))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmconsistent.contrastive.box_evaluator.embedding_figure", lambda *_: None)
        patch.setattr("mmconsistent.engine.runner.write_report", lambda *_: "left out")
        runner.train()
    export(folder / "run", "backbone", folder / "supcon_25_3.safetensors")
    return runner


def test_a_box_fits_misses_shows_background_or_is_left_out():
    objects = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 80, 40]], float)
    labels, doubtful = np.array([1, 0, 0]), np.array([False, True, False])
    cases = {
        (0, 0, 10, 8): 1,  # IoU 0.8
        (0, 0, 10, 6): -1,  # 0.6
        (0, 0, 10, 3): 2 + 1,  # 0.3
        (0, 20, 10, 30): 4,
        (20, 0, 30, 10): -1,  # the doubtful box
        (20, 0, 30, 3): -1,
        (50, 10, 55, 15): -1,  # a small part of an object is no background
    }
    assert label_boxes(np.array(list(cases), float), objects, labels, doubtful, 2).tolist() == list(cases.values())


def test_boxes_lie_on_what_they_are_labelled_as_however_the_batch_is_split(root):
    data = SceneData(str(root), 128, **FOLD)
    batches = WindowBatches(data, 0, batch_size=12, window=64, augment={"flip": 0.5, "vertical_flip": 0.5})
    batch = batches.load(0, 0, 1)
    is_bright = augmented_images(batch, torch.device("cpu"))[:, 0] > 180
    for (number, x1, y1, x2, y2), label in zip(batch["boxes"].round().int().tolist(), batch["labels"], strict=True):
        shares = is_bright[number, :2, y1:y2, x1:x2].float().mean(dim=(1, 2)).nan_to_num()
        assert shares[label] > 0.6 if label < 2 else shares[label - 2] > 0.1 if label < 4 else shares.max() < 0.25
    assert set(batch["labels"].tolist()) == {0, 1, 2, 3, 4}
    assert torch.equal(
        torch.cat([batches.load(0, part, 3)["boxes"][:, 1:] for part in range(3)]), batch["boxes"][:, 1:]
    )


@pytest.mark.parametrize(
    ("framing", "scale"),
    [({"image_size": 64}, 0.5), ({"image_size": 400, "short_side": 192}, 2), ({"image_size": 32, "tiling": 2}, 0.5)],
)
def test_an_object_has_the_size_at_which_the_detector_sees_it(framing, scale, root):
    data = SceneData(str(root), **framing, **FOLD)
    box = WindowCutter(data.labeled, data.cutting, 64, 1)(0, np.random.default_rng(0)).boxes[0]
    np.testing.assert_allclose(box[2:] - box[:2], [24 * scale, 16 * scale], atol=0.5)
    view = DetectionData(str(root), **framing).framing.read(data.labeled.paths[0])[0]
    assert view.matrix[0, 0] == pytest.approx(scale)


def test_pseudo_boxes_replace_no_label_and_bring_no_hidden_or_validation_one(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    copy = shutil.copy(root / "val/1.png", tmp_path / "copy.png")
    images = [*sorted((tmp_path / "link").glob("*/*.png")), copy]
    data = SceneData(str(root), 64, pseudo_boxes=write_predictions(tmp_path / "pool.json", images), **FOLD)
    detector = DetectionData(str(root), 64, **FOLD)
    assert data.labeled.paths == detector.labeled.paths
    assert set(data.pseudo_labeled.paths) == set(detector.unlabeled.paths)
    scenes, labelled = data.train_scenes, len(detector.labeled.boxes)
    np.testing.assert_array_equal(scenes.boxes[:labelled], detector.labeled.boxes)
    assert scenes.boxes[labelled:, 0].tolist() == [1, 50] * 12
    assert scenes.crowd[labelled:].tolist() == [False, True] * 12
    assert {scenes.classes[label] for label in scenes.labels[labelled:]} == {"green"}
    assert "8 boxes in 4 labelled images, 12 pseudo boxes in 12 unlabelled images" in data.describe()


def test_settings_that_cannot_work_are_refused(root, tmp_path):
    pool = write_predictions(tmp_path / "pool.json", sorted((root / "train").iterdir()))
    for options, message in [
        ({"data.pseudo_boxes": str(root / "annotations/instances_train.json")}, "so it holds labels"),
        ({"data.pseudo_boxes": "nothing.json"}, "no such file"),
        ({"data.pseudo_boxes": pool, "data.min_score": 0.95}, "no box with a score"),
        ({"data.min_score": 0.5}, "no effect"),
        ({"batches.augment.rotation": 10}, "away from its boxes"),
        ({"model.method.use_labels": False}, "with labels"),
    ]:
        with pytest.raises(UserError, match=message):
            StepRunner(recipe_for(root, tmp_path / "run", 2, **options))


def test_it_learns_and_resumes_exactly(run, tmp_path, monkeypatch):
    losses = [record["train"]["loss"] for record in read_history(run.folder.path) if "train" in record]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 0.3
    assert list(read_metrics(run.folder.path)["figures"]) == ["Training windows"]
    monkeypatch.setattr(BoxEvaluator, "figures", lambda self, model: {})
    shutil.copy(run.folder.path / "step_10.pth", tmp_path)
    resumed = StepRunner(load_recipe(run.folder.path / "config.py", work_dir=tmp_path, resume=True))
    assert_same_weights(resumed.train().state_dict(), run.model.state_dict())


def test_the_full_recipe_takes_a_step_in_micro_batches(root, tmp_path, monkeypatch):
    monkeypatch.setattr(BoxEvaluator, "figures", lambda self, model: {})
    StepRunner(recipe_for(root, tmp_path, 1, "boxes_supcon")).train()
    assert read_history(tmp_path)[0]["train"]["grad_norm"] > 0


@pytest.mark.parametrize("name", ["labeled_only_tiny", "few_labels_tiny"])
def test_the_small_detector_gets_the_frozen_backbone_with_its_statistics(name, run, root):
    file = run.folder.path.with_name("supcon_25_3.safetensors")
    recipe = load_recipe(name, backbone=file, data_root=root, cfg_options={"data.percent": 25, "data.fold": 3})
    recipe.model.pop("other_detectors", None)
    model = StepRunner.build_model(run, recipe.model)
    model.init_weights()
    detector = model.train().learner.student
    assert not any(parameter.requires_grad for parameter in detector.network.backbone.parameters())
    view = DetectionData(str(root), 64).framing.read(root / "val/0.png")[0]
    view = view._replace(image=view.image[:, :32].contiguous())
    maps = detector.network.backbone(detector.prepare([view])[0])
    torch.testing.assert_close(maps, run.model.eval().encoder(view.image[None]), atol=1e-4, rtol=1e-4)


def test_a_backbone_never_brings_labels_that_the_run_hides(run, root, scenes, tmp_path):
    folder = run.folder.path.parent
    for backbone in (folder / "supcon_25_3.safetensors", folder / "run"):
        with pytest.raises(UserError, match=r"has learnt the labels of data.percent=25 data.fold=3"):
            Sweep(["labeled_only_tiny"], [25], [3, 4], tmp_path, backbones=[str(backbone)], data_root=root)
        load_recipe("labeled_only_tiny", backbone=backbone, data_root=root, cfg_options={"data.percent": 100})
        load_recipe("labeled_only_tiny", backbone=backbone, data_root=scenes)
    for_each_fold = str(folder / "supcon_{percent}_{fold}.safetensors")
    (job,) = Sweep(["labeled_only_tiny"], [25], [3], tmp_path, backbones=[for_each_fold], data_root=root).jobs
    assert job.recipe.model.detector.backbone.weights == str(folder / "supcon_25_3.safetensors")


def test_a_backbone_is_refused_where_the_run_would_validate_on_labels_that_it_has_learnt(run, root):
    on_training_images = {"data.percent": 100, "data.val": {"labels": "", "split": "train"}}
    for name in ("supcon_25_3.safetensors", "run"):
        backbone = run.folder.path.with_name(name)
        with pytest.raises(UserError, match=rf"learnt the labels of {len(run.data.labeled)} of this run's"):
            load_recipe("labeled_only_tiny", backbone=backbone, data_root=root, cfg_options=on_training_images)
