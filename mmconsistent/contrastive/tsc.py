"""KCL and targeted supervised contrastive learning, for long-tailed data."""

import torch
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmconsistent.classification.augment import augmented_images
from mmconsistent.contrastive.collapse import spread
from mmconsistent.contrastive.gather import own_rows
from mmconsistent.contrastive.gradient_cache import backward_in_chunks
from mmconsistent.contrastive.kcl_loss import TSC_FORMS, kcl_loss, tsc_loss
from mmconsistent.contrastive.key_queue import KeyQueue
from mmconsistent.contrastive.method import ContrastiveMethod
from mmconsistent.contrastive.momentum import MomentumCopy
from mmconsistent.contrastive.similarity import check_temperature
from mmconsistent.contrastive.targets import match_targets, move_centres, uniform_targets
from mmconsistent.data.samplers import keyed_rng
from mmconsistent.engine.checks import check_choice, check_count, check_range
from mmconsistent.engine.distributed import gather_rows
from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step
from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError


@MODELS.register_module()
class TSC(ContrastiveMethod):
    """KCL in a stage whose objective is "contrast", and TSC in one whose objective is "targeted".

    The class centres follow the features in both, so the first matching sees the warmed-up features.

    Args:
        k, temperature, target_weight, form: As in ``tsc_loss``.
        queue_size: It is cut to stay shorter than the training set.
        momentum: The key encoder's own share in each update.
    """

    has_targets = True
    started: Tensor
    targets: Tensor
    centres: Tensor
    assignment: Tensor

    def __init__(
        self,
        network: nn.Module,
        width: int,
        class_count: int,
        k: int = 6,
        temperature: float = 0.07,
        target_weight: float = 0.2,
        form: str = "paper",
        queue_size: int = 65536,
        momentum: float = 0.999,
    ) -> None:
        super().__init__()
        check_temperature(temperature)
        check_choice("TSC's form", form, TSC_FORMS)
        check_count("k", k, 0)
        check_count("queue_size", queue_size)
        check_range("momentum", momentum, 0, 1)
        check_range("target_weight", target_weight, 0)
        self.k, self.temperature, self.target_weight, self.form = k, temperature, target_weight, form
        self.momentum, self.targeted = momentum, False
        self.key_encoder = MomentumCopy(network)
        self.queue = KeyQueue(queue_size, width)
        self.register_buffer("started", torch.tensor(False))
        self.register_buffer("targets", torch.zeros(class_count, width))
        self.register_buffer("centres", torch.zeros(class_count, width))
        self.register_buffer("assignment", torch.arange(class_count))

    def begin_stage(self, network: nn.Module, train_size: int, resumed: bool, targeted: bool) -> None:
        self.targeted = targeted
        if not self.started:
            self.key_encoder.follow(network, momentum=0)
            self.queue.shorten(train_size - 1)
            self.started.fill_(True)
        if targeted and not self.targets.any():
            self.targets.copy_(uniform_targets(*self.targets.shape))

    def accumulate_gradients(self, network: nn.Module, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        if micro_batches[0]["views"]["pixels"].shape[1] != 2:
            raise UserError("KCL and TSC take a query and a key from each image. Set batches.views=2.")
        device = self.centres.device
        # As bytes, the views of all micro-batches take little memory, and travel between ranks cheaply.
        views = [augmented_images(batch, device).round().byte() for batch in micro_batches]
        labels = torch.cat([batch["labels"] for batch in micro_batches]).to(device)
        own, all_labels = own_rows(labels), gather_rows(labels)
        self.key_encoder.follow(network, self.momentum)
        all_keys = self._shuffled_keys(torch.cat([pair[:, 1] for pair in views]), own, len(views), step)

        def embed(pair: Tensor) -> Tensor:
            with step.autocast():
                return network(pair[:, 0])

        def loss_of(queries: Tensor) -> tuple[Tensor, LogValues]:
            all_queries = gather_rows(queries)
            self.centres.copy_(move_centres(self.centres, all_queries, all_labels))
            loss = self._loss(queries, all_keys[own], labels)
            return loss * get_world_size() * len(labels) / len(all_labels), {"embedding/spread": spread(all_queries)}

        values = backward_in_chunks(views, embed, loss_of, network, step)
        self.queue.push(all_keys, all_labels)
        return values

    def _loss(self, queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
        queue, queue_labels = self.queue.contents()
        if not self.targeted:
            return kcl_loss(queries, keys, labels, queue, queue_labels, k=self.k, temperature=self.temperature)
        self.assignment.copy_(match_targets(self.centres, self.targets))
        return tsc_loss(
            queries,
            keys,
            labels,
            queue,
            queue_labels,
            self.targets[self.assignment],
            k=self.k,
            temperature=self.temperature,
            target_weight=self.target_weight,
            form=self.form,
        )

    def _shuffled_keys(self, images: Tensor, own: slice, passes: int, step: Step) -> Tensor:
        """The keys (B, d) of all ranks. They are embedded in other company than their queries, or batch norm's
        statistics would give the pairs away. A lone pass is therefore halved."""
        all_images = gather_rows(images)
        order = torch.from_numpy(keyed_rng(step.index, "keys").permutation(len(all_images))).to(images.device)
        if passes == get_world_size() == 1 and len(images) >= 4:
            passes = 2
        with step.autocast():
            keys = torch.cat([self.key_encoder(chunk) for chunk in all_images[order[own]].tensor_split(passes)])
        return gather_rows(keys.float())[order.argsort()]
