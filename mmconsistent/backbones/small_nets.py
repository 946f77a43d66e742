"""Networks for very small images, which timm lacks. They are registered there by name, and have no weights."""

from typing import Any

from timm.models import build_model_with_cfg, register_model
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn

default_cfgs = {
    "conv64f": {"mean": (0.5,) * 3, "std": (0.5,) * 3},
    "convnet3": {"mean": (0.5,) * 3, "std": (0.25,) * 3},
    "resnet18_cifar": {"mean": (0.5,) * 3, "std": (0.25,) * 3},
}


class _Stack(nn.Sequential):
    def forward_features(self, images: Tensor) -> Tensor:
        return self(images)


class Conv64F(_Stack):
    """The few-shot literature's four blocks. The first ``pools`` of them halve the map."""

    def __init__(self, pools: int = 2, num_classes: int = 0, in_chans: int = 3) -> None:
        super().__init__()
        for block in range(4):
            self.extend([nn.Conv2d(64 if block else in_chans, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64)])
            self.append(nn.LeakyReLU(0.2, inplace=True))
            if block < pools:
                self.append(nn.MaxPool2d(2))


class ConvNet3(_Stack):
    """The distillation literature's three blocks, with instance norm."""

    def __init__(self, width: int = 128, num_classes: int = 0, in_chans: int = 3) -> None:
        super().__init__()
        for block in range(3):
            self.extend([nn.Conv2d(width if block else in_chans, width, 3, padding=1), nn.GroupNorm(width, width)])
            self.extend([nn.ReLU(inplace=True), nn.AvgPool2d(2)])


@register_model
def conv64f(pretrained: bool = False, **settings: Any) -> nn.Module:
    return build_model_with_cfg(Conv64F, "conv64f", pretrained, **settings)


@register_model
def convnet3(pretrained: bool = False, **settings: Any) -> nn.Module:
    return build_model_with_cfg(ConvNet3, "convnet3", pretrained, **settings)


@register_model
def resnet18_cifar(pretrained: bool = False, **settings: Any) -> nn.Module:
    """ResNet-18 with a 3 × 3 stem that keeps the size."""
    model: Any = build_model_with_cfg(
        ResNet, "resnet18_cifar", pretrained, block=BasicBlock, layers=(2,) * 4, **settings
    )
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model
