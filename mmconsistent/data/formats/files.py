"""Opening annotation files within size limits, and looking around their folders."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from mmconsistent.data.images import StrPath, is_hidden
from mmconsistent.data.outputs import is_output_folder
from mmconsistent.errors import UserError

MIB = 2**20
MAX_DATA_SET_BYTES = 2048 * MIB  # a JSON, CSV or list that covers a whole data set; LVIS's is about half of this
MAX_DOCUMENT_BYTES = 256 * MIB  # CVAT's XML, which takes ten times that in memory, or LabelMe's JSON with its image
MAX_RECORD_BYTES = 16 * MIB  # a VOC or YOLO file for one image
MAX_COORDINATE = 1e9  # far beyond any image, and safe in float32
_END_BYTES = 2**16
_YOLO_LINE = re.compile(rb"^[ \t]*\d[\d.]*([ \t]+-?[\d.][\d.eE+-]*){4}", re.MULTILINE)

SPLITS = ("train", "val", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def absolute(path: StrPath) -> Path:
    """Without "..", so that ``parent`` means the folder above; links stay links."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def read_bytes(path: Path, limit: int) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path}: {size / MIB:,.0f} MiB is over the limit of {limit // MIB} MiB for this kind of file.")
    return path.read_bytes()


def read_text(path: Path, limit: int) -> str:
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path}: not UTF-8 text (it holds zero bytes). Save it as UTF-8.")
    return text


def read_lines(path: Path, limit: int = MAX_DATA_SET_BYTES) -> list[str]:
    """The lines that are not blank, stripped."""
    return [stripped for line in read_text(path, limit).splitlines() if (stripped := line.strip())]


def read_json(
    path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None, limit: int = MAX_DATA_SET_BYTES
) -> Any:
    content = read_bytes(path, limit)
    try:
        return json.loads(content, object_hook=object_hook)
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}).") from None


def read_xml(path: Path, limit: int) -> Element:
    """The root, with all tags in lower case and without namespaces."""
    content = read_bytes(path, limit)
    try:
        root = fromstring(content)
    except DefusedXmlException:
        raise UserError(f"{path}: XML entity declarations are refused; remove the <!DOCTYPE> part") from None
    except (ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path}: not valid XML in UTF-8 or a declared encoding ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def file_ends(path: Path) -> bytes:
    """The start and the end of a file, to look for ASCII words in. Nothing for a broken link."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        ends = file.read(_END_BYTES)
        if len(ends) == _END_BYTES:
            file.seek(max(path.stat().st_size - _END_BYTES, _END_BYTES))
            ends += file.read(_END_BYTES)
    return ends.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")


def has_yolo_line(path: Path) -> bool:
    return _YOLO_LINE.search(file_ends(path)) is not None


def objects_in(record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """A JSON object's list of objects; absent means none."""
    objects = record.get(key) or []
    if not isinstance(objects, list) or not all(isinstance(entry, dict) for entry in objects):
        raise ValueError(f"'{key}' must be a list of objects")
    return objects


def coordinate(value: Any) -> float:
    """A number, or the text of one. Raises ``ValueError`` that names the value."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{value!r:.40} is not a number such as 12 or 12.5") from None
    if not abs(number) < MAX_COORDINATE:
        raise ValueError(f"{value!r:.40} is not a usable coordinate")
    return number


def flag(value: Any) -> bool:
    """A yes-or-no field in any usual spelling; absent means no."""
    if not value:
        return False
    text = str(value).strip().lower()
    if text in ("0", "0.0", "false", "no", "", "none", "unspecified"):
        return False
    if text in ("1", "1.0", "true", "yes"):
        return True
    raise ValueError(f"{value!r:.40} is neither 0 nor 1")


def clean_name(name: str) -> str:
    """One spelling for class names that look the same: accents composed, no special or surrounding spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def sorted_names(names: Iterable[str]) -> list[str]:
    """The distinct names in order, with 2 before 10."""
    return sorted(set(names), key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def children(folder: Path, *suffixes: str) -> list[Path]:
    """The visible files with one of these suffixes, or else the visible folders that are not our own output. Sorted."""
    return [child for child in _visible(folder, suffixes) if suffixes or not is_output_folder(child)]


def output_folders(folder: Path, depth: int = 2) -> list[Path]:
    """The folders of our own output, as far down as users put them."""
    deeper = [found for child in children(folder) for found in output_folders(child, depth - 1)] if depth > 1 else []
    return [*filter(is_output_folder, _visible(folder, ())), *deeper]


def _visible(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    if not folder.is_dir() or not os.access(folder, os.R_OK):
        return []
    with os.scandir(folder) as entries:
        wanted = [e.name for e in entries if e.name.lower().endswith(suffixes or "") and e.is_dir() != bool(suffixes)]
    return [folder / name for name in sorted(wanted) if not is_hidden(name)]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of these subfolders that exists, in any letter case."""
    by_name = {child.name.lower(): child for child in children(folder)}
    return next((by_name[name] for name in names if name in by_name), None)


def split_in(name: str) -> str | None:
    """The split that a name mentions: ``instances_val2017`` gives "val"."""
    found = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def split_named(name: str) -> str | None:
    """The split that a name stands for: ``Valid``, ``val2017`` and ``val_set`` do; ``test tube`` does not."""
    match = re.fullmatch(r"([a-z]+?)[-_ ]?(\d*|set|data|images)", name.strip().lower())
    return _SPLIT_WORDS.get(match[1]) if match else None
