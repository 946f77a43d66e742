"""``--detector``: the model and the optimiser of an MMDetection config."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mmdet
from mmengine.config import Config
from mmengine.config.utils import ConfigParsingError
from mmengine.logging import print_log

from mmconsistent.detection.detectors.base import DetectorChoice
from mmconsistent.detection.detectors.mmdetection.parts import has_class
from mmconsistent.engine.config import nested_dicts, plain, read_config
from mmconsistent.errors import UserError, suggest

SHIPPED = Path(mmdet.__file__).parent / ".mim" / "configs"
SHIPPED_GPUS = 8  # nearly all of MMDetection's recipes are for this many
USUAL_GRAD_NORM = 35  # MMDetection's, where it clips. A teacher's early boxes make for large gradients.
FALLBACK_OPTIMISER = {"optimizer": {"type": "AdamW", "lr": 1e-4, "weight_decay": 1e-4}}


def choose_config(name: str, batch_size: int) -> DetectorChoice | None:
    if (path := _find_config(name)) is None:
        return None
    config = read_stock_config(path)
    if not isinstance(config.get("model"), Mapping):
        raise UserError(f"{path} has no model, so it is not an MMDetection config.")
    if source := config.get("load_from"):
        print_log(f"{path.name} starts from {source}. To do that here, pass it to --init.", level=logging.WARNING)
    settings = plain(inner_detector(config.model))
    gpus = SHIPPED_GPUS if path.is_relative_to(SHIPPED) else 1
    own_batch = max(  # the first is often inherited from another recipe, as RTMDet's is
        (config.get("auto_scale_lr") or {}).get("base_batch_size", 1),
        (config.get("train_dataloader") or {}).get("batch_size", 1) * gpus,
    )
    return DetectorChoice(settings, _optimiser(config.get("optim_wrapper"), settings, batch_size / own_batch))


def shipped_model(name: str) -> dict[str, Any]:
    """For a recipe's ``model.detector``: the model of a config that mmdet ships, to replace the one it inherits."""
    if (choice := choose_config(name, 1)) is None:
        raise UserError(f"mmdet ships no config '{name}'. They are in {SHIPPED}.")
    return {"_delete_": True, **choice.settings}


def inner_detector(model: Mapping[str, Any]) -> Any:
    return model["detector"] if has_class(model, "SoftTeacher", "SemiBaseDetector") else model


def read_stock_config(path: Path) -> Config:
    try:
        return read_config(path)
    except ConfigParsingError as error:
        raise UserError(f"Cannot read {path}, which imports its parts. Take a config that names them.") from error
    except (ImportError, FileNotFoundError) as error:
        raise UserError(f"Cannot read the config {path}: {error.__context__ or error}") from error


def _find_config(name: str) -> Path | None:
    """A shipped config goes by its name, with or without its folders and its suffix."""
    path = Path(name).expanduser()
    if path.is_file():
        return path if path.suffix.lower() == ".py" else None
    if ":" in name.removeprefix("mmdet::") or path.suffix.lower() in (".pt", ".pth", ".yaml", ".yml"):
        return None
    shipped = {file.stem: file for file in SHIPPED.rglob("*.py") if file.parent.parent.name != "_base_"}
    stem = path.name.removeprefix("mmdet::").removesuffix(".py")
    folder = path.parent.name.removeprefix("mmdet::")
    if stem in shipped and folder in ("", shipped[stem].parent.name):
        return shipped[stem]
    if not folder and (hint := suggest(stem, shipped)).startswith("Did you mean"):
        raise UserError(f"'{name}' is no file, and no config that mmdet ships. {hint}")
    return None


def _optimiser(stock: Mapping[str, Any] | None, model: Mapping[str, Any], batch_ratio: float) -> dict[str, Any]:
    """A smaller batch lowers SGD's rate in proportion, and Adam's by the root. A larger one keeps it."""
    wrapper = plain(stock or FALLBACK_OPTIMISER)
    for part in nested_dicts(wrapper):
        part.pop("_scope_", None)
    clipping = wrapper.get("clip_grad") or {"max_norm": USUAL_GRAD_NORM}
    if "constructor" in wrapper or "max_norm" not in clipping or clipping.get("norm_type", 2) != 2:
        raise UserError(
            "The config's optim_wrapper has a constructor, or clips by something other than the L2 norm. Paste its "
            "model into a recipe as model.detector, and set the optimiser there."
        )
    optimizer = wrapper["optimizer"]
    optimizer["lr"] *= math.pow(min(batch_ratio, 1), 1 if optimizer["type"] == "SGD" else 0.5)
    own = {"optimizer": optimizer, "max_grad_norm": clipping["max_norm"]}
    if paramwise := wrapper.get("paramwise_cfg"):
        if not model.get("backbone", {}).get("use_abs_pos_embed"):  # Swin's configs name a table that they lack
            paramwise.get("custom_keys", {}).pop("absolute_pos_embed", None)
        own["paramwise_cfg"] = paramwise
    return own
