"""A frozen encoder's features, with the groups that their neighbour graph gives."""

from typing import Any

import numpy as np
import torch

from mmconsistent.classification.inference import encode_images
from mmconsistent.engine.interfaces import MicroBatch
from mmconsistent.engine.registry import BATCHES
from mmconsistent.errors import UserError
from mmconsistent.openworld.discovery.batches import UNLABELED, MixedBatches
from mmconsistent.openworld.discovery.data import DiscoveryData
from mmconsistent.openworld.discovery.graph import cut_graph, damp_nuisance


@BATCHES.register_module()
class GraphBatches(MixedBatches):
    """Encodes each image once. Its second view is another image: one of its class, or a neighbour in the graph.

    Args:
        batch_size: Images in a step, over all ranks.
    """

    def __init__(self, data: DiscoveryData, seed: int, batch_size: int) -> None:
        super().__init__(data, seed, batch_size)
        self.parts, self.image_size, self.new_classes = (
            (data.labeled, data.unlabeled),
            data.image_size,
            data.new_classes,
        )
        self.labels, self.members = data.labeled.labels, data.labeled.members()

    def prepare(self, model: Any) -> None:
        if not model.encoder.is_frozen:
            raise UserError(
                "GraphBatches needs an encoder with nothing to train. Give the stage model=dict(encoder='frozen'), "
                "or start from discovery_iic."
            )
        model.encoder.remember_features()  # validation meets the same images
        self.known, self.new = (
            encode_images(model.encoder.eval(), part.read, len(part), self.image_size) for part in self.parts
        )
        self.graph = cut_graph(damp_nuisance(self.new, self.known, self.labels), self.new_classes)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        features, labels, groups = zip(*(self._sample(*drawn) for drawn in self.draw(step, part, parts)), strict=True)
        return {
            "features": torch.from_numpy(np.array(features)),  # (n, 2, D)
            "labels": torch.tensor(labels),
            "groups": torch.tensor(groups),
        }

    def describe(self) -> str:
        return f"the stored features of {self.counts[0]} labelled + {self.counts[1]} unlabelled images"

    def _sample(self, is_labeled: bool, position: int, rng: np.random.Generator) -> tuple[np.ndarray, int, int]:
        if is_labeled:
            label = int(self.labels[position])
            return self.known[[position, rng.choice(self.members[label])]], label, 0
        neighbour = rng.choice(self.graph.neighbours[position])
        return self.new[[position, neighbour]], UNLABELED, int(self.graph.groups[position])
