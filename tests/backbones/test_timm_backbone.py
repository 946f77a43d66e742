"""Pyramids, freezing, and a ViT's positions."""

import pytest
import timm
import torch

from mmconsistent.backbones import TimmBackbone
from mmconsistent.backbones.positions import resize_position_table
from mmconsistent.errors import UserError

SMALL_SWIN = {"embed_dim": 12, "depths": [2, 2, 2, 2], "num_heads": [1, 1, 2, 2]}
PYRAMIDS = [
    ("test_resnet", {}),
    ("test_efficientnet", {}),
    ("test_convnext", {}),
    ("swin_tiny_patch4_window7_224", SMALL_SWIN),
]


def trainable(backbone):
    return {name for name, parameter in backbone.model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(("name", "timm_args"), PYRAMIDS)
@pytest.mark.parametrize("size", [(32, 32), (96, 288)])
def test_pyramids_match_timms_own_at_any_multiple_of_32(name, timm_args, size):
    torch.manual_seed(0)
    backbone, images = TimmBackbone(name, None, timm_args=timm_args).eval(), torch.randn(1, 3, *size)
    maps = backbone(images)
    assert [tuple(each.shape[1:]) for each in maps] == [
        (channels, size[0] // stride, size[1] // stride)
        for channels, stride in zip(backbone.channels, (8, 16, 32), strict=True)
    ]
    sum(each.sum() for each in maps).backward()
    assert trainable(backbone) == {
        key for key, parameter in backbone.model.named_parameters() if parameter.grad is not None
    }
    if "swin" not in name:
        overlay = {"state_dict": backbone.model.state_dict(), "num_classes": 0}
        reference = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, features_only=True)
        torch.testing.assert_close(list(maps), reference.eval()(images)[-3:])


def test_swin_at_its_own_size_is_plain_timms_with_the_channels_first():
    name, images = "swin_tiny_patch4_window7_224", torch.linspace(-1, 1, 3 * 224**2).view(1, 3, 224, 224)
    backbone, plain = (
        TimmBackbone(name, None, timm_args=SMALL_SWIN).eval(),
        timm.create_model(name, num_classes=0, **SMALL_SWIN),
    )
    plain.load_state_dict(backbone.model.state_dict())
    torch.testing.assert_close(
        plain.norm(backbone(images)[-1].permute(0, 2, 3, 1)), plain.eval().forward_features(images)
    )


def test_frozen_stages_and_norms_survive_train():
    backbone = TimmBackbone("test_resnet", None, frozen_stages=1).train()
    assert {name.split(".")[0] for name in trainable(backbone)} == {"layer2", "layer3", "layer4"}
    assert (backbone.model.bn1.training, backbone.model.layer2[0].bn1.training) == (False, True)
    fixed = TimmBackbone("test_resnet", None, norm_eval=True, frozen_norm_affine=True).train()
    assert not fixed.model.layer2[0].bn1.training
    assert all(fixed.model.get_parameter(name).ndim == 4 for name in trainable(fixed))
    assert not any(name.startswith("stem") for name in trainable(TimmBackbone("test_convnext", None, frozen_stages=0)))


def test_partial_mode_trains_the_last_blocks_and_the_final_norm():
    with torch.device("meta"):
        vit_b = TimmBackbone("vit_base_patch16_224", None, strides=None)
    vit_b.train_last_blocks(10)
    assert sum(p.numel() for p in vit_b.model.blocks.parameters() if p.requires_grad) == 70_878_720
    assert {name for name in trainable(vit_b) if not name.startswith("blocks")} == {"norm.weight", "norm.bias"}
    assert [block.training for block in vit_b.train().model.blocks] == [False] * 2 + [True] * 10
    assert vit_b.mean == vit_b.std == (0.5, 0.5, 0.5)


def test_weight_decay_leaves_frozen_tensors_alone():
    backbone = TimmBackbone("test_vit", None, strides=None)
    backbone.train_last_blocks(2)
    before = {name: parameter.clone() for name, parameter in backbone.model.named_parameters()}
    backbone(torch.linspace(-1, 1, 3072).view(1, 3, 32, 32))[0][:, 0].sum().backward()
    torch.optim.AdamW(backbone.parameters(), weight_decay=0.5).step()
    assert {name for name, now in backbone.model.named_parameters() if not torch.equal(now, before[name])} == trainable(
        backbone
    )


def test_a_vits_map_holds_its_patch_tokens_alone_at_any_size():
    backbone, images = (
        TimmBackbone("test_vit", None, strides=None).eval(),
        torch.linspace(-1, 1, 9216).view(1, 3, 48, 64),
    )
    (feature_map,) = backbone(images)
    assert feature_map.shape[2:] == (3, 4)
    torch.testing.assert_close(feature_map.mean(dim=(2, 3)), backbone.model.forward_features(images)[:, 1:].mean(dim=1))


def test_a_model_of_one_size_gets_resized_images_and_is_no_pyramid():
    settings = {"name": "mixer_s32_224", "weights": None}
    assert TimmBackbone(**settings, strides=None)(torch.ones(1, 3, 40, 40))[0].shape[2:] == (7, 7)
    with pytest.raises(UserError, match="Take a pyramid"):
        TimmBackbone(**settings)


@pytest.mark.parametrize(("size", "tokens"), [(224, 197), (384, 577), (512, 1025)])
def test_a_new_position_table_trains_in_every_mode(size, tokens):
    torch.manual_seed(0)
    backbone = TimmBackbone("test_vit", None, strides=None, new_positions={"image_size": size})
    backbone.init_weights()
    backbone.train_last_blocks(0)
    assert backbone.model.pos_embed.shape[1] == tokens
    assert backbone.model.pos_embed.std().item() == pytest.approx(0.02, rel=0.03)
    assert trainable(backbone) == {"pos_embed"}


def test_resizing_a_position_table():
    by_row = torch.cat([torch.full((1,), 99.0), torch.arange(4.0).repeat_interleave(4)]).view(1, 17, 1)
    assert torch.equal(resize_position_table(by_row, (4, 4), (4, 4)), by_row)
    torch.testing.assert_close(resize_position_table(torch.ones(1, 17, 2), (4, 4), (6, 6)), torch.ones(1, 37, 2))
    resized = resize_position_table(by_row, (4, 4), (6, 9))[0, :, 0]
    grid = resized[1:].view(6, 9)
    assert resized[0] == 99
    torch.testing.assert_close(grid, grid[:, :1].expand(6, 9))
    assert (grid[:, 0].diff() > 0).all()


@pytest.mark.parametrize(
    "timm_args",
    [
        {"checkpoint_path": "weights"},
        {"pretrained": True},
        {"pretrained_cfg_overlay": {"file": "x"}},
        {"pretrained_strict": False},
        {"cache_dir": "x"},
        {"act_layer": "a/b.c"},
    ],
)
def test_timm_args_cannot_read_files_or_download(timm_args):
    with pytest.raises(UserError, match="timm_args cannot set"):
        TimmBackbone("test_resnet", None, timm_args=timm_args)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "Did you mean 'resnet50'"),
        ("resnet50.tv_in1", "resnet50.tv_in1k"),
        ("local-dir:resnet50", "no timm model"),
    ],
)
def test_wrong_names_get_a_suggestion(name, message):
    with pytest.raises(UserError, match=message):
        TimmBackbone(name, None)


def test_frozen_depthwise_freezes_those_kernels_alone():
    model = TimmBackbone("test_efficientnet", None, None, frozen_depthwise=True).model
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen == {name for name, _ in model.named_parameters() if "conv_dw" in name} != set()
