"""The timm backbone that every task uses, and backbone files."""

from mmconsistent.backbones import small_nets  # noqa: F401  (registers them with timm)
from mmconsistent.backbones.files import backbone_settings, export_backbone
from mmconsistent.backbones.frozen import FrozenBackbones
from mmconsistent.backbones.timm_backbone import TimmBackbone

__all__ = ["FrozenBackbones", "TimmBackbone", "backbone_settings", "export_backbone"]
