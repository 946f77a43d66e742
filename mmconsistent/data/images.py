"""Finding and reading photos as cameras write them."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from mmconsistent.errors import UserError

StrPath = str | os.PathLike[str]

MAX_PIXELS = 160_000_000  # above 150-megapixel medium format, below the size at which Pillow refuses
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif"}
    | {".heic", ".heif"}  # Pillow cannot decode these; they are found so that they are reported rather than lost
)
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "__pycache__", "$recycle.bin", "#recycle", "lost+found"})
_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error)


class UnreadableImage(UserError):
    """An image that is missing, corrupt, cut off or too large."""

    def __init__(self, path: StrPath, reason: str = "") -> None:
        # One argument is a whole message: that is how a data loader raises a worker's error again.
        super().__init__(f"{path}: {reason}" if reason else str(path))
        self.reason = reason


class ImageHeader(NamedTuple):
    stored_size: tuple[int, int]  # width, height of the pixels in the file
    orientation: int  # the EXIF tag, 1 to 8; from 5 on, width and height change places

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


class PathList(Sequence[str]):
    """Absolute paths in two NumPy buffers. Forked workers share them, where a list of strings would be copied."""

    def __init__(self, paths: Iterable[StrPath] = ()) -> None:
        encoded = [os.fsencode(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links must stay links)
        self._bytes = np.frombuffer(b"".join(encoded), np.uint8)
        self._offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "PathList": ...
    def __getitem__(self, index: int | slice) -> "str | PathList":
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        position = range(len(self))[index]
        return os.fsdecode(self._bytes[self._offsets[position] : self._offsets[position + 1]].tobytes())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PathList):
            return NotImplemented
        return np.array_equal(self._offsets, other._offsets) and np.array_equal(self._bytes, other._bytes)

    def __repr__(self) -> str:
        return f"PathList({len(self)} paths)"

    def subset(self, indices: ArrayLike) -> "PathList":
        """The paths at these positions, or under this boolean mask."""
        return PathList(self[position] for position in as_positions(indices, len(self)).tolist())


def as_positions(indices: ArrayLike, count: int) -> np.ndarray:
    """Positions from 0, given positions (perhaps none, or negative) or a boolean mask."""
    indices = np.asarray(indices)
    return np.arange(count)[indices if indices.size else np.zeros(0, np.int64)]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def walk_files(folder: StrPath) -> Iterator[str]:
    """Every visible file below a folder. A folder that links reach more than once is visited once."""
    visited = set()
    pending = [os.fspath(folder)]
    linked: list[str] = []
    while pending or linked:
        current = (pending or linked).pop()  # links last, so that a file keeps its own name
        if (real := os.path.realpath(current)) in visited:
            continue
        visited.add(real)
        with os.scandir(current) as entries:
            visible = sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)
        for entry in visible:
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.append(entry.path)
                    continue
            elif Path(entry.path).is_dir():
                if not Path(real).is_relative_to(os.path.realpath(entry.path)):  # a link upwards is a loop
                    linked.append(entry.path)
                continue
            yield entry.path


def find_images(folder: StrPath) -> PathList:
    """The images below a folder, sorted, without hidden and system files."""
    if not Path(folder).is_dir():
        raise UserError(f"{folder}: no such folder.")
    return PathList(sorted(path for path in walk_files(folder) if is_image_name(path)))


def read_header(path: StrPath) -> ImageHeader:
    with _opened(path) as image:
        return _header(image)


def image_size(path: StrPath) -> tuple[int, int]:
    """Width and height of the upright picture, from the header alone."""
    return read_header(path).upright_size


def read_image(path: StrPath, *, min_long_side: int | None = None) -> np.ndarray:
    """The upright picture as uint8 RGB, (H, W, 3). Transparent parts are white.

    With ``min_long_side``, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, as long as its long side stays at
    least that long. Raises ``UnreadableImage``.
    """
    with _opened(path) as image:
        orientation = 1 if image.format == "TIFF" else _header(image).orientation  # Pillow turns a TIFF as it loads
        if min_long_side is not None and (scale := max(min_long_side, 1) / max(image.size)) < 1:
            image.draft(None, (ceil(image.width * scale), ceil(image.height * scale)))
        image.load()
        picture = _to_rgb(image)
        return np.array(picture.transpose(_TURN_UPRIGHT[orientation]) if orientation > 1 else picture)


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    too_large = f"the image is larger than the limit of {MAX_PIXELS // 10**6} megapixels; resize or tile it"
    try:
        # Pillow warns of large pictures and of damaged metadata; neither stops us.
        with warnings.catch_warnings(), Path(path).open("rb") as file:
            warnings.simplefilter("ignore")
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(path, too_large) from None
    except FileNotFoundError:
        raise UnreadableImage(path, "the image is missing") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(path, "the file is corrupt or of an unsupported type; save it as JPEG or PNG") from None
    except _DECODING_ERRORS as error:
        raise UnreadableImage(path, f"the image cannot be read ({error})") from None


def _header(image: Image.Image) -> ImageHeader:
    try:
        exif = Image.Image.getexif(image)  # the PNG class's own method would decode the pixels
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except _DECODING_ERRORS:
        return ImageHeader(image.size, 1)
    size = image.size
    if image.format == "TIFF":  # its size is the stored or the upright one, depending on Pillow's version
        size = (exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength])
    return ImageHeader(size, int(orientation) if orientation in _TURN_UPRIGHT else 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(min=0)
        # Sensors store 8 to 14 bits in 16-bit files, and floats often end at 1: white is the first depth that fits.
        peak = float(values.max())
        depths = (1, 255, 65535) if image.mode == "F" else (255, 4095, 65535)
        white = next((depth for depth in depths if peak <= depth), peak)
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
