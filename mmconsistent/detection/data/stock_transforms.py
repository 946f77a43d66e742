"""MMDetection's photometric transforms, made a function of a view's generator."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.registry import TRANSFORMS

from mmconsistent.engine.registry import build
from mmconsistent.errors import UserError, suggest

# Those that leave every object where it is.
PHOTOMETRIC = (
    *("PhotoMetricDistortion", "YOLOXHSVRandomAug", "RandomGrayscale", "CutOut", "Color", "Brightness", "Contrast"),
    *("Sharpness", "Solarize", "SolarizeAdd", "Posterize", "Equalize", "AutoContrast", "Invert"),
)


class StockTransforms:
    def __init__(self, settings: Sequence[Mapping[str, Any]]) -> None:
        self.transforms = [_build(one) for one in settings]

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """They take BGR, and draw from NumPy's and Python's global generators."""
        results, seed = {"img": pixels[..., ::-1].copy()}, int(rng.integers(2**32))
        numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        try:
            for transform in self.transforms:
                results = transform(results)
                results["img"] = results["img"].clip(0, 255).astype(np.uint8)
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)
        grey_or_colour = np.atleast_3d(results["img"])
        return np.broadcast_to(grey_or_colour[..., ::-1], pixels.shape).copy()


def _build(settings: Mapping[str, Any]) -> Any:
    import mmdet.datasets.transforms  # noqa: F401  (registers them; it is slow, and most recipes have none)

    name = str(settings.get("type")).removeprefix("mmdet.")
    if name not in PHOTOMETRIC:
        raise UserError(
            f"A view's transforms may change only the pixels' values, and '{name}' is not known to. For geometry, use "
            f"the view's own flips and warps. {suggest(name, PHOTOMETRIC)}"
        )
    return build(TRANSFORMS, settings)
