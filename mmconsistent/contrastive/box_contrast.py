"""SupCon on the maps that a detector reads from its backbone."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from mmconsistent.backbones import TimmBackbone
from mmconsistent.classification.augment import augmented_images
from mmconsistent.classification.classifier import fits, weights_below
from mmconsistent.contrastive.collapse import collapse_warnings
from mmconsistent.contrastive.gradient_cache import backward_in_chunks
from mmconsistent.contrastive.projection import Projector
from mmconsistent.contrastive.supcon import SupCon, positive_warnings
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step, TrainableModel
from mmconsistent.engine.registry import MODELS, build, call_with_settings
from mmconsistent.engine.transfers import upload
from mmconsistent.errors import UserError

CELLS = 4  # a box is read as this many cells each way
MARGIN = 0.15  # of its side, around a box: its edges must be seen from both sides


class BoxEncoder(nn.Module):
    """RGB pixels (B, 3, H, W) in 0..255 -> the backbone's maps. Its tensors have the names of an ``Encoder``'s."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Mapping[str, Any]) -> None:
        super().__init__()
        self.backbone: TimmBackbone = build(MODELS, backbone)
        for name, values in (("mean", self.backbone.mean), ("std", self.backbone.std)):
            self.register_buffer(name, 255 * torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(((images.float() - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


@MODELS.register_module()
class BoxContrast(TrainableModel):
    """Boxes of one kind come together, whichever window they are in. It takes ``WindowBatches``.

    The backbone's maps are narrowed to ``channels`` and summed, as in a feature pyramid. That is linear, so it is the
    backbone that has to learn.

    Args:
        method: ``SupCon``.
        projector: The settings of ``Projector``.
    """

    task = "contrastive"

    def __init__(
        self,
        classes: tuple[str, ...],
        backbone: Mapping[str, Any],
        method: Mapping[str, Any],
        channels: int = 48,
        projector: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_count("model.channels", channels)
        if method.get("type") != "SupCon" or not method.get("use_labels", True):
            raise UserError("BoxContrast takes the method SupCon, with labels. For TSC on boxes, train boxes_tsc.")
        check_idle("with one view of each box", anchors=(method.get("anchors", "all"), "all"))
        self.encoder = BoxEncoder(backbone)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, channels, 1, bias=False), nn.BatchNorm2d(channels))
            for width in self.encoder.backbone.channels
        )
        self.projector = call_with_settings(Projector, projector or {}, "projector", in_width=channels * CELLS**2)
        self.method: SupCon = build(MODELS, method, network=self, width=self.projector.width, class_count=len(classes))

    def init_weights(self) -> None:
        self.encoder.backbone.init_weights()

    def forward(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Pixels (B, 3, H, W) in 0..255, and (K, 5) boxes after the position of their image -> embeddings (K, D)."""
        finest, *coarser = (lateral(maps) for lateral, maps in zip(self.laterals, self.encoder(images), strict=True))
        joined = sum((F.interpolate(maps, finest.shape[2:], mode="bilinear") for maps in coarser), finest).float()
        margins = MARGIN * (boxes[:, 3:] - boxes[:, 1:3])
        regions = torch.cat([boxes[:, :1], boxes[:, 1:3] - margins, boxes[:, 3:] + margins], dim=1)
        cells = roi_align(joined, regions, CELLS, joined.shape[-1] / images.shape[-1], sampling_ratio=2, aligned=True)
        return self.projector(cells.flatten(1))

    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        device = self.encoder.mean.device

        def embed(batch: MicroBatch) -> Tensor:
            images = augmented_images(batch, device)[:, 0]
            with step.autocast():
                return self(images, upload(batch["boxes"], device))

        labels, windows = (
            upload(torch.cat([one[key] for one in micro_batches]), device) for key in ("labels", "slots")
        )
        return backward_in_chunks(
            micro_batches, embed, lambda rows: self.method.loss(rows, labels, windows, views=1), self, step
        )

    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        """Takes the backbone with its normalisation, and the other parts where they fit."""
        encoder = {key: value for key, value in weights_below("encoder.", weights).items() if "grid." not in key}
        normalisation = torch.cat([self.encoder.mean, self.encoder.std])
        load_weights(self.encoder, encoder, "The earlier model's encoder")
        if not torch.allclose(normalisation, torch.cat([self.encoder.mean, self.encoder.std])):
            raise UserError("The earlier model normalises its input differently. Pass it to --backbone instead.")
        for name, module in (("laterals.", self.laterals), ("projector.", self.projector)):
            if fits(module, earlier := weights_below(name, weights)):
                module.load_state_dict(earlier)

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        return collapse_warnings(recent, step) + positive_warnings(recent)
