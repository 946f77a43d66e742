import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import mmconsistent
from mmconsistent.classification.frozen_encoder import RememberingEncoder
from mmconsistent.cli.main import main
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.config import config_text, plain_settings, shipped_configs
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.openworld import DiscoveryData, FewShotData
from mmconsistent.reports.page import write_report
from mmconsistent.reports.run_files import read_history
from mmconsistent.training import evaluate, train
from tests.faults.commands import command
from tests.helpers import assert_same_weights, weights_of
from tests.openworld.small import SETTINGS, small_recipe, write_colours

RECIPES = [name for name in shipped_configs() if name.partition("_")[0] in SETTINGS]
EVERY_STEP = {"train_cfg.checkpoint_interval": 1, "train_cfg.keep_checkpoints": 9}


def run(*args, resume=False, **options):
    recipe = small_recipe(*args, **options)
    return train(recipe, resume=resume)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_trains_and_scores_again_from_its_checkpoint(name, colours, tmp_path):
    metrics = run(name, colours, tmp_path, 3)
    assert evaluate(tmp_path / "config.py", tmp_path / "step_3.pth")["accuracy"] == metrics["accuracy"]
    assert all(tensor.isfinite().all() for tensor in weights_of(tmp_path / "step_3.pth").values())


@pytest.mark.parametrize("name", ["fewshot_defensive", "discovery_iic", "distill_iid"])
def test_resume_is_exact_and_the_report_has_the_results(name, colours, tmp_path):
    metrics = run(name, colours, tmp_path / "whole", 6, EVERY_STEP)
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "whole/step_3.pth", tmp_path / "resumed")
    run(name, colours, tmp_path / "resumed", 6, resume=True)
    assert_same_weights(tmp_path / "resumed/step_6.pth", tmp_path / "whole/step_6.pth")
    page = write_report([tmp_path / "whole"]).read_text()
    assert f"accuracy {100 * metrics['delivered']['accuracy']:.1f}" in page
    assert f"<th>{next(iter(metrics['tables']))}</th>" in page


def test_two_ranks_compute_what_one_does(colours, tmp_path):
    same_on_any_split = {
        "model.backbone.norm_eval": True,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 0.01},
    }
    names = {"fewshot_dn4": same_on_any_split, "distill_iid": {}, "discovery_iic": {"stages.discover.epochs": 0}}
    for name, settings in names.items():
        recipe = small_recipe(name, colours, tmp_path / name, 3, settings)
        (tmp_path / f"{name}.py").write_text(config_text(plain_settings(recipe)))
        train(recipe)
    (tmp_path / "grouping.py").write_text(config_text(plain_settings(small_recipe("discovery_iic", colours, "", 3))))
    for name in (*names, "grouping"):
        command("train", tmp_path / f"{name}.py", "--work-dir", tmp_path / f"{name}_two", ranks=2)
    for name in names:
        assert_same_weights(tmp_path / f"{name}_two/step_3.pth", tmp_path / name / "step_3.pth", 1e-4)
    assert len(rows_of(tmp_path / "grouping_two/groups.csv")) > 20


def test_fewshot_classes_are_disjoint_whether_given_or_dealt(colours, tmp_path):
    dealt = FewShotData(colours, 16, min_images=12, min_classes=3).parts
    assert sorted(name for part in dealt.values() for name in part.classes) == [f"c{n:02}" for n in range(9)]
    for part, classes in {"train": (0, 1), "val": (2,), "test": (3, 4)}.items():
        write_colours(tmp_path / part, classes, 2)
    assert [part.classes for part in FewShotData(tmp_path, 16).parts.values()] == [
        ("c00", "c01"),
        ("c02",),
        ("c03", "c04"),
    ]
    with pytest.raises(UserError, match="trained on 'c03'"):
        FewShotData(tmp_path, 16, classes=["c03"]).describe()
    with pytest.raises(UserError, match="has 9 such classes"):
        FewShotData(colours, 16, min_images=12).describe()


def test_a_fewshot_run_is_scored_on_its_own_fold_and_size_and_logs_no_test_score(colours, tmp_path):
    metrics = run("fewshot_tiny", colours, tmp_path, 1, {"data.fold": 2})
    shipped = small_recipe("fewshot_tiny", colours, tmp_path, 1)
    assert evaluate(shipped, tmp_path)["tables"] == metrics["tables"]
    assert [list(record["val"]) for record in read_history(tmp_path) if "val" in record] == [["val_accuracy"]]
    with pytest.raises(UserError, match="16 pixels only"):
        evaluate(shipped, tmp_path, image_size=32)
    shipped.load_from = str(tmp_path)  # as MMDetection's test script sets it
    assert StepRunner.from_cfg(shipped).test()["accuracy"] == metrics["accuracy"]


@pytest.mark.parametrize("name", ["fewshot_tiny", "distill_tiny"])
def test_a_model_of_one_size_refuses_data_of_another_before_it_writes_anything(name, colours, tmp_path):
    with pytest.raises(UserError, match=r"16 pixels only, but data\.image_size is 24"):
        run(name, colours, tmp_path / "run", 1, {"data.image_size": 24})
    assert not (tmp_path / "run").exists()


def test_discovery_runs_lend_their_backbone_but_do_not_average(colours, tmp_path):
    run("discovery_tiny", colours, tmp_path, 1)
    assert len(mmconsistent.load(tmp_path, examples=colours).classes) == 9
    with pytest.raises(UserError, match="do not average"):
        mmconsistent.load(tmp_path, tmp_path)


def test_a_detection_sets_boxes_are_samples(scenes, tmp_path):
    assert run("fewshot_tiny", scenes, tmp_path / "few", 1, {"data.min_box": 4})["data"].startswith("4 train classes")
    run("discovery_tiny", scenes, tmp_path / "groups", 1, {"data.min_box": 4})
    assert list(rows_of(tmp_path / "groups/groups.csv")[0]) == ["image", "label", "score", "x1", "y1", "x2", "y2"]


def test_new_images_are_classified_from_a_few_examples(colours, tmp_path):
    run("fewshot_adm", colours, tmp_path / "run", 1)
    mmconsistent.export(tmp_path / "run", "backbone", tmp_path / "net.safetensors")
    examples, photos = (write_colours(tmp_path / name, (20, 21), 2, seed) for seed, name in enumerate(("few", "new")))
    next((examples / "c20").iterdir()).unlink()
    for model in ("run", "net.safetensors"):
        out = tmp_path / f"{model}.csv"
        assert (
            main(["predict", str(tmp_path / model), str(photos), "--examples", str(examples), "--out", str(out)]) == 0
        )
        assert [row["label"] for row in rows_of(out)] == ["c20", "c20", "c21", "c21"]
    with pytest.raises(UserError, match="--examples"):
        mmconsistent.load(tmp_path / "run")


def test_examples_need_no_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mmconsistent.workflows.opening.EXAMPLES_BACKBONE", "conv64f")
    monkeypatch.setattr("mmconsistent.openworld.fewshot.predictor.PRETRAINED_SIZE", 16)
    monkeypatch.setattr("mmconsistent.backbones.TimmBackbone.init_weights", lambda self: None)
    examples, photos = (write_colours(tmp_path / name, (20, 21), 2, seed) for seed, name in enumerate(("few", "new")))
    command = ["predict", str(photos), "--out", str(tmp_path / "found.csv")]
    assert main(command) == 2
    assert "Give a MODEL and an INPUT" in capsys.readouterr().err
    assert main([*command, "--examples", str(examples)]) == 0
    assert [row["label"] for row in rows_of(tmp_path / "found.csv")] == ["c20", "c20", "c21", "c21"]
    with pytest.raises(UserError, match="Name a model"):
        mmconsistent.load()


def test_a_covamnet_of_format_1_opens_and_resumes_with_unscaled_covariances(colours, tmp_path):
    run("fewshot_covamnet", colours, tmp_path / "run", 1)
    assert restore_model(load_checkpoint(tmp_path / "run")).method.unit_covariance
    (tmp_path / "old").mkdir()
    torch.save(torch.load(tmp_path / "run/step_1.pth") | {"format_version": 1}, tmp_path / "old/step_1.pth")
    assert not restore_model(load_checkpoint(tmp_path / "old/step_1.pth")).method.unit_covariance
    run("fewshot_covamnet", colours, tmp_path / "old", 2, resume=True)
    assert not restore_model(load_checkpoint(tmp_path / "old/step_2.pth")).method.unit_covariance


def test_a_users_folder_is_sorted_into_its_classes(tmp_path):
    known, photos = write_colours(tmp_path / "known", (0, 1), 12), write_colours(tmp_path / "new", (2, 3), 12)
    (photos / "broken.jpg").write_bytes(b"no image")
    settings = {
        "data.unlabeled": str(photos),
        "data.new_classes": 2,
        "batches.augment": {"_delete_": True, "flip": 0.5},
    }
    metrics = run("discovery_digits", known, tmp_path / "run", 40, settings | {"optim_wrapper.optimizer.lr": 0.02})
    rows = rows_of(tmp_path / "run/groups.csv")
    assert (
        len({(row["image"].split("/")[-2], row["label"]) for row in rows}) == len({row["label"] for row in rows}) == 2
    )
    assert "broken.jpg" in metrics["data"]
    assert "accuracy" not in metrics
    assert Image.open(tmp_path / "run/groups.jpg").width > 1000
    assert mmconsistent.predict(tmp_path / "run", tmp_path / "run" / rows[0]["image"])[0].names[0] == rows[0]["label"]


def test_the_default_recipe_finds_groups_of_unequal_size_and_encodes_each_image_once(tmp_path, monkeypatch):
    known, photos = write_colours(tmp_path / "known", (0, 1), 6), write_colours(tmp_path / "new", [2], 40)
    write_colours(photos, [3], 12)
    encoded, compute = [], RememberingEncoder._compute
    monkeypatch.setattr(
        RememberingEncoder, "_compute", lambda own, rows: encoded.append(len(rows)) or compute(own, rows)
    )
    settings = {"data.unlabeled": str(photos), "data.new_classes": 2}
    settings |= {"model.backbone.name": "conv64f", "model.backbone.timm_args": None}  # instance norm would hide colours
    run("discovery_tiny", known, tmp_path / "run", 80, settings, seed=1)
    groups = Counter((row["image"].split("/")[-2], row["label"]) for row in rows_of(tmp_path / "run/groups.csv"))
    assert sorted(groups.values()) == [12, 40]
    assert len({label for _, label in groups}) == 2
    assert sum(encoded) == 64
    with pytest.raises(UserError, match="nothing to train"):
        run("discovery_tiny", known, tmp_path / "full", 1, settings | {"stages.discover.model.encoder": "full"})


def test_a_benchmarks_hidden_labels_reach_no_batch(colours):
    data = DiscoveryData(colours, 16, new_classes=3, drop_val_copies=False)
    assert not data.unlabeled.labels.any()
    assert set(data.hidden_labels) == {0, 1, 2}
    assert data.labeled.labels.max() == data.val.labels.max() == 5


def test_each_distillation_stage_changes_its_own_part_and_the_set_is_written_as_judged(colours, tmp_path):
    run("distill_iid", colours, tmp_path, 3, EVERY_STEP)
    states = [weights_of(tmp_path / f"step_{step}.pth") for step in (1, 2, 3)]
    for before, after, part in zip(states, states[1:], ("images", "pupils"), strict=False):
        assert {key.partition(".")[0] for key in before if not torch.equal(before[key], after[key])} - {"matcher"} == {
            part
        }
    written, model = read_classification(tmp_path / "distilled"), restore_model(load_checkpoint(tmp_path))
    assert [written.classes[label] for label in written.labels] == list(np.repeat(model.classes, 2))
    assert np.array_equal([written.read(i) for i in range(18)], model.pictures().flatten(0, 1).movedim(1, 3))


def test_distillation_starts_from_real_images_that_the_seed_picks(colours, tmp_path):
    for seed in (0, 1):
        run("distill_iid", colours, tmp_path / str(seed), 2, {"stages.distil.epochs": 0, "seed": seed})
    first, second = (weights_of(tmp_path / f"{seed}/step_2.pth")["images"] for seed in (0, 1))
    assert not torch.equal(first, second)
    assert (first.mean((1, 3, 4)) - second.mean((1, 3, 4))).abs().max() < 0.3  # each class keeps its colour
