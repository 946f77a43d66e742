"""What the names of image files say about how the images belong together."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

_EXPORT_MARKS = re.compile(r"^[0-9a-f]{8}(-|__)|(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+$")  # Label Studio's, Roboflow's
_CHANGES = (
    "aug|augment|augmented|orig|original|copy|[hv]?flip|flipped|fliplr|flipud|mirror|mirrored|rot|rotate|rotated|"
    "bright|brightness|dark|contrast|blur|blurred|noise|noisy|crop|cropped|zoom|shear|jitter"
)
_VERSION_MARKS = re.compile(rf"([-_ .]+({_CHANGES})([-_ ]?(\d+|[hv]|lr|ud))?)+$|^({_CHANGES})(\d+|_\d+(?=_))?[-_ ]")
_VIDEO_WORDS = re.compile(r"frame|mp4|mov|avi")
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def in_sequence(paths: Sequence[str]) -> np.ndarray:
    """(P, 2) positions of images whose names follow each other, in a folder or across folders. 9 comes before 10."""
    folders, stems = _parts(paths)
    names = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), stem) for stem in stems]
    orders = [sorted(range(len(paths)), key=lambda row: (folders[row], names[row]))]
    if len(set(names)) > len(names) / 2:  # not where each folder counts anew
        orders.append(sorted(range(len(paths)), key=names.__getitem__))
    pairs = np.concatenate([np.array([order[:-1], order[1:]], np.int64).T for order in orders])
    return np.unique(pairs, axis=0)


def families(paths: Sequence[str]) -> np.ndarray:
    """(N,) an id that versions of one photo share, such as a_jpg.rf.1f3.jpg and a_jpg.rf.c07.jpg, or a and a_flip."""
    return ids((folder, _VERSION_MARKS.sub("", stem)) for folder, stem in zip(*_parts(paths), strict=True))


def series(paths: Sequence[str]) -> np.ndarray:
    """(N,) an id that the numbered pictures of one take may share, such as clip3_07 and clip3_08, or clip3/07."""
    keys = []
    for folder, stem in zip(*_parts(paths), strict=True):
        rest = _LAST_NUMBER.sub("", stem)
        is_take = re.search(r"\d", rest + os.path.basename(folder)) or _VIDEO_WORDS.search(rest)  # noqa: PTH119
        keys.append((folder, rest if is_take else stem))
    return ids(keys)


def _parts(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Folders, and names without suffix and without the random part that an export tool added."""
    split = [os.path.split(path) for path in paths]
    return [folder for folder, _ in split], [
        _EXPORT_MARKS.sub("", name.rpartition(".")[0].lower()) for _, name in split
    ]


def ids(keys: Iterable[Hashable]) -> np.ndarray:
    """(N,) a number for each distinct key, from 0 in order of appearance."""
    known: dict[Hashable, int] = {}
    return np.array([known.setdefault(key, len(known)) for key in keys], np.int64)
