"""Any of MMDetection's detectors, from its model config."""

from mmconsistent.detection.detectors.mmdetection.choosing import shipped_model
from mmconsistent.detection.detectors.mmdetection.detector import MMDetectionDetector

__all__ = ["MMDetectionDetector", "shipped_model"]
