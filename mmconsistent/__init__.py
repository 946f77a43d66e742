"""Vision with few labels, on MMDetection and MMEngine.

``fit``, ``load``, ``predict``, ``test`` and ``export`` are imported on first use, since they need torch and ``check``
does not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mmconsistent.engine.mmcv_ops import install_stand_in
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.workflows.exporting import export
    from mmconsistent.workflows.fitting import fit
    from mmconsistent.workflows.opening import load
    from mmconsistent.workflows.predicting import predict
    from mmconsistent.workflows.testing import test

__all__ = ["UserError", "export", "fit", "load", "predict", "test"]
__version__ = "0.4.0"

_WORKFLOW_OF = {"export": "exporting", "fit": "fitting", "load": "opening", "predict": "predicting", "test": "testing"}


def __getattr__(name: str) -> Any:
    if name not in _WORKFLOW_OF:
        raise AttributeError(f"module 'mmconsistent' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mmconsistent.workflows.{_WORKFLOW_OF[name]}"), name)


install_stand_in()
