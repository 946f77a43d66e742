"""Backbone files."""

from typing import Any


def backbone_settings(name_or_file: str) -> dict[str, Any]:
    """The settings of ``TimmBackbone`` that ``--backbone`` replaces."""
    return {"name": name_or_file, "weights": "pretrained", "mean": None, "std": None, "timm_args": None}
