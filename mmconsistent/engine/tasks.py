"""How a task describes itself to the engine and the workflows, which know none by name."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.config import Config

from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.registry import MODELS, find_registered
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.engine.checkpoint import Checkpoint, Meta
    from mmconsistent.engine.evaluation import ScoringRequest
    from mmconsistent.engine.interfaces import Evaluation


Export = Callable[["Checkpoint", Path], str]  # writes the file, and returns a line that says what was done


class Task:
    """A task's package has one of these as ``task.TASK``, and its models name the package in their ``task``."""

    name: str
    least_image_size = 16
    adopted_data_settings: tuple[str, ...] = ("folds", "fold")  # what `test` takes from a checkpoint, beside the size
    starts_from: tuple[str, ...] = ()  # the other tasks whose models --init takes
    headline_scores: tuple[str, ...] = ()
    plain_types: tuple[str, ...] = ()  # values of ``type`` keys that name no registered class, such as "nms"
    finds_boxes = False  # whether its predictor detects objects, or classifies whole images

    def screen(self, model_settings: dict[str, Any]) -> None:
        """Refuse or drop, in place, the settings in a checkpoint that would run code or read other files."""

    def migrate(self, meta: "Meta") -> None:
        """Change, in place, the settings of an earlier ``stored_version`` so that they mean today what they did."""

    def continue_as_begun(self, config: Config, begun: Mapping[str, Any]) -> list[str]:
        """Give a resumed run's config, in place, the settings that it began with and must keep. Says which."""
        return []

    def check_start(self, earlier: "Meta") -> None:
        if earlier.task not in (self.name, *self.starts_from):
            raise UserError(f"The earlier model is a {earlier.task} model. Use --backbone for its backbone.")

    def check_scorable(self, model_settings: Mapping[str, Any], trained: "Meta") -> None:
        """Refuse a checkpoint that a config with these model settings, of this task, cannot score."""
        if (other := task_of(trained.config["model"])) is not self:
            raise UserError(f"The config is for {self.name}, but the checkpoint is a {other.name} model.")

    def adopt_trained(self, config: Config, trained: Mapping[str, Any]) -> None:
        """Give a config, in place, those of a checkpoint's settings that decide how it is scored."""
        for key in self.adopted_data_settings:
            if key in trained["data"] and (key in config.data or config.data.type == trained["data"]["type"]):
                config.data[key] = trained["data"][key]

    def score(self, checkpoint: "Checkpoint", request: "ScoringRequest") -> "Evaluation":
        """Score a model on any labelled set. Called on every rank, without gradients."""
        raise UserError(f"A {self.name} model is scored with its config: mmconsistent test CONFIG MODEL.")

    def open_foreign(self, name: str) -> "Checkpoint | None":
        """A model of this task that another library saved, if ``name`` is one."""
        return None

    def set_backbone(self, recipe: Config, backbone: Mapping[str, Any]) -> None:
        """Apply ``--backbone``, given as settings of ``TimmBackbone``."""
        parts = [part for part in nested_dicts(recipe.model) if part.get("type") == "TimmBackbone"]
        if not parts:
            raise UserError("--backbone needs a config whose model has a TimmBackbone.")
        for part in parts:
            part.update(backbone)

    def set_detector(self, recipe: Config, name: str) -> None:
        raise UserError(f"--detector does not apply to a {self.name} recipe.")

    def predictor(
        self,
        checkpoints: Sequence["Checkpoint"],
        threshold: float | None,
        flips: bool,
        image_size: int | None,
        device: str | int | None = None,
    ) -> Any:
        """What ``mmconsistent.load`` runs. It refuses the options that do not apply."""
        raise UserError(f"A {self.name} model does not predict.")

    def exports(self) -> dict[str, Export]:
        """By the name of their format. Every task also exports its backbone, and OpenVINO starts from "onnx"."""
        return {}


def find_task(name: object) -> Task:
    """The name may come from a checkpoint, so nothing is imported unless it is one of our packages with a task."""
    if not (isinstance(name, str) and name.isidentifier() and (Path(__file__).parents[1] / name / "task.py").is_file()):
        raise UserError(f"There is no task {name!r}. Upgrade mmconsistent, if a later release made this model.")
    return importlib.import_module(f"mmconsistent.{name}.task").TASK


def task_of(model_settings: Mapping[str, Any]) -> Task:
    """The task of a config's ``model``."""
    name = model_settings.get("type")
    task = getattr(find_registered(MODELS, name), "task", None)
    if task is None:
        raise UserError(f"model.type '{name}' names no task. It must be a TrainableModel with a `task`.")
    return find_task(task)
