"""Text in any script, for pictures and plots.

Matplotlib lays it out: unlike Pillow, it falls back from font to font, and joins letters without a system library.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

LINE_HEIGHT = 1.3  # of the font's size
_BASELINE = 1.0
_JOINERS = "\u200c\u200d"  # they shape the letters of Indic scripts and Persian
_PACKAGED_FONTS = ("KurintoSans", "KurintoSansSC", "KurintoSansJP", "KurintoSansKR", "KurintoSansTC")


def legible(text: str) -> str:
    """One line, in which a letter that no font has is given by its code, as in [U+1F33F]."""
    letters = (letter if letter.isprintable() or letter in _JOINERS else " " for letter in text)
    return "".join(letter if _font_with(letter) else f"[U+{ord(letter):04X}]" for letter in letters).strip()


def fonts_for(text: str) -> list[str]:
    """Font files that hold the text's letters between them. The plain font is last, so that a word keeps to one."""
    plain = next(_font_files())
    return [*dict.fromkeys(font for letter in text if (font := _font_with(letter)) and font != plain), plain]


def font_families(text: str) -> list[str]:
    """``fonts_for``, by the names that Matplotlib's plots take."""
    return [_registered_family(font) for font in fonts_for(text)]


@lru_cache(maxsize=4096)
def lettering(text: str, size: int) -> Image.Image:
    """A mask of a line of legible text, ``LINE_HEIGHT`` times ``size`` pixels high."""
    from matplotlib.font_manager import get_font

    font = get_font(fonts_for(text))
    font.set_size(size, 72)
    font.set_text(text, 0)
    font.draw_glyphs_to_bitmap(antialiased=True)
    ink = Image.fromarray(np.array(font.get_image()))
    line = Image.new("L", (ink.width, round(LINE_HEIGHT * size)))
    ascent = (font.get_width_height()[1] - font.get_descent()) / 64
    line.paste(ink, (0, max(round(_BASELINE * size - ascent), 0) - 1))  # the ink has a border of one pixel
    return line


def _font_files() -> Iterator[str]:
    """Matplotlib's own, those that are installed with us, and then the machine's."""
    from matplotlib import font_manager, get_data_path

    yield str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    with suppress(ModuleNotFoundError):  # it needs Python 3.11
        folder = files("weblate_fonts") / "static/weblate_fonts/kurinto/ttf"
        yield from (str(folder / f"{name}-Rg.ttf") for name in _PACKAGED_FONTS)
    # Matplotlib's other fonts are for formulas, or show a box for every letter.
    entries = (entry for entry in font_manager.fontManager.ttflist if not entry.fname.startswith(get_data_path()))
    yield from (entry.fname for entry in sorted(entries, key=lambda e: (e.style != "normal", e.weight != 400, e.fname)))


@cache
def _font_with(letter: str) -> str | None:
    return next((font for font in _font_files() if _has(font, letter)), None)


def _has(font: str, letter: str) -> bool:
    from matplotlib.font_manager import get_font

    try:
        return get_font(font).get_char_index(ord(letter)) > 0
    except (OSError, RuntimeError):  # Matplotlib's list may name a font that has been removed
        return False


@cache
def _registered_family(font: str) -> str:
    """Named after its file, since fonts with different letters share a family's name."""
    from matplotlib.font_manager import FontEntry, fontManager

    fontManager.ttflist.append(FontEntry(fname=font, name=Path(font).name, size="scalable"))
    return Path(font).name
