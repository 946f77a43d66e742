"""A synthetic set as a model's parameters, with the networks that shape it and that judge it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import get_world_size
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mmconsistent.classification.encoder import Encoder
from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.checks import check_choice, check_count
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError
from mmconsistent.openworld.distillation.augment import FAMILIES
from mmconsistent.openworld.distillation.losses import class_centralisation, covariance_matching, mean_matching
from mmconsistent.openworld.samples import Squares

MEAN, STD = 127.5, 63.75  # the synthetic pixels are learned in these units


class SmallClassifier(nn.Module):
    """A linear layer on a backbone's whole map, or on its mean if no ``image_size`` is given."""

    def __init__(self, backbone: Mapping[str, Any], class_count: int, image_size: int | None = None) -> None:
        super().__init__()
        self.encoder, self.pooled = Encoder(backbone), image_size is None
        positions = 1 if image_size is None else self.encoder.positions(image_size)
        self.head = nn.Linear(self.encoder.width * positions, class_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images) if self.pooled else self.encoder.feature_map(images).flatten(1))


@MODELS.register_module()
class Distiller(TrainableModel):
    """Each stage trains one part: the guides on real images, then the synthetic images, then pupils on those alone.

    Args:
        per_class: Synthetic images of each class. They start as random real ones.
        backbone: The pupils' network. Matching uses it too, with new random weights at every step.
        guide_backbone: The network of the guides, under which class centralisation draws a class together.
        centralisation_weight, covariance_weight: With both at 0 this is plain distribution matching.
    """

    task = "openworld"

    def __init__(
        self,
        classes: tuple[str, ...],
        image_size: Pixels,
        per_class: int,
        backbone: Mapping[str, Any],
        guide_backbone: Mapping[str, Any],
        guides: int = 1,
        pupils: int = 5,
        centralisation_weight: float = 0.05,
        covariance_weight: float = 0.01,
    ) -> None:
        super().__init__()
        for name, count in {"per_class": per_class, "guides": guides, "pupils": pupils}.items():
            check_count(f"model.{name}", count)
        self.classes, self.seed = tuple(classes), torch.initial_seed()  # the run has just seeded torch
        self.centralisation_weight, self.covariance_weight = centralisation_weight, covariance_weight
        self.images = nn.Parameter(torch.zeros(len(classes), per_class, 3, image_size, image_size))
        self.pupils: Any = nn.ModuleList(SmallClassifier(backbone, len(classes), image_size) for _ in range(pupils))
        self.guides: Any = nn.ModuleList(SmallClassifier(guide_backbone, len(classes)) for _ in range(guides))
        self.matcher = Encoder(backbone)

    def init_weights(self) -> None:
        for network in (*self.guides, *self.pupils):
            network.encoder.backbone.init_weights()

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        raise UserError("Distillation starts from real images, so it takes no --init.")

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        for stage in stages:
            check_choice("The stage's model.trains", stage.get("trains", "images"), ("guides", "images", "pupils"))

    def begin_stage(self, data: Any, resumed: bool, trains: str = "images") -> None:
        if not self.images.any():
            self._copy_real_images(data)
        self.trains = trains
        self.requires_grad_(False)
        getattr(self, trains).requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        """RGB pixels (B, 3, S, S) in 0..255 -> each pupil's logits, (B, pupils, C)."""
        return torch.stack([pupil(images) for pupil in self.pupils], 1)

    def pictures(self) -> Tensor:
        """The synthetic set as it is written, and as the pupils see it: uint8 (C, per_class, 3, S, S)."""
        return (MEAN + STD * self.images.detach()).round().clamp(0, 255).byte()

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        (batch,), device = micro_batches, self.images.device
        if self.trains == "images":
            return self._match(batch, step)
        if self.trains == "guides":
            networks, images, labels = self.guides, batch["images"].to(device), batch["labels"].to(device)
        else:
            positions = batch["positions"].to(device)
            networks, labels = self.pupils, positions // self.images.shape[1]
            images = _augmented((self.pictures().flatten(0, 1)[positions] - MEAN) / STD, batch)
        total = self.images.new_zeros(())
        for network in networks if len(labels) else ():
            with step.autocast():
                loss = batch["share"] * get_world_size() * cross_entropy(network(images), labels)
            step.backward(loss)
            total += loss.detach() / len(networks)
        return {"loss": total}

    def _match(self, batch: MicroBatch, step: Step) -> LogValues:
        torch.manual_seed(batch["network_seed"])  # the same on every rank
        for module in self.matcher.modules():
            if reset := getattr(module, "reset_parameters", None):
                reset()
        guide, totals = self.guides[step.index % len(self.guides)].encoder, self.images.new_zeros(3)
        for own in batch["classes"]:
            learned = self.images[own["label"]]
            real, synthetic = _augmented((own["images"].to(learned) - MEAN) / STD, own), _augmented(learned, own)
            with step.autocast():
                maps = [self.matcher.feature_map(images).float().flatten(2) for images in (real, synthetic)]
                features = guide(synthetic).float() if self.centralisation_weight else learned.new_zeros(1, 1)
            terms = [
                mean_matching(*maps),
                self.centralisation_weight * class_centralisation(features),
                self.covariance_weight * covariance_matching(*maps),
            ]
            weighted = get_world_size() * torch.stack(terms)  # the runner averages the ranks, but classes add up
            step.backward(weighted.sum())
            totals += weighted.detach()
        return {"loss": totals.sum(), "loss_means": totals[0], "loss_centre": totals[1], "loss_covariance": totals[2]}

    @torch.no_grad()
    def _copy_real_images(self, data: Any) -> None:
        squares, per_class = Squares(data.train_set, data.image_size), self.images.shape[1]
        for label, members in enumerate(data.train_set.members()):
            if len(members) < per_class:
                raise UserError(
                    f"'{self.classes[label]}' has {len(members)} training images, fewer than model.per_class."
                )
            chosen = keyed_rng(self.seed, "start", label).choice(members, per_class, replace=False)
            self.images[label] = (squares.stack(chosen) - MEAN) / STD


def _augmented(normalised: Tensor, batch: MicroBatch) -> Tensor:
    """The images as pixels in 0..255, after the batch's augmentation."""
    if batch["family"] is not None:
        normalised = FAMILIES[batch["family"]](normalised, batch["draws"].to(normalised))
    return MEAN + STD * normalised
