"""A classifier over known classes and over groups that it finds itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize

from mmconsistent.classification.augment import augmented_images
from mmconsistent.classification.classifier import Classifier, weights_below
from mmconsistent.classification.encoder import USUAL_BLOCKS
from mmconsistent.classification.frozen_encoder import RememberingEncoder
from mmconsistent.contrastive.gather import gather_with_gradient
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.distributed import gather_rows
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS
from mmconsistent.openworld.discovery import losses
from mmconsistent.openworld.discovery.data import count_groups

HEAD_LOSS_DECAY = 0.95


class Prototypes(nn.Linear):
    """Cosines with learned directions."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count, bias=False)
        self.rescale()

    @torch.no_grad()
    def rescale(self) -> None:
        self.weight.copy_(normalize(self.weight))

    def forward(self, features: Tensor) -> Tensor:
        return linear(normalize(features, dim=-1), normalize(self.weight))


class Cosines(NamedTuple):
    known: Tensor  # (B, C)
    groups: Tensor  # (B, H, K)
    fine_groups: Tensor  # (B, H, overclustering × K)


class DiscoveryHeads(nn.Module):
    losses: Tensor  # (H,) each grouping head's recent training loss

    def __init__(
        self, width: int, known: int, groups: int, heads: int, overclustering: int, hidden: int, projected: int
    ) -> None:
        super().__init__()

        def grouping_heads(count: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    nn.Linear(width, hidden),
                    nn.BatchNorm1d(hidden),
                    nn.ReLU(),
                    nn.Linear(hidden, projected),
                    Prototypes(projected, count),
                )
                for _ in range(heads)
            )

        self.known = Prototypes(width, known)
        self.groups, self.fine_groups = grouping_heads(groups), grouping_heads(overclustering * groups)
        self.register_buffer("losses", torch.zeros(heads))

    def cosines(self, features: Tensor) -> Cosines:
        grouped = (torch.stack([head(features) for head in heads], 1) for heads in (self.groups, self.fine_groups))
        return Cosines(self.known(features), *grouped)

    def forward(self, features: Tensor) -> Tensor:
        """(B, C + K) logits, by the head with the lowest training loss."""
        known, groups, _ = self.cosines(features)
        return torch.cat([known, groups.index_select(1, self.losses.argmin()[None])[:, 0]], 1) / losses.TEMPERATURE


@MODELS.register_module()
class Discoverer(Classifier):
    """UNO with IIC's two constraints. As a classifier, it predicts and exports like any other.

    Args:
        heads: Independent grouping heads, and as many with ``overclustering`` times the groups.
        hidden, projected: The widths of their two layers.
        inter_weight, intra_weight: The paper's α and β. With both at 0 this is UNO.
    """

    task = "openworld"
    has_named_classes = False
    encoder_type = RememberingEncoder
    encoder: RememberingEncoder
    head: Any

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        heads: int = 4,
        overclustering: int = 10,
        hidden: int = 2048,
        projected: int = 256,
        inter_weight: float = 0.05,
        intra_weight: float = 0.01,
    ) -> None:
        super().__init__(classes, backbone, restore_prior=False)
        for name, count in {
            "heads": heads,
            "overclustering": overclustering,
            "hidden": hidden,
            "projected": projected,
        }.items():
            check_count(f"model.{name}", count)
        groups = count_groups(classes)
        self.head = DiscoveryHeads(
            self.encoder.width, len(classes) - groups, groups, heads, overclustering, hidden, projected
        )
        self.inter_weight, self.intra_weight = inter_weight, intra_weight

    def begin_stage(self, data: Any, resumed: bool, encoder: str = "full", blocks: int = USUAL_BLOCKS) -> None:
        self.encoder.train_part(encoder, blocks)
        self.encoder.forget_features()  # an earlier stage may have stored them

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        self.encoder.start_from(weights_below("encoder.", weights))

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        """Sinkhorn and the pairs need the global batch, so every rank gathers it and computes the whole loss."""
        (batch,), device = micro_batches, self.logit_shift.device
        for module in self.head.modules():
            if isinstance(module, Prototypes):
                module.rescale()
        labels = gather_rows(batch["labels"].to(device))
        features, large_views = self._features(batch, step)
        if (labels >= 0).all():
            logits = gather_with_gradient(self.head.known(features)) / losses.TEMPERATURE  # (B, V, C)
            values = {"loss": cross_entropy(logits.mT, labels[:, None].expand(logits.shape[:2]))}
        else:
            cosines = self.head.cosines(features.flatten(0, 1))
            gathered = (gather_with_gradient(own.unflatten(0, features.shape[:2])) for own in cosines)
            assigned = gather_rows(batch["groups"].to(device)) if "groups" in batch else None
            values = self._discovery_losses(
                *(own.movedim(0, -2) for own in gathered), labels=labels, large_views=large_views, assigned=assigned
            )
        step.backward(values["loss"])
        return {name: value.detach() for name, value in values.items()}

    def _features(self, batch: MicroBatch, step: Step) -> tuple[Tensor, int]:
        """(n, V, D), and how many of the views are large."""
        device = self.logit_shift.device
        if "features" in batch:
            return batch["features"].to(device), batch["features"].shape[1]
        crops = [augmented_images(crop, device) for crop in batch["crops"]]  # each (n, V, 3, S, S)
        with step.autocast():
            features = [self.encoder(views.flatten(0, 1)).unflatten(0, views.shape[:2]) for views in crops]
        return torch.cat(features, 1).float(), crops[0].shape[1]

    def _discovery_losses(
        self, *cosines: Tensor, labels: Tensor, large_views: int, assigned: Tensor | None
    ) -> dict[str, Tensor]:
        known, groups, fine_groups = cosines
        per_head = losses.swapped_cross_entropy(known, groups, labels, large_views, assigned)
        fine = losses.swapped_cross_entropy(known, fine_groups, labels, large_views)
        self.head.losses.lerp_(per_head.detach(), 1 - HEAD_LOSS_DECAY)
        base = (per_head.mean() + fine.mean()) / 2
        inter = losses.inter_class_divergence(known, groups, labels)
        intra = losses.intra_class_divergence(known, groups, labels)
        loss = base - self.inter_weight * inter + self.intra_weight * intra
        return {"loss": loss, "loss_ce": base, "divergence/inter-class": inter, "divergence/intra-class": intra}
