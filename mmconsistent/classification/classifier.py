"""An encoder and a head, trained with cross-entropy or focal loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmconsistent.classification.augment import augmented_images
from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.encoder import USUAL_BLOCKS, Encoder, trained_blocks
from mmconsistent.classification.head import ClassifierHead
from mmconsistent.classification.losses import focal_loss, inverse_frequency_weights, prior_shift
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.checks import check_range
from mmconsistent.engine.class_rows import with_earlier_class_rows
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.errors import UserError

TEACHER_SHARE = 0.5  # of a target, where a batch has a teacher's probabilities; the rest is the label

FeatureLoss = Callable[[Tensor, MicroBatch], Tensor]  # of the encoder's features (B, D), added to the labels' loss


@MODELS.register_module()
class Classifier(TrainableModel):
    """An image classifier on any timm backbone.

    Args:
        backbone: A ``TimmBackbone``.
        grid_pooling: The settings of ``GridPooling``. None averages the whole map.
        head: The settings of ``ClassifierHead``. None is one linear layer.
        focal_gamma: 0 is cross-entropy.
        weigh_classes: Weigh the loss by inverse class frequency. Use it instead of oversampling, not with it.
        restore_prior: After balanced training, shift the logits back to the training set's class shares. That is
            right for accuracy on data with those shares, and wrong where every class matters equally.
    """

    task = "classification"
    has_named_classes = True  # so that the same name means the same in another model
    encoder_type: ClassVar[type[Encoder]] = Encoder
    natural_shares: Tensor
    class_weights: Tensor
    logit_shift: Tensor

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        grid_pooling: Mapping[str, int] | None = None,
        head: Mapping[str, Any] | None = None,
        focal_gamma: float = 0.0,
        weigh_classes: bool = False,
        restore_prior: bool = True,
    ) -> None:
        super().__init__()
        check_range("focal_gamma", focal_gamma, 0)
        self.classes, self.focal_gamma = tuple(classes), focal_gamma
        self.weigh_classes, self.restore_prior = weigh_classes, restore_prior
        self.encoder = self.encoder_type(backbone, grid_pooling)
        self.head = call_with_settings(
            ClassifierHead, head or {}, "head", width=self.encoder.width, class_count=len(classes)
        )
        self.register_buffer("natural_shares", torch.full((len(classes),), 1 / len(classes)))
        self.register_buffer("class_weights", torch.ones(len(classes)))
        self.register_buffer("logit_shift", torch.zeros(len(classes)))

    def init_weights(self) -> None:
        self.encoder.backbone.init_weights()

    def predict_logits(self, images: Tensor) -> Tensor:
        """RGB pixels (B, 3, H, W) in 0..255, uint8 or float -> logits (B, C)."""
        return self.classify(self.encoder(images))

    def classify(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        return logits + self.logit_shift if self.restore_prior else logits

    def forward(self, images: Tensor) -> Tensor:
        return self.predict_logits(images)

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        for stage in stages:
            trained_blocks(stage.get("encoder", "full"), stage.get("blocks", USUAL_BLOCKS))

    def begin_stage(self, data: Any, resumed: bool, encoder: str = "full", blocks: int = USUAL_BLOCKS) -> None:
        self.encoder.train_part(encoder, blocks)
        if not isinstance(data, ClassificationData):
            raise UserError(f"A classifier needs labelled images, which {type(data).__name__} does not hold.")
        counts = data.class_counts
        self.natural_shares.copy_(torch.from_numpy(counts / counts.sum()))
        if self.weigh_classes:
            self.class_weights.copy_(torch.from_numpy(inverse_frequency_weights(counts)))

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        learned_shares = F.normalize(micro_batches[0]["class_shares"].to(self.class_weights) * self.class_weights, 1, 0)
        self.logit_shift.copy_(prior_shift(self.natural_shares, learned_shares))
        return self.fit_labels(self.head, micro_batches, step)

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        """Takes the encoder; and where the head has the same layers, those and the rows of classes of the same name."""
        self.encoder.start_from(weights_below("encoder.", weights))
        body, output = weights_below("head.body.", weights), weights_below("head.output.", weights)
        if not output or not fits(self.head.body, body):
            return
        self.head.body.load_state_dict(body)
        own = self.head.output.state_dict()
        rows = {key: with_earlier_class_rows(own[key], self.classes, output[key], classes) for key in own}
        load_weights(self.head.output, rows, "The earlier model's head")

    def fit_labels(
        self, head: nn.Module, micro_batches: list[MicroBatch], step: Step, feature_loss: FeatureLoss | None = None
    ) -> LogValues:
        totals = self.logit_shift.new_zeros(2)
        for batch in micro_batches:
            inputs, targets = self._inputs_and_targets(batch)
            with step.autocast():
                features = inputs if "features" in batch else self.encoder(inputs)
                logits = head(features)
                added = 0 if feature_loss is None else feature_loss(features, batch)
            loss = focal_loss(logits, targets, gamma=self.focal_gamma, class_weights=self.class_weights) + added
            weight = batch["share"] * get_world_size()  # exact also where micro-batches differ in size
            step.backward(weight * loss)
            accuracy = (logits.argmax(dim=1) == targets.argmax(dim=1)).float().mean()
            totals += weight * torch.stack([loss.detach(), accuracy])
        return {"loss": totals[0], "batch_accuracy": totals[1]}

    def _inputs_and_targets(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        device = self.logit_shift.device
        if "features" in batch:
            return batch["features"].to(device, non_blocking=True), batch["targets"].to(device, non_blocking=True)
        images = augmented_images(batch, device)  # (n, V, 3, S, S)
        targets = F.one_hot(batch["labels"].to(device), len(self.classes)).float()
        if "teacher" in batch:
            targets = targets.lerp(batch["teacher"].to(targets), TEACHER_SHARE)
        if "mixup" in batch:
            images, targets = mix_up(images, batch["mixup"]), mix_up(targets, batch["mixup"])
        return images.flatten(0, 1), targets.repeat_interleave(images.shape[1], dim=0)


def mix_up(rows: Tensor, own_share: float) -> Tensor:
    """MixUp (Zhang et al. 2018): λ · each row + (1 − λ) · the row before it."""
    return own_share * rows + (1 - own_share) * rows.roll(1, dims=0)


def weights_below(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def fits(module: nn.Module, weights: Mapping[str, Tensor]) -> bool:
    own = module.state_dict()
    return own.keys() == weights.keys() and all(own[key].shape == weights[key].shape for key in own)
