"""A classifier whose encoder is first trained with a contrastive loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mmconsistent.classification.classifier import Classifier, fits, weights_below
from mmconsistent.classification.encoder import USUAL_BLOCKS
from mmconsistent.contrastive.collapse import collapse_warnings
from mmconsistent.contrastive.method import ContrastiveMethod
from mmconsistent.contrastive.projection import Projector
from mmconsistent.contrastive.supcon import positive_warnings
from mmconsistent.engine.checks import check_choice
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.errors import UserError

OBJECTIVES = ("warmup", "contrast", "targeted", "classify")


@MODELS.register_module()
class ContrastiveClassifier(Classifier):
    """Each stage names its objective.

    "warmup" trains the encoder through a temporary linear classifier; "contrast" with the method's loss, through the
    projector; "targeted" adds TSC's targets to that; and "classify" trains the head that predictions use.

    Args:
        method: ``SupCon`` or ``TSC``.
        projector: The settings of ``Projector``.
        backbone, grid_pooling, head, focal_gamma, weigh_classes, restore_prior: As in ``Classifier``.
    """

    task = "contrastive"

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        method: Mapping[str, Any],
        projector: Mapping[str, Any] | None = None,
        grid_pooling: Mapping[str, int] | None = None,
        head: Mapping[str, Any] | None = None,
        focal_gamma: float = 0.0,
        weigh_classes: bool = False,
        restore_prior: bool = True,
    ) -> None:
        super().__init__(classes, backbone, grid_pooling, head, focal_gamma, weigh_classes, restore_prior)
        self.warmup_head = nn.Linear(self.encoder.width, len(classes))
        self.projector = call_with_settings(Projector, projector or {}, "projector", in_width=self.encoder.width)
        self.method: ContrastiveMethod = build(
            MODELS, method, network=self._network(), width=self.projector.width, class_count=len(classes)
        )
        self.objective = "classify"

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        super().check_stages(stages)
        for objective in (stage.get("objective", "classify") for stage in stages):
            check_choice("The stage's objective", objective, OBJECTIVES)
            if objective == "targeted" and not self.method.has_targets:
                raise UserError("The objective 'targeted' needs the method TSC. SupCon's is 'contrast'.")

    def begin_stage(
        self, data: Any, resumed: bool, encoder: str = "full", blocks: int = USUAL_BLOCKS, objective: str = "classify"
    ) -> None:
        super().begin_stage(data, resumed, encoder, blocks)
        self.objective = objective
        contrasts = objective in ("contrast", "targeted")
        self.warmup_head.requires_grad_(objective == "warmup")
        self.projector.requires_grad_(contrasts)
        self.head.requires_grad_(objective == "classify")
        if contrasts:
            self.method.begin_stage(self._network(), len(data.train_set), resumed, targeted=objective == "targeted")

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if self.objective == "classify":
            return super().accumulate_gradients(micro_batches, step)
        if self.objective == "warmup":
            return self.fit_labels(self.warmup_head, micro_batches, step)
        if "views" not in micro_batches[0] or "mixup" in micro_batches[0]:
            raise UserError("A contrastive stage takes ImageBatches without MixUp: a mixed image has no one class.")
        return self.method.accumulate_gradients(self._network(), micro_batches, step)

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        super().start_from(weights, classes)
        if fits(self.projector, projector := weights_below("projector.", weights)):
            self.projector.load_state_dict(projector)

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        return collapse_warnings(recent, step) + positive_warnings(recent)

    def _network(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.projector)
