"""Matplotlib figures as pictures for the report. Matplotlib is imported only when one is drawn."""

import io
import warnings
from typing import Any

from PIL import Image


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


def as_picture(figure: Any) -> Image.Image:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")
