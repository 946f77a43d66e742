import copy

import pytest
import timm
import torch
from torch import nn

from mmconsistent.backbones import TimmBackbone
from mmconsistent.backbones.folding import fold_frozen_norms

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "resnetv2_18"])
def test_a_frozen_copy_skips_its_norms_and_computes_what_timm_does(name):
    plain = timm.create_model(name, num_classes=0)
    with torch.no_grad():
        for norm in (module for module in plain.modules() if isinstance(module, nn.BatchNorm2d)):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.copy_(torch.linspace(0.5, 1, len(tensor)))
    teacher = copy.deepcopy(TimmBackbone(name, weights=None, strides=None)).requires_grad_(False).eval()
    teacher.model.load_state_dict(plain.state_dict())
    with torch.profiler.profile() as profile:
        (features,) = teacher(IMAGES)
    torch.testing.assert_close(features, plain.eval().forward_features(IMAGES), atol=1e-3, rtol=1e-3)
    if name != "resnetv2_18":  # its norms come before their convolutions
        assert not any("batch_norm" in event.key for event in profile.key_averages())


def test_a_network_that_trains_keeps_timms_names_gradients_and_statistics():
    backbone, plain = (
        TimmBackbone("test_efficientnet", None, None),
        timm.create_model("test_efficientnet", num_classes=0),
    )
    assert list(backbone.model.state_dict()) == list(plain.state_dict())
    plain.load_state_dict(backbone.model.state_dict())
    for model in (backbone.model, plain):
        model.forward_features(IMAGES).square().mean().backward()
    torch.testing.assert_close(backbone.model.state_dict(), plain.state_dict())
    torch.testing.assert_close(backbone.model.conv_stem.weight.grad, plain.conv_stem.weight.grad)


@pytest.mark.parametrize(("stride", "groups", "is_exact"), [(2, 3, True), (1, 3, False), (2, 1, False)])
def test_only_a_strided_depthwise_convolution_leaves_bfloat16_to_train(stride, groups, is_exact):
    model = nn.Sequential(nn.Conv2d(3, 3, 3, stride, groups=groups), nn.BatchNorm2d(3)).eval()
    fold_frozen_norms(model, lambda: model(IMAGES))
    images = IMAGES.bfloat16().requires_grad_()
    (exact,) = torch.autograd.grad(model[0](images.float()).sum(), model[0].weight)
    with torch.autocast("cpu", torch.bfloat16):
        maps = model[0](images)
    assert maps.dtype == torch.bfloat16
    assert torch.equal(torch.autograd.grad(maps.sum(), model[0].weight)[0], exact) == is_exact


def test_a_norm_that_does_not_follow_its_neighbour_is_left_alone():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)).eval()
    before = copy.deepcopy(model.state_dict())
    fold_frozen_norms(model, lambda: model[0](model[1](IMAGES)))
    assert [type(layer) for layer in model] == [nn.Conv2d, nn.BatchNorm2d]
    torch.testing.assert_close(model.state_dict(), before)
