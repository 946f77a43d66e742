"""One detector out of a checkpoint that holds several."""

from dataclasses import replace

from mmconsistent.detection.teaching.learner import MAIN
from mmconsistent.engine.checkpoint import Checkpoint


def detector_alone(checkpoint: Checkpoint, name: str | None = None) -> Checkpoint:
    """With that detector as the main one, and no other. None takes the one that predicts."""
    meta = checkpoint.meta
    model, latest = dict(meta.config["model"]), meta.facts.get("students", [MAIN])[-1]
    name, others = name or latest, model.pop("other_detectors", None) or {}
    weights = {key: tensor for key, tensor in checkpoint.weights.items() if not key.startswith("others.")}
    if name != MAIN:
        model["detector"], own = others.get(name) or model["detector"], f"others.{name}."
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(("student.", "teacher."))}
        weights |= {key.removeprefix(own): tensor for key, tensor in checkpoint.weights.items() if key.startswith(own)}
    scores = meta.scores if name == latest else {}  # otherwise they are another detector's
    meta = replace(meta, config=meta.config | {"model": model}, facts=meta.facts | {"students": [MAIN]}, scores=scores)
    return replace(checkpoint, meta=meta, weights=weights, updater=None)
