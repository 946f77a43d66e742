"""Finding and reading photos as cameras write them."""

import os
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import ceil, prod
from pathlib import Path
from typing import IO, Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageFile

from mmconsistent.data.once import once
from mmconsistent.data.outputs import is_output_folder
from mmconsistent.data.pixel_range import BY_DEPTH, Extent, PixelRange, extent_of, range_of, to_8_bits
from mmconsistent.data.tiff import SIGNATURES, Tiff
from mmconsistent.errors import UserError

StrPath = str | os.PathLike[str]

MAX_PIXELS = 160_000_000  # above 150-megapixel medium format, below the size at which Pillow refuses
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".avif"}
    | {".heic", ".heif", ".hif"}
)
RANGE_SAMPLES = 200  # deep images from which a set's range is found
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
_BAD_TAG_ERRORS = (TypeError, LookupError, ArithmeticError, AssertionError)  # from a TIFF whose header holds nonsense
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, *_BAD_TAG_ERRORS)
_TO_RAW_BYTES = {byte: 0xDC00 + byte for byte in range(128, 256)}  # how Python holds a name's undecodable bytes
_FROM_RAW_BYTES = {raw: byte for byte, raw in _TO_RAW_BYTES.items()}
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")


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
        if isinstance(paths, PathList):
            self._hold(paths._encoded())
        else:
            self._hold([os.fsencode(os.path.abspath(path)) for path in paths])  # noqa: PTH100 (links must stay links)

    def _hold(self, encoded: list[bytes]) -> None:
        self._bytes = np.frombuffer(b"".join(encoded), np.uint8)
        self._offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def _encoded(self, positions: np.ndarray | slice = slice(None)) -> list[bytes]:
        joined, starts, stops = self._bytes.data, self._offsets[:-1][positions], self._offsets[1:][positions]
        return [bytes(joined[start:stop]) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def __iter__(self) -> Iterator[str]:
        return map(os.fsdecode, self._encoded())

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
        (chosen := PathList())._hold(self._encoded(as_positions(indices, len(self))))
        return chosen


def as_positions(indices: ArrayLike, count: int) -> np.ndarray:
    """Positions from 0, given positions (perhaps none, or negative) or a boolean mask."""
    indices = np.asarray(indices)
    return np.arange(count)[indices if indices.size else np.zeros(0, np.int64)]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def walk_files(folder: StrPath) -> Iterator[str]:
    """Every visible file below a folder, but for the subfolders that we wrote.

    A folder that links reach more than once is visited once.
    """
    visited: set[str] = set()
    pending = [os.fspath(folder)]
    linked: list[str] = []
    while pending or linked:
        current = (pending or linked).pop()  # links last, so that a file keeps its own name
        if (real := os.path.realpath(current)) in visited:
            continue
        if visited and is_output_folder(current):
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


@once
def find_images(folder: StrPath) -> PathList:
    """The images below a folder, sorted, without hidden and system files."""
    if not Path(folder).is_dir():
        raise UserError(f"{folder}: no such folder.")
    return PathList(sorted(path for path in walk_files(folder) if is_image_name(path)))


def readable_name(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8 are taken as Latin-1, in which old cameras and archives write."""
    return name.translate(_FROM_RAW_BYTES)


def existing_spelling(path: str) -> str | None:
    """The file whose ``readable_name`` is this absolute path."""
    found = ""
    for part in path.split("/")[1:]:
        spellings = (f"{found}/{name}" for name in (part, part.translate(_TO_RAW_BYTES)))
        if not (found := next(filter(os.path.lexists, spellings), "")):
            return None
    return found


def read_header(path: StrPath) -> ImageHeader:
    with _opened(path) as image:
        return _header(image)


def image_size(path: StrPath) -> tuple[int, int]:
    """Width and height of the upright picture, from the header alone."""
    return read_header(path).upright_size


def unread_parts(path: StrPath) -> str | None:
    """A warning, if a TIFF file holds more than ``read_image`` returns."""
    if not os.fspath(path).lower().endswith((".tif", ".tiff")):
        return None
    with _opened(path) as image:
        if not isinstance(image, Tiff):
            pages = getattr(image, "n_frames", 1)
        elif image.bands not in (1, 3) and image.values()[1] is None:
            used = "the first three are read, as RGB" if image.bands > 2 else "the first is read"
            return f"the image has {image.bands} bands, of which {used}"
        else:
            pages = image.pages
    return f"the image has {pages} pages, of which the first is read" if pages > 1 else None


def read_image(path: StrPath, *, min_long_side: int | None = None, pixel_range: PixelRange = None) -> np.ndarray:
    """The upright picture as uint8 RGB, (H, W, 3). Transparent parts are white.

    With ``min_long_side``, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, as long as its long side stays at
    least that long. ``pixel_range`` gives black and white in a deep image. Raises ``UnreadableImage``.
    """
    with _opened(path, prefer_pillow=pixel_range == BY_DEPTH) as image:
        return upright_pixels(image, min_long_side=min_long_side, pixel_range=pixel_range)


def upright_pixels(
    image: Image.Image | Tiff, *, min_long_side: int | None = None, pixel_range: PixelRange = None
) -> np.ndarray:
    """``read_image``, for an image that is open."""
    is_turned = not isinstance(image, Tiff) and image.format == "TIFF"  # Pillow turns a TIFF as it loads
    orientation = 1 if is_turned else _header(image).orientation
    if isinstance(image, Tiff) or _is_deep(image):
        values, opacity = _values(image, colour_in_8_bits=pixel_range == BY_DEPTH)
        picture = Image.fromarray(as_rgb(values, pixel_range))
        if opacity is not None:
            picture.putalpha(Image.fromarray(np.rint(255 * opacity).astype(np.uint8)))
    else:
        if min_long_side is not None and (scale := max(min_long_side, 1) / max(image.size)) < 1:
            image.draft(None, (ceil(image.width * scale), ceil(image.height * scale)))
        image.load()
        picture = image
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture if picture.mode == "RGB" else picture.convert("RGB")
    return np.array(picture.transpose(_TURN_UPRIGHT[orientation]) if orientation > 1 else picture)


def as_rgb(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Grey or RGB values of any depth, (H, W) or (H, W, 1 or 3), as uint8 (H, W, 3)."""
    levels = to_8_bits(np.atleast_3d(values), pixel_range)
    return levels.repeat(3, axis=2) if levels.shape[2] == 1 else np.ascontiguousarray(levels)


def deep_extent(path: StrPath) -> Extent | None:
    """The lowest and highest value in a deep image's scene. None for other images, and for unreadable ones."""
    if not os.fspath(path).lower().endswith(_DEEP_SUFFIXES):
        return None
    try:
        with _opened(path) as image:
            return extent_of(_values(image)[0]) if _is_deep(image) else None
    except UnreadableImage:
        return None


def find_pixel_range(paths: Iterable[str]) -> list[float] | None:
    """The range for a set's deep images, from an even sample of the files. None if it has none; see ``range_of``."""
    candidates = sorted({path for path in paths if path.lower().endswith(_DEEP_SUFFIXES)})
    sample = candidates[:: max(ceil(len(candidates) / RANGE_SAMPLES), 1)]
    extents = [extent for path in sample if (extent := deep_extent(path))]
    return range_of(extents) if extents else None


@contextmanager
def _opened(path: StrPath, prefer_pillow: bool = False) -> Iterator[Image.Image | Tiff]:
    too_large = f"the image is larger than the limit of {MAX_PIXELS // 10**6} megapixels; resize or tile it"
    try:
        # Pillow warns of large pictures and of damaged metadata; neither stops us.
        with warnings.catch_warnings(), Path(path).open("rb") as file:
            warnings.simplefilter("ignore")
            image = _open(file, prefer_pillow)
            if prod(image.size) * max(image.bands / 4 if isinstance(image, Tiff) else 1, 1) > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(path, too_large) from None
    except FileNotFoundError:
        raise UnreadableImage(path, "the image is missing") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(path, "the file is corrupt or of an unsupported type; save it as JPEG or PNG") from None
    except _DECODING_ERRORS as error:
        raise UnreadableImage(path, f"the image cannot be read ({str(error).strip()})") from None


def _open(file: IO[bytes], prefer_pillow: bool) -> Image.Image | Tiff:
    """By the file's content: phones and chat programs name HEIC files .jpg."""
    head = file.read(12)
    file.seek(0)
    if head.startswith(SIGNATURES) and (tiff := Tiff(file)).needs_own_reader:
        if prefer_pillow:
            with suppress(Image.UnidentifiedImageError):
                return Image.open(file)
        return tiff
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        if head[4:8] != b"ftyp" or head[8:] not in _HEIC_BRANDS:
            raise
    from pillow_heif import HeifImageFile  # it turns the photo upright, and clears its EXIF orientation

    file.seek(0)
    return HeifImageFile(file)


def _header(image: Image.Image | Tiff) -> ImageHeader:
    if isinstance(image, Tiff):
        return ImageHeader(image.size, image.orientation if image.orientation in _TURN_UPRIGHT else 1)
    try:
        exif = Image.Image.getexif(image)  # the PNG class's own method would decode the pixels
        orientation = exif.get(ExifTags.Base.Orientation, 1)
    except _DECODING_ERRORS:
        return ImageHeader(image.size, 1)
    size = image.size
    if image.format == "TIFF":  # its size is the stored or the upright one, depending on Pillow's version
        size = (exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength])
    return ImageHeader(size, int(orientation) if orientation in _TURN_UPRIGHT else 1)


def _is_deep(image: Image.Image | Tiff) -> bool:
    if isinstance(image, Tiff):
        return image.is_deep
    if image.mode.startswith(("I", "F")):
        return True
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "PPM") or not image.tile:
        return False
    layout: Any = image.tile[0][3]  # Pillow opens deep colour as 8-bit RGB, and only its decoder's arguments tell
    return ";16" in layout if isinstance(layout, str) else isinstance(layout[-1], int) and layout[-1] > 255


def _values(image: Image.Image | Tiff, colour_in_8_bits: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """As ``Tiff.values``, for any deep image."""
    if isinstance(image, Tiff):
        return image.values()
    if image.mode.startswith(("I", "F")):
        return np.atleast_3d(np.asarray(image)), None
    if colour_in_8_bits:
        values = np.asarray(image.convert("RGBA"))
    else:
        import cv2

        assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
        image.fp.seek(0)
        if (decoded := cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError("it is cut off or damaged")
        values = decoded[..., [2, 1, 0, 3][: decoded.shape[2]]]
    return values[..., :3], values[..., 3] / np.iinfo(values.dtype).max if values.shape[2] == 4 else None
