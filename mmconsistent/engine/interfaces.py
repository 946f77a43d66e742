"""What a method gives the runner: its data, its batches, its model and its evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from mmengine.hooks import Hook
from mmengine.model import BaseModel
from PIL import Image
from torch import Tensor

from mmconsistent.data.images import find_pixel_range
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.split_history import SplitHistory
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.evaluation import Evaluation
from mmconsistent.engine.meaning import check_same_meaning
from mmconsistent.engine.tasks import find_task

MicroBatch = dict[str, Any]
LogValues = dict[str, Tensor | float]


class TaskData(ABC):
    """The config's ``data``: the splits of a data set.

    The constructor takes ``root``, ``image_size`` and ``classes`` (None to read them from the labels), and reads
    nothing: each split is read when first used, so scoring needs no training files.
    """

    history = SplitHistory()

    def follow(self, history: SplitHistory) -> None:
        """Called before any split is used, for a run that resumes, starts from or scores an earlier one."""
        self.history = history

    def describe_val(self) -> str:
        """Which images are scored. It needs no training files."""
        return "the validation set"

    def stored_split(self) -> StoredSplit | None:
        """What the run folder keeps, and ``history`` gives back."""
        return None

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]: ...

    @cached_property
    def pixel_range(self) -> PixelRange:
        """Black and white in deep images. A model's own is assigned here, before any split is read, to score it."""
        return find_pixel_range(self.training_images())

    def training_images(self) -> Iterable[str]:
        """The files from which ``pixel_range`` is found."""
        return ()

    @abstractmethod
    def split_hash(self) -> str:
        """Identifies the training and validation images and their labels, wherever the folder lies."""

    @abstractmethod
    def describe(self) -> str:
        """One line for the log, with the size of each split."""


class ViewSupply(NamedTuple):
    """The different views that a stage can draw. Stages that give the same name draw from the same ones."""

    name: str
    views: int
    per_step: int


class BatchSource(ABC):
    """The config's ``batches``, built with ``data`` and ``seed``. ``load`` depends on those and its arguments."""

    global_batch: int  # images in one optimiser step, over all ranks
    micro_batches: int  # forward passes that the recipe splits a step into; more ranks than this split it further
    max_parts: int  # the finest split that still makes sense
    steps_per_epoch: int

    def prepare(self, model: "TrainableModel") -> None:  # noqa: B027
        """Slow set-up, run on every rank after ``begin_stage``, also on resume. It must not change the model."""

    def release(self) -> None:  # noqa: B027
        """Free what ``load`` has kept in memory, once the stage's batches are no longer read."""

    @abstractmethod
    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        """One of the ``parts`` micro-batches of a stage's step. It may run in a worker process.

        Unlabelled files that could not be read, and were replaced by others, go under the key ``unreadable``.
        """

    @abstractmethod
    def describe(self) -> str:
        """What a step holds, such as "8 labelled + 32 unlabelled images"."""

    def phases(self) -> list[int]:
        """For the time forecast, after ``prepare``: the steps of the stage from which a step holds other work."""
        return [0]

    def view_supply(self) -> ViewSupply | None:
        """For the time forecast: the views that repeat, and cost less once their features are stored."""
        return None


@dataclass(frozen=True)
class Step:
    """One optimiser step, as the model sees it."""

    index: int  # from 0, within the stage
    total: int  # steps in the stage
    weight: float = 1.0  # ranks / micro-batches: the factor that makes a sum of local means the global mean
    backward: Callable[[Tensor], None] = Tensor.backward  # applies the loss scale under float16
    autocast: Callable[[], AbstractContextManager] = nullcontext


class TrainableModel(BaseModel):
    """The config's ``model``, built with ``classes``.

    Pretrained weights load in ``init_weights``, never in the constructor, so that a checkpoint opens offline. All
    training state lives in parameters and buffers; the runner puts the buffers back when it skips a step.

    Attributes:
        task: The package whose ``task.TASK`` describes this model.
        facts: Plain values that it learns during a run and needs after loading. Checkpoints keep rank 0's.
    """

    task: ClassVar[str]

    def __init__(self, data_preprocessor: Any = None, init_cfg: Any = None) -> None:
        super().__init__(data_preprocessor, init_cfg)
        self.facts: dict[str, Any] = {}

    def load_facts(self, facts: Mapping[str, Any]) -> None:
        """Called after the weights of a checkpoint are loaded, to use it or to resume from it."""
        self.facts = dict(facts)

    def required_hooks(self) -> list[Hook]:
        """The runner adds each of these, unless ``custom_hooks`` has a hook of its class."""
        return []

    def check_stages(self, stages: Sequence[Mapping[str, Any]]) -> None:
        """Called before the first step with each stage's ``model`` settings, to refuse what would fail hours later."""

    def begin_stage(self, data: TaskData, resumed: bool) -> None:
        """Called before a stage's optimiser is built over the parameters that require gradients.

        A stage's ``model`` settings arrive as further keyword arguments. ``resumed`` means that the state comes from
        the middle or the end of this stage, so nothing may be initialised again.
        """

    @abstractmethod
    def accumulate_gradients(self, micro_batches: list[MicroBatch], step: Step) -> LogValues:
        """Run this rank's micro-batches forward and backward, and return ``loss`` and other values for the log.

        The runner averages gradients and values over the ranks, so every rank returns the same keys. Ranks may hold
        different numbers of micro-batches: call collectives once a step, never once a micro-batch. Values named
        ``group/name`` are plotted together, and only those without a slash are printed.
        """

    def start_from_source(self, source: str, settings: Mapping[str, Any]) -> None:
        """Begin a new run from what --init names. ``settings`` is the config's ``model``, which built this one."""
        earlier = load_checkpoint(source)
        find_task(self.task).check_start(earlier.meta)
        check_same_meaning(earlier.meta.config["model"], settings)
        self.start_from(earlier.weights, earlier.meta.classes)

    @abstractmethod
    def start_from(self, weights: Mapping[str, Tensor], classes: tuple[str, ...]) -> None:
        """Begin a new run from an earlier model, which may have other classes. Raises UserError if it does not fit."""

    def diagnose(self, recent: Mapping[str, float], step: Step) -> list[str]:
        """Warnings for the user, from the mean log values of the latest steps. Each text is shown once."""
        return []


class Evaluator(ABC):
    """The config's ``evaluator``, built with ``data``."""

    main_score: str  # picks best.pth; higher is better. Where an evaluation lacks it, the latest model is best.pth

    @abstractmethod
    def evaluate(self, model: Any) -> Evaluation:
        """Called on every rank, in eval mode and without gradients. Every rank gets the same result."""

    def diagnostics(self, model: Any) -> dict[str, float]:
        """Further values for the report, which may read the training images. Called like ``evaluate``, in training."""
        return {}

    def figures(self, model: Any) -> dict[str, Image.Image]:
        """Pictures for the report, by title. Called on rank 0 alone after the last ``evaluate``: no collectives."""
        return {}

    def write_files(self, model: Any, folder: Path) -> None:  # noqa: B027
        """Results other than the model, for the run folder. Called like ``figures``."""
