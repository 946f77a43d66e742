"""A checkpoint of MMDetection's as a model: its weights, its classes and its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from mmdet.datasets import CocoDataset

from mmconsistent.data.class_matching import respelled
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.base import Detector, ForeignModel, Weights, distinct_names
from mmconsistent.detection.detectors.mmdetection.choosing import SHIPPED, inner_detector, read_stock_config
from mmconsistent.detection.detectors.mmdetection.config import MASK_BRANCH
from mmconsistent.detection.detectors.mmdetection.files import Stored, below, literal_settings, read_stored
from mmconsistent.detection.detectors.mmdetection.meaning import check_same_stock_meaning
from mmconsistent.detection.detectors.mmdetection.parts import has_class
from mmconsistent.engine.config import nested_dicts, plain
from mmconsistent.errors import UserError

COCO_CLASSES = CocoDataset.METAINFO["classes"]
# MMDetection 2 kept a copy of each tensor for its moving average, and some versions their normalisation.
_LEFT_OUT = ("ema_", "data_preprocessor.", *(f"roi_head.{key}." for key in MASK_BRANCH))


def open_checkpoint(name: str) -> ForeignModel | None:
    if (stored := read_detector_file(name)) is None:
        return None
    if (config := _stored_config(Path(name), stored)) is None:
        raise UserError(
            f"{name} holds MMDetection weights, but no config of MMDetection 3's in plain values. Put the one that "
            f"MMEngine dumps into a work folder beside it, as {Path(name).stem}.py, or use --detector CONFIG --init."
        )
    weights = Weights(stored.tensors, class_names(stored, _configured_classes(config["model"])))
    return ForeignModel(config["model"], weights, _scored_framing(config, name))


def read_for(detector: Detector, settings: Mapping[str, Any], name: str) -> Weights | None:
    """Weights for a detector of these settings. The file needs no config; one that it has must mean the same."""
    if (stored := read_detector_file(name)) is None:
        return None
    if (config := _stored_config(Path(name), stored)) and "backbone" in config["model"]:
        check_same_stock_meaning(config["model"], settings, name)
    own, count = detector.network.state_dict(), len(detector.classes)
    for key, rows in detector.class_tensors().items():
        if key in stored.tensors:
            padding = rows.before + rows.after
            anchors = (len(own[key]) - rows.trailing) // (len(detector.classes) * rows.per_class + padding)
            count = ((len(stored.tensors[key]) - rows.trailing) // anchors - padding) // rows.per_class
    return Weights(stored.tensors, respelled(class_names(stored, count), detector.classes))


def read_detector_file(name: str) -> Stored | None:
    """None unless the file holds an MMDetection detector. Of a teacher and a student, this gives the teacher."""
    try:
        stored = read_stored(Path(name))
    except UserError:
        return None
    tensors = below("teacher.", stored.tensors) or stored.tensors
    parts = {key.partition(".")[0] for key in tensors}
    if stored.is_ours or "backbone" not in parts or not parts & {"bbox_head", "roi_head"}:
        return None
    return stored._replace(tensors={key: value for key, value in tensors.items() if not key.startswith(_LEFT_OUT)})


def class_names(stored: Stored, count: int) -> tuple[str, ...]:
    """Without names, 80 classes are COCO's, as in MMDetection. A head may have more outputs than its data classes."""
    names = stored.class_names or (COCO_CLASSES if count == len(COCO_CLASSES) else ())
    return distinct_names([*names[:count], *(f"class {label}" for label in range(len(names), count))])


def _stored_config(path: Path, stored: Stored) -> dict[str, Any] | None:
    """The config in the file, or that of the model zoo's file of this name, or the dumped one beside the file."""
    config = literal_settings(stored.meta.get("cfg", ""))
    if "model" not in config and (shipped := _zoo_config(path.name)):
        own = read_stock_config(shipped)
        config = plain({key: own[key] for key in ("model", "test_dataloader")})
    if "model" not in config and path.with_suffix(".py").is_file():
        config = literal_settings(path.with_suffix(".py").read_bytes())
    if "_base_" in config or not isinstance(config.get("model"), dict) or "test_dataloader" not in config:
        return None  # MMDetection 2's are of another form
    return config | {"model": inner_detector(config["model"])}


def _configured_classes(model: Mapping[str, Any]) -> int:
    """MMDetection's RoI heads have COCO's count by default."""
    heads = [model.get("bbox_head"), model.get("roi_head")]
    return next((part["num_classes"] for part in nested_dicts(heads) if "num_classes" in part), len(COCO_CLASSES))


def _scored_framing(config: Mapping[str, Any], name: str) -> Framing:
    steps = nested_dicts(config["test_dataloader"])
    resize: Mapping[str, Any] = next((step for step in steps if has_class(step, "Resize", "FixScaleResize")), {})
    scale: Sequence[int] | int | None = resize.get("scale")
    if not scale or not resize.get("keep_ratio"):
        raise UserError(
            f"{name} was tested on images that are stretched or not resized, and mmconsistent fits images to a size. "
            "Fine-tune it with --detector and --init."
        )
    return Framing(scale) if isinstance(scale, int) else Framing(max(scale), min(scale))


def _zoo_config(file_name: str) -> Path | None:
    """mmdet ships an index of its published files."""
    for index in SHIPPED.glob("*/metafile.yml"):
        if f"/{file_name}" in (text := index.read_text(encoding="utf-8")):
            for model in yaml.safe_load(text)["Models"]:
                if str(model.get("Weights")).endswith(f"/{file_name}"):
                    return SHIPPED.parent / model["Config"]
    return None
