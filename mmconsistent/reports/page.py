"""report.html: one self-contained page for a run, or for several side by side."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from mmconsistent.errors import UserError
from mmconsistent.reports.advice import next_steps
from mmconsistent.reports.curves import draw_curves
from mmconsistent.reports.run_files import BASELINE_FOLDER, read_history, read_metrics
from mmconsistent.reports.summary import headline_scores, summary
from mmconsistent.reports.templates import data_url, write_page

FAIRNESS_FACTS = {"steps": "steps", "split_hash": "splits", "seed": "seeds", "score_threshold": "score thresholds"}
MAX_CLASS_ROWS = 200
WIDE_PICTURE = 900  # pixels; narrower ones stand side by side


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    metrics: dict[str, Any]
    history: list[dict[str, Any]]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(record["warning"] for record in self.history if "warning" in record))

    @property
    def tables(self) -> dict[str, dict[str, dict[str, Any]]]:
        return _tables(self.metrics)

    @property
    def figures(self) -> dict[str, tuple[str, bool]]:
        """Each picture, and whether it needs the page's whole width."""
        # Only the name counts, so that a metrics.json from elsewhere cannot pull other files into the page.
        files = {
            title: self.path / "figures" / Path(name).name for title, name in self.metrics.get("figures", {}).items()
        }
        return {
            title: (data_url(file.read_bytes(), "jpeg"), _is_wide(file))
            for title, file in files.items()
            if file.is_file()
        }


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page, by default into the first folder. A single run is shown beside its baseline, if it has one."""
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    out, metrics = out or folders[0] / "report.html", read_metrics(folders[0]) if len(folders) == 1 else {}
    if "comparison" in metrics and read_metrics(folders[0] / BASELINE_FOLDER):
        folders, names = [folders[0], folders[0] / BASELINE_FOLDER], ["With unlabelled images", "Labelled only"]
        if metrics["comparison"]["best"] == "labeled_only":  # the run that gave best.pth comes first
            folders, names = folders[::-1], names[::-1]
    runs = [
        Run(name, folder, read_metrics(folder), read_history(folder))
        for name, folder in zip(names, folders, strict=True)
    ]
    for run in runs:
        if not run.history and not run.metrics:
            raise UserError(f"{run.path} is not a run folder: it has no history.jsonl or metrics.json.")
    curves = draw_curves({run.name: run.history for run in runs}, runs[0].metrics.get("main_score"))
    write_page(
        out,
        "report.html",
        runs=runs,
        headlines=summary(metrics) if metrics else list(map(_headline, runs)),
        delivered_tables=_tables(metrics.get("delivered", {})),
        differences=[
            name for key, name in FAIRNESS_FACTS.items() if len({json.dumps(run.metrics.get(key)) for run in runs}) > 1
        ],
        score_names=list(dict.fromkeys(name for run in runs for name in headline_scores(run.metrics))),
        curves={title: data_url(picture, "png") for title, picture in curves.items()},
        max_class_rows=MAX_CLASS_ROWS,
        cell=_cell,
        next_steps=next_steps(metrics, runs[0].history),
    )
    return out


def _headline(run: Run) -> str:
    if not run.metrics:
        return f"{run.name} has not finished: it is at step {run.history[-1]['step']:,}."
    return f"{run.name}: {summary(run.metrics)[0]}"


def _tables(model: Mapping[str, Any]) -> dict[str, dict[str, dict[str, Any]]]:
    return ({"Class": model["per_class"]} if model.get("per_class") else {}) | model.get("tables", {})


def _cell(column: str, value: Any) -> str:
    """Whole numbers are counts. The others are scores, but for a threshold, which is shown as `predict` takes it."""
    if not isinstance(value, float):
        return "–" if value is None else str(value)
    return f"{value:.2f}" if "threshold" in column else f"{100 * value:.1f}"


def _is_wide(file: Path) -> bool:
    with suppress(OSError), Image.open(file) as picture:
        return picture.width > WIDE_PICTURE
    return False
