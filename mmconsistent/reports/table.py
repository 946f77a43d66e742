"""A table of scores, mean ± standard deviation over folds, as Markdown, CSV and LaTeX."""

import re
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean, stdev

from mmconsistent.data.outputs import write_text
from mmconsistent.data.writers import write_csv

Folds = Mapping[int, float | None]  # a score as a fraction; None where the run has not finished
Table = Mapping[str, Mapping[float, Folds]]  # by row name, then percentage

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # the \\ before a row would take these as its own
    | {"±": r"$\pm$", "–": "--", "\n": " ", "\r": " "}
)


def write_tables(table: Table, folder: Path) -> str:
    """Write table.md, table.csv and table.tex, in hundredths, and return the Markdown."""
    header = ["Method", *(f"{percent:g}%" for percent in next(iter(table.values())))]
    rows = [[name, *map(_cell, cells.values())] for name, cells in table.items()]
    lines = [
        [re.sub(r"([\\|<>*`\[\]])", r"\\\1", cell) for cell in row] for row in (header, ["---"] * len(header), *rows)
    ]
    markdown = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    first, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (header, *rows))
    latex = [
        rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}",
        r"\hline",
        first,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]

    write_text(folder / "table.md", markdown)
    write_text(folder / "table.tex", "\n".join(latex) + "\n")
    (folder / "table.csv").unlink(missing_ok=True)
    records = [(name, percent, *_summary(folds)) for name, cells in table.items() for percent, folds in cells.items()]
    write_csv(folder / "table.csv", ("method", "percent", "mean", "deviation", "missing_folds"), records)
    return markdown


def _summary(folds: Folds) -> tuple[float | None, float | None, str]:
    scores = [100 * score for score in folds.values() if score is not None]
    missing = " ".join(str(fold) for fold, score in folds.items() if score is None)
    return round(fmean(scores), 3) if scores else None, round(stdev(scores), 3) if len(scores) > 1 else None, missing


def _cell(folds: Folds) -> str:
    mean, deviation, missing = _summary(folds)
    score = "–" if mean is None else f"{mean:.1f}" if deviation is None else f"{mean:.1f} ± {deviation:.1f}"
    return f"{score} (missing folds: {missing})" if missing else score


def _latex(text: str) -> str:
    return "-{}".join(part.translate(_LATEX) for part in re.split("-(?=-)", text))  # two hyphens would be a dash
