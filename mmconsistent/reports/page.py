"""report.html: one self-contained page for a run, or for several side by side."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmconsistent.errors import UserError
from mmconsistent.reports.curves import draw_curves
from mmconsistent.reports.run_files import BASELINE_FOLDER, read_history, read_metrics

HEADLINE_SCORES = (
    "mAP",
    "AP50",
    "AP75",
    "student_mAP",
    "accuracy",
    "macro_f1",
    "silhouette",
    "nmi",
    "ari",
    "kmeans_accuracy",
    "known_accuracy",
)
FAIRNESS_FACTS = {"steps": "steps", "split_hash": "splits", "seed": "seeds", "score_threshold": "score thresholds"}
MAX_CLASS_ROWS = 200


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
        per_class = self.metrics.get("per_class")
        return self.metrics.get("tables", {}) | ({"Class": per_class} if per_class else {})

    @property
    def figures(self) -> dict[str, str]:
        # Only the name counts, so that a metrics.json from elsewhere cannot pull other files into the page.
        files = {
            title: self.path / "figures" / Path(name).name for title, name in self.metrics.get("figures", {}).items()
        }
        return {title: _data_url(file.read_bytes(), "jpeg") for title, file in files.items() if file.is_file()}


def write_report(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page, by default into the first folder. A single run is shown beside its baseline, if it has one."""
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    verdict = read_metrics(folders[0]).get("verdict") if len(folders) == 1 else None
    if verdict and read_metrics(folders[0] / BASELINE_FOLDER):
        folders, names = [folders[0], folders[0] / BASELINE_FOLDER], ["With unlabelled images", "Labelled only"]
    runs = [
        Run(name, folder, read_metrics(folder), read_history(folder))
        for name, folder in zip(names, folders, strict=True)
    ]
    for run in runs:
        if not run.history and not run.metrics:
            raise UserError(f"{run.path} is not a run folder: it has no history.jsonl or metrics.json.")
    templates = Environment(
        loader=PackageLoader("mmconsistent.reports", "."), autoescape=True, undefined=StrictUndefined
    )
    curves = draw_curves({run.name: run.history for run in runs}, runs[0].metrics.get("main_score"))
    page = templates.get_template("report.html").render(
        runs=runs,
        verdict=verdict or _verdict(runs),
        differences=[
            name for key, name in FAIRNESS_FACTS.items() if len({json.dumps(run.metrics.get(key)) for run in runs}) > 1
        ],
        score_names=[name for name in HEADLINE_SCORES if any(name in run.metrics for run in runs)],
        curves={title: _data_url(picture, "png") for title, picture in curves.items()},
        max_class_rows=MAX_CLASS_ROWS,
    )
    out = out or folders[0] / "report.html"
    out.write_text(page, encoding="utf-8")
    return out


def _verdict(runs: Sequence[Run]) -> str:
    sentences = []
    for run in runs:
        score = next(
            (
                name
                for name in (run.metrics.get("main_score"), *HEADLINE_SCORES)
                if name in HEADLINE_SCORES and name in run.metrics
            ),
            None,
        )
        if not run.metrics:
            sentences.append(f"{run.name} has not finished: it is at step {run.history[-1]['step']:,}.")
        elif score:
            sentences.append(
                f"{run.name}: {100 * run.metrics[score]:.1f} {score} after {run.metrics['steps']:,} steps."
            )
        else:
            sentences.append(f"{run.name} trained for {run.metrics['steps']:,} steps.")
    return " ".join(sentences)


def _data_url(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
