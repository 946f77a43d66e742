"""Adjusting a detection recipe to a user's data, hardware and detector."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.sizing import size_for_objects
from mmconsistent.detection.detectors.kinds import choose_detector, kind_of
from mmconsistent.detection.swapping import adopt_detectors, is_our_own
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.scaling import scale_schedule, scale_sizes
from mmconsistent.workflows.comparison import drop_unlabeled
from mmconsistent.workflows.planning import Plan, use_bfloat16_on_a_cpu

SMALL_GPU_BYTES = 14 * 2**30
USUAL_HOURS = 0.75  # of the tiny recipe, on two cores
OWN_DETECTOR_STEPS = 1.2  # in each of its two stages, for each step of the ViT's
FUSED_THRESHOLD = 0.35  # a fused score is a mean, with 0 for a teacher that misses the box
LEAST_SIZE_SHARE = 2 / 3  # of the recipe's image size, for a set whose objects are all large


def adjust_detection(
    recipe: Config, plan: Plan | None, earlier: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> None:
    """``earlier`` is the config of the model that the run starts from. Without a ``plan``, size and length stay."""
    recipe.data.percent = 100
    data: Any = training_data(Config({**recipe, "data": {**recipe.data, "scouting": None}}))  # it needs the size
    earlier = earlier if earlier and "detector" in earlier["model"] else None  # the runner refuses any other
    if plan:
        most = options.get("image_size") or recipe.data.image_size
        size, tiling = size_for_objects(data.labeled, options.get("image_size") or round(LEAST_SIZE_SHARE * most), most)
        if earlier and _sets_the_size(earlier, most):
            size, tiling = earlier["data"]["image_size"], earlier["data"].get("tiling", 1.0)
        scale_sizes(recipe, size)
        recipe.data.tiling = tiling
        framing = Framing(size, tiling=tiling)
        tiles = sum(len(framing.tiles(sides)) for sides in data.labeled.sizes.tolist())
        recipe.evaluator.probe_images = recipe.evaluator.probe_images * len(data.labeled) // tiles
        scale_schedule(recipe, steps := plan.steps(tiles, recipe.batches.labeled))
        if recipe.data.get("scouting"):  # a longer run has time for more images
            longer = max(1, (options.get("hours") or 0) / USUAL_HOURS, (options.get("max_iters") or 0) / steps)
            recipe.data.scouting.images = round(longer * recipe.data.scouting.images)
        if own := _users_detector(options.get("detector"), earlier):
            _let_the_detector_teach(recipe, min(steps, kind_of(own).least_epochs * tiles // recipe.batches.labeled))
        for name in ["vit"] if own else recipe.stages:
            use_bfloat16_on_a_cpu(recipe.stages[name])
    if earlier and not options.get("detector"):
        adopt_detectors(recipe, earlier)
    if not len(data.unlabeled.paths):
        drop_unlabeled(recipe)
    if torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < SMALL_GPU_BYTES:
        recipe.batches.micro_batches = 2 * recipe.batches.get("micro_batches", 1)


def _sets_the_size(earlier: Mapping[str, Any], most: int) -> bool:
    """A run of ``fit`` does, so that its objects keep their size. Another run does if the recipe can afford it."""
    is_a_run = "train_cfg" in earlier  # and not another library's file
    return is_a_run and ("tiling" in earlier["data"] or earlier["data"]["image_size"] <= most)


def _users_detector(name: str | None, earlier: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The settings of the detector that ``--detector`` or ``--init`` brings; None for the recipe's own kind."""
    if name:
        return choose_detector(str(name), batch_size=1).settings
    return earlier["model"]["detector"] if earlier and not is_our_own(earlier["model"]["detector"]) else None


def _let_the_detector_teach(recipe: Config, least_steps: int) -> None:
    """A user's own detector learns the labels, joins the ViT as a teacher, and then learns afresh from both.

    The others are not scored, so that best.pth is the network that the user deploys.
    """
    vit, steps = recipe.stages.vit, max(least_steps, round(OWN_DETECTOR_STEPS * recipe.stages.vit.steps))
    teachers = [{"type": "FrozenTeacher", "student": name} for name in ("vit", "tuned")]
    recipe.model.other_detectors.tuned = None
    recipe.model.ignore_above = None  # painting out would hide much of a crowded image
    recipe.model.pseudo_filter.threshold = FUSED_THRESHOLD
    recipe.stages = {
        "vit": {**vit, "evaluate": False},
        "tuned": {
            "steps": steps,
            "model": {"student": "tuned", "unlabeled": {"weight": 0.0}},
            "batches": {"unlabeled": 0},
            "evaluate": False,
        },
        "main": {"steps": steps, "model": {"teacher": {"type": "FusedTeacher", "teachers": teachers}}},
    }
