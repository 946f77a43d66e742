"""A stand-in for ``mmcv._ext``, the compiled module that mmcv-lite lacks and ``import mmdet.models`` needs.

The ops in ``mmcv_kernels.py`` run on torch and torchvision. Any other raises an error when it is called.
"""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from torch import nn

# The files of mmcv.ops whose layers need only our kernels, or none.
_WORKING_FILES = (
    *("roi_align", "deform_conv", "modulated_deform_conv", "multi_scale_deform_attn", "focal_loss"),
    *("saconv", "corner_pool", "merge_cells", "point_sample", "cc_attention"),
)


def install_stand_in() -> None:
    """Offer the stand-in after every other finder, so that a full mmcv is left alone."""
    if not any(isinstance(finder, _StandInFinder) for finder in sys.meta_path):
        sys.meta_path.append(_StandInFinder())


def check_ops(network: "nn.Module") -> None:
    """Refuse, before it first runs, a network with a layer that the stand-in cannot compute."""
    if not isinstance(sys.modules["mmcv._ext"].__loader__, _StandInFinder):
        return
    for layer in network.modules():
        for kind in type(layer).__mro__:
            package, _, file = kind.__module__.rpartition(".")
            if package == "mmcv.ops" and (file not in _WORKING_FILES or getattr(layer, "pool_mode", "avg") != "avg"):
                raise _needs_compiling(kind.__name__)


class _StandInFinder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == "mmcv._ext" else None

    def exec_module(self, module: ModuleType) -> None:
        from mmconsistent.engine.mmcv_kernels import KERNELS  # it needs torch, which `import mmconsistent` does not

        vars(module).update({kernel.__name__: kernel for kernel in KERNELS}, __getattr__=_missing_op)


def _missing_op(name: str) -> Callable[..., None]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise _needs_compiling(name)

    return refuse


def _needs_compiling(op: str) -> UserError:
    return UserError(
        f"The op '{op}' needs compiled mmcv. Run `pip uninstall mmcv-lite`, then build mmcv 2.1.0 for your "
        "torch: https://mmcv.readthedocs.io/en/latest/get_started/build.html"
    )
