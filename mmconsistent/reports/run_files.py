"""Reading what a run has recorded."""

import json
from pathlib import Path
from typing import Any

HISTORY_FILE = "history.jsonl"
METRICS_FILE = "metrics.json"
BASELINE_FOLDER = "labeled_only"  # the run that `fit` and the demo compare with


def read_history(run: Path) -> list[dict[str, Any]]:
    """Records with ``step``, and one of ``train``, ``val`` and ``warning``."""
    path = run / HISTORY_FILE
    lines = path.read_text(encoding="utf-8").split("\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1]]  # a killed run may leave its last line unfinished


def read_metrics(run: Path) -> dict[str, Any]:
    """Empty while the run has not finished."""
    path = run / METRICS_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
