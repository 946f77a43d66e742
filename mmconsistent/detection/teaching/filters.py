"""Which of the teacher's detections become pseudo boxes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection.teaching.gmm import gmm_thresholds
from mmconsistent.engine.distributed import average_over_ranks, gather_rows
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.transfers import upload
from mmconsistent.engine.units import Steps
from mmconsistent.errors import UserError


def shortlist(scores: Tensor, boxes: Tensor, ratio: float = 1.0) -> Tensor:
    """A mask of one image's best round(ratio × Σ scores) + 1 detections, ties included, without empty boxes."""
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    if len(scores) == 0:
        return has_area
    last = (ratio * scores.sum() + 0.5).long().clamp(max=len(scores) - 1)
    return has_area & (scores > scores.sort(descending=True).values.gather(0, last[None]) - 1e-5)


def push_scores(queues: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """The (C, Q) queues with each class's new scores at the front, in the order given."""
    counts = torch.zeros_like(queues[:, 0], dtype=torch.long).scatter_add_(0, labels, torch.ones_like(labels))[:, None]
    by_class = torch.cat([scores[labels.argsort(stable=True)], scores.new_zeros(1)])  # never empty
    slots = torch.arange(queues.shape[1], device=queues.device)
    new = by_class[(counts.cumsum(0) - counts + slots).clamp(max=len(scores))]
    return torch.where(slots < counts, new, queues.gather(1, (slots - counts).clamp(min=0)))


def above_thresholds(detections: Sequence[InstanceData], thresholds: Tensor) -> list[InstanceData]:
    if detections:
        thresholds = thresholds.to(detections[0].scores.device)
    return [found[found.scores > thresholds[found.labels]] for found in detections]


class PseudoFilter(nn.Module):
    """It is called with the detections of each image, best first, and returns those that pass.

    In training the detections are on the CPU, while the buffers are on the model's device, as NCCL needs.
    """

    thresholds: Tensor  # (C,)

    def begin_stage(self, labeled: DetectionSet, resumed: bool) -> None:
        """A new stage has another teacher, so unless it is ``resumed``, the scores so far are forgotten."""


@MODELS.register_module()
class FixedThreshold(PseudoFilter):
    """Mean Teacher's filter: one score threshold for all classes."""

    has_thresholds = True

    def __init__(self, num_classes: int, threshold: float = 0.5) -> None:
        super().__init__()
        self.register_buffer("thresholds", torch.full((num_classes,), threshold), persistent=False)

    def forward(self, detections: Sequence[InstanceData]) -> list[InstanceData]:
        return above_thresholds(detections, self.thresholds)


@MODELS.register_module()
class GMMThreshold(PseudoFilter):
    """A threshold for each class, from a Gaussian mixture over the teacher's latest scores.

    There is one queue per class for the whole job. In training mode every rank must call this once a step, with all
    its images; in eval mode the queues stay as they are.
    """

    queues: Tensor  # (C, Q), newest first; 0 for an empty slot

    def __init__(self, num_classes: int, queue_size: int = 100, policy: str = "high", shortlist_ratio: float = 1.0):
        super().__init__()
        self.policy, self.shortlist_ratio = policy, shortlist_ratio
        self.register_buffer("queues", torch.zeros(num_classes, queue_size))
        self.register_buffer("thresholds", gmm_thresholds(self.queues, policy=policy))

    @property
    def has_thresholds(self) -> bool:
        return bool(self.queues.any())

    def begin_stage(self, labeled: DetectionSet, resumed: bool) -> None:
        if not resumed:
            self.thresholds.copy_(gmm_thresholds(self.queues.zero_(), policy=self.policy))

    @torch.no_grad()
    def forward(self, detections: Sequence[InstanceData]) -> list[InstanceData]:
        listed = [found[shortlist(found.scores, found.bboxes, self.shortlist_ratio)] for found in detections]
        if not self.training:
            return above_thresholds(listed, self.thresholds)
        rows = [torch.stack([found.scores.float(), found.labels.float()], 1).cpu() for found in listed]
        scores, labels = gather_rows(upload(torch.cat([torch.zeros(0, 2), *rows]), self.queues.device)).T
        self.queues.copy_(push_scores(self.queues, scores, labels.long()))
        thresholds = gmm_thresholds(self.queues.cpu(), policy=self.policy)
        self.thresholds.copy_(upload(thresholds, self.queues.device))
        return above_thresholds(listed, thresholds)


@MODELS.register_module()
class CountThreshold(PseudoFilter):
    """A threshold for each class at which the teacher keeps as many boxes an image as the labelled images have.

    It is called like ``GMMThreshold``.

    Args:
        ratio: Multiplies the labelled images' counts.
        min_score: No threshold falls below this, even if the unlabelled images hold far fewer objects.
        memory_steps: Earlier scores fade over about this many steps.
    """

    BINS = 200
    histograms: Tensor  # (C, BINS) faded counts of scores
    images: Tensor  # faded alike

    def __init__(self, num_classes: int, ratio: float = 1.0, min_score: float = 0.2, memory_steps: Steps = 50) -> None:
        super().__init__()
        self.ratio, self.min_score, self.kept = ratio, min_score, math.exp(-1 / max(1, memory_steps))
        self.wanted: Tensor | None = None  # (C,) boxes an image
        self.register_buffer("histograms", torch.zeros(num_classes, self.BINS))
        self.register_buffer("images", torch.zeros(()))
        self.register_buffer("thresholds", torch.ones(num_classes))

    @property
    def has_thresholds(self) -> bool:
        return bool(self.images > 0)

    def begin_stage(self, labeled: DetectionSet, resumed: bool) -> None:
        self.match(labeled)
        if not resumed:
            self.histograms.zero_()
            self.images.zero_()
            self.thresholds.fill_(1)

    def match(self, labeled: DetectionSet) -> None:
        counts = np.bincount(labeled.labels[~labeled.crowd], minlength=len(self.thresholds))
        self.wanted = self.thresholds.new_tensor(self.ratio * counts / len(labeled))

    @torch.no_grad()
    def forward(self, detections: Sequence[InstanceData]) -> list[InstanceData]:
        if self.training:
            if self.wanted is None:
                raise UserError("CountThreshold counts the labelled boxes, which only StepRunner shows it.")
            scores, labels = (torch.cat([found.get(key) for found in detections]) for key in ("scores", "labels"))
            bins = (scores * self.BINS).long().clamp(max=self.BINS - 1)
            counts = torch.bincount(labels * self.BINS + bins, minlength=self.histograms.numel())
            counts = upload(counts.float().view(-1, self.BINS), self.histograms.device)
            images = self.images.new_full((), len(detections))
            average_over_ranks([counts, images])
            self.histograms.mul_(self.kept).add_(counts)
            self.images.mul_(self.kept).add_(images)
            from_bin_up = self.histograms.flip(1).cumsum(1).flip(1) / self.images
            too_many = from_bin_up > self.wanted[:, None]
            self.thresholds.copy_((too_many.sum(1) / self.BINS).clamp(min=self.min_score))
        return above_thresholds(detections, self.thresholds)
