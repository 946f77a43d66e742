"""What the engine and the workflows know of few-shot learning, discovery and distillation."""

from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from mmconsistent.classification.task import ClassificationTask
from mmconsistent.engine.checkpoint import Meta
from mmconsistent.errors import UserError


class OpenWorldTask(ClassificationTask):
    name = "openworld"
    headline_scores = ("accuracy", "nmi", "ari", "kmeans_accuracy", "known_accuracy")

    def migrate(self, meta: Meta) -> None:
        """Format 1's CovaMNet learnt on unscaled covariances."""
        method = meta.config["model"].get("method", {})
        if meta.stored_version == 1 and method.get("type") == "CovaMNet":
            method["unit_covariance"] = False

    def continue_as_begun(self, config: Config, begun: Mapping[str, Any]) -> list[str]:
        method, then = config.model.get("method", {}), begun["model"].get("method", {})
        if method.get("type") != "CovaMNet" or "unit_covariance" in method or then.get("unit_covariance", True):
            return []
        method["unit_covariance"] = False
        return ["This run began with model.method.unit_covariance=False, and keeps it."]

    def check_scorable(self, model_settings: Mapping[str, Any], trained: Meta) -> None:
        """Each of the three methods has data and an evaluator of its own."""
        own, other = model_settings["type"], trained.config["model"]["type"]
        if own != other:
            raise UserError(f"The config is for a {own}, but the checkpoint is a {other}.")


TASK = OpenWorldTask()
