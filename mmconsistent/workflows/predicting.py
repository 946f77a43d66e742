"""Running a trained model over a user's images, and writing the results as labels."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from mmconsistent.data.images import StrPath, UnreadableImage
from mmconsistent.data.writers import refuse_existing, relative_to_file, write_csv
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.loading import prefetch
from mmconsistent.engine.tasks import find_task
from mmconsistent.errors import UserError
from mmconsistent.workflows.inputs import extract_frames, is_video, list_images
from mmconsistent.workflows.models import ClassificationModel, DetectionModel, Model, Prediction


def load(
    model: StrPath,
    *more_models: StrPath,
    threshold: float | None = None,
    flips: bool = False,
    examples: StrPath | None = None,
) -> Model:
    """Open a run folder's best.pth, or a checkpoint.

    Args:
        more_models: Further classifiers, such as other folds, whose probabilities are averaged in.
        threshold: For a detector, one score threshold in place of the run's per-class ones.
        flips: For a classifier, also average over the mirrored image.
        examples: A folder with a few images of each class, among which images are then classified. ``model`` is a
            few-shot model, a timm name or a backbone file.
    """
    if examples is not None:
        from mmconsistent.openworld.fewshot.predictor import FewShotPredictor

        if more_models or flips or threshold is not None:
            raise UserError("--examples takes one model, and neither --flips nor --threshold.")
        return ClassificationModel(FewShotPredictor(str(model), Path(examples)))
    checkpoints = [load_checkpoint(Path(path)) for path in (model, *more_models)]
    task = find_task(checkpoints[0].meta.task)
    predictor = task.predictor(checkpoints, threshold, flips)
    return DetectionModel(predictor) if task.finds_boxes else ClassificationModel(predictor)


@dataclass(frozen=True)
class OutputPaths:
    """Extras go inside an output folder, and beside an output file, under its name."""

    labels: Path

    def extra(self, name: str) -> Path:
        return self.beside(name) if self.labels.suffix.lower() in (".json", ".csv") else self.labels / name

    def beside(self, name: str) -> Path:
        return self.labels.with_name(f"{self.labels.stem}_{name}")


def predict(
    model: Model | StrPath,
    source: StrPath,
    out: StrPath | None = None,
    *,
    format: str | None = None,
    draw: bool = False,
    every: int = 1,
    batch_size: int = 8,
) -> list[Prediction]:
    """Predict on an image, a folder or a video. The arguments are those of ``mmconsistent predict``.

    Nothing is written without ``out``, and nothing is ever overwritten. An unreadable image is named and left out.
    """
    loaded = model if isinstance(model, Model) else load(model)
    source = Path(source).absolute()
    if batch_size < 1:
        raise UserError(f"--batch-size must be at least 1, not {batch_size}.")
    if out is None:
        if draw or is_video(source):
            raise UserError("Drawn pictures and a video's frames are written to disk, so they need `out`.")
        return _predict_files(loaded, list_images(source), batch_size)

    outputs = OutputPaths(Path(out).absolute())
    format = loaded.choose_format(outputs.labels, format)
    for path in (outputs.labels, outputs.extra("label_next.csv"), *([outputs.extra("drawn")] if draw else [])):
        refuse_existing(path)
    if is_video(source):
        video, source = source, outputs.beside("frames")
        refuse_existing(source)
        extract_frames(video, source, every)

    predictions = _predict_files(loaded, list_images(source), batch_size)
    root = source if source.is_dir() else source.parent
    loaded.write(predictions, outputs.labels, format, root)
    _write_ranking(predictions, outputs.extra("label_next.csv"))
    if draw:
        _write_pictures(loaded, predictions, outputs.extra("drawn"), root)
    return predictions


def _predict_files(model: Model, paths: Sequence[str], batch_size: int) -> list[Prediction]:
    def read(start: int) -> tuple[dict[str, Any], list[str]]:
        prepared, problems = {}, []
        for path in paths[start : start + batch_size]:
            try:
                prepared[path] = model.read(path)
            except UnreadableImage as error:
                problems.append(str(error))
        return prepared, problems

    predictions: list[Prediction] = []
    starts = range(0, len(paths), batch_size)
    with closing(prefetch(read, starts)) as batches:
        for prepared, problems in track(batches, "Predicting", len(starts), console=Console(stderr=True)):
            for problem in problems:
                print(f"warning: left out {problem}", file=sys.stderr)
            predictions += model.predict_prepared(prepared)
    if not predictions:
        raise UserError(f"None of the {len(paths)} images could be read.")
    return predictions


def _write_ranking(predictions: Sequence[Prediction], out: Path) -> None:
    order = np.argsort([-prediction.uncertainty for prediction in predictions], kind="stable")
    rows = [(relative_to_file(predictions[i].path, out), round(predictions[i].uncertainty, 4)) for i in order]
    write_csv(out, ("image", "uncertainty"), rows)


def _write_pictures(model: Model, predictions: Sequence[Prediction], folder: Path, root: Path) -> None:
    for prediction in track(predictions, "Drawing", console=Console(stderr=True)):
        target = folder / f"{Path(prediction.path).relative_to(root)}.jpg"  # a.png and a.jpg stay apart
        target.parent.mkdir(parents=True, exist_ok=True)
        model.draw(prediction).save(target, quality=90)
