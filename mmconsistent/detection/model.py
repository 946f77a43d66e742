"""The semi-supervised detector: a teacher labels weak views, and a student learns them in strong views."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Annotated, Any

import torch
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmconsistent.backbones import FrozenBackbones
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Batch, Detector, Weights
from mmconsistent.detection.inference.detect import detect, look_once
from mmconsistent.detection.normalising import LossSums, add_normalised_gradients
from mmconsistent.detection.teaching.close_up import CloseUp
from mmconsistent.detection.teaching.health import pseudo_box_statistics, training_warnings
from mmconsistent.detection.teaching.learner import MAIN, Learner
from mmconsistent.detection.teaching.lessons import lessons, paint_out_ignored
from mmconsistent.detection.teaching.pseudo_labels import PseudoLabels, doubtful_boxes, set_targets, sparse_batch_factor
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.detection.teaching.starting import earlier_weights, weights_by_learner
from mmconsistent.detection.teaching.teachers import Classroom, Teacher, build_teacher
from mmconsistent.engine.ema import DEFAULT_DECAY, EMATeacherHook, check_decay, ema_decay, update_ema
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.engine.units import Decay, SettingsOf
from mmconsistent.errors import UserError, suggest
from mmconsistent.scoring.box_metrics import COCO_BOX_LIMIT, box_limit

ScheduleSettings = Annotated[Mapping[str, Any], SettingsOf(UnlabeledSchedule)]
Reduce = Callable[[Iterable[LossSums]], dict[str, Tensor]]  # a branch's passes -> its losses, and any "normaliser"


@MODELS.register_module()
class ConsistentTeacher(TrainableModel):
    """A student and a teacher. ``student`` is the main detector's network, and ``teacher`` its moving average.

    It also trains under MMEngine's own runner, on the branches that MMDetection's ``SemiBaseDetector`` takes.

    Args:
        detector: The settings of the main detector, of any kind in ``detectors/``.
        classes: The class names.
        pseudo_filter: ``GMMThreshold`` by default, ``CountThreshold`` or ``FixedThreshold``.
        unlabeled: Settings of ``UnlabeledSchedule``.
        ignore_above: A rejected detection that scores above this share of its class's threshold is trained neither
            as an object nor as background. None trains it as background, as published.
        predict_with: "teacher" for the student's moving average, or "student".
        mixup: The student learns blends of two strong views, in place of the views.
        mosaic_weight: Above 0, it also learns a mosaic of every four, at this share of the unlabelled weight.
        close_up: Settings of ``CloseUp``. None looks once, as published.
        teacher: One of those in ``teaching/teachers.py``; by default the student's moving average.
        ema_decay: The moving average's own share in each step.
        other_detectors: Further detectors by name, for stages to train. None as the settings means ``detector``'s.
    """

    task = "detection"
    student: Any
    teacher: Any
    started_trained: Tensor  # whether the run began from a detector of these classes, whose boxes are good at once

    def __init__(
        self,
        detector: Mapping[str, Any],
        classes: Sequence[str],
        pseudo_filter: Mapping[str, Any] | None = None,
        unlabeled: ScheduleSettings | None = None,
        ignore_above: float | None = None,
        predict_with: str = "teacher",
        data_preprocessor: Mapping[str, Any] | None = None,
        mixup: bool = False,
        mosaic_weight: float = 0.0,
        close_up: Mapping[str, Any] | None = None,
        teacher: Mapping[str, Any] | None = None,
        ema_decay: Decay = DEFAULT_DECAY,
        other_detectors: Mapping[str, Mapping[str, Any] | None] | None = None,
    ) -> None:
        super().__init__(data_preprocessor)
        if predict_with not in ("teacher", "student"):
            raise UserError(f"model.predict_with is 'teacher' or 'student', not '{predict_with}'.")
        self.classes, self.ignore_above, self.predict_with = tuple(classes), ignore_above, predict_with
        self.mixup, self.mosaic_weight = mixup, mosaic_weight
        self.ema_decay = check_decay(ema_decay, "model.ema_decay")
        self.look = look_once if close_up is None else call_with_settings(CloseUp, close_up, "model.close_up")

        others = other_detectors or {}
        if bad := [name for name in others if name == MAIN or not name.isidentifier()]:
            raise UserError(f"model.other_detectors cannot have the name '{bad[0]}'. Take one word, but not '{MAIN}'.")
        self.learners = {name: Learner(own or detector, classes) for name, own in {MAIN: detector, **others}.items()}
        self._like_main = [name for name, own in others.items() if not own]
        for role, network in self.learners[MAIN].networks().items():
            self.add_module(role, network)
        self.others = nn.ModuleDict({name: nn.ModuleDict(self.learners[name].networks()) for name in others})
        self.pseudo_filter = build(MODELS, pseudo_filter or {"type": "GMMThreshold"}, num_classes=len(classes))
        self.register_buffer("started_trained", torch.tensor(False))

        self._usual_teacher, self._usual_schedule = teacher, unlabeled or {}
        self.schedule = self._schedule_with(None)
        self._teaching: Teacher | None = None  # built when training starts, since it may read a file
        self._framing = Framing(1)  # a square, until a stage knows the data
        self._steps_to_average: int | None = None  # set while the moving average is a step behind

    # The stages.

    @property
    def students(self) -> list[str]:
        """The student of each stage so far."""
        return self.facts.get("students", [MAIN])

    @property
    def learner(self) -> Learner:
        return self.learners[self.students[-1]]

    @property
    def predictor(self) -> Detector:
        return self.learner.average if self.predict_with == "teacher" else self.learner.student

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        students = [stage.get("student", MAIN) for stage in stages]
        for position, (student, stage) in enumerate(zip(students, stages, strict=True)):
            if student not in self.learners:
                raise UserError(f"The model has no detector '{student}'. {suggest(student, self.learners)}")
            if self._schedule_with(stage.get("unlabeled")).weight > 0:
                self._build_teacher(stage.get("teacher"), students[: position + 1])

    def begin_stage(
        self,
        data: Any,
        resumed: bool,
        student: str = MAIN,
        teacher: Mapping[str, Any] | None = None,
        unlabeled: ScheduleSettings | None = None,
    ) -> None:
        """A stage's ``teacher`` replaces the model's, and its ``unlabeled`` is merged over the model's."""
        if not resumed:
            self.facts["students"] = [*self.facts.get("students", []), student]
            if (limit := box_limit(data.labeled)) > COCO_BOX_LIMIT:
                self.load_facts(self.facts | {"max_boxes": limit})
        if student != self.students[-1]:
            raise UserError(f"Cannot resume: this stage's student changed: {self.students[-1]} -> {student}.")
        for name, learner in self.learners.items():
            learner.set_trainable(name == student)
        for module in self.modules():
            if isinstance(module, FrozenBackbones):
                module.store_maps()
        self.pseudo_filter.begin_stage(data.labeled, resumed)
        self.schedule = self._schedule_with(unlabeled)
        if self.started_trained and student == MAIN:
            self.schedule = replace(self.schedule, start_step=0)
        self._teaching, self._framing = None, data.framing
        if self.schedule.weight > 0:
            self._teaching = self._build_teacher(teacher, self.students)
            self._check_teacher_files(self._teaching.fingerprints(), resumed)

    def load_facts(self, facts: Mapping[str, Any]) -> None:
        super().load_facts(facts)
        for learner in self.learners.values() if "max_boxes" in facts else ():
            for detector in (learner.student, learner.average):
                detector.widen_limits(max_boxes=facts["max_boxes"])

    def _schedule_with(self, changes: Mapping[str, Any] | None) -> UnlabeledSchedule:
        return call_with_settings(UnlabeledSchedule, {**self._usual_schedule, **(changes or {})}, "model.unlabeled")

    def _build_teacher(self, settings: Mapping[str, Any] | None, students: Sequence[str]) -> Teacher:
        finished = {name: self.learners[name] for name in students if name != students[-1]}
        classroom = Classroom(self.learners[students[-1]], finished, self._framing, self.look)
        return build_teacher(settings or self._usual_teacher, classroom)

    def _check_teacher_files(self, fingerprints: Mapping[str, str], resumed: bool) -> None:
        if resumed and sorted(self.facts.get("teacher_files", {}).values()) != sorted(fingerprints.values()):
            files = ", ".join({**self.facts.get("teacher_files", {}), **fingerprints})
            raise UserError(f"Cannot resume: the teacher's weights are not those that this stage began with ({files}).")
        self.facts["teacher_files"] = dict(fingerprints)

    # The weights.

    def train(self, mode: bool = True) -> "ConsistentTeacher":
        super().train(False)
        self.training = mode
        self.pseudo_filter.train(mode)
        self.learner.student.train(mode)
        return self

    def init_weights(self) -> None:
        for learner in self.learners.values():
            learner.start()

    def start_from_source(self, source: str, settings: Mapping[str, Any]) -> None:
        self._start(earlier_weights(source, self.learners[MAIN].student, settings))

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        self._start(weights_by_learner(weights, classes, self.learners))

    def _start(self, earlier: Mapping[str, Weights]) -> None:
        """Student and average both take the earlier average. The filter's queues stay empty."""
        for name, learner in self.learners.items():
            learner.start(earlier.get(name) or (earlier.get(MAIN) if name in self._like_main else None))
        self.started_trained.fill_(MAIN in earlier and set(self.classes) <= set(earlier[MAIN].classes))

    def required_hooks(self) -> list[Hook]:
        return [EMATeacherHook()]

    def move_teacher(self, decay: float | None = None) -> None:
        """Let the moving average follow the student's latest step, unless it has."""
        if self._steps_to_average is not None:
            decay = self.ema_decay if decay is None else decay
            if self.students.count(self.students[-1]) == 1:  # in a later stage the average is worth keeping
                decay = ema_decay(self._steps_to_average, decay)
            update_ema(self.learner.average.network, self.learner.student.network, decay)
            self._steps_to_average = None

    # The loss.

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        student = self.learner.student
        if student.syncs_in_loss and round(1 / step.weight, 6) % 1:
            raise UserError("This detector's loss needs batches.micro_batches to be a multiple of the ranks.")
        student.progress = step.index / max(1, step.total - 1)
        labeled, weak, strong = (
            [student.prepare(batch[branch]) for batch in micro_batches if batch[branch]]
            for branch in ("sup", "unsup_teacher", "unsup_student")
        )
        parameters = [parameter for parameter in student.network.parameters() if parameter.requires_grad]
        reduce = partial(add_normalised_gradients, parameters=parameters, step=step)
        losses, statistics = self._losses(labeled, weak, strong, step.index, reduce, step.autocast)
        return {"loss": sum(losses.values()), **losses, **statistics}

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = "tensor") -> Any:
        """MMDetection's interface. For "loss", both arguments are dicts of branches."""
        if mode != "loss":
            return self.predictor.network(inputs, data_samples, mode)
        step = MessageHub.get_current_instance().get_info("iter", 0)
        if step == 0:
            self._steps_to_average = 0
        self.move_teacher()  # MMEngine's runner has no hook but those in its config
        self._teaching = self._teaching or self._build_teacher(None, self.students)
        used = {"sup": True, "unsup_teacher": self.schedule.teacher_runs(step)}
        used["unsup_student"] = self.schedule.weight_at(step) > 0
        labeled, weak, strong = ([(inputs[name], data_samples[name])] if used[name] else [] for name in used)
        return self._losses(labeled, weak, strong, step, lambda passes: next(iter(passes)).normalised())[0]

    def _losses(
        self,
        labeled: list[Batch],
        weak: list[Batch],
        strong: list[Batch],
        step: int,
        reduce: Reduce,
        autocast: Callable[[], AbstractContextManager] = nullcontext,
    ) -> tuple[dict[str, Any], LogValues]:
        """The loss terms of a step, on either runner, and further values for the log."""
        student, weight = self.learner.student, self.schedule.weight_at(step) if strong else 0.0

        def passes(batches: list[Batch], weight: float | None = None) -> Iterator[LossSums]:
            for batch in batches:
                with autocast():
                    sums = student.loss_sums(batch)
                yield sums if weight is None else sums.scaled(weight * sparse_batch_factor(batch[1]))

        with autocast():
            labels = self.pseudo_labels(weak) if weak else []
        set_targets(labels, weak, strong)
        if self.ignore_above is not None and not student.heeds_ignored:
            strong = [paint_out_ignored(batch, student.input_format.pad_value) for batch in strong]
        sup = reduce(passes(labeled))
        matched = sup.pop("normaliser", 0.0)
        taught = lessons(strong, self.mixup, self.mosaic_weight) if strong else ()
        unsup = [reduce(passes(batches, share * weight)) for batches, share in taught]
        self._steps_to_average = step + 1

        losses = {f"sup_{name}": value for name, value in sup.items()}
        losses |= {f"unsup_{name}": sum((terms[name] for terms in unsup), torch.zeros_like(sup[name])) for name in sup}
        boxes = fmean(len(sample.gt_instances) for _, samples in labeled for sample in samples)
        statistics: LogValues = {"unlabeled_weight": weight, "boxes_per_image": boxes, "matched/labelled": matched}
        accepted = [found.boxes for found in labels]
        return losses, statistics | pseudo_box_statistics(accepted, self.pseudo_filter.thresholds, self.classes)

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        return training_warnings(recent, step, self.schedule)

    @torch.no_grad()
    def pseudo_labels(self, weak: Sequence[Batch]) -> list[PseudoLabels]:
        """What the teacher finds in each weak view, in that view's pixels, on the CPU."""
        assert self._teaching is not None
        detections = [found for batch in weak for found in self._teaching.find(batch)]
        accepted = self.pseudo_filter(detections)
        if self.ignore_above is None:
            return [PseudoLabels(boxes) for boxes in accepted]
        floors = self.ignore_above * self.pseudo_filter.thresholds.cpu()
        return [
            PseudoLabels(boxes, doubtful_boxes(found, boxes, floors))
            for found, boxes in zip(detections, accepted, strict=True)
        ]

    def pseudo_boxes_of(self, image: Sequence[View]) -> InstanceData:
        """The pseudo boxes of an image from ``Framing``, as ``detect`` gives them. In eval mode no threshold moves."""
        return detect(self.learner.student, [image], lambda _, weak: [one.boxes for one in self.pseudo_labels([weak])])[
            0
        ]
