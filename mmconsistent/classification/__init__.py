"""Image classification on any timm backbone. Importing this package registers its parts."""

from mmconsistent.classification.batches import ImageBatches
from mmconsistent.classification.classifier import Classifier
from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.distilling import DistillingClassifier
from mmconsistent.classification.evaluator import ClassificationEvaluator
from mmconsistent.classification.feature_batches import FeatureBatches
from mmconsistent.classification.losses import focal_loss
from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.classification.taught_batches import PseudoLabelBatches, TeacherBatches
from mmconsistent.data.submission import write_submission

__all__ = [
    "ClassificationData",
    "ClassificationEvaluator",
    "Classifier",
    "ClassifierPredictor",
    "DistillingClassifier",
    "FeatureBatches",
    "ImageBatches",
    "PseudoLabelBatches",
    "TeacherBatches",
    "focal_loss",
    "write_submission",
]
