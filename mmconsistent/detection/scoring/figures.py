"""Pictures of predictions and pseudo boxes, for the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import contact_sheet, draw_boxes
from mmconsistent.data.images import UnreadableImage
from mmconsistent.detection.data.framing import read_photo
from mmconsistent.detection.data.sets import DetectionData
from mmconsistent.detection.data.views import View, plain_view
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.detection.scoring.diagnostics import best_ious, count_outcomes, rows_per_image
from mmconsistent.reports.pictures import as_picture, new_figure, plot_label

PICTURES = 6
SIDE = 384
CAPTIONED_BOXES = 4  # on a fuller picture, only the first box of each class has a caption
NAMED_CURVES = 10


def worst_and_best(outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions of images, from ``count_outcomes``. The worst have a mistake, the best a hit, and none is both."""
    hits, mistakes = outcomes[:, 0], outcomes[:, 1:].sum(1)
    worst = np.lexsort([-mistakes, hits - mistakes])
    worst = worst[mistakes[worst] > 0][: min(PICTURES, (len(outcomes) + 1) // 2)]
    best = np.lexsort([-hits, mistakes / (hits + mistakes).clip(min=1)])
    return worst, best[(hits[best] > 0) & ~np.isin(best, worst)][:PICTURES]


def prediction_sheets(truth: DetectionSet, kept: np.ndarray) -> dict[str, Image.Image]:
    """The worst and the best validation images, each twice: with its labels, and with the boxes in ``kept``."""
    per_image, outcomes = rows_per_image(kept, len(truth)), count_outcomes(truth, kept)

    def sheet(indices: np.ndarray) -> Image.Image:
        pictures, captions = [], []
        for index in indices:
            view, rows, span = plain_view(read_photo(truth, index, SIDE), SIDE), per_image[index], truth.span(index)
            pictures.append(_drawn(view, truth.boxes[span], None, truth.labels[span], truth.classes))
            pictures.append(_drawn(view, rows[:, 1:5], rows[:, 5], rows[:, 6].astype(int), truth.classes))
            captions.append(f"Labels: {Path(truth.paths[index]).name}")
            captions.append("Predictions: {} found, {} missed, {} false".format(*outcomes[index]))
        return contact_sheet(pictures, captions, columns=4)

    titles = "Worst predictions on validation images", "Best predictions on validation images"
    return {title: sheet(shown) for title, shown in zip(titles, worst_and_best(outcomes), strict=True) if len(shown)}


def precision_recall_figure(curves: Mapping[str, np.ndarray]) -> Image.Image:
    """Among many classes, only the weakest are named."""
    figure, recalls = new_figure(6.4, 4.4), np.linspace(0, 100, 101)
    axes, names = figure.subplots(), sorted(curves, key=lambda name: curves[name].mean())
    for name in names[NAMED_CURVES:]:
        axes.plot(recalls, 100 * curves[name], color="lightgrey", linewidth=0.7)
    named = {f"{100 * curves[name].mean():.1f}  {plot_label(name)}": curves[name] for name in names[:NAMED_CURVES]}
    lines = [axes.plot(recalls, 100 * curve)[0] for curve in named.values()]
    figure.legend(lines, named, loc="outside right upper", title="AP50", fontsize=9)
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 100), ylim=(0, 102))
    axes.grid(alpha=0.25)
    return as_picture(figure)


def pseudo_box_sheet(model: ConsistentTeacher, data: DetectionData) -> Image.Image | None:
    """Of a tiled photo it shows one tile, as the student gets it."""
    paths, pictures, captions, rng = data.unlabeled.paths, [], [], np.random.default_rng(0)
    for path in paths[:: max(1, len(paths) // PICTURES)][:PICTURES]:
        try:
            photo = data.framing.draw_tile(data.framing.photo(path, max(data.image_size, SIDE)), rng)
        except UnreadableImage:
            continue
        found = model.pseudo_boxes_of([data.framing.view(photo)]).numpy()
        pictures.append(_drawn(plain_view(photo, SIDE), found.bboxes, found.scores, found.labels, model.classes))
        captions.append(Path(path).name)
    return contact_sheet(pictures, captions) if pictures else None


def confidence_iou_map(truth: DetectionSet, detections: np.ndarray) -> Image.Image:
    """The paper's heat map. The nearer its mass lies to the diagonal, the better a score tells a well-placed box."""
    ious, figure = best_ious(truth, detections), new_figure(5.6, 4.4)
    counts = np.histogram2d(ious, detections[:, 5], bins=20, range=[[0, 1], [0, 1]])[0]
    axes = figure.subplots()
    shares = 100 * counts / counts.sum(0).clip(min=1)
    shown = axes.imshow(shares, origin="lower", extent=(0, 1, 0, 1), cmap="Blues", vmax=50)
    figure.colorbar(shown, label="% of the boxes with that confidence", extend="max")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    axes.set(xlabel="confidence", ylabel="IoU with the nearest object of the class")
    return as_picture(figure)


def _drawn(
    view: View, boxes: np.ndarray, scores: np.ndarray | None, labels: np.ndarray, classes: Sequence[str]
) -> Image.Image:
    captioned = range(len(labels)) if len(labels) <= CAPTIONED_BOXES else np.unique(labels, return_index=True)[1]
    captions = [""] * len(labels)
    for row in captioned:
        captions[row] = classes[labels[row]] + ("" if scores is None else f" {scores[row]:.2f}")
    in_view = boxes * np.tile(view.matrix.diagonal()[:2], 2) + np.tile(view.matrix[:2, 2], 2)
    return draw_boxes(view.image.permute(1, 2, 0).numpy(), in_view, captions, labels)
