"""The semi-supervised detector: a teacher labels weak views, and a student learns them in strong views."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any

import torch
from mmdet.models import SingleStageDetector
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.dense import Batch, complete_config, find_boxes, loss_sums, prepare_views
from mmconsistent.detection.detectors.dense_head import DenseHead
from mmconsistent.detection.normalising import LossSums, add_normalised_gradients
from mmconsistent.detection.teaching.close_up import CloseUp
from mmconsistent.detection.teaching.filters import CountThreshold
from mmconsistent.detection.teaching.health import training_warnings
from mmconsistent.detection.teaching.mixing import pseudo_mixup, pseudo_mosaic
from mmconsistent.detection.teaching.pseudo_labels import (
    PseudoLabels,
    doubtful_boxes,
    sparse_batch_factor,
    transfer_pseudo_boxes,
)
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.engine.units import SettingsOf
from mmconsistent.errors import UserError


@MODELS.register_module()
class ConsistentTeacher(TrainableModel):
    """Two copies of a one-stage detector. ``EMATeacherHook`` moves the teacher.

    It also trains under MMEngine's own runner, on the branches that MMDetection's ``SemiBaseDetector`` takes.

    Args:
        detector: The config of an MMDetection ``SingleStageDetector``. See ``complete_config`` for what it may omit.
        classes: The class names.
        pseudo_filter: ``GMMThreshold`` by default, ``CountThreshold`` or ``FixedThreshold``.
        unlabeled: Settings of ``UnlabeledSchedule``.
        ignore_above: A rejected detection that scores above this share of its class's threshold is left out of the
            class loss. None trains it as background, as published.
        predict_with: "teacher" or "student".
        mixup: The student learns blends of two strong views, in place of the views.
        mosaic_weight: Above 0, it also learns a mosaic of every four, at this share of the unlabelled weight.
        close_up: Settings of ``CloseUp``. None looks once, as published.
    """

    task = "detection"
    started_trained: Tensor  # whether the run began from a detector of these classes, whose boxes are good at once

    def __init__(
        self,
        detector: Mapping[str, Any],
        classes: Sequence[str],
        pseudo_filter: Mapping[str, Any] | None = None,
        unlabeled: Annotated[Mapping[str, Any], SettingsOf(UnlabeledSchedule)] | None = None,
        ignore_above: float | None = None,
        predict_with: str = "teacher",
        data_preprocessor: Mapping[str, Any] | None = None,
        mixup: bool = False,
        mosaic_weight: float = 0.0,
        close_up: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor)
        if predict_with not in ("teacher", "student"):
            raise UserError(f"model.predict_with is 'teacher' or 'student', not '{predict_with}'.")
        self.classes, self.ignore_above, self.predict_with = tuple(classes), ignore_above, predict_with
        self.detector_config = complete_config(detector, len(classes))
        self.student: SingleStageDetector = build(MODELS, copy.deepcopy(self.detector_config))
        self.teacher: SingleStageDetector = copy.deepcopy(self.student).requires_grad_(False).eval()
        self.pseudo_filter = build(MODELS, pseudo_filter or {"type": "GMMThreshold"}, num_classes=len(classes))
        self.schedule = call_with_settings(UnlabeledSchedule, unlabeled or {}, "model.unlabeled")
        self.mixup, self.mosaic_weight = mixup, mosaic_weight
        self.close_up = None if close_up is None else call_with_settings(CloseUp, close_up, "model.close_up")
        self.register_buffer("started_trained", torch.tensor(False))

    @property
    def predictor(self) -> SingleStageDetector:
        return getattr(self, self.predict_with)

    def train(self, mode: bool = True) -> "ConsistentTeacher":
        super().train(mode)
        self.teacher.eval()
        return self

    def init_weights(self) -> None:
        self.student.init_weights()
        self.teacher.load_state_dict(self.student.state_dict())

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        """Both detectors take the earlier teacher. Classes of the same name keep their outputs. Queues stay empty."""
        earlier = {key.removeprefix("teacher."): value for key, value in weights.items() if key.startswith("teacher.")}
        shared = [name for name in self.classes if name in classes]
        for key, own in self.student.state_dict().items():
            if key.startswith("bbox_head.cls_out.") and key in earlier and earlier[key].shape[1:] == own.shape[1:]:
                rows = own.cpu().clone().unflatten(0, (-1, len(self.classes)))  # (anchors, C, ...)
                earlier_rows = earlier[key].unflatten(0, (-1, len(classes)))
                if len(rows) == len(earlier_rows):
                    for name in shared:
                        rows[:, self.classes.index(name)] = earlier_rows[:, classes.index(name)]
                    earlier[key] = rows.flatten(0, 1)
        for detector in (self.student, self.teacher):
            load_weights(detector, earlier, "The earlier model")
        self.started_trained.fill_(len(shared) == len(self.classes))

    def begin_stage(self, data: Any, resumed: bool) -> None:
        if isinstance(self.pseudo_filter, CountThreshold):
            self.pseudo_filter.match(data.labeled)
        if self.started_trained:
            self.schedule = replace(self.schedule, start_step=0)

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if not isinstance(self.student.bbox_head, DenseHead) and round(1 / step.weight, 6) % 1:
            raise UserError("MMDetection's own heads need batches.micro_batches to be a multiple of the ranks.")

        def prepared(branch: str) -> list[Batch]:
            return [prepare_views(self.student, batch[branch]) for batch in micro_batches if batch[branch]]

        def passes(batches: list[Batch], weight: float | None = None) -> Iterator[LossSums]:
            for batch in batches:
                with step.autocast():
                    sums = loss_sums(self.student, batch)
                yield sums if weight is None else sums.scaled(weight * sparse_batch_factor(batch[1]))

        parameters = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        labeled, weak, strong = prepared("sup"), prepared("unsup_teacher"), prepared("unsup_student")
        with step.autocast():
            pseudo_boxes = self._label(weak, strong)
        sup = add_normalised_gradients(passes(labeled), parameters, step)
        matched = sup.pop("normaliser")
        weight = self.schedule.weight_at(step.index) if strong else 0.0
        unsup = [
            add_normalised_gradients(passes(batches, share * weight), parameters, step)
            for batches, share in (self._lessons(strong) if strong else [])
        ]

        losses: LogValues = {f"sup_{name}": value for name, value in sup.items()}
        losses |= {f"unsup_{name}": sum(terms[name] for terms in unsup) for name in sup}
        boxes = [len(sample.gt_instances) for _, samples in labeled for sample in samples]
        values = {"loss": sum(losses.values()), **losses, "unlabeled_weight": weight, "boxes_per_image": fmean(boxes)}
        return values | {"matched/labelled": matched} | self._pseudo_box_statistics(pseudo_boxes)

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        return training_warnings(recent, step, self.schedule)

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = "tensor") -> Any:
        """MMDetection's interface. For "loss", both arguments are dicts of branches."""
        if mode != "loss":
            return self.predictor(inputs, data_samples, mode)
        branch = {name: (inputs[name], data_samples[name]) for name in inputs}
        step = MessageHub.get_current_instance().get_info("iter", 0)
        sup = loss_sums(self.student, branch["sup"]).normalised()
        unsup = {name: torch.zeros_like(loss) for name, loss in sup.items()}
        weight = self.schedule.weight_at(step)
        if self.schedule.teacher_runs(step):
            self._label([branch["unsup_teacher"]], [branch["unsup_student"]])
        if weight > 0:
            for (batch,), share in self._lessons([branch["unsup_student"]]):
                factor = share * weight * sparse_batch_factor(batch[1])
                losses = loss_sums(self.student, batch).scaled(factor).normalised()
                unsup = {name: unsup[name] + losses[name] for name in unsup}
        return {f"sup_{name}": sup[name] for name in sup} | {f"unsup_{name}": unsup[name] for name in sup}

    @torch.no_grad()
    def pseudo_labels(self, weak: Sequence[Batch]) -> list[PseudoLabels]:
        """What the teacher finds in each weak view, in that view's pixels."""
        detections = [found for batch in weak for found in (self.close_up or find_boxes)(self.teacher, batch)]
        accepted = self.pseudo_filter(detections)
        if self.ignore_above is None:
            return [PseudoLabels(boxes) for boxes in accepted]
        floors = self.ignore_above * self.pseudo_filter.thresholds
        return [
            PseudoLabels(boxes, doubtful_boxes(found, boxes, floors))
            for found, boxes in zip(detections, accepted, strict=True)
        ]

    def pseudo_boxes_of(self, view: View) -> InstanceData:
        """A plain view's pseudo boxes, on the CPU, in the original's pixels. In eval mode no threshold moves."""
        found = self.pseudo_labels([prepare_views(self.teacher, [view])])[0].boxes.cpu()
        found.bboxes = transfer_boxes(found.bboxes, torch.tensor(view.matrix).inverse(), view.original_size[::-1])[0]
        return found

    def _label(self, weak: Sequence[Batch], strong: Sequence[Batch]) -> list[InstanceData]:
        """Make the pseudo boxes, and set them as the targets of the strong views, if those are loaded."""
        labels = self.pseudo_labels(weak) if weak else []
        weak_samples, strong_samples = ([s for _, samples in views for s in samples] for views in (weak, strong))
        for (boxes, doubtful), source, target in zip(labels, weak_samples, strong_samples, strict=False):
            target.gt_instances = transfer_pseudo_boxes(boxes, source, target)
            if doubtful is not None:
                target.ignored_instances = transfer_pseudo_boxes(doubtful, source, target)
        return [boxes for boxes, _ in labels]

    def _lessons(self, strong: list[Batch]) -> Iterator[tuple[list[Batch], float]]:
        """What the student learns from the strong views, each with its share of the weight and its own normaliser."""
        yield [pseudo_mixup(batch) for batch in strong] if self.mixup else strong, 1.0
        if self.mosaic_weight > 0:
            yield [pseudo_mosaic(batch) for batch in strong], self.mosaic_weight

    def _pseudo_box_statistics(self, pseudo_boxes: Sequence[InstanceData]) -> LogValues:
        if not pseudo_boxes:
            return {}
        thresholds = self.pseudo_filter.thresholds
        labels = torch.cat([found.labels for found in pseudo_boxes])
        per_image = torch.bincount(labels, minlength=len(self.classes)) / len(pseudo_boxes)
        return {
            "pseudo_boxes_per_image": per_image.sum(),
            "threshold": thresholds.sum() / (thresholds > 0).sum().clamp(min=1),
            **{f"thresholds/{name}": value for name, value in zip(self.classes, thresholds, strict=True)},
            **{f"pseudo_boxes/{name}": value for name, value in zip(self.classes, per_image, strict=True)},
        }
