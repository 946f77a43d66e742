"""Scoring the pupils on real images, and writing the synthetic set."""

from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.classification.inference import map_images
from mmconsistent.data.drawing import contact_sheet
from mmconsistent.data.outputs import save_picture
from mmconsistent.data.writers import write_csv
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS
from mmconsistent.openworld.distillation.model import Distiller
from mmconsistent.openworld.samples import SampleData

SHOWN_PER_CLASS, MAX_SHOWN_CLASSES, CELL = 10, 100, 96


@EVALUATORS.register_module()
class DistillationEvaluator(Evaluator):
    """The mean and standard deviation of the pupils' validation accuracies. No label picks best.pth."""

    main_score = ""

    def __init__(self, data: SampleData) -> None:
        self.data = data

    def evaluate(self, model: Distiller) -> Evaluation:
        val = self.data.val_set
        (logits,) = map_images(lambda images: [model(images)], val.read, len(val), self.data.image_size)
        accuracies = (logits.argmax(2) == val.labels[:, None]).mean(0)
        details = {
            "deviation": float(accuracies.std(ddof=1)) if len(accuracies) > 1 else None,
            "tables": {"Pupils": {str(n): {"accuracy": float(own)} for n, own in enumerate(accuracies, 1)}},
        }
        return Evaluation({"accuracy": float(accuracies.mean())}, details)

    def figures(self, model: Distiller) -> dict[str, Image.Image]:
        return {"The distilled images": _sheet(model)}

    def write_files(self, model: Distiller, folder: Path) -> None:
        """In Kaggle's layout, where a class's name is text in a table and need not be a valid folder name."""
        images, table, rows = folder / "distilled" / "train_images", folder / "distilled" / "train.csv", []
        images.mkdir(parents=True, exist_ok=True)
        for label, pictures in enumerate(_pictures(model)):
            for number, pixels in enumerate(pictures):
                save_picture(Image.fromarray(pixels), images / f"{label}_{number}.png")
                rows.append((f"{label}_{number}.png", model.classes[label]))
        table.unlink(missing_ok=True)
        write_csv(table, ("image", "label"), rows)
        save_picture(_sheet(model), folder / "distilled.jpg", quality=90)


def _pictures(model: Distiller) -> np.ndarray:
    return model.pictures().movedim(2, 4).cpu().numpy()


def _sheet(model: Distiller) -> Image.Image:
    shown = _pictures(model)[:MAX_SHOWN_CLASSES, :SHOWN_PER_CLASS]
    captions = [name for name in model.classes[: len(shown)] for _ in range(shown.shape[1])]
    return contact_sheet([pixels for row in shown for pixels in row], captions, cell=CELL, columns=shown.shape[1])
