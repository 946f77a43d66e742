"""Vision with few labels, on MMDetection and MMEngine.

The functions are imported on first use, since most need torch, and an exported file runs without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mmconsistent.engine.mmcv_ops import install_stand_in
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.inference.prediction import Prediction
    from mmconsistent.workflows.auditing import audit
    from mmconsistent.workflows.exporting import export
    from mmconsistent.workflows.fitting import fit
    from mmconsistent.workflows.models import Model
    from mmconsistent.workflows.opening import load
    from mmconsistent.workflows.predicting import predict
    from mmconsistent.workflows.testing import test

__all__ = ["Model", "Prediction", "UserError", "audit", "export", "fit", "load", "predict", "test"]
__version__ = "0.4.0"

_MODULE_OF = {
    "Model": "workflows.models",
    "Prediction": "inference.prediction",
    "audit": "workflows.auditing",
    "export": "workflows.exporting",
    "fit": "workflows.fitting",
    "load": "workflows.opening",
    "predict": "workflows.predicting",
    "test": "workflows.testing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mmconsistent' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mmconsistent.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


install_stand_in()
