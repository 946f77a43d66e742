"""Consistent-Teacher semi-supervised detection. Importing this package registers its modules."""

from mmconsistent.backbones import TimmBackbone
from mmconsistent.detection.data.batches import DetectionBatches
from mmconsistent.detection.data.sets import DetectionData
from mmconsistent.detection.detectors.alignment import align_boxes
from mmconsistent.detection.detectors.anchor_head import IoUAnchorHead
from mmconsistent.detection.detectors.asa import ASAAssigner, asa_assign
from mmconsistent.detection.detectors.fam3d_head import FAM3DHead
from mmconsistent.detection.detectors.pyramid import ViTPyramid
from mmconsistent.detection.detectors.refined import RefinedDetector
from mmconsistent.detection.detectors.refiner import BoxRefiner
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.detection.scoring.evaluator import DetectionEvaluator
from mmconsistent.detection.teaching.filters import CountThreshold, FixedThreshold, GMMThreshold
from mmconsistent.detection.teaching.gmm import gmm_thresholds
from mmconsistent.detection.teaching.teachers import FrozenTeacher, FusedTeacher, MovingAverageTeacher
from mmconsistent.engine.ema import EMATeacherHook
from mmconsistent.engine.runner import StepRunner

__all__ = [
    "ASAAssigner",
    "BoxRefiner",
    "ConsistentTeacher",
    "CountThreshold",
    "DetectionBatches",
    "DetectionData",
    "DetectionEvaluator",
    "EMATeacherHook",
    "FAM3DHead",
    "FixedThreshold",
    "FrozenTeacher",
    "FusedTeacher",
    "GMMThreshold",
    "IoUAnchorHead",
    "MovingAverageTeacher",
    "RefinedDetector",
    "StepRunner",
    "TimmBackbone",
    "ViTPyramid",
    "align_boxes",
    "asa_assign",
    "gmm_thresholds",
]
