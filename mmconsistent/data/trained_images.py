"""The images that a model and its ancestors were trained on, known by their content wherever the files are now."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmconsistent.data.likeness import resemble
from mmconsistent.data.looks import LOOK_SIDE, looks_of
from mmconsistent.data.once import once
from mmconsistent.data.outputs import written_atomically
from mmconsistent.data.thumbnails import read_thumbnails


def _no_numbers() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class TrainedImages:
    digests: np.ndarray = field(default_factory=_no_numbers)  # of the files, as in a thumbnail
    looks: np.ndarray = field(default_factory=lambda: np.zeros((0, LOOK_SIDE, LOOK_SIDE), np.int8))  # (N, 16, 16)
    places: np.ndarray = field(default_factory=_no_numbers)  # hashed paths, of runs that did not look at their images
    scored: np.ndarray = field(default_factory=_no_numbers)  # digests of the latest run's validation images
    labelled: np.ndarray = field(default_factory=_no_numbers)  # digests, or hashed paths, of all that came with labels

    @classmethod
    def load(cls, path: Path) -> "TrainedImages":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        with written_atomically(path) as file:
            np.savez(file, **vars(self))

    def extended(
        self, trained: Sequence[str], val: Sequence[str], by_content: bool, labelled: Sequence[str] = ()
    ) -> "TrainedImages":
        """What a run has seen that starts from this one's model."""
        scored = np.unique(read_thumbnails(val)["digest"]) if by_content or len(self.digests) else _no_numbers()
        known = np.union1d(self.labelled, read_thumbnails(labelled)["digest"] if by_content else _places(labelled))
        if not by_content:
            return TrainedImages(self.digests, self.looks, np.union1d(self.places, _places(trained)), scored, known)
        thumbnails = read_thumbnails(trained)
        looks = np.concatenate([self.looks, looks_of(thumbnails)]).reshape(-1, LOOK_SIDE**2)
        distinct = np.unique(looks.view(f"V{LOOK_SIDE**2}")).view(np.int8).reshape(-1, LOOK_SIDE, LOOK_SIDE)
        digests = np.union1d(self.digests, thumbnails["digest"])
        return TrainedImages(digests[digests > 0], distinct, self.places, scored, known)

    @once
    def has_seen(self, paths: Sequence[str], surely: bool) -> np.ndarray:
        """(N,) bool: the file, or the photo in another file, was trained on. Without ``surely``, a like one will do."""
        is_seen = np.isin(_places(paths), self.places) if len(self.places) else np.zeros(len(paths), bool)
        if len(self.digests):
            thumbnails = read_thumbnails(paths)
            is_seen |= np.isin(thumbnails["digest"], self.digests)
            is_open = ~is_seen & ~np.isin(thumbnails["digest"], self.scored)
            is_seen[is_open] = resemble(looks_of(thumbnails[is_open]), self.looks, surely)
        return is_seen

    def had_labels(self, paths: Sequence[str], digests: np.ndarray) -> np.ndarray:
        """(N,) bool: the file came with labels, for training or for validation."""
        return np.isin(digests, np.union1d(self.labelled, self.scored)) | np.isin(_places(paths), self.labelled)

    def was_scored(self, paths: Sequence[str]) -> np.ndarray:
        return np.isin(read_thumbnails(paths)["digest"], self.scored)

    def scored_are_among(self, paths: Sequence[str]) -> bool:
        return len(self.scored) > 0 and bool(np.isin(self.scored, read_thumbnails(paths)["digest"]).all())


def _places(paths: Sequence[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(os.fsencode(path)).digest()[:8] for path in paths), "<u8")
