"""Which of MMDetection's parts a detector may have. One rule serves configs and checkpoints, so what trains opens."""

import re
from collections.abc import Mapping
from typing import Any

from mmdet.models import BaseDetector
from mmengine.registry import TASK_UTILS

from mmconsistent.engine.registry import MODELS, find_registered, is_registered
from mmconsistent.errors import UnknownType, UserError

_FPG_PATHS = ("same_down", "same_up", "across_lateral", "across_down", "across_up", "across_skip", "output")
# Types that are in no registry, under the only keys that take them. mmcv passes the first to ``eval``.
_LOOKED_UP = {
    **dict.fromkeys(("nms", "dqs_cfg"), ("nms", "soft_nms")),
    "roi_layer": ("RoIAlign", "RoIPool", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"),
    "adapt_cfg": ("dilation", "offset"),
    **{f"{path}_trans": ("conv", "interpolation_conv", "last_conv") for path in _FPG_PATHS},
}
PLAIN_TYPES = tuple({name for names in _LOOKED_UP.values() for name in names})
WEIGHT_KEYS = ("init_cfg", "pretrained")  # no part is built with the files that these name

_OWN_TEACHER = "loads a teacher of its own. Give that to model.teacher as a FrozenTeacher"
_LANGUAGE = "needs text prompts and a language model"
_UNFIT_FILES = {  # by the file or folder of mmdet.models that defines the part
    "detectors.kd_one_stage": _OWN_TEACHER,
    "detectors.lad": _OWN_TEACHER,
    "detectors.semi_base": "has a teacher of its own. Take the detector inside it",
    "detectors.d2_wrapper": "is Detectron2's",
    "detectors.rpn": "finds proposals, which have no classes",
    "detectors.fast_rcnn": "needs stored proposals",
    "detectors.crowddet": "fails on an image with too few boxes",
    "detectors.glip": _LANGUAGE,
    "detectors.grounding_dino": _LANGUAGE,
    "dense_heads.atss_vlfusion_head": _LANGUAGE,
    "language_models": _LANGUAGE,
    "roi_heads.dynamic_roi_head": "keeps a history that no checkpoint holds, so a run could not resume",
    **dict.fromkeys(("mot", "vis", "reid", "trackers", "tracking_heads", "task_modules.tracking"), "is for tracking"),
    "test_time_augs": "wraps a detector. Take the detector inside it",
}
_MASK_KEYS = ("mask_head", "loss_mask", "semantic_head", "panoptic_head")
_PADDING_MODES = ("zeros", "circular", "zero", "reflect", "replicate")  # ConvModule imports any other as a layer
_WORD = re.compile(r"[\w+-]*(\.\d\w*)?")  # as in "regnetx_3.2gf", but nothing that could be imported or opened
LIBRARIES = ("mmdet.", "mmcv.", "mmengine.", "torch.")


def has_class(part: Any, *names: str) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")).removeprefix("mmdet.") in names


def check_parts(settings: Mapping[str, Any]) -> None:
    """Refuse parts that cannot learn from boxes alone, and settings through which code could run or a file open."""
    _check(settings, "detector", is_stock=True)
    if not isinstance(settings.get("backbone"), Mapping):
        raise UserError(f"This {settings['type']} has no backbone.")
    preprocessor = settings.get("data_preprocessor")
    if preprocessor and not has_class(preprocessor, "DetDataPreprocessor"):
        raise UserError("The detector's data_preprocessor must be a DetDataPreprocessor, since no other would be run.")


def _check(value: Any, key: str, is_stock: bool) -> None:
    """``is_stock`` says whether the nearest part that holds ``value`` is a library's. Others check their own."""
    if isinstance(value, Mapping):
        if "type" in value:
            is_stock = _check_type(value["type"], key)
        if masked := next(filter(value.get, _MASK_KEYS), None):
            raise UserError(f"The {masked} of {value.get('type')} needs masks, and mmconsistent trains on boxes.")
        for name, item in value.items():
            if name not in ("type", *WEIGHT_KEYS):
                _check(item, name, is_stock)
    elif isinstance(value, list | tuple):
        for item in value:
            _check(item, key, is_stock)
    elif isinstance(value, str) and is_stock and not _is_harmless(key, value):
        raise UserError(f"The detector's setting {key}={value!r} is refused: it could import or open something.")


def _is_harmless(key: str, text: str) -> bool:
    return text in _PADDING_MODES if key == "padding_mode" else bool(_WORD.fullmatch(text))


def _check_type(name: Any, key: str) -> bool:
    if key in _LOOKED_UP:
        if name not in _LOOKED_UP[key]:
            raise UserError(f"The type of {key} is one of {', '.join(_LOOKED_UP[key])}, not {name!r}.")
        return True
    registry = TASK_UTILS if is_registered(TASK_UTILS, name) else MODELS
    if key == "backbone" and "." in str(name) and not is_registered(MODELS, name):
        raise UserError(f"The backbone '{name}' is another library's. Name one of timm's with --backbone.")
    try:
        part = find_registered(registry, name)
    except UserError as error:
        raise UnknownType(str(error)) from None
    for kind in getattr(part, "__mro__", [part]):
        for file, reason in _UNFIT_FILES.items():
            if f"{kind.__module__}.".startswith(f"mmdet.models.{file}."):
                raise UserError(f"MMDetection's {name} does not work here: it {reason}.")
    if key != "detector" and isinstance(part, type) and issubclass(part, BaseDetector):
        raise UserError(f"The detector's {key} cannot be a whole {name}.")
    return part.__module__.startswith(LIBRARIES)
