import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmconsistent.cli.main import main
from mmconsistent.engine.config import config_text, read_config, shipped_configs
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from tests.helpers import quick_arguments


def test_max_iters_scales_the_whole_schedule():
    recipe = load_recipe("consistent_teacher_coco_additional", max_iters=72_000)
    assert recipe.lr_schedule.warmup_steps == 50
    assert recipe.lr_schedule.milestone_steps == [48_000, 64_000]
    assert recipe.model.unlabeled.start_step == 1000
    assert recipe.model.ema_decay == 0.998
    assert recipe.train_cfg == {"max_iters": 72_000, "val_interval": 400, "checkpoint_interval": 400}


def test_image_size_scales_every_size_and_cfg_options_come_last():
    recipe = load_recipe("configs/consistent_teacher_coco10.py", image_size=160, cfg_options={"data.short_side": 90})
    assert (recipe.data.image_size, recipe.data.short_side) == (160, 90)
    assert recipe.batches.views == {"long_side": 160, "short_side": [48, 144]}


def test_a_misspelt_config_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'consistent_teacher_coco10'"):
        read_config("consistent_teachr_coco10")


def test_no_shipped_config_inherits_more_than_two_levels():
    def depth(path):
        bases = [line.split('"')[1] for line in path.read_text().splitlines() if line.startswith("_base_ =")]
        return 1 + depth(path.parent / bases[0]) if bases else 0

    assert max(map(depth, shipped_configs().values())) <= 2


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.flod", 2, "Did you mean 'fold'"),
        ("sead", 1, "Did you mean 'seed'"),
        ("train_cfg.max_epochs", 12, "train_cfg has no setting 'max_epochs'"),
        ("train_cfg.val_interval", 0, "from 1 up"),
        ("train_dataloader.batch_size", 6, "Set 'batches' instead"),
        ("batches.strong_view.erasing", True, "Did you mean 'erase'"),
        ("model.unlabeled.wieght", 1, "Did you mean 'weight'"),
        ("model.detector.bbox_head.alignement", "2d", "Did you mean 'alignment'"),
        ("model.detector.neck.num_out", 2, "Did you mean 'num_outs'"),
        ("model.detector.test_cfg.score_threshold", 0.1, "Did you mean 'score_thr'"),
        ("model.detector.train_cfg.asigner", {}, "Did you mean 'assigner'"),
        ("model.detector.backbone.name", "resnett18", "Did you mean 'resnet18'"),
        ("model.type", "os.system", "not a registered"),
        ("optim_wrapper.optimizer.lrr", 0.1, "Did you mean 'lr'"),
        ("optim_wrapper.optimizer.lr", "fast", "lr takes a number"),
        ("batches.labeled", 2.5, "labeled takes a whole number"),
        ("data.keep_empty", "no", "keep_empty takes True or False"),
        ("batches.views.short_side", 96, "takes a list"),
        ("lr_schedule.milestone_steps", 1, "takes a list"),
        ("optim_wrapper.optimizer.lr", -1, "Invalid learning rate"),
        ("model.detector.bbox_head.norm_groups", 7, "divisible"),
        ("data.percent", 100, "no unlabelled images"),
    ],
)
def test_a_wrong_setting_gets_one_message(scenes, tmp_path, capsys, key, value, message):
    assert main(["train", "demo", *map(str, quick_arguments(scenes, tmp_path, {key: value}))]) == 2
    assert message in capsys.readouterr().err


def test_weights_that_cannot_be_downloaded_say_how_to_supply_a_file(scenes, tmp_path, capsys):
    offline = {"model.detector.backbone.weights": "pretrained", "model.detector.backbone.name": "resnet14t.c3_in1k"}
    assert main(["train", "demo", *map(str, quick_arguments(scenes, tmp_path, offline))]) == 2
    assert "--backbone" in capsys.readouterr().err


TRICKY = ["{{ fileDirname }}", "{{$HOME:x}}", "{{_base_.data}}", "');import os#", "a\\{b", "\n_base_ = 'x'", "é猫"]


@given(st.one_of(st.sampled_from(TRICKY), st.text(max_size=12)))
def test_text_in_a_written_config_stays_text(tmp_path_factory, text):
    file, settings = tmp_path_factory.mktemp("config") / "config.py", {"data": {"root": text, "classes": [text, "b"]}}
    file.write_text(config_text(settings), encoding="utf-8")
    assert read_config(file).to_dict() == settings
