"""Kaggle's submission file."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmconsistent.data.formats import choose_source
from mmconsistent.data.formats.coco import as_id
from mmconsistent.data.formats.label_csv import label_column, name_classes
from mmconsistent.data.formats.table import read_table
from mmconsistent.data.images import StrPath, readable_name
from mmconsistent.data.outputs import written_atomically
from mmconsistent.errors import UserError


def read_label_numbers(labels: Path, classes: Sequence[str]) -> list[int]:
    """The number by which a data set's CSV, or its folders, name each class. Without one, the class's position."""
    class_of = {name: name for name in classes}
    source = choose_source(labels, None, "classification")
    if source.kind == "label csv" and (column := label_column(table := read_table(source.path))) is not None:
        class_of = name_classes(source.path, {cells[column] for _, cells in table.rows} - {""})[1]
    numbers = {name: number for value, name in sorted(class_of.items()) if isinstance(number := as_id(value), int)}
    return [numbers.get(name, position) for position, name in enumerate(classes)]


def submission_names(paths: Sequence[StrPath]) -> list[str]:
    names = [readable_name(Path(path).name) for path in paths]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"A submission knows images by file name alone, but several are named {repeated[0]}.")
    return names


def write_submission(
    out: Path, paths: Sequence[StrPath], probabilities: np.ndarray, label_numbers: Sequence[int]
) -> None:
    """Write ``image_id,label``: each file's name, and the label map's number of its likeliest class.

    Args:
        probabilities: (N, C), a row for each path.
        label_numbers: (C,), from ``ClassifierPredictor``.
    """
    names = submission_names(paths)
    text = io.StringIO()
    rows = zip(names, np.asarray(label_numbers)[probabilities.argmax(axis=1)].tolist(), strict=True)
    csv.writer(text, lineterminator="\n").writerows([("image_id", "label"), *rows])
    out.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(out) as file:
        file.write(text.getvalue().encode())
