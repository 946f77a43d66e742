"""Backbone files: ours, timm's, SupContrast's and MoCo's."""

import argparse
import json
from pathlib import PurePosixPath

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from mmconsistent.backbones import TimmBackbone, backbone_settings, export_backbone
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import load_recipe
from tests.backbones.test_timm_backbone import PYRAMIDS
from tests.classification.leaves import assert_same_weights, small_recipe, write_kaggle


def loaded(path, **settings):
    backbone = TimmBackbone(**{"strides": None, **settings, **backbone_settings(str(path))})
    backbone.init_weights()
    return backbone


@pytest.fixture(scope="module")
def resnet():
    return timm.create_model("resnet18", num_classes=0).state_dict()


@pytest.mark.parametrize(("name", "timm_args"), [*PYRAMIDS, ("test_vit", {})])
def test_an_export_loads_in_plain_timm_and_here(name, timm_args, tmp_path):
    backbone, file = (
        TimmBackbone(name, None, None, mean=[0.1, 0.2, 0.3], timm_args=timm_args),
        tmp_path / "b.safetensors",
    )
    export_backbone(nn.ModuleDict({"student": TimmBackbone("test_resnet", None), "teacher": backbone}), file)
    for plain in (
        timm.create_model(name, num_classes=0, checkpoint_path=str(file), **timm_args),
        timm.create_model(
            name, num_classes=0, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, **timm_args
        ),
        loaded(file).model,
    ):
        assert_same_weights(plain.state_dict(), backbone.model.state_dict())
    assert (loaded(file).mean, loaded(file).std) == ((0.1, 0.2, 0.3), backbone.std)


def test_a_new_position_table_is_exported_on_the_usual_grid(tmp_path):
    settings, file = {"new_positions": {"image_size": 64}}, tmp_path / "vit.safetensors"
    export_backbone(TimmBackbone("test_vit", None, None, **settings), file)
    assert timm.create_model("test_vit", num_classes=0, checkpoint_path=str(file)).pos_embed.shape[1] == 101
    assert loaded(file, **settings).model.pos_embed.shape[1] == 17


@pytest.mark.parametrize("told_by", ["config.json", "file name", "folder name", "the config"])
def test_a_file_from_timms_hub_loses_its_classifier(told_by, tmp_path):
    weights = timm.create_model("test_convnext").state_dict()
    places = {"file name": "test_convnext.r160_in1k.safetensors", "folder name": "test_convnext/model.safetensors"}
    file = tmp_path / places.get(told_by, "model.safetensors")
    file.parent.mkdir(exist_ok=True)
    save_file(weights, file)
    if told_by == "config.json":
        config = {"architecture": "test_convnext", "pretrained_cfg": {"mean": [0, 0, 0], "std": [1, 1, 1]}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    backbone = loaded(file, name="test_convnext" if told_by == "the config" else "test_resnet")
    assert_same_weights(backbone.model.state_dict(), {k: v for k, v in weights.items() if "head.fc" not in k})
    assert (backbone.std == (1, 1, 1)) == (told_by == "config.json")


@pytest.mark.parametrize(
    ("entry", "prefix", "shortcut"),
    [
        ("model", "encoder.module.", "shortcut"),
        ("model", "module.encoder.", "downsample"),
        ("state_dict", "module.encoder_q.", "downsample"),
        ("state_dict", "module.base_encoder.", "downsample"),
    ],
)
def test_supcontrast_and_moco_checkpoints(entry, prefix, shortcut, resnet, tmp_path):
    state = {prefix + key.replace("downsample", shortcut): value for key, value in resnet.items()}
    state |= {key: torch.ones(1) for key in (f"{prefix}fc.0.weight", "head.0.weight", "module.encoder_k.conv1.weight")}
    torch.save({entry: state, "opt": argparse.Namespace(temp=0.1), "epoch": 3}, tmp_path / "last.pth")
    assert_same_weights(loaded(tmp_path / "last.pth", name="test_convnext").model.state_dict(), resnet)


def test_files_that_do_not_fit_say_why(resnet, tmp_path):
    cifar = {"encoder.conv1.weight": torch.ones(64, 3, 3, 3), "encoder.layer1.0.conv1.weight": torch.ones(1)}
    contents = {
        "CIFAR": {"model": cifar},
        r"1 tensors missing \(first: bn1.bias\)": {key: value for key, value in resnet.items() if key != "bn1.bias"},
        "unexpected.*name the file after it": {"other.weight": torch.ones(1)},
        "no weights": [1, 2],
        "refused": {"path": PurePosixPath("x")},
    }
    for message, content in contents.items():
        torch.save(content, tmp_path / "weights.pth")
        with pytest.raises(UserError, match=message):
            loaded(tmp_path / "weights.pth", name="test_resnet")


def test_a_damaged_config_is_refused_and_another_tools_is_ignored(resnet, tmp_path):
    save_file(resnet, file := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architectures": ["ResNetModel"]}')
    assert backbone_settings(str(file))["name"] == "resnet18"
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5,')
    with pytest.raises(UserError, match=r"config\.json cannot be read"):
        backbone_settings(str(file))


def test_timms_failure_to_convert_a_file_is_reported(tmp_path):
    save_file({"patch_embed.proj.weight": torch.ones(7)}, file := tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"missing.*timm could not convert the file either"):
        loaded(file, name="test_vit")


def test_missing_damaged_and_newer_files(tmp_path):
    file = tmp_path / "b.safetensors"
    with pytest.raises(UserError, match="no backbone file"):
        backbone_settings(str(file))
    with pytest.raises(UserError, match="must end in"):
        export_backbone(TimmBackbone("test_resnet", None), tmp_path / "b.pth")
    save_file({"w": torch.ones(9)}, file, {"layout": "mmconsistent-backbone", "format_version": "2"})
    with pytest.raises(UserError, match="Upgrade"):
        backbone_settings(str(file))
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match="cut off"):
        backbone_settings(str(file))


def test_a_run_starts_from_a_file_opens_without_it_and_serves_as_one(tmp_path):
    file = tmp_path / "b.safetensors"
    export_backbone(TimmBackbone("test_convnext", None, std=[0.1, 0.1, 0.1]), file)
    weights = load_file(file)
    recipe = small_recipe("cassava_linear_tiny", write_kaggle(tmp_path / "data"), tmp_path / "run", 1)
    load_recipe(recipe, backbone=file)
    StepRunner(recipe).train()
    assert_same_weights(loaded(tmp_path / "run").model.state_dict(), weights)
    file.unlink()
    encoder = restore_model(load_checkpoint(tmp_path / "run")).encoder
    assert_same_weights(encoder.backbone.model.state_dict(), weights)
    assert encoder.std.flatten().tolist() == pytest.approx([25.5] * 3)
