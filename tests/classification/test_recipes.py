"""The classification recipes, from config to prediction."""

import copy
import math

import numpy as np
import onnxruntime
import pytest
import timm
import torch

from mmconsistent.classification import (
    ClassificationData,
    Classifier,
    ClassifierPredictor,
    FeatureBatches,
    ImageBatches,
    write_submission,
)
from mmconsistent.classification.onnx_export import ClassifierGraph
from mmconsistent.data.images import read_image
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import read_config, shipped_configs
from mmconsistent.engine.interfaces import Step
from mmconsistent.engine.onnx_file import write_onnx
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.reports.run_files import read_history, read_metrics
from mmconsistent.training import evaluate, train
from tests.classification.leaves import CLASSES, assert_same_weights, small_recipe, write_folders, write_kaggle

CONFIGS = [name for name in shipped_configs() if name.startswith(("cassava_ce", "cassava_vit", "cassava_linear"))]


def classifier(name="test_efficientnet", timm_args=None, **settings):
    torch.manual_seed(0)
    return Classifier(
        CLASSES, {"type": "TimmBackbone", "name": name, "weights": None, "timm_args": timm_args}, **settings
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run, on labels that are numbered from 1."""
    folder = tmp_path_factory.mktemp("trained")
    root = write_kaggle(folder / "data", first_number=1)
    options = {
        "data.hard_images": 1,
        "stages.classifier.epochs": 2,
        "stages.classifier.optim_wrapper.optimizer.lr": 0.02,
    }
    train(small_recipe("cassava_ce_tiny", root, folder / "run", 70, **options))
    return folder / "run"


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("name", CONFIGS)
def test_every_config_trains(name, leaves, tmp_path):
    config = read_config(name)
    assert config.model.backbone.name in timm.list_pretrained()
    train(small_recipe(name, leaves, tmp_path, len(config.stages)))
    steps = [record for record in read_history(tmp_path) if "train" in record]
    assert [record["stage"] for record in steps] == list(config.stages)
    assert all(math.isfinite(record["train"]["loss"]) and record["train"]["grad_norm"] > 0 for record in steps)


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cassava_vit", {"stages.finetune.model.encoder": "full", "model.weigh_classes": True}),
        ("cassava_vit", {"stages.finetune.model.encoder": "frozen", "model.head": None}),
        ("cassava_vit", {"stages.finetune.model.encoder": "frozen", "model.backbone.new_positions.image_size": 32}),
        ("cassava_vit", {"batches.augment.source_scale": 1.333, "batches.augment.cutout": None}),
        ("cassava_ce", {"batches.augment": None, "model.grid_pooling.cells": 2, "optim_wrapper.dtype": "bfloat16"}),
    ],
)
def test_documented_options_train(name, options, leaves, tmp_path):
    train(small_recipe(name, leaves, tmp_path, 1, **options))
    assert read_history(tmp_path)[0]["train"]["grad_norm"] > 0


def test_a_run_learns_and_records_every_score(run):
    metrics = read_metrics(run)
    assert metrics["accuracy"] == metrics["macro_f1"] == 1
    assert metrics["confusion_matrix"] == [[4, 0, 0], [0, 2, 0], [0, 0, 1]]
    assert metrics["combined_accuracy"] == pytest.approx((7 + metrics["hard_accuracy"]) / 8)
    assert metrics["per_class"]["mosaic"]["recall"] == 1
    assert {"alignment", "uniformity", "neighbourhood_uniformity", "centroid_distances"} <= metrics["embedding"].keys()
    assert list(metrics["figures"]) == ["Confusion matrix", "Validation features", "Most confident right answers"]


def test_scoring_repeats_the_runs_result_and_needs_no_training_files(run, tmp_path):
    assert evaluate(run / "config.py", run)["silhouette"] == read_metrics(run)["silhouette"]
    options = {"data.train": "gone", "data.val": str(write_folders(tmp_path / "val", 2)), "data.hard_images": 0}
    assert evaluate(run / "config.py", run, cfg_options=options)["confusion_matrix"] == (2 * np.eye(3)).tolist()


def test_the_submission_has_the_label_maps_numbers(run, tmp_path):
    predictor = ClassifierPredictor([load_checkpoint(run)])
    paths = [run.parent / "data" / "train_images" / f"{index}.png" for index in (0, 20, 30)]
    probabilities = predictor.probabilities([read_image(path) for path in paths])
    write_submission(tmp_path / "submission.csv", paths, probabilities, predictor.label_numbers)
    assert (tmp_path / "submission.csv").read_text() == "image_id,label\n0.png,1\n20.png,2\n30.png,3\n"
    with pytest.raises(UserError, match="several are named"):
        write_submission(tmp_path / "submission.csv", ["a/x.png", "b/x.png"], probabilities[:2], [0, 1, 2])


def test_models_are_averaged_by_class_name_and_flips_by_mirror(run):
    first, image = load_checkpoint(run), np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    second = copy.deepcopy(first)
    second.meta.classes = first.meta.classes[::-1]
    alone = ClassifierPredictor([first]).probabilities([image, image[:, ::-1]])
    both = ClassifierPredictor([first, second]).probabilities([image])
    np.testing.assert_allclose(both[0], (alone[0] + alone[0, ::-1]) / 2, atol=1e-5)
    np.testing.assert_allclose(
        ClassifierPredictor([first], flips=True).probabilities([image])[0], alone.mean(0), atol=1e-3
    )
    second.meta.classes = ("rust", *second.meta.classes[1:])
    with pytest.raises(UserError, match="same classes"):
        ClassifierPredictor([first, second])


def test_a_new_run_starts_from_a_model_of_other_classes(run, tmp_path):
    root = write_folders(tmp_path / "data", 5, ("healthy", "rust"))
    runner = StepRunner(small_recipe("cassava_ce_tiny", root, tmp_path / "run", 2, load_from=str(run)))
    runner.load_or_resume()
    runner.folder.release()
    earlier = load_checkpoint(run).weights
    assert_same_weights(
        runner.model.encoder.state_dict(prefix="encoder."),
        {k: v for k, v in earlier.items() if k.startswith("encoder.")},
    )
    assert torch.equal(runner.model.head.output.weight[0], earlier["head.output.weight"][2])
    with pytest.raises(UserError, match="does not fit"):
        classifier("test_resnet").start_from(earlier, CLASSES)


@pytest.mark.parametrize(
    ("sampling", "settings", "shifted"),
    [
        ("balanced", {}, True),
        ("natural", {"weigh_classes": True}, True),
        ("natural", {}, False),
        ("balanced", {"restore_prior": False}, False),
    ],
)
def test_the_prior_is_restored_after_balanced_training(sampling, settings, shifted, leaves):
    data, model = ClassificationData(str(leaves), 32), classifier(**settings)
    model.begin_stage(data, resumed=False)
    model.accumulate_gradients([ImageBatches(data, 0, 6, sampling=sampling).load(0, 0, 1)], Step(0, 1))
    torch.nn.init.zeros_(model.head.output.weight)
    torch.nn.init.zeros_(model.head.output.bias)
    probabilities = model.eval().predict_logits(torch.zeros(1, 3, 32, 32)).softmax(dim=1)[0]
    assert probabilities.tolist() == pytest.approx([16 / 28, 8 / 28, 4 / 28] if shifted else [1 / 3] * 3)


def test_uneven_micro_batches_give_the_whole_batchs_gradient(leaves):
    data, gradients = ClassificationData(str(leaves), 32), []
    batches = ImageBatches(data, 0, 7, augment={"rotation": 15, "brightness": 0.3})
    for parts in (1, 3):
        model = classifier("test_vit")
        model.accumulate_gradients([batches.load(0, part, parts) for part in range(parts)], Step(0, 1))
        gradients.append(model.encoder.backbone.model.pos_embed.grad)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_stored_features_need_a_frozen_encoder(leaves):
    with pytest.raises(UserError, match="encoder='frozen'"):
        FeatureBatches(ClassificationData(str(leaves), 32), 0, 8).prepare(classifier())


@pytest.mark.parametrize(
    ("name", "timm_args", "grid_pooling"), [("test_resnet", None, {"channels": 8}), ("test_vit", {"depth": 1}, None)]
)
def test_onnx_gives_the_same_logits_at_another_batch_and_size(name, timm_args, grid_pooling, tmp_path):
    model = classifier(name, timm_args, grid_pooling=grid_pooling, head={"batch_norm": True}).eval()
    model.logit_shift.normal_()
    message = write_onnx(ClassifierGraph(model), ClassifierGraph.OUTPUT_AXES, 128, {}, tmp_path / "model.onnx")
    assert "any batch and image size" in message
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = 255 * torch.rand(3, 3, 192, 192)
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    np.testing.assert_allclose(logits, model.predict_logits(images).detach(), atol=1e-4)
