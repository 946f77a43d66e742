"""A finished run in a sentence or two, for the terminal and for the head of the report."""

from collections.abc import Mapping
from typing import Any

# For run folders whose metrics.json does not name its own.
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
_TRAINED = {"with_unlabeled": ", trained with the unlabelled images", "labeled_only": ", trained on the labels alone"}


def headline_scores(metrics: Mapping[str, Any]) -> list[str]:
    """The names of a run's chief scores, the one that picks best.pth first."""
    names = metrics.get("headline_scores", HEADLINE_SCORES)
    return sorted((name for name in names if name in metrics), key=lambda name: name != metrics.get("main_score"))


def summary(metrics: Mapping[str, Any]) -> list[str]:
    """The model in best.pth, whether the unlabelled images helped, if that was tested, and what fast.pth costs."""
    delivered, names = _delivered(metrics), headline_scores(metrics)
    scores = [_score(name, delivered, metrics.get("main_score")) for name in names if name in delivered]
    trained = _TRAINED.get(metrics.get("comparison", {}).get("best"), "")
    step = f" from step {delivered['step']:,} of {metrics['steps']:,}" if "step" in delivered else ""
    first = f"best.pth is the model{step}{trained}{': ' if scores else ''}{', '.join(scores)}."
    costs = [
        f"{name} scores {100 * model[score]:.1f} {score}, at {1000 * model['seconds_an_image']:,.0f} ms an image"
        for name, model in metrics.get("models", {}).items()
        for score in model.keys() - {"seconds_an_image"}
    ]
    return [
        first,
        *([metrics["verdict"]] if "verdict" in metrics else []),
        *([_small_model(metrics["fast_comparison"], metrics["main_score"])] if "fast_comparison" in metrics else []),
        *(["; ".join(costs) + "."] if costs else []),
    ]


def _small_model(scores: Mapping[str, float], score: str) -> str:
    return (
        f"The small detector ends at {100 * scores['with_unlabeled']:.1f} {score} with the unlabelled images, "
        f"and at {100 * scores['labeled_only']:.1f} on the labels alone."
    )


def _delivered(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    """The step, scores and details of best.pth. Older run folders have no more than its main score."""
    if "delivered" in metrics:
        return metrics["delivered"]
    if (comparison := metrics.get("comparison", {})).get("best") == "labeled_only":
        return {metrics["main_score"]: comparison["labeled_only"]}
    if best := metrics.get("best"):
        return {"step": best["step"], metrics["main_score"]: best["score"]}
    return {**metrics, "step": metrics["steps"]}


def _score(name: str, model: Mapping[str, Any], main_score: str | None) -> str:
    interval = model.get("interval") if name == main_score else None
    return f"{name} {100 * model[name]:.1f}" + (
        " (95% interval {:.1f} to {:.1f})".format(*(100 * end for end in interval)) if interval else ""
    )
