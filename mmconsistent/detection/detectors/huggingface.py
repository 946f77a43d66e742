"""The DETR-like detectors of Hugging Face's Transformers. This is the only file that imports that optional library."""

import copy
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision.ops import box_convert

from mmconsistent.data.outputs import folder_written_atomically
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
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph, QueryGraph
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.registry import MODELS, call_with_settings
from mmconsistent.errors import UserError

PREFIX = "hf:"
COCO_GAPS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)  # no box has these ids, though DETR names some, such as "hat"
NO_SCORE = -100.0  # a logit whose sigmoid is 0 in float32
Size = tuple[int, int]  # height, width

_MASKED = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer")  # they take any size
_WINDOWED = ("lw_detr", "rf_detr")  # a ViT with windows, and a loss that counts the boxes of all ranks
_MODEL_TYPES = (*_MASKED, *_WINDOWED, "d_fine", "deimv2", "rt_detr", "rt_detr_v2", "yolos")
_PROCESSOR_FILE = "preprocessor_config.json"
_FILES = ("config.json", _PROCESSOR_FILE, "model.safetensors")
# Through the first keys the library imports code, fetches kernels or reads files. The others tie it to a size or type.
_DROPPED_KEYS = re.compile(
    "auto_map|.*_implementation.*|quantization_config|per_layer_config|transformers_weights|_?name_or_path"
    "|backbone_kwargs|anchor_image_size|eval_size|(torch_)?dtype|return_dict|label2id|num_labels"
)


@dataclass(frozen=True)
class TransformersSettings:
    """The config's ``model.detector``, as ``--detector`` writes it.

    Attributes:
        config, processor: The library's config.json and preprocessor_config.json, as JSON text.
        tied: As JSON text, the parameter that each further name stands for. The weights decide that, not the config.
        weights: The ``hf:NAME_OR_FOLDER`` that training starts from. None starts from random weights.
        test_cfg: Settings of ``PostProcessor``. By default there is no NMS.
    """

    type: str
    config: str
    processor: str
    tied: str
    weights: str | None = None
    test_cfg: Mapping[str, Any] | None = None


@MODELS.register_module()
class TransformersDetector(Detector):
    network: Any
    export_suffix = ""
    plain_types = ("nms",)

    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        super().__init__(settings, classes)
        own = call_with_settings(TransformersSettings, settings, "TransformersDetector")
        self.config_text, self.source = own.config, own.weights
        self.network = _build_network(own.config, self.classes)
        _tie(self.network, json.loads(own.tied))
        self.sizing = _Sizing(_read_json(own.processor, "processor"), self.network.config)
        self.input_format = _input_format(self.sizing.processor)
        self.syncs_in_loss = self.network.config.model_type in _WINDOWED
        usual = {"nms_pre": 100, "score_thr": 0.001, "nms": {"iou_threshold": 1.0}}  # no IoU is above 1
        self._post_processor = call_with_settings(PostProcessor, {**usual, **(own.test_cfg or {})}, "test_cfg")
        self.set_limits(self._post_processor.score_thr, self._post_processor.max_per_img)

    @classmethod
    def choose(cls, name: str, batch_size: int) -> DetectorChoice | None:
        if (foreign := cls.open(name)) is None:
            return None
        # DETR's and RT-DETR's own optimiser.
        optim_wrapper = {
            "optimizer": {"type": "AdamW", "lr": 1e-4, "weight_decay": 1e-4},
            "decay_norms_and_biases": False,
            "max_grad_norm": 0.1,
        }
        if any("backbone" in key for key in foreign.weights.tensors):
            optim_wrapper["lr_factors"] = {"backbone": 0.1}
        return DetectorChoice(foreign.settings, optim_wrapper)

    @classmethod
    def open(cls, name: str) -> ForeignModel | None:
        if not name.startswith(PREFIX):
            return None
        source = name.removeprefix(PREFIX)
        if is_local := Path(source).expanduser().is_dir():
            source = str(Path(source).expanduser().absolute())
        network, processor = _load(Path(source) if is_local else _download(source), name)
        config = json.dumps(_read_config(network.config.to_json_string(use_diff=False)))
        names = _trained_labels(network.config.id2label)
        tensors, classes = network.state_dict(), distinct_names(names.values())
        for key, layout in _class_tensors(config).items():
            tensors[key] = tensors[key][[*names, *range(-layout.trailing, 0)]]
        settings = {
            "type": cls.__name__,
            "config": config,
            "processor": json.dumps(processor),
            "tied": json.dumps(_ties(network)),
            "weights": PREFIX + source,
        }
        return ForeignModel(settings, Weights(tensors, classes), _Sizing(processor, network.config).framing)

    @classmethod
    def screen(cls, settings: dict[str, Any]) -> None:
        _read_config(settings.get("config", ""))

    def init_weights(self) -> None:
        if self.source is not None:
            if (weights := self.read_weights(self.source)) is None:
                raise UserError(f"model.detector.weights is hf:NAME_OR_FOLDER, not '{self.source}'.")
            self.take_weights(weights)

    def class_tensors(self) -> Mapping[str, ClassRows]:
        return _class_tensors(self.config_text)

    def loss_sums(self, batch: Batch) -> LossSums:
        """The library's loss over all layers and denoising groups, in two terms. It divides by the pass's boxes."""
        images, samples = batch
        inputs, frames = self.sizing.inputs(images, [sample.img_shape[:2] for sample in samples])
        labels = [
            {"class_labels": truth.labels, "boxes": box_convert(truth.bboxes / frame, "xyxy", "cxcywh")}
            for truth, frame in zip((sample.gt_instances for sample in samples), frames, strict=True)
        ]
        try:
            outputs = self.network(**inputs, labels=labels)
            total, box_loss = outputs.loss, self._box_loss(outputs.loss_dict)
        except ValueError as error:
            if "(corner) format" not in str(error):  # how its matcher refuses NaN, on which the runner skips a step
                raise
            total = box_loss = images.new_tensor(math.nan, requires_grad=True)
        boxes = 1 if self.syncs_in_loss else sum(len(label["boxes"]) for label in labels)
        terms = {"loss_cls": (total - box_loss) * max(1, boxes), "loss_bbox": box_loss * max(1, boxes)}
        return LossSums(terms, images.new_tensor(boxes))

    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        images, samples = batch
        with torch.autocast(images.device.type, enabled=False):  # half precision puts boxes on a grid of pixels
            boxes, logits, level_sizes = self._candidates(images, [sample.img_shape[:2] for sample in samples])
        return self.post_processor(logits, boxes, level_sizes)

    @property
    def post_processor(self) -> PostProcessor:
        return self._post_processor

    def set_limits(self, min_score: float, max_boxes: int) -> None:
        limits = self._post_processor
        limits.score_thr, limits.max_per_img, limits.nms_pre = min_score, max_boxes, max(limits.nms_pre, max_boxes)

    def candidates(self, images: Tensor) -> Candidates:
        return self._candidates(images, None)

    def graph(self) -> DetectorGraph:
        return QueryGraph(self)

    def export(self, out: Path, framing: Framing) -> Collection[Path]:
        with folder_written_atomically(out) as folder, _quiet():
            self.network.save_pretrained(folder)
            (folder / _PROCESSOR_FILE).write_text(json.dumps(self.sizing.processor_at(framing), indent=2))
        return [out]

    def _candidates(self, images: Tensor, shapes: Sequence[Size] | None) -> Candidates:
        inputs, frames = self.sizing.inputs(images, shapes)
        outputs = self.network(**inputs)
        boxes, logits = box_convert(outputs.pred_boxes, "cxcywh", "xyxy") * frames[:, None], outputs.logits
        has_background = logits.shape[2] > len(self.classes)
        return Candidates(boxes, _best_class_logits(logits) if has_background else logits, [boxes.shape[1]])

    def _box_loss(self, terms: Mapping[str, Tensor]) -> Any:
        """The models whose config has a term's coefficient report that term without it."""
        return sum(
            getattr(self.network.config, f"{kind[1]}_loss_coefficient", 1) * term
            for name, term in terms.items()
            if (kind := re.match("loss_(bbox|giou|fgl|ddf)", name))
        )


class _Sizing:
    """How views, which keep their aspect ratio, become what the network saw from its image processor.

    A processor with a height and a width stretches every image to that shape, and one with a ``pad_size`` pads to it.
    Only the shape is kept here. The size follows the view's long side, so that ``--image-size`` applies.
    """

    def __init__(self, processor: Mapping[str, Any], config: Any) -> None:
        self.processor, size = processor, processor.get("size") or {}
        canvas = size if size.get("height") else processor.get("do_pad") and processor.get("pad_size")
        self.shape: Size | None = (canvas["height"], canvas["width"]) if canvas else None
        self.pads = bool(canvas) and canvas is not size
        self.is_masked = config.model_type in _MASKED
        self.step, self.least_side = (1, 1) if self.is_masked else _grid(config)
        sides = [size[key] for key in ("shortest_edge", "longest_edge", "max_height", "max_width") if size.get(key)]
        if not self.shape and not sides:
            raise UserError(f"This model's {_PROCESSOR_FILE} gives no image size.")
        self.framing = Framing(max(self.shape)) if self.shape else Framing(max(sides), min(sides))

    def inputs(self, images: Tensor, shapes: Sequence[Size] | None) -> tuple[dict[str, Tensor], Tensor]:
        """The network's inputs, and (B, 4) the pixels that a box's 1 stands for. No ``shapes`` means no padding."""
        given: Any = images.shape[2:]
        inputs = {}
        if self.pads:
            images = InputFormat().pad(images, self._in_shape(given))
        whole: Any = images.shape[2:]
        if self.is_masked and (self.pads or not self.shape):
            limits = _as_tensor(shapes or [given], images)[..., None, None]
            rows, columns = (torch.arange(side, device=images.device) for side in whole)
            mask = (rows[:, None] < limits[:, 0]) & (columns < limits[:, 1])
            inputs["pixel_mask"] = mask.expand(images.shape[0], -1, -1).long()
        elif self.pads or shapes is None:
            images = interpolate(images, self._network_size(given), mode="bilinear")
        else:
            crops = [image[None, :, :height, :width] for image, (height, width) in zip(images, shapes, strict=True)]
            images = torch.cat([interpolate(crop, self._network_size(given), mode="bilinear") for crop in crops])
        frames = _as_tensor([whole] if self.pads or shapes is None else shapes, images)
        return {"pixel_values": images, **inputs}, frames.flip(1).repeat(1, 2).expand(images.shape[0], -1)

    def processor_at(self, framing: Framing) -> dict[str, Any]:
        """The processor's config for the size that the detector is scored at."""
        side = framing.image_size
        if not self.shape:
            return {**self.processor, "size": {"shortest_edge": framing.short_side or side, "longest_edge": side}}
        height, width = self._network_size((side, side))
        canvas = {"height": height, "width": width}
        if self.pads:
            return {**self.processor, "size": {"max_height": height, "max_width": width}, "pad_size": canvas}
        return {**self.processor, "size": canvas}

    def _in_shape(self, size: Size) -> Any:
        """The processor's shape, with the same long side. Padding must still hold the image."""
        if not self.shape:
            return size
        shaped = [_larger(*size) * side // max(self.shape) for side in self.shape]
        return [_larger(*sides) for sides in zip(shaped, size, strict=True)] if self.pads else shaped

    def _network_size(self, size: Size) -> Any:
        return [_larger(side, self.least_side) // self.step * self.step for side in self._in_shape(size)]


def _grid(config: Any) -> tuple[int, int]:
    """What a side must be a multiple of, and the least side that has a cell for every query to start from."""
    if config.model_type == "yolos":
        return config.patch_size, config.patch_size
    if config.model_type in _WINDOWED:
        backbone = config.backbone_config
        strides = [backbone.patch_size]
        step = backbone.patch_size * getattr(backbone, "num_windows_side", backbone.num_windows)
    else:
        strides, step = config.feat_strides, max(32, *config.feat_strides)
    return step, step * math.ceil(math.sqrt(config.num_queries / sum((step / stride) ** 2 for stride in strides)))


def _larger(first: int, second: int) -> int:
    """``max``, in operations that tracing records."""
    return (first + second + abs(first - second)) // 2


def _as_tensor(sizes: Sequence[Size], like: Tensor) -> Tensor:
    """(len(sizes), 2). Tracing would fix the values of a ``torch.tensor``."""
    sides = [side if isinstance(side, Tensor) else torch.tensor(side) for size in sizes for side in size]
    return torch.stack(sides).view(-1, 2).to(like)


def _best_class_logits(logits: Tensor) -> Tensor:
    """From a softmax's logits, background last, to those whose sigmoid is the chance of each query's best class."""
    is_best = torch.arange(logits.shape[2], device=logits.device) == logits[..., :-1].argmax(2, keepdim=True)
    others = logits.masked_fill(is_best, -1e4).logsumexp(2, keepdim=True)
    return (logits - others).masked_fill(~is_best, NO_SCORE)[..., :-1]


def _input_format(processor: Mapping[str, Any]) -> InputFormat:
    unit = 1 / processor["rescale_factor"] if processor.get("do_rescale") else 1
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize") else (0, 1)
    mean, std = ((unit * torch.tensor(values, dtype=torch.float64).expand(3)).tolist() for values in (mean, std))
    return InputFormat(mean, std, size_divisor=1)


def _trained_labels(names: Mapping[int, str]) -> dict[int, str]:
    gaps = COCO_GAPS if (len(names), names.get(1), names.get(90)) == (91, "person", "toothbrush") else ()
    return {label: name for label, name in sorted(names.items()) if name != "N/A" and label not in gaps}


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UserError(f'An hf: model needs Transformers ({error}). Run: pip install ".[transformers]"') from error
    return transformers


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the library's progress bars and its table of keys, which ``_load`` checks itself."""
    logging = _library().utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _read_json(text: Any, what: str) -> dict[str, Any]:
    try:
        values = dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UserError(f"The {what} of this Transformers model is not JSON text.") from error
    for part in nested_dicts(values):
        for key in [key for key in part if _DROPPED_KEYS.fullmatch(key)]:
            del part[key]
    return values


def _read_config(text: Any) -> dict[str, Any]:
    """A config without class names, from which the library builds its own code and fetches nothing."""
    config = _read_json(text, "config")
    if config.get("model_type") not in _MODEL_TYPES:
        raise UserError(
            f"A '{config.get('model_type')}' model is not one of these detectors: {', '.join(_MODEL_TYPES)}."
        )
    config.pop("id2label", None)
    for part in nested_dicts(config):
        if (name := part.get("backbone")) is None:
            continue
        if part.get("model_type") != "timm_backbone" and part.get("backbone_config"):
            del part["backbone"]
        elif part.get("model_type") != "timm_backbone" or not re.fullmatch(r"[\w.]+", str(name)):
            raise UserError(f"This Transformers model is refused: it would fetch its backbone from '{name}'.")
    return config


def _build_network(config_text: str, classes: Sequence[str]) -> Any:
    library, labels = _library(), dict(enumerate(classes))
    names = {"id2label": labels, "label2id": {name: label for label, name in labels.items()}}
    config = library.AutoConfig.for_model(**_read_config(config_text), **names)
    return library.AutoModelForObjectDetection.from_config(config, trust_remote_code=False)


@cache
def _class_tensors(config_text: str) -> Mapping[str, ClassRows]:
    """Those that grow with the class list: heads, their copies, the query scorer and the denoising embedding."""
    with torch.device("meta"):
        two, three = (_build_network(config_text, "abc"[:count]).state_dict() for count in (2, 3))
    return {key: ClassRows(trailing=len(two[key]) - 2) for key in two if two[key].shape != three[key].shape}


def _ties(network: nn.Module) -> dict[str, str]:
    first_names = {parameter: name for name, parameter in network.named_parameters()}
    every = network.named_parameters(remove_duplicate=False)
    return {name: first_names[parameter] for name, parameter in every if name != first_names[parameter]}


def _tie(network: nn.Module, ties: Mapping[str, str]) -> None:
    """Share exactly these parameters. Loading different tensors into a shared one would keep only the last."""
    for name in {**_ties(network), **ties}:
        owner, _, attribute = name.rpartition(".")
        parameter = network.get_parameter(ties[name]) if name in ties else copy.deepcopy(network.get_parameter(name))
        setattr(network.get_submodule(owner), attribute, parameter)


def _download(repository: str) -> Path:
    """Only these files, so that no pickle is read and the Hub is asked for no conversion."""
    _library()
    for file in _FILES:
        try:
            path = hf_hub_download(repository, file)
        except (OSError, ValueError) as error:
            raise UserError(
                f"'{repository}' is no folder, and its {file} could not be had from the Hugging Face Hub: "
                f"{str(error).strip().splitlines()[0]}"
            ) from error
    return Path(path).parent


def _load(folder: Path, name: str) -> tuple[Any, dict[str, Any]]:
    """The whole network in a folder, and its image processor's config with every default filled in."""
    library, trust = _library(), {"trust_remote_code": False}
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise UserError(f"{name} has no {missing[0]}. Write the model and its image processor with save_pretrained.")
    with _quiet():
        try:
            saved = library.AutoConfig.from_pretrained(folder, **trust)
            config = _read_config(saved.to_json_string(use_diff=False))
            network, report = library.AutoModelForObjectDetection.from_pretrained(
                folder,
                config=library.AutoConfig.for_model(**config, id2label=saved.id2label),
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
                **trust,
            )
            processor = library.AutoImageProcessor.from_pretrained(folder, **trust).to_json_string()
        except UserError:
            raise
        except Exception as error:  # the library's errors, and those of safetensors, share no base class
            raise UserError(f"{name} does not open: {str(error).strip().splitlines()[0]}") from error
    if lacking := sorted(report["missing_keys"]):
        raise UserError(f"{name} is not a whole box detector: it lacks {len(lacking)} tensors (first: {lacking[0]}).")
    return network, _read_json(processor, "processor")
