"""Creating timm models from settings that may come from someone else's checkpoint."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import timm

from mmconsistent.errors import UserError, suggest

# Through create_model's own arguments timm reads files and downloads. The others change what a backbone is.
_RESERVED_ARGS = {
    *inspect.signature(timm.create_model).parameters,
    "features_only",
    "num_classes",
    "in_chans",
    "device",
}
# timm's switches that free a transformer from its training size: for the ViT family, and for Swin.
_ANY_SIZE_ARGS = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


def is_timm_name(name: str) -> bool:
    """Whether ``name`` is an architecture that timm ships, with any tag. Hub addresses and folders are not."""
    return ":" not in name and timm.is_model(name.partition(".")[0])


def is_plain_vit(name: str) -> bool:
    """Whether the architecture is a transformer that keeps one resolution throughout."""
    return timm.models.is_model_in_modules(name, ("vision_transformer", "deit", "eva"))


def create_timm_model(name: str, timm_args: Mapping[str, Any], pretrained: bool = False) -> Any:
    """The model without its classifier, taking any input size where timm can. Only ``pretrained`` downloads."""
    architecture, _, tag = name.partition(".")
    if not is_timm_name(name):
        raise UserError(f"'{name}' is no timm model or file. {suggest(architecture, timm.list_models())}")
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise UserError(f"timm has no weights named '{name}'. {suggest(name, tagged)}")
    for key, value in timm_args.items():
        if key in _RESERVED_ARGS or key.startswith("pretrained") or not _is_plain(value):
            raise UserError(
                f"timm_args cannot set {key}={value!r}. It takes numbers and single words that shape the network, "
                "such as drop_path_rate. Weights go in the backbone's 'weights', or --backbone."
            )

    if getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        for any_size in _ANY_SIZE_ARGS:
            with suppress(TypeError):  # the class does not have this switch
                model = timm.create_model(name, pretrained=pretrained, num_classes=0, **{**any_size, **timm_args})
                if required_size(model) is None:
                    return model
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **timm_args)
    except TypeError as error:
        raise UserError(f"timm_args does not fit '{name}': {error}") from error


def required_size(model: Any) -> tuple[int, int] | None:
    """The one input size that a model takes, or None if it takes any."""
    takes_any_size = not getattr(getattr(model, "patch_embed", None), "strict_img_size", True)
    if takes_any_size or not model.pretrained_cfg.get("fixed_input_size"):
        return None
    return tuple(model.pretrained_cfg["input_size"][1:])


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return (
        value is None or isinstance(value, int | float) or (isinstance(value, str) and bool(re.match(r"\w*\Z", value)))
    )
