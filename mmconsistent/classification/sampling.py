"""Which samples fill a step's global batch. Each sampler is a function of the seed and the step."""

from typing import Protocol

import numpy as np

from mmconsistent.data.samplers import ShuffledStream, keyed_rng
from mmconsistent.engine.checks import check_choice, check_range
from mmconsistent.engine.idle_settings import check_idle

SAMPLINGS = ("natural", "balanced", "weighted")


class Sampler(Protocol):
    class_shares: np.ndarray  # (C,) the share of the slots that each class gets in the long run

    def batch(self, step: int) -> np.ndarray:
        """(B,) positions in the labels."""


class NaturalSampler:
    """Every sample once an epoch."""

    def __init__(self, labels: np.ndarray, class_count: int, batch_size: int, seed: int) -> None:
        self.class_shares = np.bincount(labels, minlength=class_count) / len(labels)
        self._stream, self._batch_size = ShuffledStream(np.arange(len(labels)), seed, "natural"), batch_size

    def batch(self, step: int) -> np.ndarray:
        return np.array(self._stream.take(step * self._batch_size, self._batch_size))


class BalancedSampler:
    """Each class gets ⌊B / C⌋ slots, and the spare ones rotate. If B < 2C, a batch holds pairs from B / 2 classes."""

    def __init__(self, labels: np.ndarray, class_count: int, batch_size: int, seed: int) -> None:
        present = np.unique(labels)
        self.class_shares = np.bincount(present, minlength=class_count) / len(present)
        self._streams = [ShuffledStream(np.flatnonzero(labels == label), seed, "class", label) for label in present]
        self._turns = ShuffledStream(np.arange(len(present)), seed, "turns")
        self._batch_size, self._seed = batch_size, seed

    def batch(self, step: int) -> np.ndarray:
        rng = keyed_rng(self._seed, "order", step)
        few_slots = 2 <= self._batch_size < 2 * len(self._streams)
        # Shuffled, so that every micro-batch, and so every batch norm, sees a mix of the classes.
        return rng.permutation(self._pairs(step, rng) if few_slots else self._all_classes(step))

    def _all_classes(self, step: int) -> list[int]:
        """Slots are dealt to the classes in turn, on and on from one step to the next."""
        taken, classes = [], len(self._streams)
        for index, stream in enumerate(self._streams):
            before, after = (len(range(index, done * self._batch_size, classes)) for done in (step, step + 1))
            taken += stream.take(before, after - before)
        return taken

    def _pairs(self, step: int, rng: np.random.Generator) -> list[int]:
        """Every round gives each class one turn, in a new order."""
        taken, pairs = [], self._batch_size // 2
        for turn, index in enumerate(self._turns.take(step * pairs, pairs), start=step * pairs):
            taken += self._streams[index].take(turn // len(self._streams) * 2, 2)
        return taken + rng.choice(self._streams[index].members, self._batch_size % 2).tolist()


class WeightedSampler:
    """Independent draws, a sample of class c with weight n_c^(−power). 1 balances fully, and 0.5 partly."""

    def __init__(self, labels: np.ndarray, class_count: int, batch_size: int, seed: int, power: float) -> None:
        check_range("balance_power", power, 0, 1)
        weights = np.bincount(labels)[labels] ** -float(power)
        self._chances = weights / weights.sum()
        self.class_shares = np.bincount(labels, self._chances, minlength=class_count)
        self._batch_size, self._seed = batch_size, seed

    def batch(self, step: int) -> np.ndarray:
        return keyed_rng(self._seed, "weighted", step).choice(len(self._chances), self._batch_size, p=self._chances)


def make_sampler(
    sampling: str, labels: np.ndarray, class_count: int, batch_size: int, seed: int, balance_power: float = 1.0
) -> Sampler:
    check_choice("sampling", sampling, SAMPLINGS)
    if sampling == "weighted":
        return WeightedSampler(labels, class_count, batch_size, seed, balance_power)
    check_idle(f"with sampling='{sampling}'", balance_power=(balance_power, 1.0))
    return (BalancedSampler if sampling == "balanced" else NaturalSampler)(labels, class_count, batch_size, seed)
