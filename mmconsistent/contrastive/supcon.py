"""The supervised contrastive loss (Khosla et al., NeurIPS 2020)."""

import math
from collections.abc import Mapping

import torch
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmconsistent.classification.augment import augmented_images
from mmconsistent.contrastive.collapse import spread
from mmconsistent.contrastive.gather import gather_with_gradient, own_rows
from mmconsistent.contrastive.gradient_cache import backward_in_chunks
from mmconsistent.contrastive.method import ContrastiveMethod
from mmconsistent.contrastive.similarity import check_labels, check_temperature, draw_at_most, full_precision, unit
from mmconsistent.engine.checks import check_choice, check_count
from mmconsistent.engine.distributed import gather_rows
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError


def supcon_loss(embeddings: Tensor, labels: Tensor, *, temperature: float = 0.1) -> Tensor:
    """L_out of Khosla et al., "Supervised Contrastive Learning": the mean over the rows that have a positive.

    A row's loss is at least ln(its positives), so it does not approach 0; ln(M − 1) means collapse. With the image's
    index as the label, this is SimCLR's NT-Xent. It is computed in float32, also under autocast.

    Args:
        embeddings: (M, D), of any length.
        labels: (M,) integers.

    Returns:
        A scalar. If no label occurs twice it is 0, and can still be backpropagated.

    Raises:
        UserError: If the temperature is not positive, or the labels are not one integer for each row.

    Example:
        >>> round(supcon_loss(torch.eye(2)[[0, 0, 1, 1]], torch.tensor([0, 0, 1, 1]), temperature=1).item(), 4)
        0.5514
    """
    check_temperature(temperature)
    check_labels(embeddings, labels)
    anchors = torch.arange(len(labels), device=labels.device)
    positives = same_label(labels, anchors)
    return anchor_losses(embeddings, anchors, positives, temperature).sum() / positives.any(dim=1).sum().clamp(min=1)


def same_label(labels: Tensor, anchors: Tensor) -> Tensor:
    """(A, M): the other rows that have the label of each of the rows ``anchors`` (A,)."""
    return (labels[anchors, None] == labels).scatter_(1, anchors[:, None], False)


def anchor_losses(embeddings: Tensor, anchors: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """(A,) the loss of each of the rows ``anchors`` against all other rows; 0 where ``positives`` (A, M) has none."""
    with full_precision(embeddings):
        rows = unit(embeddings)
        logits = rows[anchors] @ rows.T / temperature  # (A, M)
        # The anchor leaves before the log-sum-exp, or its own logit would underflow the rest. −∞ would give NaN.
        others = logits.scatter(1, anchors[:, None], torch.finfo(logits.dtype).min)
        counts = positives.sum(dim=1)
        losses = others.logsumexp(dim=1) - (logits * positives).sum(dim=1) / counts.clamp(min=1)
        return torch.where(counts > 0, losses, 0.0)


@MODELS.register_module()
class SupCon(ContrastiveMethod):
    """SupCon over the whole global batch, however it is split into ranks and micro-batches.

    Args:
        base_temperature: The loss is multiplied by temperature / this. SupContrast's schedules assume 0.07.
        anchors: "all" views, or only the "first" of each image.
        use_labels: False makes only an image's own views its positives, as in SimCLR.
        max_positives: Above 0, an anchor's positives are its own views and this many others: KCL without a queue.
    """

    def __init__(
        self,
        network: nn.Module,
        width: int,
        class_count: int,
        temperature: float = 0.1,
        base_temperature: float | None = None,
        anchors: str = "all",
        use_labels: bool = True,
        max_positives: int = 0,
    ) -> None:
        super().__init__()
        base_temperature = temperature if base_temperature is None else base_temperature
        check_temperature(temperature)
        check_temperature(base_temperature)
        check_choice("SupCon's anchors", anchors, ("all", "first"))
        check_count("max_positives", max_positives, 0)
        self.temperature, self.scale = temperature, temperature / base_temperature
        self.anchors, self.use_labels, self.max_positives = anchors, use_labels, max_positives

    def accumulate_gradients(self, network: nn.Module, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        device, views = next(network.parameters()).device, micro_batches[0]["views"]["pixels"].shape[1]
        if views < 2 and not self.use_labels:
            raise UserError("Without labels, an image's only positives are its other views. Set batches.views=2.")

        def embed(batch: MicroBatch) -> Tensor:
            images = augmented_images(batch, device).flatten(0, 1)
            with step.autocast():
                return network(images)

        def per_view(key: str) -> Tensor:
            return torch.cat([batch[key] for batch in micro_batches]).to(device).repeat_interleave(views)

        images = per_view("slots")
        labels = per_view("labels") if self.use_labels else images
        return backward_in_chunks(
            micro_batches, embed, lambda rows: self.loss(rows, labels, images, views), network, step
        )

    def loss(self, embeddings: Tensor, labels: Tensor, images: Tensor, views: int) -> tuple[Tensor, LogValues]:
        """This rank's anchors against every rank's rows, scaled so that the mean over the ranks is the whole loss.

        Args:
            embeddings: (n · V, D), an image's V views in a row.
            labels, images: (n · V,) each row's class, and a number for its image that no other rank uses.
        """
        own, rows = own_rows(embeddings), gather_with_gradient(embeddings)
        labels, images = gather_rows(labels), gather_rows(images)
        stride = views if self.anchors == "first" else 1
        anchors = torch.arange(own.start, own.stop, stride, device=labels.device)
        positives = same_label(labels, anchors)
        if self.max_positives:
            own_views = same_label(images, anchors)
            positives = own_views | draw_at_most(positives & ~own_views, self.max_positives)
        has_positive = (labels[::stride, None] == labels).sum(dim=1) > 1  # for the anchors of all ranks
        total = anchor_losses(rows, anchors, positives, self.temperature).sum()
        return self.scale * get_world_size() * total / has_positive.sum().clamp(min=1), {
            "contrast/anchors_with_positives": has_positive.float().mean(),
            "contrast/loss_if_collapsed": self.scale * math.log(len(rows) - 1),
            "embedding/spread": spread(rows),
        }


def positive_warnings(recent: Mapping[str, float]) -> list[str]:
    """A batch without positives has loss 0, which looks like convergence."""
    if recent.get("contrast/anchors_with_positives", 1.0) >= 0.5:
        return []
    return [
        "Most images have no other of their class in the batch, so they teach nothing. Set batches.sampling=balanced "
        "or batches.views=2."
    ]
