"""A head on a large frozen encoder, and a small network that learns from the two."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmconsistent.classification.classifier import Classifier, weights_below
from mmconsistent.classification.frozen_encoder import FrozenEncoder
from mmconsistent.engine.checks import check_choice, check_range
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.engine.units import SettingsOf
from mmconsistent.errors import UserError

FAST = "fast"
STUDENTS = ("head", FAST)
TEMPERATURE = 2.0
TEACHER_SHARE = 0.5  # of a target; the rest is the label


@MODELS.register_module()
class DistillingClassifier(Classifier):
    """It predicts with the large model. Each stage names its ``student``: the large model's "head", or "fast".

    Args:
        backbone: A ``TimmBackbone`` that is a plain ViT.
        fast: The ``backbone`` and the ``head`` of the small model.
        feature_weight: Of the cosine loss by which the small model learns to tell the large one's features.
    """

    encoder_type = FrozenEncoder
    encoder: FrozenEncoder

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        fast: Annotated[Mapping[str, Any], SettingsOf(Classifier)],
        feature_weight: float = 4.0,
    ) -> None:
        super().__init__(classes, backbone, head={"standardise": True}, restore_prior=False)
        check_range("feature_weight", feature_weight, 0)
        self.fast = call_with_settings(_small_model, fast, "model.fast", classes=classes)
        self.to_features = nn.Linear(self.fast.encoder.width, self.encoder.width, bias=False)
        self.feature_weight, self.student = feature_weight, STUDENTS[0]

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
        for part in (self.fast.head, self.to_features):
            part.requires_grad_(student == FAST)

    def train(self, mode: bool = True) -> "DistillingClassifier":
        super().train(mode)
        self.head.train(mode and self.student != FAST)  # a teacher keeps its statistics
        return self

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if self.student != FAST:
            return super().accumulate_gradients(micro_batches, step)
        if "teacher_features" not in micro_batches[0]:
            raise UserError("The student 'fast' takes DistillationBatches.")
        totals = self.logit_shift.new_zeros(3)
        for batch in micro_batches:
            images, labels = self._inputs_and_targets(batch)
            teacher_features = self.head.body(batch["teacher_features"].to(labels))
            targets = labels.lerp((self.head.output(teacher_features) / TEMPERATURE).softmax(dim=1), TEACHER_SHARE)
            with step.autocast():
                features = self.fast.encoder(images)
                logits, guessed = self.fast.head(features), self.to_features(_centred(features))
            feature_loss = 1 - F.cosine_similarity(guessed.float(), teacher_features).mean()
            loss = F.cross_entropy(logits.float(), targets) + self.feature_weight * feature_loss
            weight = batch["share"] * get_world_size()
            step.backward(weight * loss)
            accuracy = (logits.argmax(dim=1) == labels.argmax(dim=1)).float().mean()
            totals += weight * torch.stack([loss, feature_loss, accuracy]).detach()
        return dict(zip(("loss", "feature_loss", "batch_accuracy"), totals, strict=True))


def _small_model(classes: tuple[str, ...], backbone: Mapping[str, Any], head: Mapping[str, Any] | None = None) -> Classifier:
    return Classifier(classes, backbone, head=head, restore_prior=False)


def _centred(features: Tensor) -> Tensor:
    """Standardised over the batch, as the teacher's are."""
    return F.batch_norm(features, None, None, training=True)
