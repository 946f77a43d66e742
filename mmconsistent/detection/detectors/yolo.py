"""Ultralytics' YOLO detectors. This is the only file that imports that library, which is optional and AGPL."""

import copy
import json
import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from mmconsistent.data.outputs import written_atomically
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.base import (
    Batch,
    ClassRows,
    Detector,
    DetectorChoice,
    ForeignModel,
    InputFormat,
    Weights,
    distinct_names,
)
from mmconsistent.detection.detectors.graph import Candidates
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.checkpoint import load_weights
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.errors import UserError

CANDIDATES_PER_BOX = 20  # about ten anchors learn each object
LETTERBOX_GREY = 114
USUAL_IMAGE_SIZE = 640
# At 0.001 or more for all layers, as in the library's trainer, a few hundred labels wipe out what the network knew.
RATE = 4e-4
BACKBONE_FACTOR = 0.25
CLASS_FACTOR = 5.0  # for the class outputs, of which most start anew

# The library looks a layer's name up among its globals, an argument's among its locals, and evaluates the activation.
# So an architecture may hold only what the library's own detectors do. Its TorchVision layer, for one, downloads.
_KEYS = ("backbone", "head", "scales", "scale", "depth_multiple", "width_multiple", "reg_max", "end2end", "activation")
_HEAD = re.compile("Detect|v10Detect")
_LAYER = re.compile(
    r"A2C2f|AConv|ADown|Bottleneck(CSP)?|C1|C2(f|fCIB|fPSA|PSA)?|C3(Ghost|k2|TR|x)?|CBFuse|CBLinear|Concat|ELAN1|Focus"
    r"|(DW|Ghost)?Conv|GhostBottleneck|PSA|RepC3|RepNCSPELAN4|SCDown|Silence|SPP(ELAN|F)?"
    r"|nn\.(BatchNorm2d|ConvTranspose2d|Identity|MaxPool2d|Upsample|ZeroPad2d)"
)
_WORD = re.compile("nc|None|nearest|bilinear")
_ACTIVATION = re.compile(r"(torch\.)?nn\.(ELU|GELU|Hardswish|LeakyReLU|Mish|ReLU6?|SiLU)\([0-9.]*\)")


@dataclass(frozen=True)
class YOLOSettings:
    """The config's ``model.detector``, as ``--detector`` writes it.

    Attributes:
        architecture: What the library's model YAML holds, as JSON text.
        class_width: The channels of the class branches, which the library derives from the first class count.
        weights: The file that training starts from. None starts from random weights.
        norm_eval: Batch norm keeps the statistics in ``weights``, which a small batch of few photos would spoil.
        end_to_end: Find boxes with the one-to-one head of a YOLO26 or YOLOv10, which needs no NMS.
        test_cfg: Settings of ``PostProcessor``. The defaults are those of the library's validation, with 100 boxes.
    """

    type: str
    architecture: str
    class_width: int
    weights: str | None = None
    norm_eval: bool = False
    end_to_end: bool = False
    test_cfg: Mapping[str, Any] | None = None


@MODELS.register_module()
class YOLODetector(Detector):
    network: Any
    export_suffix = ".pt"
    least_epochs = 0  # a longer stage makes it forget
    plain_types = ("nms",)

    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        super().__init__(settings, classes)
        own = call_with_settings(YOLOSettings, settings, "YOLODetector")
        self.network = _build_network(own.architecture, own.class_width, self.classes)
        if own.end_to_end and not self._has_two_heads:
            raise UserError("model.detector.end_to_end needs a one-to-one head, as in YOLO26. This model has none.")
        self.weights_file, self.network.end2end = own.weights, own.end_to_end
        self.norm_eval = own.norm_eval and own.weights is not None
        divisor = max(32, int(self.network.stride.max()))
        self.input_format = InputFormat(std=(255,) * 3, size_divisor=divisor, pad_value=LETTERBOX_GREY / 255)
        usual = {
            "nms_pre": 100 * CANDIDATES_PER_BOX,
            "score_thr": 0.001,
            "nms": {"iou_threshold": 1.0 if own.end_to_end else 0.7},  # no IoU is above 1
        }
        self._post_processor = call_with_settings(PostProcessor, {**usual, **(own.test_cfg or {})}, "test_cfg")
        self.set_limits(self._post_processor.score_thr, self._post_processor.max_per_img)

    @classmethod
    def choose(cls, name: str, batch_size: int) -> DetectorChoice | None:
        if (foreign := cls.open(name)) is None:
            if Path(name).suffix.lower() == ".pt":
                raise _no_model_at(name)
            return None
        detector = cls(foreign.settings, foreign.weights.classes)
        backbone = {f"model.{layer}.": BACKBONE_FACTOR for layer in range(len(detector.network.yaml["backbone"]))}
        optim_wrapper = {
            "optimizer": {"type": "AdamW", "lr": RATE, "weight_decay": 5e-4},
            "lr_factors": backbone | {f"{name}.": CLASS_FACTOR for name in detector._class_outputs()},
            "decay_norms_and_biases": False,
            "max_grad_norm": 10 / batch_size,  # the library clips at 10, but multiplies the loss by the batch size
        }
        return DetectorChoice(foreign.settings, optim_wrapper)

    @classmethod
    def open(cls, name: str) -> ForeignModel | None:
        if not _is_library_file(name):
            return None
        saved, image_size = _load_safely(name)
        architecture = json.dumps({key: saved.yaml[key] for key in _KEYS if key in saved.yaml})
        class_width = saved.model[-1].cv3[0][-1].in_channels
        classes = distinct_names(saved.names[label] for label in range(saved.model[-1].nc))
        _check_same_results(saved, _build_network(architecture, class_width, classes), name)
        settings = {"architecture": architecture, "class_width": class_width, "weights": str(Path(name).absolute())}
        weights = Weights(saved.state_dict(), classes)
        return ForeignModel({"type": cls.__name__, **settings, "norm_eval": True}, weights, Framing(image_size))

    @classmethod
    def screen(cls, settings: dict[str, Any]) -> None:
        _read_architecture(settings.get("architecture", ""))

    def init_weights(self) -> None:
        if self.weights_file is not None:
            if (weights := self.read_weights(self.weights_file)) is None:
                raise _no_model_at(self.weights_file)
            self.take_weights(weights)

    def class_tensors(self) -> Mapping[str, ClassRows]:
        return {f"{name}.{tensor}": ClassRows() for name in self._class_outputs() for tensor in ("weight", "bias")}

    def train(self, mode: bool) -> None:
        super().train(mode)
        for module in self.network.modules():
            if self.norm_eval and isinstance(module, nn.BatchNorm2d):
                module.eval()

    def loss_sums(self, batch: Batch) -> LossSums:
        """The library's own loss for each image. Passes count by their boxes, as its divisor does within a pass."""
        images, samples = batch
        features, targets = self._features(images), _targets(samples, images)
        criterion = self.network.init_criterion()  # it keeps a device and a step count, so none is kept
        heads = [(self._head.one2many, criterion, 1.0)]
        if self._has_two_heads:
            many_share = criterion.o2m + (criterion.final_o2m - criterion.o2m) * self.progress
            heads = [(self._head.one2many, criterion.one2many, many_share)]
            heads.append((self._head.one2one, criterion.one2one, 1 - many_share))
        losses = images.new_zeros(3)
        for branches, head_loss, share in heads:
            outputs = self._outputs(features, branches)
            with torch.autocast(images.device.type, enabled=False):
                losses = losses + share * head_loss(outputs, targets)[0] / len(images)
            features = [level.detach() for level in features]  # the one-to-one head does not train the backbone
        boxes = len(targets["cls"])
        terms = dict(zip(("loss_bbox", "loss_cls", "loss_dfl"), losses * max(1, boxes), strict=True))
        return LossSums(terms, images.new_tensor(boxes))

    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        boxes, logits, level_sizes = self.candidates(batch[0])
        return self.post_processor(logits, boxes, level_sizes)

    @property
    def post_processor(self) -> PostProcessor:
        return self._post_processor

    def set_limits(self, min_score: float, max_boxes: int) -> None:
        limits = self._post_processor
        limits.nms_pre = max(limits.nms_pre, CANDIDATES_PER_BOX * max_boxes)
        limits.score_thr, limits.max_per_img = min_score, max_boxes

    def candidates(self, images: Tensor) -> Candidates:
        head, geometry = self._head, _library().utils.tal
        outputs = self._outputs(self._features(images), head.one2one if head.end2end else head.one2many)
        with torch.autocast(images.device.type, enabled=False):
            centres, strides = geometry.make_anchors(outputs["feats"], head.stride.tolist())
            boxes = geometry.dist2bbox(head.dfl(outputs["boxes"]).transpose(1, 2), centres, xywh=False) * strides
        return Candidates(boxes, outputs["scores"].transpose(1, 2), [boxes.shape[1]])

    def export(self, out: Path, framing: Framing) -> Collection[Path]:
        divisor = self.input_format.size_divisor
        arguments = {"task": "detect", "imgsz": -(-framing.image_size // divisor) * divisor}
        network = copy.deepcopy(self.network).cpu().eval()
        with written_atomically(out) as file:
            torch.save({"model": network, "train_args": arguments, "version": _library().__version__}, file)
        return [out]

    @property
    def _head(self) -> Any:
        return self.network.model[-1]

    @property
    def _has_two_heads(self) -> bool:
        return hasattr(self._head, "one2one_cv2")

    def _class_outputs(self) -> list[str]:
        outputs = {branch[-1] for branch in _class_branches(self._head)}
        return [name for name, module in self.network.named_modules() if module in outputs]

    def _features(self, images: Tensor) -> list[Tensor]:
        """What the head takes. The library's own pass would also run both heads, and decode in half precision."""
        outputs = [images]  # the last entry is each layer's -1
        for layer in self.network.model[:-1]:
            inputs = outputs[layer.f] if isinstance(layer.f, int) else [outputs[source] for source in layer.f]
            outputs = [*(outputs if layer.i else ()), layer(inputs)]
        return [outputs[source] for source in self._head.f]

    def _outputs(self, features: list[Tensor], branches: Mapping[str, nn.Module]) -> dict[str, Any]:
        """One head's float32 ``boxes`` (B, 4 · bins, N) and ``scores`` (B, C, N), and ``feats`` for the anchors."""
        outputs = self._head.forward_head(features, **branches)
        grids = [level[:, :1].float() for level in features]
        return {"boxes": outputs["boxes"].float(), "scores": outputs["scores"].float(), "feats": grids}


@cache
def _library() -> Any:
    """Ultralytics, offline, and without the changes that importing it makes to its settings file and this process."""
    switches = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false", "ULTRALYTICS_SAFE_LOAD": "1"}
    switches["WORLD_SIZE"] = "1"  # or its import waits for the other ranks
    with (
        TemporaryDirectory() as folder,
        patch.dict(os.environ, switches, YOLO_CONFIG_DIR=folder),
        patch.object(Image, "open", Image.open),  # its replacement installs a package when a file is no image
        patch.object(torch, "save", torch.save),
        np.printoptions(),
    ):
        try:
            import ultralytics.nn.tasks
        except ImportError as error:
            raise UserError(f'A YOLO model needs Ultralytics ({error}). Run: pip install ".[ultralytics]"') from error
    return ultralytics


def _read_architecture(text: str) -> dict[str, Any]:
    """Refuses one from which the library could run code, read a file or download."""
    try:
        stored = json.loads(text)
        architecture = {key: stored[key] for key in _KEYS if key in stored}
        *body, head = layers = architecture["backbone"] + architecture["head"]
        names = [(name, _LAYER) for _, _, name, _ in body] + [(head[2], _HEAD)]
        names += [(word, _WORD) for *_, arguments in layers for word in arguments if isinstance(word, str | dict)]
        names += [(architecture.get("activation") or "nn.SiLU()", _ACTIVATION)]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError("model.detector.architecture is not the JSON text of an Ultralytics model.") from error
    if unknown := [name for name, allowed in names if not isinstance(name, str) or not allowed.fullmatch(name)]:
        raise UserError(f"This YOLO model is refused: {unknown[0]!r} is not a part of Ultralytics' own detectors.")
    return architecture


def _build_network(architecture: str, class_width: int, classes: Sequence[str]) -> Any:
    """Built for as many classes as give that width, so that pretrained class branches fit any class list."""
    library = _library()
    network = library.nn.tasks.DetectionModel(_read_architecture(architecture) | {"nc": class_width}, verbose=False)
    head = network.model[-1]
    for branch in _class_branches(head):
        branch[-1] = nn.Conv2d(branch[-1].in_channels, len(classes), 1)
    network.yaml["nc"] = network.nc = head.nc = len(classes)
    head.no = head.nc + 4 * head.reg_max
    head.bias_init()
    network.names = dict(enumerate(classes))
    network.args = copy.copy(library.utils.DEFAULT_CFG)  # the loss takes its gains from here
    return network


def _class_branches(head: Any) -> list[Any]:
    return [*head.cv3, *getattr(head, "one2one_cv3", ())]


def _targets(samples: Sequence[DetDataSample], images: Tensor) -> dict[str, Tensor]:
    """All images' boxes in one table, as centres and sizes in shares of the padded image."""
    truths, (height, width) = [sample.gt_instances for sample in samples], images.shape[2:]
    boxes = box_convert(torch.cat([truth.bboxes for truth in truths]), "xyxy", "cxcywh")
    return {
        "batch_idx": torch.cat([torch.full_like(truth.labels, image) for image, truth in enumerate(truths)]),
        "cls": torch.cat([truth.labels for truth in truths]),
        "bboxes": boxes / boxes.new_tensor([width, height] * 2),
    }


def _is_library_file(name: str) -> bool:
    try:
        with zipfile.ZipFile(name) as archive:
            pickles = (archive.read(entry) for entry in archive.namelist() if entry.endswith("/data.pkl"))
            return any(b"ultralytics.nn.tasks\n" in content for content in pickles)
    except (OSError, zipfile.BadZipFile):
        return False


def _no_model_at(name: str) -> UserError:
    if Path(name).exists():
        return UserError(f"{name} is damaged, or is not a model that the ultralytics package saved.")
    return UserError(f"There is no file {name}. Download it from Ultralytics first, and give its path.")


def _load_safely(name: str) -> tuple[Any, int]:
    """The detector in a file, and the long side that it was trained at."""
    library, allowed = _library(), torch.serialization.get_safe_globals()
    try:
        # The loader rewrites some paths, such as those with an apostrophe, and then looks for the file online.
        with TemporaryDirectory() as folder:
            stored = library.nn.tasks.torch_safe_load(shutil.copyfile(name, f"{folder}/a.pt"), safe_only=True)[0]
    except (TypeError, ImportError, RuntimeError, pickle.UnpicklingError) as error:
        raise UserError(f"{name} is refused: it is damaged, or holds more than Ultralytics' own layers.") from error
    finally:  # what that loader allows must not stay allowed in our checkpoints
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)
    saved = stored.get("ema") or stored.get("model")
    head = type(saved.model[-1] if isinstance(saved, library.nn.tasks.BaseModel) else saved).__name__
    if not _HEAD.fullmatch(head):
        raise UserError(
            f"{name} has a {head} head. Only plain box detectors are taken: not those for segmentation, pose, "
            "oriented boxes, classification or text prompts. For RT-DETR, take a Transformers model with hf:NAME."
        )
    if not any(isinstance(module, nn.BatchNorm2d) for module in saved.modules()):
        raise UserError(f"{name} was fused for inference, and cannot train. Take the file that training wrote.")
    image_size = (stored.get("train_args") or {}).get("imgsz") or USUAL_IMAGE_SIZE
    return saved.float().eval(), int(np.max(image_size))


@torch.no_grad()
def _check_same_results(saved: Any, rebuilt: Any, name: str) -> None:
    """A file holds its layers and their description. Our checkpoints keep only the description, so it must be true."""
    load_weights(rebuilt, saved.state_dict(), f"{name}, against the architecture that it describes,")
    side = 2 * int(rebuilt.stride.max())
    images = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    saved.end2end = False
    if not torch.allclose(saved(images)[0], rebuilt.eval()(images)[0], rtol=1e-3, atol=1e-3):
        raise UserError(f"{name} is refused: its layers are not those of the architecture that it describes.")
