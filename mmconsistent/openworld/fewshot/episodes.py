"""N-way K-shot episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from mmconsistent.classification.views import Augmentation, stack_views
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.samplers import keyed_rng, share_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.errors import UserError
from mmconsistent.openworld.fewshot.data import FewShotData
from mmconsistent.openworld.samples import Squares


class Episode(NamedTuple):
    support: np.ndarray  # (N, K) positions of samples
    queries: np.ndarray  # (N × Q,) positions
    labels: np.ndarray  # (N × Q,) each query's row of the support


class EpisodeSampler:
    """Draws among the classes that have ``shots + queries`` samples."""

    def __init__(self, samples: ClassificationSet, ways: int, shots: int, queries: int, part: str) -> None:
        check_count("ways", ways, 2)
        check_count("shots", shots)
        check_count("queries", queries)
        self.ways, self.shots, self.queries = ways, shots, queries
        self._members = [members for members in samples.members() if len(members) >= shots + queries]
        if len(self._members) < ways:
            raise UserError(
                f"An episode needs {ways} classes with {shots} + {queries} samples, but the {part} part has "
                f"{len(self._members)} such classes. Lower the ways, shots or queries."
            )

    def draw(self, rng: np.random.Generator) -> Episode:
        classes = rng.choice(len(self._members), self.ways, replace=False)
        drawn = np.array([rng.choice(self._members[c], self.shots + self.queries, replace=False) for c in classes])
        labels = np.tile(np.arange(self.ways), self.queries)  # the classes take turns, so any slice mixes them
        return Episode(drawn[:, : self.shots], drawn[:, self.shots :].T.flatten(), labels)


@BATCHES.register_module()
class EpisodeBatches(BatchSource):
    """Training episodes. Ranks share a step's queries, and each sees the whole support of those that it gets.

    Args:
        episodes: Episodes in a step, over all ranks.
        augment: The settings of ``Augmentation``.
    """

    def __init__(
        self,
        data: FewShotData,
        seed: int,
        ways: int,
        shots: int,
        queries: int,
        episodes: int = 1,
        augment: Mapping[str, Any] | None = None,
    ) -> None:
        check_count("episodes", episodes)
        self.train, self.seed, self.image_size = data.parts["train"], seed, data.image_size
        self.sampler = EpisodeSampler(self.train, ways, shots, queries, "training")
        self.augmentation = call_with_settings(Augmentation, augment or {}, "augment")
        self.squares = Squares(self.train, self.augmentation.source_size(data.image_size))
        self.micro_batches, self.max_parts = episodes, episodes * queries
        self.global_batch = episodes * ways * (shots + queries)
        self.steps_per_epoch = max(1, len(self.train) // self.global_batch)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        each = self.sampler.ways * self.sampler.queries
        numbers, slots = np.divmod(share_of(self.micro_batches * each, part, parts), each)
        return {"episodes": [self._episode(step, number, slots[numbers == number]) for number in np.unique(numbers)]}

    def describe(self) -> str:
        sampler = self.sampler
        return f"{self.micro_batches} × {sampler.ways}-way {sampler.shots}-shot with {sampler.queries} queries a class"

    def _episode(self, step: int, number: int, slots: np.ndarray) -> MicroBatch:
        rng = keyed_rng(self.seed, step, number)
        episode = self.sampler.draw(rng)
        positions = [*episode.support.flat, *episode.queries[slots]]
        views = [
            [
                self.augmentation.draw(
                    self.squares.pixels(position), self.image_size, 0, keyed_rng(self.seed, step, number, position)
                )
            ]
            for position in positions
        ]
        return {
            "views": stack_views(views),  # the support by class, then the queries
            "image_size": self.image_size,
            "support_shape": episode.support.shape,
            "labels": torch.from_numpy(episode.labels[slots]),
            "base_labels": torch.from_numpy(self.train.labels[positions]),
            "share": len(slots) / (self.micro_batches * len(episode.queries)),
            "epsilon_share": rng.random(),
        }
