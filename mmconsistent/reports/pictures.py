"""Matplotlib figures as pictures for the report. Matplotlib is imported only when one is drawn."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from mmconsistent.data.lettering import font_families, legible

MAX_NAMED_CLASSES = 30


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


def as_picture(figure: Any) -> Image.Image:
    """Each text gets fonts that have its letters. Pass class names through ``plot_label``."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(font_families(text.get_text()))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")


def confusion_figure(confusion: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Rows are the true classes, shaded by the share of the row."""
    side = min(4.5 + 0.35 * len(classes), 13)
    figure = new_figure(side + 1, side)
    axes = figure.subplots()
    shares = confusion / confusion.sum(axis=1, keepdims=True).clip(min=1)
    figure.colorbar(axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), shrink=0.7, label="% of the row")
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_NAMED_CLASSES:
        names = [plot_label(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for (row, column), count in np.ndenumerate(confusion):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, count or "", ha="center", va="center", color=colour)
    return as_picture(figure)


def plot_label(name: str) -> str:
    """A class name as plain text: matplotlib reads $...$ as a formula."""
    return "\n".join(textwrap.wrap(legible(name), 24, max_lines=2, placeholder="…")).replace("$", r"\$")
