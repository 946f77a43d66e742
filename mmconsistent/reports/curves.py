"""A run's history as plots."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from mmconsistent.reports.summary import HEADLINE_SCORES

MAX_LEGEND_ENTRIES = 10
TITLES = {
    "loss": "Training loss",
    "thresholds": "Pseudo-box threshold of each class",
    "pseudo_boxes": "Pseudo boxes per image, by class",
    "pseudo_boxes_per_image": "Pseudo boxes per image",
    "unlabeled_weight": "Weight of the unlabelled loss",
    "pseudo_box_quality": "Pseudo boxes against hidden labels",
    "inconsistency": "Inconsistency: 100 − mAP against the previous teacher",
    "lr": "Learning rate",
}
_LOG_ONLY = ("grad_norm", "threshold", "boxes_per_image", "matched", "coco", "AP75")
_SCORE_ENDINGS = (*HEADLINE_SCORES, "pseudo_box_quality", "inconsistency")

Lines = dict[str, list[tuple[int, float]]]


def draw_curves(histories: Mapping[str, Sequence[Mapping[str, Any]]], main_score: str | None) -> dict[str, bytes]:
    """PNGs by title, the main score first. Values named ``group/name`` share a plot, and so do a run's losses."""
    plots: dict[str, Lines] = defaultdict(lambda: defaultdict(list))
    for run, history in histories.items():
        for kind in ("val", "train"):
            for record in history:
                for key, value in record.get(kind, {}).items():
                    group, _, name = key.partition("/")
                    if kind == "train" and "loss" in group:
                        group, name = "loss", "" if key == "loss" else key
                    if group in _LOG_ONLY or (group == "loss" and name and len(histories) > 1):
                        continue
                    plain_title = _val_title(group) if kind == "val" else group.replace("_", " ").capitalize()
                    title = TITLES.get(group, plain_title)
                    line = ", ".join(filter(None, [run if len(histories) > 1 else "", name, _stage(record, group)]))
                    if group == main_score or group.endswith(_SCORE_ENDINGS):
                        title, value = f"{title} (%)", 100 * value
                    plots[title][line or "all"].append((record["step"], value))
    order = sorted(plots, key=lambda title: (title != _val_title(f"{main_score} (%)"), title == TITLES["lr"]))
    return {title: _plot(plots[title]) for title in order if any(y for line in plots[title].values() for _, y in line)}


def _val_title(score: str) -> str:
    return f"Validation {score.removeprefix('val_')}"


def _stage(record: Mapping[str, Any], group: str) -> str:
    """The losses of different stages are different quantities."""
    return record["stage"] if group == "loss" and record["stage"] != "train" else ""


def _plot(lines: Lines) -> bytes:
    # Class names are users' text: "$" must not start a formula, and a glyph that the font lacks is no fault.
    with rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(4.6, 2.9), dpi=130)
        figure.subplots_adjust(left=0.14, right=0.97, top=0.96, bottom=0.16)
        axes = figure.subplots()
        drawn = [
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 15 else "")[0]
            for points in lines.values()
        ]
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if list(lines) != ["all"] and len(lines) <= MAX_LEGEND_ENTRIES:
            axes.legend(drawn, [name[:40] for name in lines], fontsize=7, framealpha=0.6, ncols=1 + (len(lines) > 5))
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
    return picture.getvalue()
