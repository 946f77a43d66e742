"""Whether weights that load would also mean the same."""

from collections.abc import Mapping
from typing import Any

from mmconsistent.engine.config import Change, plain
from mmconsistent.engine.declared import KeyPath, declared_settings
from mmconsistent.engine.units import Unit
from mmconsistent.errors import UserError


def check_same_meaning(earlier: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse to start from a model whose settings marked ``Unit.MEANING`` differ. Both are a config's ``model``."""
    before, after = _meanings(earlier), _meanings(own)
    if clashes := [Change(path, old, after[path]) for path, old in before.items() if after.get(path, old) != old]:
        raise UserError(
            f"The earlier model was trained with other settings ({'; '.join(map(str, clashes))}). Set them as they "
            "were, or use `fit --init`, which does."
        )


def _meanings(model: Mapping[str, Any]) -> dict[KeyPath, Any]:
    settings = declared_settings(model, path=("model",))
    return {setting.path: plain(setting.value) for setting in settings if setting.unit is Unit.MEANING}
