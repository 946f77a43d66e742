"""What the engine and the workflows know of few-shot learning, discovery and distillation."""

from collections.abc import Mapping
from typing import Any

from mmconsistent.classification.task import ClassificationTask
from mmconsistent.engine.checkpoint import Meta
from mmconsistent.errors import UserError


class OpenWorldTask(ClassificationTask):
    name = "openworld"
    headline_scores = ("accuracy", "nmi", "ari", "kmeans_accuracy", "known_accuracy")

    def check_scorable(self, model_settings: Mapping[str, Any], trained: Meta) -> None:
        """Each of the three methods has data and an evaluator of its own."""
        own, other = model_settings["type"], trained.config["model"]["type"]
        if own != other:
            raise UserError(f"The config is for a {own}, but the checkpoint is a {other}.")


TASK = OpenWorldTask()
