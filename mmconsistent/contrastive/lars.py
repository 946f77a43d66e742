"""timm's LARS, under a name that configs can use. It adapts the rate only of parameters with weight decay."""

from mmengine.registry import OPTIMIZERS
from timm.optim import Lars

OPTIMIZERS.register_module("LARS", module=Lars)
