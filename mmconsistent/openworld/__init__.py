"""Few-shot learning, novel-class discovery and dataset distillation. Importing this package registers their parts."""

from mmconsistent.openworld.discovery.batches import DiscoveryBatches
from mmconsistent.openworld.discovery.data import DiscoveryData
from mmconsistent.openworld.discovery.evaluator import DiscoveryEvaluator
from mmconsistent.openworld.discovery.graph_batches import GraphBatches
from mmconsistent.openworld.discovery.model import Discoverer
from mmconsistent.openworld.distillation.batches import DistillationBatches
from mmconsistent.openworld.distillation.evaluator import DistillationEvaluator
from mmconsistent.openworld.distillation.model import Distiller
from mmconsistent.openworld.fewshot.data import FewShotData
from mmconsistent.openworld.fewshot.episodes import EpisodeBatches
from mmconsistent.openworld.fewshot.evaluator import EpisodeEvaluator
from mmconsistent.openworld.fewshot.learner import FewShotLearner
from mmconsistent.openworld.samples import SampleData

__all__ = [
    "Discoverer",
    "DiscoveryBatches",
    "DiscoveryData",
    "DiscoveryEvaluator",
    "DistillationBatches",
    "DistillationEvaluator",
    "Distiller",
    "EpisodeBatches",
    "EpisodeEvaluator",
    "FewShotData",
    "FewShotLearner",
    "GraphBatches",
    "SampleData",
]
