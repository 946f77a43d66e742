"""Contrastive pre-training: SupCon, KCL and TSC with labels, UniCLR without. Importing this registers their parts."""

from mmconsistent.classification.embedding_metrics import silhouettes, tsc_metrics
from mmconsistent.contrastive import lars  # noqa: F401  (registers the optimiser)
from mmconsistent.contrastive.box_contrast import BoxContrast
from mmconsistent.contrastive.box_evaluator import BoxEvaluator
from mmconsistent.contrastive.classifier import ContrastiveClassifier
from mmconsistent.contrastive.data import BoxData
from mmconsistent.contrastive.kcl_loss import kcl_loss, tsc_loss
from mmconsistent.contrastive.scenes import SceneData
from mmconsistent.contrastive.supcon import SupCon, supcon_loss
from mmconsistent.contrastive.targets import match_targets, uniform_targets
from mmconsistent.contrastive.tsc import TSC
from mmconsistent.contrastive.uniclr import UniCLR
from mmconsistent.contrastive.uniclr_loss import sim_affinity, sim_trace, sim_whitening
from mmconsistent.contrastive.unlabeled import UnlabeledBatches, UnlabeledData
from mmconsistent.contrastive.unlabeled_evaluator import UnlabeledEvaluator
from mmconsistent.contrastive.windows import WindowBatches

__all__ = [
    "TSC",
    "BoxContrast",
    "BoxData",
    "BoxEvaluator",
    "ContrastiveClassifier",
    "SceneData",
    "SupCon",
    "UniCLR",
    "UnlabeledBatches",
    "UnlabeledData",
    "UnlabeledEvaluator",
    "WindowBatches",
    "kcl_loss",
    "match_targets",
    "silhouettes",
    "sim_affinity",
    "sim_trace",
    "sim_whitening",
    "supcon_loss",
    "tsc_loss",
    "tsc_metrics",
    "uniform_targets",
]
