"""The teachers that a config's ``model.teacher``, or a stage's, can name."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmconsistent.data.class_matching import respelled
from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Batch, Detector
from mmconsistent.detection.inference.detect import Look, detect
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.detection.teaching.fusion import fuse_boxes
from mmconsistent.detection.teaching.learner import Learner
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError, suggest
from mmconsistent.inference.tiles import Window

Source = tuple[str, Window | None]  # a file, and the part of it that a view shows


@dataclass(frozen=True)
class Classroom:
    """What a teacher is built for."""

    student: Learner
    finished: Mapping[str, Learner]  # the other detectors that earlier stages have trained
    framing: Framing  # that of the validation images
    look: Look


class Teacher(ABC):
    classes: set[str]  # those of the student's that it can find

    @abstractmethod
    def find(self, weak: Batch) -> list[InstanceData]:
        """Detections in each weak view's pixels, best first, labelled by the student's classes, on the CPU."""

    def fingerprints(self) -> dict[str, str]:
        """A hash of the weights of each file that it has read."""
        return {}


def build_teacher(settings: Mapping[str, Any] | None, classroom: Classroom) -> Teacher:
    teacher = build(MODELS, settings or {"type": "MovingAverageTeacher"}, classroom=classroom)
    if unknown := [name for name in classroom.student.student.classes if name not in teacher.classes]:
        raise UserError(
            f"The teacher has no class '{unknown[0]}', so the student would learn those objects as background. Rename "
            "the class, or put the teacher in a FusedTeacher with a MovingAverageTeacher."
        )
    return teacher


@MODELS.register_module()
class MovingAverageTeacher(Teacher):
    """The student's own moving average.

    Args:
        image_size: The long side at which it reads each unlabelled image. None looks at the weak view, as published.
    """

    def __init__(self, classroom: Classroom, image_size: Pixels | None = None) -> None:
        self.detector, self.look = classroom.student.average, classroom.look
        self.framing = image_size and classroom.framing.resized(image_size)
        self.classes = set(self.detector.classes)

    def find(self, weak: Batch) -> list[InstanceData]:
        if not self.framing:
            return self.look(self.detector, weak)
        found = detect(self.detector, [_reread(self.framing, _source_of(sample)) for sample in weak[1]], self.look)
        return [_in_view(boxes, sample) for boxes, sample in zip(found, weak[1], strict=True)]


@MODELS.register_module()
class FrozenTeacher(Teacher):
    """A detector that no longer trains. It looks at each image once, when that is first drawn, and keeps the boxes.

    Args:
        student: The name of an earlier stage's student, whose moving average teaches.
        file: Or any model that ``predict`` takes. Its classes are matched by name.
        image_size: The long side at which it reads each image. None takes the one that it is scored at.
    """

    def __init__(
        self,
        classroom: Classroom,
        student: str | None = None,
        file: str | None = None,
        image_size: Pixels | None = None,
    ) -> None:
        learner, self.file, self.look = classroom.student.student, file, classroom.look
        if file is not None and student is None:
            opened = DetectorPredictor(open_model(file))
            pixel_range = opened.framing.pixel_range or classroom.framing.pixel_range
            self.detector, framing = opened.detector, replace(opened.framing, pixel_range=pixel_range)
            self.detector.network.to(learner.device)
            self.detector.widen_limits(max_boxes=learner.post_processor.max_per_img)
        elif student is None or file is not None:
            raise UserError("A FrozenTeacher takes either 'student' or 'file'.")
        elif student in classroom.finished:
            self.detector, framing = classroom.finished[student].average, classroom.framing
        else:
            raise UserError(
                f"A FrozenTeacher's student must have been trained by an earlier stage, and must not be this stage's. "
                f"'{student}' is not such a one. {suggest(student, classroom.finished) if classroom.finished else ''}"
            )
        self.framing = framing.resized(image_size) if image_size else framing
        names = respelled(self.detector.classes, learner.classes)
        self.classes = set(learner.classes) & set(names)
        self._labels = np.array([learner.classes.index(name) if name in self.classes else -1 for name in names])
        self._kept: dict[Source, np.ndarray] = {}  # (K, 6) box, score and label of each image

    def find(self, weak: Batch) -> list[InstanceData]:
        results = []
        for sample in weak[1]:
            rows = torch.tensor(self._rows(_source_of(sample)))
            results.append(
                _in_view(InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long()), sample)
            )
        return results

    def fingerprints(self) -> dict[str, str]:
        return {} if self.file is None else {self.file: _weights_hash(self.detector)}

    def _rows(self, source: Source) -> np.ndarray:
        if source not in self._kept:
            # Alone and in float32, so that a resumed run finds the same boxes to the last bit.
            with torch.autocast(self.detector.device.type, enabled=False):
                found = detect(self.detector, [_reread(self.framing, source)], self.look)[0].numpy()
            rows = np.column_stack([found.bboxes, found.scores, self._labels[found.labels]]).astype(np.float32)
            self._kept[source] = rows[rows[:, 5] >= 0]
        return self._kept[source]


@MODELS.register_module()
class FusedTeacher(Teacher):
    """Several teachers, whose boxes are merged by ``fuse_boxes``. It pays most when they are unlike each other."""

    def __init__(self, classroom: Classroom, teachers: Sequence[Mapping[str, Any]], iou_threshold: float = 0.55):
        if len(teachers) < 2:
            raise UserError(f"A FusedTeacher needs at least two teachers, not {len(teachers)}.")
        self.members: list[Teacher] = [build(MODELS, settings, classroom=classroom) for settings in teachers]
        self.iou_threshold, student = iou_threshold, classroom.student.student
        self.classes = {name for member in self.members for name in member.classes}
        voters = [sum(name in member.classes for member in self.members) for name in student.classes]
        self.voters = torch.tensor(voters)

    def find(self, weak: Batch) -> list[InstanceData]:
        per_image = zip(*(member.find(weak) for member in self.members), strict=True)
        return [fuse_boxes(found, self.voters, self.iou_threshold) for found in per_image]

    def fingerprints(self) -> dict[str, str]:
        return {file: digest for member in self.members for file, digest in member.fingerprints().items()}


def _source_of(sample: DetDataSample) -> Source:
    if not sample.get("img_path"):
        raise UserError("This teacher reads each unlabelled image itself. Put 'img_path' in the pipeline's meta_keys.")
    return str(sample.img_path), sample.get("window")


def _reread(framing: Framing, source: Source) -> list[View]:
    path, window = source
    return framing.read(path) if window is None else [framing.view(framing.photo(path).crop(window))]


def _in_view(found: InstanceData, view: DetDataSample) -> InstanceData:
    """From the file's pixels to the view's."""
    boxes, kept = transfer_boxes(found.bboxes, torch.tensor(view.homography_matrix), view.img_shape[:2])
    return InstanceData(bboxes=boxes[kept], scores=found.scores[kept], labels=found.labels[kept])


def _weights_hash(detector: Detector) -> str:
    digest = hashlib.sha256()
    for tensor in detector.network.state_dict().values():
        digest.update(tensor.cpu().double().numpy().tobytes())
    return digest.hexdigest()[:12]
