"""What is to be scored, and what comes of it. Exported files are scored too, so this needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Evaluation:
    """Scores as fractions, and any other plain values for ``metrics.json`` and the checkpoint.

    The report shows ``details["per_class"]``, a mapping of class name to {column: number}, as a table, and likewise
    each value of ``details["tables"]`` under its title.
    """

    scores: dict[str, float]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ScoringRequest:
    """A labelled set, and how to score a model on it. The fields are the arguments of ``mmconsistent.test``."""

    path: Path
    images: Path | None
    split: str | None  # None for a set without parts
    missing_labels: str
    rename: Mapping[str, str]
    image_size: int | None
    out: Path | None


def labels_beside(results: Path) -> Path:
    """Where the labels that go with a results file are written, if no COCO file holds them."""
    return results.with_name(f"{results.stem}_labels.json")
