"""Matplotlib figures as pictures for the report. Matplotlib is imported only when one is drawn."""

import io
from typing import Any

from PIL import Image

from mmconsistent.data.lettering import font_families


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


def as_picture(figure: Any) -> Image.Image:
    """Each text gets fonts that have its letters. Pass class names through ``legible`` for those that no font has."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(font_families(text.get_text()))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")
