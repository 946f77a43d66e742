"""One of MMDetection's networks behind the ``Detector`` interface."""

import copy
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmdet.models import BaseDetector, BBoxHead, SSDHead, YOLOV3Head
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.base import Batch, ClassRows, Detector, DetectorChoice, ForeignModel, Weights
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph
from mmconsistent.detection.detectors.mmdetection.choosing import choose_config
from mmconsistent.detection.detectors.mmdetection.config import (
    complete_config,
    has_our_backbone,
    input_format,
    screen_config,
    swap_backbone,
)
from mmconsistent.detection.detectors.mmdetection.export import write_plain_detector
from mmconsistent.detection.detectors.mmdetection.graph import StockGraph
from mmconsistent.detection.detectors.mmdetection.meaning import check_same_stock_meaning
from mmconsistent.detection.detectors.mmdetection.opening import open_checkpoint, read_for
from mmconsistent.detection.detectors.mmdetection.parts import PLAIN_TYPES, has_class
from mmconsistent.detection.detectors.mmdetection.pretrained import load_source, take_out_sources
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.checkpoint import RESTORING
from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.mmcv_ops import check_ops
from mmconsistent.engine.registry import MODELS, build, find_registered, is_registered
from mmconsistent.errors import UserError

CANDIDATES_PER_BOX = 3  # of each level, so that NMS has enough to choose from in a crowded image
_BOX_LOSS = re.compile("bbox|iou|dfl|wh|xy|pts|off|grid")
_YOLO_BOX_ROWS = 5


class MMDetectionDetector(Detector):
    network: Any
    export_suffix = ".pth"
    plain_types = PLAIN_TYPES
    syncs_in_loss = True

    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        super().__init__(settings, classes)
        backbone = build(MODELS, settings["backbone"]) if RESTORING.get() and has_our_backbone(settings) else None
        self.config = complete_config(settings, len(classes), backbone)
        self._sources = take_out_sources(self.config)
        self.network = build_network(self.config, backbone)
        self.input_format = input_format(self.config)

    @classmethod
    def builds(cls, settings: Mapping[str, Any]) -> bool:
        name = settings.get("type")
        kind = is_registered(MODELS, name) and find_registered(MODELS, name)
        return isinstance(kind, type) and issubclass(kind, BaseDetector)

    @classmethod
    def choose(cls, name: str, batch_size: int) -> DetectorChoice | None:
        return choose_config(name, batch_size)

    @classmethod
    def open(cls, name: str) -> ForeignModel | None:
        return open_checkpoint(name)

    @classmethod
    def screen(cls, settings: dict[str, Any]) -> None:
        screen_config(settings)

    @classmethod
    def set_backbone(cls, settings: dict[str, Any], backbone: Mapping[str, Any]) -> None:
        swap_backbone(settings, backbone)

    def init_weights(self) -> None:
        self.network.init_weights()
        for source in self._sources:
            load_source(self.network, source)

    def class_tensors(self) -> Mapping[str, ClassRows]:
        """The tensors that grow when the network gets one more class."""
        with torch.random.fork_rng(devices=[]):
            grown = build_network(complete_config(self.config, len(self.classes) + 1)).state_dict()
        return {
            key: self._class_rows(key, len(tensor), len(grown[key]) - len(tensor))
            for key, tensor in self.network.state_dict().items()
            if tensor.shape[:1] != grown[key].shape[:1]
        }

    def _class_rows(self, key: str, rows: int, growth: int) -> ClassRows:
        path = key.split(".")[:-1]
        owners = [self.network.get_submodule(".".join(path[:depth])) for depth in range(1, len(path) + 1)]
        further = rows - growth * len(self.classes)
        if any(isinstance(owner, BBoxHead) for owner in owners):
            return ClassRows(trailing=further, per_class=growth)
        before = _YOLO_BOX_ROWS if isinstance(owners[0], YOLOV3Head) else 0
        return ClassRows(before=before, after=further // growth - before)  # ``growth`` is the number of anchors

    @classmethod
    def check_start(cls, earlier: Mapping[str, Any], own: Mapping[str, Any], source: str) -> None:
        check_same_stock_meaning(earlier, own, source)

    def read_weights(self, name: str) -> Weights | None:
        return read_for(self, self.config, name)

    def take_weights(self, earlier: Weights) -> None:
        """MMDetection's layers get their first weights, such as a new class's low prior, only in ``init_weights``."""
        self.network.backbone.is_init = True  # which MMEngine then passes over
        self.network.init_weights()
        super().take_weights(earlier)

    def loss_sums(self, batch: Batch) -> LossSums:
        """MMDetection's heads normalise within the pass. Their terms, which vary by batch, fold into two or three."""
        MessageHub.get_current_instance().runtime_info.setdefault("epoch", 0)  # TOOD asks
        with self._running(batch) as (images, samples):
            losses = self.network.loss(images, samples)
        names = ("loss_cls", "loss_bbox", *(["loss_rpn"] if "rpn_head" in self.config else []))
        terms = dict.fromkeys(names, images.new_zeros(()))
        for name, values in losses.items():
            if "loss" in name:
                fold = "loss_rpn" if "rpn" in name else "loss_bbox" if _BOX_LOSS.search(name) else "loss_cls"
                terms[fold] = terms[fold] + sum(v.mean() for v in ([values] if isinstance(values, Tensor) else values))
        return LossSums(terms, images.new_ones(()))

    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        """Some heads sort nothing, or have no limits of their own."""
        with self._running(batch) as (images, samples):
            results = self.network.predict(images, samples, rescale=False)
        limits, detections = self.post_processor, []
        for found in (result.pred_instances.cpu() for result in results):
            order = found.scores.argsort(descending=True, stable=True)[: limits.max_per_img]
            kept = order[found.scores[order] > limits.score_thr] if self._cuts_no_scores else order
            boxes = get_box_tensor(found.bboxes)
            detections.append(InstanceData(bboxes=boxes[kept], scores=found.scores[kept], labels=found.labels[kept]))
        return detections

    @contextmanager
    def _running(self, batch: Batch) -> Iterator[Batch]:
        """A copy of the batch for the network, which writes into samples.

        Only backbone and neck take mixed precision, since the heads keep coordinates in their features' type.
        """
        images = self._large_enough(batch[0]).contiguous()
        samples = [_own_copy(sample, tuple(images.shape[2:])) for sample in batch[1]]
        device, extract = images.device.type, self.network.extract_feat
        if not torch.is_autocast_enabled(device):
            yield images, samples
            return
        in_half = torch.autocast(device)(extract)
        self.network.extract_feat = lambda inputs: tuple(level.float() for level in in_half(inputs))
        try:
            with torch.autocast(device, enabled=False):
                yield images, samples
        finally:
            del self.network.extract_feat

    def _large_enough(self, images: Tensor) -> Tensor:
        """DINO picks its queries among the cells, and SSD's last layers use up the size that it was made for."""
        config, (height, width) = self.config, images.shape[2:]
        least = (config.get("bbox_head") or {}).get("anchor_generator", {}).get("input_size", 0)
        if config.get("as_two_stage"):
            strides = [64 >> level for level in range(self.network.num_feature_levels)]
            if sum(math.ceil(height / each) * math.ceil(width / each) for each in strides) < self._queries:
                least = math.ceil(math.sqrt(self._queries / sum(each**-2 for each in strides)))
        if least <= min(height, width):
            return images
        return self.input_format.pad(images, (max(height, least), max(width, least)))

    @property
    def _queries(self) -> int:
        """0 for a detector that ends in NMS."""
        return getattr(self.network, "num_queries", (self.config.get("rpn_head") or {}).get("num_proposals", 0))

    @property
    def _cuts_no_scores(self) -> bool:
        return "nms" not in self._test_cfgs[0]

    @property
    def _test_cfgs(self) -> tuple[Any, Any]:
        """The last stage's: in the network, and in the config."""
        if "roi_head" in self.config:
            return self.network.roi_head.test_cfg, self.config.test_cfg.rcnn
        return self.network.bbox_head.test_cfg, self.config.test_cfg

    @property
    def post_processor(self) -> PostProcessor:
        own = self._test_cfgs[0]
        nms = {"iou_threshold": (own.get("nms") or {}).get("iou_threshold", 1.0)}
        limits = {"score_thr": own.get("score_thr", 0.0), "max_per_img": own.get("max_per_img", self._queries or 100)}
        return PostProcessor(own.get("nms_pre", -1), nms=nms, **limits)

    def set_limits(self, min_score: float, max_boxes: int) -> None:
        own = self.post_processor
        if self._queries:  # such a head fails when it is asked for more
            max_boxes = min(max_boxes, max(self._queries, own.max_per_img))
        limits = {"score_thr": min_score, "max_per_img": max_boxes}
        if max_boxes > own.max_per_img and own.nms_pre > 0:
            limits["nms_pre"] = max(own.nms_pre, CANDIDATES_PER_BOX * max_boxes)
        for test_cfg in self._test_cfgs:
            test_cfg.update(limits)

    def candidates(self, images: Tensor) -> Candidates:
        return StockGraph(self).raw(images, images.shape[2:]).candidates()

    def graph(self) -> DetectorGraph:
        return StockGraph(self)

    def export(self, out: Path, framing: Framing) -> Collection[Path]:
        if has_class(self.config.get("bbox_head"), "CenterNetHead"):
            raise UserError("MMDetection runs a CenterNet only on images that are padded otherwise than in training.")
        return write_plain_detector(self.network, self.config, self.classes, framing, out)


def build_network(config: ConfigDict, backbone: nn.Module | None = None) -> nn.Module:
    """Batch norm is synchronised on GPUs only, since torch cannot do it on CPUs."""
    config = copy.deepcopy(config)
    for part in nested_dicts(config):
        if has_class(part, "MMSyncBN"):  # mmcv's compiled form of the same
            part.type = "SyncBN"
    if backbone is not None:  # it is built already
        config.backbone = {"type": lambda: backbone}
    try:
        with DefaultScope.overwrite_default_scope("mmdet"):
            network = build(MODELS, config)
    except (AssertionError, AttributeError, KeyError, TypeError) as error:  # how MMDetection refuses a setting
        raise UserError(f"MMDetection cannot build this {config.type}: {error!r}") from error
    check_ops(network)
    if not torch.cuda.is_available():
        network = revert_sync_batchnorm(network)
    if isinstance(getattr(network, "bbox_head", None), SSDHead):
        network.bbox_head.loss_cls = None  # MMDetection 3.3 cannot predict without the attribute
    network.train()  # some backbones freeze their first stages only now
    return network


def _own_copy(sample: DetDataSample, batch_shape: tuple[int, ...]) -> DetDataSample:
    """The border is where CenterNet's own pipeline would have put the image."""
    own = DetDataSample(metainfo=sample.metainfo | {"batch_input_shape": batch_shape, "border": (0, 0, 0, 0)})
    if "gt_instances" in sample:
        own.gt_instances = InstanceData(**{key: value.clone() for key, value in sample.gt_instances.items()})
        own.ignored_instances = sample.get("ignored_instances", own.gt_instances[:0])
    return own
