"""The timm backbone that every task uses, and backbone files."""

from mmconsistent.backbones.files import backbone_settings, export_backbone
from mmconsistent.backbones.timm_backbone import TimmBackbone

__all__ = ["TimmBackbone", "backbone_settings", "export_backbone"]
