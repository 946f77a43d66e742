"""What to do next, from what a finished run measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

WIDE_INTERVAL = 0.1
STILL_RISING = 0.01
FAR_BEHIND = 2 / 3  # a class or a size that scores less than this share of the others


class Advice(NamedTuple):
    text: str
    command: str = ""


def next_steps(metrics: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> list[Advice]:
    """For a detector or a classifier; other runs get none. It is about best.pth, where its details are known."""
    model = {**metrics, **metrics.get("delivered", {})}
    if not model.get("per_class"):
        return []
    return [
        *_about_mistakes(model),
        *_about_classes(model["per_class"]),
        *_about_sizes(model),
        *_about_length(metrics, history),
        *_about_validation(model),
        Advice(
            "Look for wrong labels. They mislead both the training and these scores.",
            "mmconsistent audit RUN --data LABELS --out audit.csv",
        ),
        Advice(
            "Label more images, and let the model choose which.",
            "mmconsistent predict RUN UNLABELLED --select 50 --out to-label",
        ),
    ]


def _about_mistakes(model: Mapping[str, Any]) -> Iterator[Advice]:
    if outcomes := model.get("outcomes"):
        remedies = {
            "missed": "objects that it missed or boxed badly. If a miss costs more than a false box, give predict a "
            "lower --threshold.",
            "false": "boxes that fit no labelled object. If the worst pictures show real objects there, add their "
            "labels. If not, add images of what it mistakes for objects, labelled as empty.",
            "wrong_class": "objects that it gave the wrong class. The confusion matrix shows between which classes.",
        }
        kind = max(remedies, key=outcomes.get)
        if total := sum(outcomes[name] for name in remedies):
            yield Advice(f"Of the model's {total:,} mistakes, {outcomes[kind]:,} are {remedies[kind]}")
    elif (matrix := model.get("confusion_matrix")) and len(classes := model.get("classes", ())) > 1:
        count, true, said = max((n, i, j) for i, row in enumerate(matrix) for j, n in enumerate(row) if i != j)
        if count > 1:
            yield Advice(
                f"The commonest mistake is to take '{classes[true]}' for '{classes[said]}' ({count:,} images). "
                "See that the labels draw the line between these two in one way."
            )


def _about_classes(per_class: Mapping[str, Mapping[str, float]]) -> Iterator[Advice]:
    column = next((name for name in ("AP", "f1") if all(name in row for row in per_class.values())), None)
    if column is None or len(per_class) < 2:
        return
    (lowest, name), *others = sorted((row[column], name) for name, row in per_class.items())
    if lowest < FAR_BEHIND * (usual := sum(score for score, _ in others) / len(others)):
        yield Advice(
            f"'{name}' is the weakest class: {column.upper()} {100 * lowest:.1f}, against {100 * usual:.1f} for the "
            "others. Label more images that show it."
        )


def _about_sizes(model: Mapping[str, Any]) -> Iterator[Advice]:
    small, larger = model.get("coco/AP_small"), model.get("coco/AP_medium", model.get("coco/AP_large"))
    if small is not None and larger is not None and small < FAR_BEHIND * larger:
        size = f" than {model['image_size']}" if "image_size" in model else ""
        yield Advice(
            f"Small objects have an AP of {100 * small:.1f}, and larger ones {100 * larger:.1f}. If the small ones "
            f"matter, train with a larger --image-size{size}."
        )


def _about_length(metrics: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> Iterator[Advice]:
    name = metrics.get("main_score")
    scored = [record for record in history if name in record.get("val", {})]
    if len(scored) > 1 and scored[-2].get("stage") == scored[-1].get("stage"):
        scores = [record["val"][name] for record in scored]
        if (gain := scores[-1] - max(scores[:-1])) > STILL_RISING:
            yield Advice(
                f"The {name} was still rising at the end, by {100 * gain:.1f} in the last "
                f"{scored[-1]['step'] - scored[-2]['step']:,} steps. Train with --max-iters {2 * metrics['steps']}."
            )


def _about_validation(model: Mapping[str, Any]) -> Iterator[Advice]:
    interval = model.get("interval")
    if interval and "images" in model and interval[1] - interval[0] > WIDE_INTERVAL:
        yield Advice(
            f"With {model['images']:,} validation images, the score may be anywhere from {100 * interval[0]:.1f} to "
            f"{100 * interval[1]:.1f}. Four times as many would about halve that range."
        )
