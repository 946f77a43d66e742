"""CSV files as spreadsheets save them: any usual separator, a title above the header, empty rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from mmconsistent.data.formats.files import MAX_DATA_SET_BYTES, coordinate, read_text, split_named
from mmconsistent.errors import UserError

# Column names in lower case without spaces and punctuation, the most telling first.
IMAGE_COLUMNS = (
    *("filename", "filepath", "imagepath", "imgpath", "imagename", "imgname", "imagefile", "path", "file", "fname"),
    *("image", "img", "filenames", "filepaths", "images", "imageid", "imgid", "idcode", "id"),
)
LABEL_COLUMNS = (
    *("label", "classname", "labelname", "categoryname", "class", "category", "labels"),
    *("classid", "labelid", "categoryid", "target", "choice"),
)
_SPLIT_COLUMNS = ("split", "subset", "set", "dataset")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # rows
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_NEEDS_ESCAPE = re.compile(r"['=+\-@\s]")


class NoLabelTable(UserError):
    """A table that is sound, but lacks the columns of labels."""


def escape_cell(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Reading takes it off again."""
    return f"'{text}" if _NEEDS_ESCAPE.match(text) else text


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # in the form of the column names above
    rows: list[tuple[int, list[str]]]  # the line number, and a cell for each column

    def column(self, names: Iterable[str]) -> int | None:
        """The position of the first of these names that the header has."""
        name = next((name for name in names if name in self.header), None)
        if name is not None and self.header.count(name) > 1:
            raise UserError(f"{self.path}: there are several '{name}' columns; keep one.")
        return None if name is None else self.header.index(name)

    @property
    def image_column(self) -> int:
        return self.column(IMAGE_COLUMNS) or 0  # a header is recognised by having one

    @property
    def split_column(self) -> int | None:
        column = self.column(_SPLIT_COLUMNS)
        if column is None or self.header[column] == "split":
            return column
        return column if all(split_named(cells[column]) for _, cells in self.rows) else None

    def by_split(self) -> dict[str | None, list[tuple[int, list[str]]]]:
        """The rows of each split; all under ``None`` when there is no split column."""
        if (column := self.split_column) is None:
            return {None: self.rows}
        parts: dict[str | None, list[tuple[int, list[str]]]] = {}
        for line, cells in self.rows:
            if (split := split_named(cells[column])) is None:
                raise UserError(f"{self.path}: line {line}: the split '{cells[column]}' is not train, val or test.")
            parts.setdefault(split, []).append((line, cells))
        return parts

    def number(self, cell: str) -> float:
        """A cell's number. A comma is a decimal mark; a mark that could as well separate thousands is refused."""
        match = re.fullmatch(r"-?[1-9]\d{0,2}([.,])\d{3}", cell)
        if match and (match[1] == "," or self._has_decimal_commas):
            raise ValueError(f"'{cell}' is ambiguous; use a decimal point and no thousands separator in the whole file")
        return coordinate(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in self.rows for cell in cells)


def read_table(path: Path) -> Table:
    text = read_text(path, MAX_DATA_SET_BYTES)
    header_line, separator, header = _find_header(text, path)
    rows = []
    try:
        for line, cells in _rows(text, separator, after=header_line):
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}: line {line} has more cells than the header. Put quotes around text with '{separator}'."
                )
            cells = cells[: len(header)] + [""] * (len(header) - len(cells))
            if _column_name(cells[-1]) != header[-1] or list(map(_column_name, cells)) != header:  # joined files
                rows.append((line, cells))
    except csv.Error as error:
        raise UserError(f"{path}: not valid CSV ({error}). Look for a quote that is not closed.") from None
    if not rows:
        raise NoLabelTable(f"{path}: there are no rows below the header.")
    return Table(path, header, rows)


def _find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    for line, content in enumerate(islice(io.StringIO(text[: 2**16], newline=""), _HEADER_WITHIN), 1):
        for separator in sorted(_SEPARATORS, key=content.count, reverse=True):
            names = [_column_name(cell) for cell in content.split(separator)]
            if sum(map(bool, names)) > 1 and any(name in IMAGE_COLUMNS for name in names):
                return line, separator, names
    raise NoLabelTable(
        f"{path}: no header found. The first row must name the columns, separated by commas, semicolons or tabs: "
        "'image,label' for classification, or 'image,label,xmin,ymin,xmax,ymax' for boxes."
    )


def _rows(text: str, separator: str, after: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), after, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells = [_unescape(cell.strip()) for cell in row]
        if any(cells) and not _is_comment(cells):
            yield after + reader.line_num, cells


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("# ") and not any(cells[1:])


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NEEDS_ESCAPE.match(cell, 1) else cell


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()
