"""Consistent-Teacher semi-supervised detection. Importing this package registers its modules."""

from mmconsistent.backbones import TimmBackbone
from mmconsistent.detection.alignment import align_boxes
from mmconsistent.detection.anchor_head import IoUAnchorHead
from mmconsistent.detection.asa import ASAAssigner, asa_assign
from mmconsistent.detection.batches import DetectionBatches
from mmconsistent.detection.data import DetectionData
from mmconsistent.detection.evaluator import DetectionEvaluator
from mmconsistent.detection.fam3d_head import FAM3DHead
from mmconsistent.detection.gmm import gmm_thresholds
from mmconsistent.detection.pseudo_filters import CountThreshold, FixedThreshold, GMMThreshold
from mmconsistent.detection.teacher_student import ConsistentTeacher
from mmconsistent.engine.ema import EMATeacherHook
from mmconsistent.engine.runner import StepRunner

__all__ = [
    "ASAAssigner",
    "ConsistentTeacher",
    "CountThreshold",
    "DetectionBatches",
    "DetectionData",
    "DetectionEvaluator",
    "EMATeacherHook",
    "FAM3DHead",
    "FixedThreshold",
    "GMMThreshold",
    "IoUAnchorHead",
    "StepRunner",
    "TimmBackbone",
    "align_boxes",
    "asa_assign",
    "gmm_thresholds",
]
