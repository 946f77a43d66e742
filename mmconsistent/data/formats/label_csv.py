"""Kaggle-style classification: a CSV with a row per image, and perhaps a JSON file that names the numbers."""

from pathlib import Path

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.files import children, clean_name, read_json, sorted_names
from mmconsistent.data.formats.locate import locate_images, usual_folders
from mmconsistent.data.formats.table import LABEL_COLUMNS, Table, read_table
from mmconsistent.data.images import PathList
from mmconsistent.data.problems import FaultyLabels, Problem
from mmconsistent.errors import UserError


def read_label_csv(path: Path, images: Path | None = None, split: str | None = None) -> ClassificationSet:
    table = read_table(path)
    image_column, column = table.image_column, label_column(table)
    if column is None:
        raise UserError(f"{path}: no label column among {', '.join(table.header)}. Call it 'label'.")
    classes, class_of = name_classes(path, {cells[column] for _, cells in table.rows} - {""})
    label_of = {name: label for label, name in enumerate(classes)}
    names, labels, problems = [], [], []
    for line, cells in table.by_split()[split]:
        if cells[image_column] and cells[column] in class_of:
            names.append(cells[image_column])
            labels.append(label_of[class_of[cells[column]]])
        elif cells[image_column] and cells[column]:
            problems.append(
                Problem("error", str(path), f"line {line}: label '{cells[column]}' is not in the label map")
            )
        else:
            problems.append(Problem("error", str(path), f"line {line}: a row needs an image and a label"))
    paths = PathList(locate_images(names, images, usual_folders(path, split)))
    result = ClassificationSet(tuple(classes), paths, np.array(labels, np.int64))
    if problems:
        raise FaultyLabels(problems, result)
    return result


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


def _label_map(path: Path) -> dict[int, str]:
    folders = [path.parent, *([path.parent.parent] if "label" in path.parent.name.lower() else [])]
    file = next((file for folder in folders for file in children(folder, ".json") if file.match("label*map*")), None)
    if file is None:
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
