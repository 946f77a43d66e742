"""Pictures of predictions and pseudo boxes, for the report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import contact_sheet, draw_boxes
from mmconsistent.data.images import UnreadableImage
from mmconsistent.detection.data.sets import DetectionData, read_photo
from mmconsistent.detection.data.views import View, plain_view
from mmconsistent.detection.model import ConsistentTeacher
from mmconsistent.detection.scoring.diagnostics import best_ious, count_outcomes, rows_per_image
from mmconsistent.reports.pictures import as_picture, new_figure

PICTURES = 6
SIDE = 384


def prediction_sheets(
    truth: DetectionSet, detections: np.ndarray, thresholds: Sequence[float]
) -> dict[str, Image.Image]:
    """The validation images with the most hits and the most errors. ``detections`` is sorted by image."""
    kept = detections[detections[:, 5] >= np.asarray(thresholds)[detections[:, 6].astype(int)]]
    per_image, outcomes = rows_per_image(kept, len(truth)), count_outcomes(truth, kept)
    hits, errors = outcomes[:, 0], outcomes[:, 1:].sum(1)

    def sheet(indices: np.ndarray) -> Image.Image:
        pictures, captions = [], []
        for index in indices[:PICTURES]:
            view, rows = plain_view(read_photo(truth, index, SIDE), SIDE), per_image[index]
            pictures.append(_drawn(view, rows[:, 1:5], rows[:, 5], rows[:, 6].astype(int), truth.classes))
            captions.append("{} found, {} missed, {} false\n{}".format(*outcomes[index], Path(truth.paths[index]).name))
        return contact_sheet(pictures, captions)

    return {
        "Best predictions on validation images": sheet(
            np.lexsort([-hits, errors / (hits + errors).clip(min=1), hits == 0])
        ),
        "Worst predictions on validation images": sheet(np.argsort(hits - errors, kind="stable")),
    }


def pseudo_box_sheet(model: ConsistentTeacher, data: DetectionData) -> Image.Image | None:
    paths, pictures, captions = data.unlabeled.paths, [], []
    for path in paths[:: max(1, len(paths) // PICTURES)][:PICTURES]:
        try:
            photo = data.framing.photo(path, max(data.image_size, SIDE))
        except UnreadableImage:
            continue
        found = model.pseudo_boxes_of(data.framing.views(photo)).numpy()
        pictures.append(_drawn(plain_view(photo, SIDE), found.bboxes, found.scores, found.labels, model.classes))
        captions.append(Path(path).name)
    return contact_sheet(pictures, captions) if pictures else None


def confidence_iou_map(truth: DetectionSet, detections: np.ndarray) -> Image.Image:
    """The paper's heat map. The nearer its mass lies to the diagonal, the better a score tells a well-placed box."""
    ious, figure = best_ious(truth, detections), new_figure(5.6, 4.4)
    counts = np.histogram2d(ious, detections[:, 5], bins=20, range=[[0, 1], [0, 1]])[0]
    axes = figure.subplots()
    shown = axes.imshow(counts / counts.sum(0).clip(min=1), origin="lower", extent=(0, 1, 0, 1), cmap="Blues", vmax=0.5)
    figure.colorbar(shown, label="share of the boxes with that score", extend="max")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    axes.set(xlabel="score", ylabel="IoU with the nearest object of the class")
    return as_picture(figure)


def _drawn(
    view: View, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> Image.Image:
    captions = [f"{classes[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    return draw_boxes(
        view.image.permute(1, 2, 0).numpy(), boxes * np.tile(view.matrix.diagonal()[:2], 2), captions, labels
    )
