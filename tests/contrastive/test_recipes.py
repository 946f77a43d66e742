"""The contrastive recipes, from config to checkpoint."""

import json
import math
import shutil

import numpy as np
import pytest
import timm
import torch
from mmengine.hooks import Hook

from mmconsistent.classification import ClassificationData, ClassifierPredictor
from mmconsistent.contrastive import BoxData, UnlabeledBatches, UnlabeledData
from mmconsistent.data.formats import read_detection
from mmconsistent.data.hold_out import hold_out
from mmconsistent.data.splits import draw_fold
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.config import read_config, shipped_configs
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history
from mmconsistent.training import train
from tests.classification.leaves import CLASSES, assert_same_weights, leaf, small_recipe

pytestmark = pytest.mark.usefixtures("no_pictures")
CONFIGS = [name for name in shipped_configs() if any(word in name for word in ("supcon", "tsc", "uniclr"))]
CONFIGS = [name for name in CONFIGS if not name.startswith("boxes_supcon")]  # test_box_contrast.py has those
EVERY_STEP = {"train_cfg.checkpoint_interval": 1, "train_cfg.keep_checkpoints": 99, "train_cfg.log_interval": 1}


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, count in (("train", 40), ("val", 4)):
        (root / split).mkdir()
        for index in range(count):
            leaf(index % 3, rng).save(root / split / f"{index}.png")
        document = {
            "categories": [{"id": 1, "name": "left"}, {"id": 2, "name": "right"}],
            "images": [{"id": index, "file_name": f"{index}.png", "width": 48, "height": 36} for index in range(count)],
            "annotations": [
                {
                    "id": number,
                    "image_id": number // 2,
                    "category_id": number % 2 + 1,
                    "bbox": [number % 2 * 24, 4, 20, 28],
                }
                for number in range(2 * count)
            ],
        }
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


@pytest.mark.parametrize("name", CONFIGS)
def test_every_config_trains_and_its_checkpoint_opens(name, leaves, boxes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmconsistent.contrastive.UnlabeledEvaluator.figures", lambda self, model: {})
    config = read_config(name)
    assert config.model.backbone.name in timm.list_pretrained()
    stages = [stage for stage, settings in config.stages.items() if settings.epochs]
    metrics = train(small_recipe(name, boxes if "boxes" in name else leaves, tmp_path, len(stages)))
    steps = [record for record in read_history(tmp_path) if "train" in record]
    assert [record["stage"] for record in steps] == stages
    assert all(math.isfinite(record["train"]["loss"]) and record["train"]["grad_norm"] > 0 for record in steps)
    assert "uniclr" in name or 0 <= metrics["macro_f1"] <= 1
    assert restore_model(load_checkpoint(tmp_path))(torch.zeros(2, 3, 32, 32, dtype=torch.uint8)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "epochs", "stops"),
    [
        ("cassava_supcon", ("warmup", "supcon", "classifier"), (1, 3, 4, 5)),
        ("cassava_tsc", ("kcl", "tsc", "classifier"), (1, 2, 3)),
        ("folder_uniclr", (), (3,)),
    ],
)
def test_resume_is_exact_within_and_between_stages(name, epochs, stops, leaves, tmp_path, monkeypatch):
    monkeypatch.setattr("mmconsistent.contrastive.UnlabeledEvaluator.figures", lambda self, model: {})
    options = EVERY_STEP | {f"stages.{stage}.epochs": 1 for stage in epochs}
    whole = StepRunner(small_recipe(name, leaves, tmp_path / "whole", 6, **options)).train().state_dict()
    saved = sorted((tmp_path / "whole").glob("step_*.pth"))
    for stop in stops:
        (folder := tmp_path / str(stop)).mkdir()
        shutil.copy(saved[stop - 1], folder)
        runner = StepRunner(small_recipe(name, leaves, folder, 6, **options, resume=True))
        assert_same_weights(runner.train().state_dict(), whole)
        assert min(record["step"] for record in read_history(folder)) == stop + 1


def test_each_stage_takes_the_encoder_as_it_was_and_the_last_leaves_it_alone(leaves, tmp_path):
    before, after = {}, {}

    def snapshot(runner):
        return {key: value.clone() for key, value in runner.model.encoder.state_dict().items()}

    class Watch(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            before.setdefault(runner.train_loop.stage.name, snapshot(runner))

        def after_train_iter(self, runner, batch_idx, data_batch, outputs):
            after[runner.train_loop.stage.name] = snapshot(runner)

    runner = StepRunner(small_recipe("cassava_supcon", leaves, tmp_path, 6))
    runner.register_hook(Watch())
    runner.train()
    assert_same_weights(before["supcon"], after["warmup"])
    assert not torch.equal(before["supcon"]["grid.reduce.weight"], after["supcon"]["grid.reduce.weight"])
    assert_same_weights(after["classifier"], after["supcon"])


@pytest.mark.parametrize("name", ["cassava_supcon_tiny", "cassava_tsc_tiny"])
def test_contrastive_recipes_learn(name, leaves, tmp_path):
    options = {"stages.classifier.epochs": 2, "stages.classifier.optim_wrapper.optimizer.lr": 0.02}
    options["optim_wrapper.lr_factors.backbone"] = 1  # this backbone starts untrained
    metrics = train(small_recipe(name, leaves, tmp_path, 70, **options, **{"train_cfg.log_interval": 1}))
    assert metrics["accuracy"] == 1
    losses = [record["train"]["loss"] for record in read_history(tmp_path) if record["stage"] in ("supcon", "tsc")]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert not [record for record in read_history(tmp_path) if "warning" in record]
    val = ClassificationData(str(leaves), 32).val_set
    predictor = ClassifierPredictor([load_checkpoint(tmp_path)])
    assert predictor.classes == CLASSES
    assert predictor.probabilities([val.read(index) for index in range(7)]).argmax(1).tolist() == val.labels.tolist()


def test_the_cassava_recipe_trains_with_every_switch_the_other_way(leaves, tmp_path):
    off = dict.fromkeys(["batches.subclusters", "batches.augment", "model.grid_pooling"])
    off |= {"stages.classifier.batches.smote": False, "stages.classifier.batches.soft_labels": True}
    off |= {"batches.sampling": "natural", "data.hard_images": 0, "optim_wrapper.dtype": "bfloat16"}
    assert "hard_accuracy" not in train(small_recipe("cassava_supcon", leaves, tmp_path, 3, **off))
    assert [record["train"]["grad_norm"] > 0 for record in read_history(tmp_path) if "train" in record] == [True] * 3


def test_a_collapse_reaches_the_user(leaves, tmp_path):
    class Collapse(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch):
            runner.model.projector[-1].weight.data.zero_()

    runner = StepRunner(small_recipe("cassava_supcon_tiny", leaves, tmp_path, 20, **{"stages.classifier.epochs": 0}))
    runner.register_hook(Collapse())
    runner.train()
    assert any("collapsed" in record.get("warning", "") for record in read_history(tmp_path))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cassava_supcon_tiny", {"batches.mixup": 0.2}, "without MixUp"),
        ("cassava_supcon_tiny", {"model.method.use_labels": False, "batches.views": 1}, "views=2"),
        ("cassava_supcon_tiny", {"stages.supcon.model.objective": "targeted"}, "needs the method TSC"),
        ("cassava_supcon_tiny", {"stages.classifier.model.blocks": 2}, "blocks=2 has no effect"),
        ("cassava_supcon_tiny", {"batches.balance_power": 0.5}, "balance_power=0.5 has no effect"),
        ("cassava_supcon_tiny", {"model.head.hidden_dropout": 0.5}, "hidden_dropout=0.5 has no effect"),
        ("cassava_supcon_tiny", {"batches.augment.cutout.whole_squares": True}, "without along_veins"),
        ("folder_uniclr_tiny", {"model.variant": "SimTrace"}, "temperature=0.2 has no effect"),
        ("folder_uniclr_tiny", {"model.arrangement": "shared", "model.momentum": 0.9}, "momentum=0.9 has no effect"),
        ("cassava_tsc_tiny", {"batches.views": 1}, "views=2"),
        ("cassava_tsc_tiny", {"model.method.form": "papers"}, "Did you mean 'paper'"),
        ("folder_uniclr_tiny", {"batches.batch_size": 64}, "only 35"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, options, message, leaves, tmp_path):
    with pytest.raises(UserError, match=message):
        train(small_recipe(name, leaves, tmp_path, 3, **options))


def test_boxes_come_from_the_detectors_labelled_fold_alone(boxes):
    data = BoxData(str(boxes), 32, percent=25, fold=3)
    photos = read_detection(boxes)
    assert set(data.train_set.paths) == set(photos.paths.subset(draw_fold(40, 25, 3)))
    assert len(data.train_set) == 20
    assert data.train_set.read(0).shape == (28, 20, 3)
    assert all("val" in path.split("/")[-2] for path in data.val_set.paths)


def test_boxes_without_a_validation_split_hold_out_whole_photos(boxes):
    data = BoxData(str(boxes), 32, train="annotations/instances_train.json")
    held_out = hold_out(read_detection(boxes))[1]
    assert (len(data.train_set), len(data.val_set)) == (80 - 2 * len(held_out), 2 * len(held_out))
    assert not set(data.train_set.paths) & set(data.val_set.paths)


def test_uniclr_skips_unreadable_files_and_draws_its_figures(leaves, tmp_path):
    root = shutil.copytree(leaves / "train_images", tmp_path / "photos")
    (root / "3.png").write_bytes(b"cut off")
    options = {"model.variant": "SimWhitening", "model.arrangement": "shared", "batches.batch_size": 35}
    metrics = train(small_recipe("folder_uniclr_tiny", root, tmp_path / "run", 1, **options))
    assert list(metrics["figures"]) == ["Features", "Nearest neighbours"]
    assert any("3.png" in record.get("warning", "") for record in read_history(tmp_path / "run"))
    with pytest.raises(UserError, match="no classes of its own"):
        ClassifierPredictor([load_checkpoint(tmp_path / "run")])


def test_unlabelled_batches_leave_out_excluded_photos_and_repeat_none(leaves, tmp_path):
    shutil.copy(leaves / "train_images" / "7.png", tmp_path / "copy.png")
    data = UnlabeledData(str(leaves), 32, exclude=str(tmp_path))
    assert len(data.paths) == 34
    batches = UnlabeledBatches(data, 0, batch_size=30, augment={})
    for step in range(3):
        assert len(batches.load(step, 0, 1)["views"]["pixels"].unique(dim=0)) == 30
