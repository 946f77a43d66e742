"""The default of `fit classification`: a head on a frozen ViT, pseudo labels, and the small model."""

import ast
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import mmconsistent
from mmconsistent.classification import ClassificationEvaluator, frozen_encoder
from mmconsistent.classification.frozen_encoder import FrozenEncoder
from mmconsistent.classification.inference import encode_images
from mmconsistent.classification.pseudo_labels import class_thresholds, pseudo_labels
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.config import read_config
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.summary import summary
from mmconsistent.workflows import fitting
from mmconsistent.workflows.comparison_classification import score_difference
from mmconsistent.workflows.export_comparison import comparison_set
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import plan
from mmconsistent.workflows.planning_classification import unlabeled_in_a_step
from tests.classification.leaves import assert_same_weights, write_folders

VIT = {"type": "TimmBackbone", "name": "test_vit", "weights": None}
SMALL = {
    "model.backbone": VIT,
    "model.fast.backbone": {**VIT, "name": "test_efficientnet"},
    "stages.head.steps": 6,
    "stages.fast.steps": 4,
    "stages.fast.batches.batch_size": 8,
    "train_cfg.checkpoint_interval": 4,
    "train_cfg.keep_checkpoints": 4,
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("distilled")
    for seed, (name, count) in enumerate({"train": 3, "val": 4, "photos": 8}.items()):
        write_folders(root / name, count, seed=seed)
    (root / "photos/broken.png").write_bytes(b"no picture")
    (root / "photos/copy.png").write_bytes((root / "val/blight/0.png").read_bytes())
    paths = {"val": root / "val", "unlabeled": root / "photos", "work_dir": root / "run"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClassificationEvaluator, "figures", lambda self, model: {})
        return root, fitting.fit("classification", root / "train", **paths, image_size=32, cfg_options=SMALL)


def test_fit_compares_with_the_labels_alone_and_keeps_validation_images_out(fitted):
    root, metrics = fitted
    assert "9 training, 25 unlabelled and 12 validation images" in metrics["data"]
    own, baseline = (load_checkpoint(root / name).meta for name in ("run/step_10.pth", "run/labeled_only"))
    assert (own.global_batch, baseline.global_batch, baseline.step) == (128 + 356, 128, 6)
    assert own.split_hash == baseline.split_hash
    assert metrics["comparison"]["with_unlabeled"] == own.scores["macro_f1"] > 0.9
    assert metrics["comparison"]["difference"] == pytest.approx(own.scores["macro_f1"] - baseline.scores["macro_f1"])
    assert "macro_f1 with them" in metrics["verdict"]


def test_fast_is_the_small_network_alone_with_its_own_score(fitted):
    root, metrics = fitted
    whole, fast = (restore_model(load_checkpoint(root / "run" / name)) for name in ("step_10.pth", "fast.pth"))
    assert_same_weights(fast.state_dict(), whole.fast.state_dict())
    score = mmconsistent.test(root / "run/fast.pth", root / "val")["macro_f1"]
    assert f"fast.pth scores {100 * score:.1f} macro_f1" in summary(metrics)[-1]


def test_an_export_is_compared_on_the_runs_validation_images(fitted):
    model = fitted[0] / "run/fast.pth"
    labelled = comparison_set(load_checkpoint(model), mmconsistent.load(model).predictor, None, None)
    assert labelled.description == "12 of the run's 12 validation images"


def test_a_time_budget_shortens_only_the_small_models_stage(fitted, tmp_path, monkeypatch):
    def stop(runs, data):
        raise InterruptedError([len(stage.steps) for run in runs for stage in run.stages(data)])

    monkeypatch.setattr(fitting, "measured", lambda runs, *_, **__: runs)
    monkeypatch.setattr(fitting, "steps_within", lambda *_: 50)
    monkeypatch.setattr(fitting, "watching", stop)
    with pytest.raises(InterruptedError, match=r"\[300, 28, 300\]"):
        fitting.fit("classification", fitted[0] / "train", unlabeled=fitted[0] / "val", work_dir=tmp_path, hours=1)


def test_each_stage_moves_only_its_student(fitted):
    first, second, third = (load_checkpoint(fitted[0] / f"run/step_{step}.pth").weights for step in (4, 6, 10))
    for before, after, moved in ((first, second, {"head"}), (second, third, {"fast", "imitator"})):
        assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == moved


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("step", [4, 8])
def test_a_resumed_run_ends_in_the_same_weights(fitted, step, tmp_path):
    frozen_encoder._shared_memory.cache_clear()  # as in a new process
    run = fitted[0] / "run"
    recipe = load_recipe(run / "config.py", work_dir=tmp_path)
    recipe.update(resume=True, load_from=str(run / f"step_{step}.pth"))
    assert_same_weights(StepRunner(recipe).train().state_dict(), load_checkpoint(run / "step_10.pth").weights)


def test_a_users_own_network_is_fine_tuned_unless_it_can_take_dinov2s_place(fitted):
    root = fitted[0]
    data = FitData("classification", [root / "train"], val=[root / "val"])
    again = plan("tiny", data, {"init": root / "run"})
    assert (again.model.backbone.name, again.data.image_size) == ("test_vit", 32)
    small = plan("tiny", data, {"init": root / "run/fast.pth"})
    assert (small.model.backbone.name, small.batches.batch_size) == ("test_efficientnet", 16)
    assert "supcon" in small.stages
    swapped = load_recipe(plan("base", data, {"backbone": "test_vit"}), backbone="test_vit")
    assert (swapped.model.backbone.name, swapped.model.fast) == ("test_vit", read_config("classifier_base").model.fast)
    assert plan("tiny", data, {}, "cassava_vit_tiny").stages.finetune.epochs == 100  # of one step each
    with pytest.raises(UserError, match="--unlabeled needs the default recipe"):
        plan("tiny", data._replace(unlabeled=[root / "photos"]), {"backbone": "resnet18"})


def test_the_small_model_learns_the_large_ones_features(fitted, tmp_path):
    runner = StepRunner(load_recipe(fitted[0] / "run/config.py", work_dir=tmp_path))
    runner.folder.release()
    model, source = runner.model, runner.train_loop.stages[-1].source
    model.load_state_dict(load_checkpoint(fitted[0] / "run/step_10.pth").weights)
    source.prepare(model)
    rows, batch = source.sampler.batch(0), source.load(0, 0, 1)
    features = encode_images(model.encoder, source.train.subset(rows).read, len(rows), 32)
    wanted = model.head.body(torch.from_numpy(features))
    assert torch.cosine_similarity(batch["teacher_features"].float(), wanted).min() > 0.99


def test_fit_classification_imports_no_detection():
    names = ("fitting", "planning_classification", "comparison_classification", "fast_model")
    imported = [f"mmconsistent.workflows.{name}" for name in names]
    for name in imported:  # it grows
        for node in ast.parse(Path(find_spec(name).origin).read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mm") and node.module not in imported:
                assert not node.module.startswith(("mmconsistent.detection", "mmdet")), name
                imported += [node.module] if node.module.startswith("mmconsistent") else []


def test_an_image_is_encoded_once_and_as_timm_sees_it():
    encoder, images = FrozenEncoder(VIT).eval(), torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    exact, tokens = encoder(images), encoder.backbone.model.forward_features((images - encoder.mean) / encoder.std)
    last = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].amax(1)], 1)
    torch.testing.assert_close(exact[:, -last.shape[1] :], last)
    batches = []
    encoder.backbone.model.patch_embed.register_forward_hook(lambda _, given, __: batches.append(len(given[0])))
    encoder.remember_features()
    encoder(images[:2])
    torch.testing.assert_close(encoder(images.flip(0)), exact.flip(0), atol=0.15, rtol=0)  # perhaps in bfloat16
    assert batches == [2, 1]


def test_each_class_has_its_own_threshold():
    probabilities = np.array([[0.9, 0.1, 0], [1, 0, 0], [0.4, 0.6, 0], [0.3, 0.7, 0]])
    assert class_thresholds(probabilities, 0.5) == pytest.approx([0.95, 0.65, 1])


def test_pseudo_labels_beat_the_nearest_labelled_image():
    rng = np.random.default_rng(0)
    truth = np.tile([0, 2, 5], 100)  # the classes in between have no images
    features = rng.normal(size=(300, 60)) + 0.7 * rng.normal(size=(6, 60))[truth]
    guessed = pseudo_labels(features[:3], truth[:3], features[3:])
    nearest = truth[np.linalg.norm(features[3:, None] - features[:3], axis=2).argmin(axis=1)]
    assert (guessed >= 0).mean() == pytest.approx(0.9, abs=0.02)
    assert (guessed != truth[3:])[guessed >= 0].mean() < (nearest != truth[3:]).mean() / 2


@pytest.mark.parametrize(("per_class", "pool", "expected"), [(10, 5000, 300), (50, 5000, 60), (10, 10, 50), (10, 0, 0)])
def test_pseudo_labels_give_way_as_the_labels_grow(per_class, pool, expected):
    assert unlabeled_in_a_step(100, np.arange(2 * per_class) % 2, pool) == expected


def test_the_interval_of_a_difference_is_paired():
    labels, answers = np.arange(200) % 2, np.arange(200) // 100
    assert score_difference("accuracy", labels, answers, answers) == (0, (0, 0))
    better = score_difference("accuracy", labels, np.where(np.arange(200) < 50, labels, answers), answers)
    assert better.value == pytest.approx(0.125)
    assert 0 < better.interval[0] < better.value
