"""The weights that ``--init`` gives each of a model's detectors."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from mmconsistent.detection.detectors.base import Detector, Weights
from mmconsistent.detection.detectors.kinds import kind_of
from mmconsistent.detection.teaching.learner import MAIN
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.meaning import check_same_meaning
from mmconsistent.engine.tasks import find_task
from mmconsistent.errors import UserError


def earlier_weights(source: str, main: Detector, settings: Mapping[str, Any]) -> dict[str, Weights]:
    """From one of our checkpoints, or from a file of the main detector's own library. ``settings`` is the model's."""
    try:
        earlier = load_checkpoint(source)
    except UserError:
        if weights := main.read_weights(source):
            return {MAIN: weights}
        raise
    find_task("detection").check_start(earlier.meta)
    check_same_meaning(earlier.meta.config["model"], settings)
    trained = set(earlier.meta.facts.get("students", [MAIN])) & {MAIN, *(settings.get("other_detectors") or ())}
    if not trained:
        raise UserError(f"{source} was saved before its main detector was trained, and this model has no other of its.")
    for name in trained:
        before, own = (_detector_settings(model, name) for model in (earlier.meta.config["model"], settings))
        kind_of(own).check_start(before, own, source)
    return weights_by_learner(earlier.weights, earlier.meta.classes, trained)


def _detector_settings(model: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return (model.get("other_detectors") or {}).get(name) or model["detector"]


def weights_by_learner(
    weights: Mapping[str, Tensor], classes: tuple[str, ...], names: Iterable[str]
) -> dict[str, Weights]:
    """The moving averages in a checkpoint's weights."""
    found = {}
    for name in names:
        prefix = "teacher." if name == MAIN else f"others.{name}.teacher."
        tensors = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        found[name] = Weights(tensors, classes)
    return found
