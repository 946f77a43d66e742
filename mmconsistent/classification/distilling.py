"""A head on a large frozen encoder, and a small network that learns from the two."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch.nn.functional as F
from torch import Tensor, nn

from mmconsistent.classification.classifier import Classifier, weights_below
from mmconsistent.classification.frozen_encoder import FrozenEncoder
from mmconsistent.engine.checks import check_choice
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.engine.units import SettingsOf
from mmconsistent.errors import UserError

FAST = "fast"
STUDENTS = ("head", FAST)
IMITATION_WEIGHT = 4.0


@MODELS.register_module()
class DistillingClassifier(Classifier):
    """It predicts with the large model. Each stage names its ``student``: the large model's "head", or "fast".

    The small model learns the large one's answers, and also its features, which say far more about each image.

    Args:
        backbone: A ``TimmBackbone`` that is a plain ViT.
        fast: The ``backbone`` and the ``head`` of the small model.
    """

    encoder_type = FrozenEncoder
    encoder: FrozenEncoder

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        fast: Annotated[Mapping[str, Any], SettingsOf(Classifier)],
    ) -> None:
        super().__init__(classes, backbone, head={"standardise": True}, restore_prior=False)
        self.fast = call_with_settings(_small_model, fast, "model.fast", classes=classes)
        width = self.fast.encoder.width
        self.imitator = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, self.encoder.width, bias=False))
        self.student = STUDENTS[0]

    def init_weights(self) -> None:
        super().init_weights()
        self.fast.init_weights()

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        super().start_from(weights, classes)
        if small := weights_below("fast.", weights):
            self.fast.start_from(small, classes)
        else:
            self.fast.init_weights()

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        for stage in stages:
            check_choice("The stage's student", stage.get("student", STUDENTS[0]), STUDENTS)

    def begin_stage(self, data: Any, resumed: bool, student: str = STUDENTS[0]) -> None:  # type: ignore[override]
        super().begin_stage(data, resumed, "frozen")
        self.encoder.remember_features()
        self.student = student
        self.facts["students"] = list(dict.fromkeys([*self.facts.get("students", ()), student]))
        self.fast.begin_stage(data, resumed, "full" if student == FAST else "frozen")
        self.head.requires_grad_(student != FAST)
        self.fast.head.requires_grad_(student == FAST)
        self.imitator.requires_grad_(student == FAST)

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if self.student != FAST:
            return super().accumulate_gradients(micro_batches, step)
        if "teacher_features" not in micro_batches[0]:
            raise UserError("The student 'fast' learns from images. Give its stage TeacherBatches.")
        return self.fast.fit_labels(self.fast.head, micro_batches, step, self._imitation_loss)

    def _imitation_loss(self, features: Tensor, batch: MicroBatch) -> Tensor:
        """The cosine distance from a linear map of the small model's features to the large model's."""
        wanted = batch["teacher_features"].to(features.device, non_blocking=True)
        return IMITATION_WEIGHT * (1 - F.cosine_similarity(self.imitator(features).float(), wanted.float())).mean()


def _small_model(
    classes: tuple[str, ...], backbone: Mapping[str, Any], head: Mapping[str, Any] | None = None
) -> Classifier:
    return Classifier(classes, backbone, head=head, restore_prior=False)
