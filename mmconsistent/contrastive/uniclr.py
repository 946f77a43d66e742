"""Self-supervised pre-training with UniCLR."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmconsistent.classification.augment import augmented_images
from mmconsistent.classification.classifier import fits, weights_below
from mmconsistent.classification.encoder import Encoder
from mmconsistent.contrastive.collapse import collapse_warnings, spread, used_dimensions
from mmconsistent.contrastive.gather import gather_with_gradient
from mmconsistent.contrastive.gradient_cache import backward_in_chunks
from mmconsistent.contrastive.momentum import MomentumCopy
from mmconsistent.contrastive.projection import Projector
from mmconsistent.contrastive.similarity import check_temperature
from mmconsistent.contrastive.uniclr_loss import sim_affinity, sim_trace, sim_whitening
from mmconsistent.engine.checks import check_choice, check_range
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TaskData, TrainableModel
from mmconsistent.engine.registry import MODELS, call_with_settings

_MOCO_V3 = {"width": 256, "hidden": 4096, "batch_norm": True}


@MODELS.register_module()
class UniCLR(TrainableModel):
    """Makes two views of an image agree. The loss is the sum over both orders of the views.

    Args:
        variant: "SimAffinity", "SimWhitening" or "SimTrace".
        temperature, symmetry_weight, divide_by_batch: As in ``sim_whitening``. SimTrace has none of them.
        arrangement: "momentum" is the release's: queries pass a predictor, and keys come from a moving copy without
            gradient. "shared" uses one network for both, with gradients through both.
        momentum: The copy's own share in each update.
        raise_momentum: Raise it to 1 along a cosine.
        gather: Compare with the images of all ranks. The release compares within a rank, so there the loss depends
            on the number of ranks.
        projector, predictor: Changes to the settings of ``Projector`` that MoCo v3 uses for a ResNet.
    """

    task = "contrastive"

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        variant: str = "SimAffinity",
        temperature: float = 1.0,
        symmetry_weight: float = 0.01,
        divide_by_batch: bool = True,
        arrangement: str = "momentum",
        momentum: float = 0.99,
        raise_momentum: bool = False,
        gather: bool = True,
        projector: Mapping[str, Any] | None = None,
        predictor: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        settings: dict[str, Any] = {"temperature": temperature, "symmetry_weight": symmetry_weight}
        losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "SimAffinity": partial(sim_affinity, **settings),
            "SimWhitening": partial(sim_whitening, **settings, divide_by_batch=divide_by_batch),
            "SimTrace": sim_trace,
        }
        check_choice("UniCLR's variant", variant, losses)
        check_choice("UniCLR's arrangement", arrangement, ("momentum", "shared"))
        check_temperature(temperature)
        check_range("momentum", momentum, 0, 1)
        if variant != "SimWhitening":
            check_idle(f"with {variant}", divide_by_batch=(divide_by_batch, True))
        if variant == "SimTrace":
            check_idle("with SimTrace", temperature=(temperature, 1.0), symmetry_weight=(symmetry_weight, 0.01))
        if arrangement == "shared":
            moving = {"momentum": (momentum, 0.99), "raise_momentum": (raise_momentum, False)}
            check_idle("in the shared arrangement", predictor=(predictor, None), **moving)
        self.pair_loss, self.gather = losses[variant], gather
        self.momentum, self.raise_momentum = momentum, raise_momentum
        self.encoder = Encoder(backbone)
        projector = {**_MOCO_V3, "final_norm": True, **(projector or {})}
        self.projector = call_with_settings(Projector, projector, "projector", in_width=self.encoder.width)
        self.predictor: nn.Module = nn.Identity()
        self.key_encoder = None
        if arrangement == "momentum":
            width = self.projector.width
            predictor = {"hidden": projector["hidden"], "batch_norm": True, **(predictor or {})}
            self.predictor = call_with_settings(Projector, predictor, "predictor", in_width=width, width=width)
            self.key_encoder = MomentumCopy(self._network())

    def init_weights(self) -> None:
        self.encoder.backbone.init_weights()

    def forward(self, images: Tensor) -> Tensor:
        """RGB pixels (B, 3, H, W) in 0..255 -> the encoder's features (B, D)."""
        return self.encoder(images)

    def begin_stage(self, data: TaskData, resumed: bool) -> None:
        if self.key_encoder is not None and not resumed:
            self.key_encoder.follow(self._network(), momentum=0)

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if self.key_encoder is not None:
            left = (1 + math.cos(math.pi * step.index / step.total)) / 2 if self.raise_momentum else 1
            self.key_encoder.follow(self._network(), 1 - (1 - self.momentum) * left)
        keys = None if self.key_encoder is None else self._keys(self.key_encoder, micro_batches, step)
        feature_spreads = []  # the projector's last batch norm would hide a collapse

        def embed(batch: MicroBatch) -> Tensor:
            views = augmented_images(batch, self.encoder.mean.device).unbind(dim=1)
            with step.autocast():
                features = [self.encoder(view) for view in views]
                queries = [self.predictor(self.projector(rows)) for rows in features]
            feature_spreads.append(spread(features[0]))
            return torch.stack(queries, dim=1)  # (n, 2, d)

        def loss_of(queries: Tensor) -> tuple[Tensor, LogValues]:
            # Every rank computes the whole loss. The gather sums their gradients, and the runner averages them.
            queries = gather_with_gradient(queries) if self.gather else queries
            targets = queries if keys is None else gather_with_gradient(keys) if self.gather else keys
            loss = self.pair_loss(queries[:, 0], targets[:, 1]) + self.pair_loss(queries[:, 1], targets[:, 0])
            return loss, {
                "embedding/spread": torch.stack(feature_spreads).mean(),
                "embedding/dimensions": used_dimensions(targets.flatten(0, 1)),
            }

        return backward_in_chunks(micro_batches, embed, loss_of, self, step)

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        self.encoder.start_from(weights_below("encoder.", weights))
        for name, module in (("projector.", self.projector), ("predictor.", self.predictor)):
            if fits(module, earlier := weights_below(name, weights)):
                module.load_state_dict(earlier)

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        return collapse_warnings(recent, step)

    def _keys(self, key_encoder: MomentumCopy, micro_batches: list[MicroBatch], step: Step) -> Tensor:
        """(n, 2, d) for this rank's images."""
        keys = []
        for batch in micro_batches:
            views = augmented_images(batch, self.encoder.mean.device).unbind(dim=1)
            with step.autocast():
                keys.append(torch.stack([key_encoder(view) for view in views], dim=1))
        return torch.cat(keys).float()

    def _network(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.projector)
