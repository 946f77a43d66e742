"""A CSV with a row per box. A row without coordinates is an image without objects."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mmconsistent.data.formats.files import flag
from mmconsistent.data.formats.label_csv import label_map_file, name_classes
from mmconsistent.data.formats.locate import locate_images, usual_folders
from mmconsistent.data.formats.records import Record, gather
from mmconsistent.data.formats.shapes import stated_rotation
from mmconsistent.data.formats.source import Findings, Reading
from mmconsistent.data.formats.table import LABEL_COLUMNS, Table, read_table
from mmconsistent.errors import UserError

Style = Literal["corners", "corner and size", "centre and size"]

_LEFT, _TOP = ("xmin", "x1", "left", "bboxx", "x"), ("ymin", "y1", "top", "bboxy", "y")
_WIDTH, _HEIGHT = ("w", "bboxwidth", "bboxw", "boxwidth", "width"), ("h", "bboxheight", "bboxh", "boxheight", "height")
_CENTRE_X, _CENTRE_Y = ("xcenter", "xcentre", "centerx", "cx", "xc"), ("ycenter", "ycentre", "centery", "cy", "yc")
_STYLES: list[tuple[Style, tuple[tuple[str, ...], ...]]] = [
    ("corners", (("x0",), ("y0",), ("x1",), ("y1",))),
    ("corners", (_LEFT, _TOP, ("xmax", "x2", "right"), ("ymax", "y2", "bottom"))),
    ("centre and size", (_CENTRE_X, _CENTRE_Y, _WIDTH, _HEIGHT)),
    ("corner and size", (_LEFT, _TOP, _WIDTH, _HEIGHT)),
    ("corner and size", (("bbox",),)),  # one cell, as in COCO: [x, y, width, height]
]
_ONLY_CLASS = "object"  # for a file without a label column
_NO_CLASS_COLUMNS = {"", "source", "score", "confidence", "area", "fold", "id", "index"}


@dataclass(frozen=True)
class BoxColumns:
    style: Style
    columns: list[int]


def box_columns(table: Table) -> BoxColumns | None:
    for style, names in _STYLES:
        columns = [column for choices in names if (column := table.column(choices)) is not None]
        if len(columns) == len(names):
            return BoxColumns(style, columns)
    if partial := [name for name in table.header if name in ("xmin", "ymin", "xmax", "ymax")]:
        raise UserError(f"{table.path}: a box needs xmin, ymin, xmax and ymax, but there is only {', '.join(partial)}.")
    return None


def read_box_csv(path: Path, images: Path | None = None, split: str | None = None) -> Reading:
    table = read_table(path)
    if (layout := box_columns(table)) is None:
        raise UserError(f"{path}: no box columns among {', '.join(table.header)}. Call them xmin, ymin, xmax, ymax.")
    image_column, label_column = table.image_column, table.column((*LABEL_COLUMNS, "name", "species", "type"))
    crowd_column = table.column(("iscrowd", "crowd", "difficult"))
    size_columns = [table.column((f"image{side}", f"img{side}", side)) for side in ("width", "height")]
    size_columns = [None if column in layout.columns else column for column in size_columns]
    with_box = [cells for _, cells in table.rows if any(cells[column] for column in layout.columns)]
    classes = [_ONLY_CLASS]
    class_of: dict[str, str] = {}
    if label_column is not None:
        classes, class_of = name_classes(path, {cells[label_column] for cells in with_box} - {""})
    else:
        taken = (image_column, crowd_column, table.split_column, *size_columns, *layout.columns)
        if unknown := {name for column, name in enumerate(table.header) if column not in taken} - _NO_CLASS_COLUMNS:
            raise UserError(
                f"{path}: there is no 'label' column. Give that name to the class column among "
                f"{', '.join(sorted(unknown))}, or add one."
            )

    findings = Findings()
    records: dict[str, Record] = {}
    angle_column = table.column(("rotation", "angle"))
    for line, cells in table.by_split()[split]:
        try:
            if not cells[image_column]:
                raise ValueError("the image's name is empty; repeat it in every row")
            record = records.setdefault(cells[image_column], Record(path, cells[image_column]))
            width, height = (0 if c is None else round(table.number(cells[c] or "0")) for c in size_columns)
            if min(width, height) > 0:
                if record.size not in ((0, 0), (width, height)):
                    raise ValueError("the image's width and height differ from those in an earlier row")
                record.size = width, height
            if (box := _box(table, layout, cells)) is None:
                continue
            if angle_column is not None and stated_rotation(cells[angle_column].replace(",", ".")):
                raise ValueError(
                    "the box is turned, but a table does not say in which unit or about which point; give upright "
                    f"boxes without the '{table.header[angle_column]}' column"
                )
            if label_column is not None and cells[label_column] not in class_of:
                raise ValueError(f"the label '{cells[label_column]}' is empty or not in the label map")
            name = _ONLY_CLASS if label_column is None else class_of[cells[label_column]]
            record.add(name, box, crowd_column is not None and flag(cells[crowd_column]))
        except ValueError as error:
            findings.fault(path, error, f"line {line}")
    paths = locate_images(list(records), images, usual_folders(path, split))
    reading = gather(list(records.values()), paths, findings, classes=classes)
    return replace(reading, files=[path, *filter(None, [label_map_file(path)])])


def _box(table: Table, layout: BoxColumns, cells: list[str]) -> tuple[float, float, float, float] | None:
    fields = [cells[column] for column in layout.columns]
    if len(fields) == 1:
        fields = re.split(r"\s*,\s*|\s+", fields[0].strip("[]() "))
    if all(field.lower() in ("", "nan", "na", "n/a", "null") for field in fields):
        return None
    if len(fields) != 4:
        raise ValueError("'bbox' must be [x, y, width, height]")
    x, y, third, fourth = map(table.number, fields)
    if layout.style == "corners":
        return x, y, third, fourth
    if layout.style == "centre and size":
        x, y = x - third / 2, y - fourth / 2
    return x, y, x + third, y + fourth
