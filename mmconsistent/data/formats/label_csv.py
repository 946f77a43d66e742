"""Kaggle-style classification: a CSV with a row per image, and perhaps a JSON file that names the numbers."""

from dataclasses import replace
from pathlib import Path

from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.files import children, clean_name, read_json, sorted_names
from mmconsistent.data.formats.locate import locate_images, usual_folders
from mmconsistent.data.formats.records import Record, gather
from mmconsistent.data.formats.source import Findings, Reading
from mmconsistent.data.formats.table import LABEL_COLUMNS, Table, read_table
from mmconsistent.errors import UserError


def read_label_csv(path: Path, images: Path | None = None, split: str | None = None) -> Reading:
    """A row without a label is an unlabelled image."""
    table = read_table(path)
    image_column, column = table.image_column, label_column(table)
    if column is None:
        raise UserError(f"{path}: no label column among {', '.join(table.header)}. Call it 'label'.")
    if any(cells[column].startswith(("[{", '{"')) for _, cells in table.rows):
        raise UserError(f"{path}: its labels are JSON, as in Label Studio's CSV. Export the project as JSON instead.")
    classes, class_of = name_classes(path, {cells[column] for _, cells in table.rows} - {""})
    findings, records = Findings(), []
    for line, cells in table.by_split()[split]:
        if not cells[image_column]:
            findings.fault(path, "a row needs an image", f"line {line}")
        elif cells[column] and cells[column] not in class_of:
            findings.fault(path, f"label '{cells[column]}' is not in the label map", f"line {line}")
        else:
            records.append(Record(path, cells[image_column], tags=[class_of[cells[column]]] if cells[column] else []))
    paths = locate_images([record.image for record in records], images, usual_folders(path, split))
    reading = gather(records, paths, findings, "classification", classes)
    return replace(reading, files=[path, *filter(None, [label_map_file(path)])])


def label_column(table: Table) -> int | None:
    """The column with a label's name, or else the only one that is left, such as 'breed' or 'diagnosis'."""
    if (column := table.column(LABEL_COLUMNS)) is not None:
        return column
    taken = (table.image_column, table.split_column)
    others = [column for column, name in enumerate(table.header) if name and column not in taken]
    return others[0] if len(others) == 1 else None


def name_classes(path: Path, values: set[str]) -> tuple[list[str], dict[str, str]]:
    """The classes, and the class of each label value. A label map beside the CSV, or a folder up, names numbers."""
    if not any(isinstance(as_id(value), int) for value in values) or not (names := _label_map(path)):
        return sorted_names(map(clean_name, values)), {value: clean_name(value) for value in values}
    classes = list(dict.fromkeys(names[number] for number in sorted(names)))
    name_of: dict[int | str, str] = {**{name: name for name in classes}, **{n: name for n, name in names.items()}}
    return classes, {value: name_of[as_id(value)] for value in values if as_id(value) in name_of}


def label_map_file(path: Path) -> Path | None:
    folders = [path.parent, *([path.parent.parent] if "label" in path.parent.name.lower() else [])]
    return next((file for folder in folders for file in children(folder, ".json") if file.match("label*map*")), None)


def _label_map(path: Path) -> dict[int, str]:
    if (file := label_map_file(path)) is None:
        return {}
    document = read_json(file)
    entries = document.items() if isinstance(document, dict) else []
    names = {
        number: clean_name(name) for key, name in entries if isinstance(number := as_id(key), int) and _is_name(name)
    }
    if not names or len(names) != len(document):
        raise UserError(f'{file}: a label map gives each number a name, as in {{"0": "healthy", "1": "mosaic"}}.')
    return names


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
