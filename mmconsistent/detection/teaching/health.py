"""What is logged about the pseudo boxes, and the signs in the log that a run is going wrong."""

from collections.abc import Mapping, Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.interfaces import LogValues, Step

SETTLING_STEPS = 20  # before this, a mean is over too few images


def pseudo_box_statistics(accepted: Sequence[InstanceData], thresholds: Tensor, classes: Sequence[str]) -> LogValues:
    if not accepted:
        return {}
    per_image = torch.bincount(torch.cat([found.labels for found in accepted]), minlength=len(classes)) / len(accepted)
    return {
        "pseudo_boxes_per_image": per_image.sum(),
        "threshold": thresholds.sum() / (thresholds > 0).sum().clamp(min=1),
        **{f"thresholds/{name}": value for name, value in zip(classes, thresholds, strict=True)},
        **{f"pseudo_boxes/{name}": value for name, value in zip(classes, per_image.tolist(), strict=True)},
    }


def training_warnings(recent: Mapping[str, float], step: Step, schedule: UnlabeledSchedule) -> list[str]:
    warnings = []
    if schedule.weight > 0 and schedule.start_step >= step.total:
        warnings.append(
            f"The unlabelled loss starts at step {schedule.start_step}, but the run has {step.total} steps, so it is "
            "never used. Lower model.unlabeled.start_step; --max-iters scales it with the run."
        )
    if step.index + 1 >= SETTLING_STEPS and recent["boxes_per_image"] > 0 and recent["matched/labelled"] == 0:
        warnings.append(
            "No labelled box is matched to any prediction, so the box loss is 0. Boxes under 8 pixels often hold no "
            "cell: raise --image-size, and look at the labels with `mmconsistent check`."
        )
    if recent["unlabeled_weight"] == 0 or step.index + 1 < schedule.start_step + SETTLING_STEPS:
        return warnings
    per_class = [value for name, value in recent.items() if name.startswith("pseudo_boxes/")]
    if recent["pseudo_boxes_per_image"] < 0.05 * recent["boxes_per_image"]:
        warnings.append(
            "The teacher gives almost no pseudo boxes. Start the unlabelled loss later (model.unlabeled.start_step), "
            "lower a fixed threshold, or check that the unlabelled images show the labelled classes."
        )
    elif len(per_class) > 1 and sum(value > 0 for value in per_class) == 1:
        warnings.append(
            "All pseudo boxes are of one class, so the others are trained as background. Start the unlabelled loss "
            "later (model.unlabeled.start_step), lower model.unlabeled.weight, or label more of the rare classes."
        )
    return warnings
