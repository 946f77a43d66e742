"""A small record of each image file, by which images are compared. A file is decoded once while it is unchanged."""

import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.data.image_cache import cached, file_version
from mmconsistent.data.images import UnreadableImage, read_image

SIDE, COLOUR_SIDE = 32, 8
THUMBNAIL = np.dtype(
    [
        ("digest", "<u8"),  # of the file's bytes; 0 if the file is unreadable
        ("long_side", "u1"),  # of the image, up to 255
        ("brightness", "u1", (SIDE, SIDE)),
        ("colour", "u1", (2, COLOUR_SIDE, COLOUR_SIDE)),  # Cb, Cr
    ]
)


def read_thumbnails(paths: Sequence[str]) -> np.ndarray:
    """(N,) records of the type ``THUMBNAIL``."""
    joined = bytearray()
    with warnings.catch_warnings():  # reading an image changes the filters, which threads would leave changed
        for record in cached(_record_if_readable, list(paths), file_version):
            joined += record or bytes(THUMBNAIL.itemsize)
    return np.frombuffer(joined, THUMBNAIL)


def unreadable(paths: Sequence[str]) -> dict[str, str]:
    """The files that cannot be decoded, each with the reason."""
    reasons = {}
    for position in np.flatnonzero(read_thumbnails(paths)["digest"] == 0).tolist():
        try:
            _record(paths[position])
        except UnreadableImage as error:
            reasons[paths[position]] = error.reason
    return reasons


def _record_if_readable(path: str) -> bytes | None:
    try:
        return _record(path)
    except UnreadableImage:
        return None


def _record(path: str) -> bytes:
    picture = Image.fromarray(read_image(path, min_long_side=8 * SIDE))
    small = picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR).convert("YCbCr")
    colour = np.asarray(small.reduce(SIDE // COLOUR_SIDE)).transpose(2, 0, 1)[1:]
    digest = hashlib.sha256(Path(path).read_bytes()).digest()[:8]
    return digest + bytes([min(max(picture.size), 255)]) + small.getchannel(0).tobytes() + colour.tobytes()
