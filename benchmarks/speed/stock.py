"""The baseline: Consistent-Teacher put together from stock MMDetection 3.3 and scikit-learn, on our network."""

import copy
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmdet.models import SemiBaseDetector
from mmdet.models.task_modules import DynamicSoftLabelAssigner
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader

from mmconsistent.detection.detectors.mmdetection.config import complete_config
from mmconsistent.detection.teaching.filters import push_scores, shortlist
from mmconsistent.engine.config import nested_dicts


class StockAssigner(DynamicSoftLabelAssigner):
    def assign_batch(self, priors, logits, boxes, targets, valid):
        gt_index, iou = torch.full_like(valid, -1, dtype=torch.long), torch.zeros_like(valid, dtype=torch.float32)
        for image, (truth, cells) in enumerate(zip(targets, valid, strict=True)):
            predictions = InstanceData(
                priors=priors[cells][:, [0, 1, 2, 2]],
                scores=logits[image, cells].detach(),
                bboxes=boxes[image, cells].detach(),
            )
            with torch.autocast(priors.device.type, enabled=False):
                result = self.assign(predictions, truth)
            gt_index[image, cells], iou[image, cells] = result.gt_inds - 1, result.max_overlaps.clamp(min=0)
        return gt_index, iou


def sklearn_threshold(queue: np.ndarray) -> float:
    scores = queue[queue > 0][:, None].astype(np.float64)
    if len(scores) < 4:
        return 0.0
    start = {
        "weights_init": [0.5, 0.5],
        "means_init": [scores.min(0), scores.max(0)],
        "precisions_init": np.ones((2, 1, 1)),
    }
    mixture = GaussianMixture(2, **start).fit(scores)
    positive = scores[mixture.predict(scores) == 1]
    return float(positive[mixture.score_samples(positive).argmax(), 0]) if len(positive) else 0.0


class StockTeacher(SemiBaseDetector):
    """Only the classes that a step finds are fitted again."""

    def __init__(self, detector: dict, queues: torch.Tensor) -> None:
        config = complete_config(detector, len(queues))
        preprocessor = config.data_preprocessor | {"bgr_to_rgb": True}
        with DefaultScope.overwrite_default_scope("mmdet"):
            super().__init__(
                config,
                semi_train_cfg=ConfigDict(unsup_weight=2.0, cls_pseudo_thr=0.0),
                data_preprocessor={"type": "MultiBranchDataPreprocessor", "data_preprocessor": preprocessor},
            )
        self.student.bbox_head.assigner = StockAssigner(topk=13, iou_weight=2.0)
        self.register_buffer("queues", queues.clone())

    @torch.no_grad()
    def get_pseudo_instances(self, inputs, samples):
        samples, info = super().get_pseudo_instances(inputs, samples)
        listed = [own[shortlist(own.scores, own.bboxes)] for own in (sample.gt_instances for sample in samples)]
        joined = InstanceData.cat(listed)
        self.queues.copy_(push_scores(self.queues, joined.scores.float(), joined.labels))
        thresholds = torch.zeros_like(self.queues[:, 0])
        for label in joined.labels.unique().tolist():
            thresholds[label] = sklearn_threshold(self.queues[label].cpu().numpy())
        for sample, own in zip(samples, listed, strict=True):
            sample.gt_instances = own[own.scores > thresholds[own.labels]]
        return samples, info


def stock_loader(recipe: Config, workers: int) -> DataLoader:
    """MMDetection's own semi-supervised data config, on the recipe's images, sizes and pass."""
    shipped = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/_base_/datasets/semi_coco_detection.py")
    loader, views = copy.deepcopy(shipped.train_dataloader), recipe.batches.views
    loader.update(num_workers=workers, persistent_workers=False)
    counts = [recipe.batches[pool] // recipe.batches.micro_batches for pool in ("labeled", "unlabeled")]
    loader.batch_size = loader.sampler.batch_size = sum(counts)
    loader.sampler.source_ratio = counts
    for dataset in loader.dataset.datasets:
        dataset.update(
            data_root=recipe.data.root, ann_file=recipe.data.train.labels, data_prefix={"img": recipe.data.train.images}
        )
    for part in nested_dicts(loader):
        if part.get("type") == "RandomResize":
            part["scale"] = [(views.long_side, side) for side in views.short_side]
    mmdet.utils.register_all_modules()
    return Runner.build_dataloader(loader, seed=0)
