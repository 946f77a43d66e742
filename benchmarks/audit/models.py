"""Quick models that train on the faulty labels."""

import shutil
from dataclasses import replace
from pathlib import Path

from PIL import Image

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList
from mmconsistent.data.writers import write_json
from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe


def write_boxes(boxes: DetectionSet, folder: Path) -> Path:
    """The images are copied, since those beside them would be taken for unlabelled ones."""
    if not (file := folder / "labels.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_json(file, replace(boxes, paths=PathList([shutil.copy2(path, folder) for path in boxes.paths])).to_coco())
    return file


def train_detector(labels: Path, val: Path, run: Path, image_size: int, steps: int) -> None:
    """The first stage of `fit detection`: a head on frozen DINOv2 features."""
    recipe = load_recipe("few_labels_tiny", work_dir=run, image_size=image_size)
    recipe.stages = {"vit": {**recipe.stages.vit, "steps": steps}}
    recipe.data.update(root=str(labels.parent), train={"labels": str(labels)}, val={"labels": str(val)}, percent=100)
    StepRunner(recipe).train()


def write_classes(samples: ClassificationSet, folder: Path) -> Path:
    for index, (path, label) in enumerate(zip(samples.paths, samples.labels, strict=True)):
        (own := folder / samples.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(samples.read(index)).save(own / f"{Path(path).stem}.jpg", quality=95)
    return folder


def train_classifier(labels: Path, val: Path, run: Path, image_size: int, steps: int) -> None:
    """A small network, all of it fine-tuned without augmentation, so that it learns the faults by heart."""
    recipe = load_recipe("cassava_ce_tiny", work_dir=run, image_size=image_size)
    recipe.stages, recipe.batches.augment = {"finetune": {"steps": steps}}, {}
    recipe.data.update(root=str(labels), val=str(val), folds=None)
    recipe.data.pop("fold")
    StepRunner(recipe).train()
