"""Suspect labels, and how two witnesses' doubts become one ranking."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit

MISSED, WRONG_CLASS, LOOSE, SPURIOUS = "missed object", "wrong class", "loose box", "spurious box"
LIKELY = 0.5
_LEAST_DOUBT = 1e-3  # so that neither witness can overrule the other by being sure

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in the upright image's pixels


class Finding(NamedTuple):
    image: str
    problem: str
    score: float  # from 0 to 1
    box: Box | None = None  # the label's, or the missed object's
    label: str = ""  # the class in the labels
    suggestion: str = ""  # the class that it seems to be


def log_odds(probabilities: ArrayLike) -> np.ndarray:
    return logit(np.clip(probabilities, _LEAST_DOUBT, 1 - _LEAST_DOUBT))


class Doubts(NamedTuple):
    """(N,) each. A witness gives its log odds of a fault, or NaN where it cannot judge."""

    model: np.ndarray
    second_opinion: np.ndarray
    prior: np.ndarray
    is_seen: np.ndarray  # whether the model may have trained on the label

    def scores(self) -> np.ndarray:
        """The log odds add up. A model that trained on a label may speak against it, but not for it."""
        model = np.nan_to_num(np.where(self.is_seen, self.model.clip(min=0), self.model))
        return expit(self.prior + model + np.nan_to_num(self.second_opinion))


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Worst first: every likely fault, and of each other image its most doubtful label. A box is listed once."""
    kept: dict[tuple[str, Box | None], Finding] = {}
    images = set()
    for finding in sorted(findings, key=lambda finding: -finding.score):
        if finding.score >= LIKELY or finding.image not in images:
            kept.setdefault((finding.image, finding.box), finding)
            images.add(finding.image)
    return list(kept.values())


class Evidence(NamedTuple):
    """The doubts about N labels, or places that may lack one."""

    suspects: list[Finding]  # each with the problem that it most likely has, and no score yet
    doubts: Doubts
    unknown_classes: list[str]  # in the set, but not among the model's

    def findings(self, scores: np.ndarray) -> list[Finding]:
        return [one._replace(score=score) for one, score in zip(self.suspects, scores.tolist(), strict=True)]

    def notes(self) -> list[str]:
        notes, (_, second, prior, is_seen) = [], self.doubts
        if self.unknown_classes:
            notes.append(
                f"The model lacks {', '.join(map(repr, self.unknown_classes))}, so only the second opinion judges "
                "those labels. If it has another name for one, use --rename MODEL_CLASS=SET_CLASS."
            )
        if unchecked := int((np.isnan(second) & is_seen & np.isfinite(prior)).sum()):
            notes.append(
                f"There are too few examples for a second opinion in {unchecked:,} of the {len(self.suspects):,} "
                "checks. The model may have trained on those labels, so a low score says little there."
            )
        return notes
