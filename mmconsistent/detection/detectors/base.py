"""What the rest of the package knows about a detector."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import pad

from mmconsistent.data.class_matching import respelled
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.class_rows import with_earlier_class_rows
from mmconsistent.engine.transfers import upload
from mmconsistent.errors import UserError

Batch = tuple[Tensor, list[DetDataSample]]  # normalised, padded images and their samples
SomeDetector = TypeVar("SomeDetector", bound="Detector")


@dataclass(frozen=True)
class InputFormat:
    """How a network wants its images.

    Attributes:
        mean, std: For pixels from 0 to 255, in the network's own order of colours.
        size_divisor: The right and bottom are padded to a multiple of this.
        pad_value: What they are padded with, after normalising.
    """

    mean: Sequence[float] = (0.0, 0.0, 0.0)
    std: Sequence[float] = (1.0, 1.0, 1.0)
    bgr: bool = False
    size_divisor: int = 32
    pad_value: float = 0.0

    def normalise(self, images: Tensor) -> Tensor:
        """From (..., 3, H, W) RGB values between 0 and 255."""
        mean, std = torch.tensor([self.mean, self.std]).float().to(images.device, non_blocking=True)[..., None, None]
        return ((images.flip(-3) if self.bgr else images) - mean) / std

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        divisor = self.size_divisor
        return (height + divisor - 1) // divisor * divisor, (width + divisor - 1) // divisor * divisor

    def pad(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return pad(images, (0, size[1] - images.shape[-1], 0, size[0] - images.shape[-2]), value=self.pad_value)


class DetectorChoice(NamedTuple):
    """What ``--detector`` puts into a recipe."""

    settings: dict[str, Any]  # model.detector
    optim_wrapper: dict[str, Any]  # the optimiser that suits it; another network's rate would wreck it


class Weights(NamedTuple):
    tensors: Mapping[str, Tensor]  # under the names of ``Detector.network``
    classes: tuple[str, ...]


class ForeignModel(NamedTuple):
    """A trained detector that another library saved."""

    settings: dict[str, Any]  # plain values, as in model.detector
    weights: Weights
    framing: Framing  # the size that it is scored at


class ClassRows(NamedTuple):
    """How a tensor's first axis, which is anchors × classes × ``per_class`` and then ``trailing`` rows, is laid out."""

    trailing: int = 0  # as for background
    per_class: int = 1
    before: int = 0  # rows of each anchor ahead of its classes', as for YOLOv3's box
    after: int = 0  # and behind them, as for SSD's background

    def slots(self, classes: Sequence[str]) -> list[str]:
        """A name for each of an anchor's rows."""
        others = [f"\0{row}" for row in range(self.before + self.after)]
        return [*others[: self.before], *classes, *others[self.before :]]


def distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Another library's class names, which may repeat. The second "crane" becomes "crane (2)"."""
    distinct: dict[str, None] = {}
    for name in map(str, names):
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        distinct[next(free for free in itertools.chain([name], numbered) if free not in distinct)] = None
    return tuple(distinct)


class Detector(ABC):
    """A library's network, with the operations that training, prediction and export need.

    A kind of detector is a subclass in a file of this folder, where ``kinds.py`` finds it. The constructor builds the
    network from ``settings`` alone, and reads no file: pretrained weights load in ``init_weights``.

    It is not a module itself, so that checkpoints and exports hold the network under its library's own names.
    """

    network: nn.Module
    input_format: InputFormat
    export_suffix: ClassVar[str]  # of what ``export`` writes; "" for a folder
    plain_types: ClassVar[tuple[str, ...]] = ()  # values of ``type`` in its settings that name no registered class
    least_epochs = 50  # in each of its stages in ``fit``: one that has hardly learnt the labels spoils the fused boxes
    heeds_ignored = False  # whether ``loss_sums`` leaves a sample's ``ignored_instances`` out of the background
    syncs_in_loss = False  # whether ``loss_sums`` talks to the other ranks, which must then make as many passes
    min_box_side = 0.0  # a final box must be wider and higher than this, in the original's pixels
    progress = 0.0  # the share of its stage that a student has done, for a loss that changes over training

    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        self.classes = tuple(classes)

    # Finding the kind. Each of these gives None, or False, for what belongs to another kind.

    @classmethod
    def builds(cls, settings: Mapping[str, Any]) -> bool:
        return settings.get("type") == cls.__name__

    @classmethod
    def choose(cls, name: str, batch_size: int) -> DetectorChoice | None:
        """Read the value of ``--detector``, for a recipe with this many images a step."""
        return None

    @classmethod
    def open(cls, name: str) -> ForeignModel | None:
        """Open a model that the kind's own library saved. No code in it may run."""
        return None

    @classmethod  # noqa: B027
    def screen(cls, settings: dict[str, Any]) -> None:
        """Refuse or drop, in place, a checkpoint's settings through which the library would run code or read files."""

    @classmethod
    def set_backbone(cls, settings: dict[str, Any], backbone: Mapping[str, Any]) -> None:
        """Apply ``--backbone``, given as settings of ``TimmBackbone``, in place."""
        raise UserError(f"A {settings['type']} keeps its own backbone, so --backbone does not apply to it.")

    # Weights.

    @abstractmethod
    def init_weights(self) -> None: ...

    @abstractmethod
    def class_tensors(self) -> Mapping[str, ClassRows]:
        """The tensors of ``network`` that have rows for each class, by name."""

    @classmethod  # noqa: B027
    def check_start(cls, earlier: Mapping[str, Any], own: Mapping[str, Any], source: str) -> None:
        """Refuse to start from a detector whose weights fit but, by an undeclared setting, mean otherwise."""

    def read_weights(self, name: str) -> Weights | None:
        """For ``--init``: the weights for this network in a model that its library saved."""
        if (foreign := self.open(name)) is None:
            return None
        return foreign.weights._replace(classes=respelled(foreign.weights.classes, self.classes))

    def take_weights(self, earlier: Weights) -> None:
        """Load weights that may be for other classes. Classes of the same name keep their outputs."""
        tensors, own = dict(earlier.tensors), self.network.state_dict()
        for key, layout in self.class_tensors().items():
            if key in tensors:
                slots, earlier_slots = layout.slots(self.classes), layout.slots(earlier.classes)
                tensors[key] = with_earlier_class_rows(own[key], slots, tensors[key], earlier_slots, *layout[:2])
        load_weights(self.network, tensors, "The earlier model")

    def twin(self: SomeDetector) -> SomeDetector:
        """A copy that never trains. It shares the parameters that this one has frozen."""
        frozen = {id(parameter): parameter for parameter in self.network.parameters() if not parameter.requires_grad}
        twin = copy.deepcopy(self, frozen)
        twin.network.requires_grad_(False).eval()
        return twin

    # Computing.

    def train(self, mode: bool) -> None:
        self.network.train(mode)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def prepare(self, views: Sequence[View]) -> Batch:
        """Images travel to the device as uint8, and are normalised and padded there."""
        device, form = self.device, self.input_format
        own_sizes = [form.padded_size(*view.image.shape[1:]) for view in views]
        heights, widths = zip(form.padded_size(*views[0].canvas[::-1]), *own_sizes, strict=True)
        size = max(heights), max(widths)
        images = torch.stack([form.pad(form.normalise(upload(v.image, device)), size) for v in views])
        samples = [
            view.to_sample(device, pad_shape=own_size, batch_input_shape=size)
            for view, own_size in zip(views, own_sizes, strict=True)
        ]
        layout = torch.channels_last if images.is_cpu else torch.contiguous_format  # a GPU follows the weights' layout
        return images.contiguous(memory_format=layout), samples

    @abstractmethod
    def loss_sums(self, batch: Batch) -> LossSums:
        """The loss on each sample's ``gt_instances``, which may be empty. Every batch gives the same terms."""

    @abstractmethod
    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        """Each image's float32 ``bboxes`` in its view's pixels, ``scores`` and ``labels``: best first, on the CPU."""

    @property
    @abstractmethod
    def post_processor(self) -> PostProcessor:
        """How ``find_boxes`` gets from ``candidates`` to detections."""

    @abstractmethod
    def set_limits(self, min_score: float, max_boxes: int) -> None:
        """Change the ``score_thr`` and ``max_per_img`` of ``find_boxes``, of ``post_processor`` and of the exports."""

    def widen_limits(self, min_score: float = 1.0, max_boxes: int = 0) -> None:
        own = self.post_processor
        self.set_limits(min(own.score_thr, min_score), max(own.max_per_img, max_boxes))

    # Leaving.

    @abstractmethod
    def candidates(self, images: Tensor) -> Candidates:
        """Every box and score before NMS, from normalised and padded images, in operations that ONNX has."""

    def graph(self) -> DetectorGraph:
        return DetectorGraph(self)

    @abstractmethod
    def export(self, out: Path, framing: Framing) -> Collection[Path]:
        """Write the detector in its own library's format, overwriting nothing, and return what was written."""
