"""A backbone and a few-shot method, trained on episodes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch import Tensor

from mmconsistent.classification.augment import augmented_images
from mmconsistent.classification.classifier import weights_below
from mmconsistent.classification.encoder import Encoder
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.engine.units import Pixels
from mmconsistent.openworld.fewshot.defence import Defence, perturb
from mmconsistent.openworld.fewshot.methods import FewShotMethod, Sizes
from mmconsistent.openworld.fewshot.methods.base import Described


@MODELS.register_module()
class FewShotLearner(TrainableModel):
    """Reads a backbone's last map as local descriptors, which the method compares.

    Args:
        backbone: A ``TimmBackbone``.
        method: A ``FewShotMethod``.
        image_size: The data's. Some methods have a weight for each position of the map.
        defence: The settings of ``Defence``; None trains on clean queries alone.
    """

    task = "openworld"

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        method: Mapping[str, Any],
        image_size: Pixels,
        defence: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.image_size = Encoder(backbone), image_size
        sizes = Sizes(self.encoder.positions(image_size), self.encoder.width, len(classes))
        self.method: FewShotMethod = build(MODELS, method, sizes=sizes)
        self.defence = None if defence is None else call_with_settings(Defence, defence, "model.defence")

    def init_weights(self) -> None:
        self.encoder.backbone.init_weights()

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        self.encoder.start_from(weights_below("encoder.", weights))

    def forward(self, images: Tensor) -> Tensor:
        """RGB pixels (B, 3, S, S) in 0..255 -> float32 descriptors (B, m, d)."""
        return self.encoder.feature_map(images).float().flatten(2).mT

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        totals = self.encoder.mean.new_zeros(2)
        for episode in (episode for batch in micro_batches for episode in batch["episodes"]):
            loss, accuracy = self._episode_loss(episode, step.autocast())
            weight = episode["share"] * get_world_size()
            step.backward(weight * loss)
            totals += weight * torch.stack([loss.detach(), accuracy])
        return {"loss": totals[0], "batch_accuracy": totals[1]}

    def attacked(
        self,
        queries: Tensor,
        support: Tensor,
        labels: Tensor,
        attack: str,
        epsilon: float,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The queries' pixels, perturbed against the (N, K, m, d) descriptors. Call it in eval mode."""
        return perturb(lambda images: self.method(self(images), support), queries, labels, attack, epsilon, generator)

    def _episode_loss(self, batch: MicroBatch, autocast: AbstractContextManager) -> tuple[Tensor, Tensor]:
        device, shape = self.encoder.mean.device, batch["support_shape"]
        images, labels = augmented_images(batch, device)[:, 0], batch["labels"].to(device)
        counts = [shape[0] * shape[1], len(labels)]
        if self.defence is not None:
            examples, queries = images.split(counts)
            self.eval()  # batch norm's statistics must not move
            with torch.no_grad():
                described = self(examples).unflatten(0, shape)
            epsilon = self.defence.max_epsilon * batch["epsilon_share"]
            images = torch.cat([images, self.attacked(queries, described, labels, self.defence.attack, epsilon)])
            self.train()
        with autocast:
            descriptors = self(images)
        support, clean, attacked = descriptors.tensor_split([counts[0], sum(counts)])
        episode = Described(clean, support.unflatten(0, shape), labels, batch["base_labels"].to(device))
        logits = self.method(clean, episode.support)
        loss = self.method.loss(episode, logits)
        if self.defence is not None:
            attacked_logits = self.method(attacked, episode.support)
            loss = loss + self.method.loss(episode._replace(queries=attacked), attacked_logits)
            loss = loss + self.defence.regulariser(clean, attacked, episode.support, logits, attacked_logits)
        return loss, (logits.argmax(1) == labels).float().mean()
