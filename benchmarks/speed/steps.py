"""Whole training steps of the COCO recipe's 1 + 4 images, loading included, from random weights.

The baseline draws its own sizes. So that luck does not decide, each time is divided by its images' unpadded
pixels, a student's counting three times for the backward pass, and scaled to the recipe's mean step.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean

import torch
from mmdet.engine.hooks import MeanTeacherHook
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from torch import Tensor

from benchmarks.speed.maths import random_queues
from benchmarks.speed.stock import StockTeacher, stock_loader
from benchmarks.speed.timing import seconds
from mmconsistent.detection.detectors.mmdetection.config import complete_config
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.interfaces import BatchSource
from mmconsistent.engine.loading import default_workers
from mmconsistent.engine.registry import DATA, MODELS, build
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.stages import plan_stages
from mmconsistent.recipes import load_recipe

PASSES = {"sup": 3, "unsup_teacher": 1, "unsup_student": 3}
ONE_DEVICE = {
    "batches.labeled": 1,
    "batches.unlabeled": 4,
    "batches.micro_batches": 1,
    "model.detector.backbone.weights": None,
    "model.detector.test_cfg.score_thr": 0.005,  # so that an untrained teacher gives boxes
    "model.unlabeled.start_step": 0,
    "train_cfg.log_interval": 1000,
}
GPU_OPTIONS = {
    "train_cfg.channels_last": True,
    "optim_wrapper.optimizer.fused": True,
}

Images = dict[str, list[Tensor]]
Steps = Iterator[Images]  # each `next` takes a step, and gives its unpadded images


def one_device_recipe(
    coco: Path, image_size: int | None, steps: int, settings: dict | None = None, amp: bool = False
) -> Config:
    options = ONE_DEVICE | {"train_cfg.max_iters": steps + 1} | (settings or {})  # the last step would score and save
    return load_recipe("consistent_teacher_coco10", data_root=coco, image_size=image_size, amp=amp, cfg_options=options)


def our_steps(recipe: Config) -> Steps:
    with tempfile.TemporaryDirectory() as recipe.work_dir:
        runner = StepRunner(recipe, log_level="ERROR")
        runner.load_or_resume()
        runner.model.pseudo_filter.queues.copy_(random_queues() / 50)
        runner.call_hook("before_train")
        with closing(runner.steps()) as steps:
            for (batch,) in steps:
                yield _images(batch)


def stock_steps(recipe: Config, amp: bool = False) -> Steps:
    model, hook = (
        StockTeacher(recipe.model.detector, random_queues() / 50).to(current_device()).train(),
        MeanTeacherHook(),
    )
    wrapper = {"optimizer": dict(recipe.optim_wrapper.optimizer, lr=1e-5), "clip_grad": {"max_norm": 20}}
    optimiser = build_optim_wrapper(model, wrapper | {"type": "AmpOptimWrapper" if amp else "OptimWrapper"})
    for batch in stock_loader(recipe, default_workers()):
        images = stock_images(batch)
        model.train_step(batch, optimiser)
        hook.momentum_update(model, 0.0005)
        yield images


def floor_steps(recipe: Config, amp: bool = False) -> Steps:
    """The bare network on our sizes. A branch's pixels go in as one batch of its mean shape, with no padding."""
    device, source = current_device(), batch_source(recipe)
    network = (
        build(MODELS, complete_config(recipe.model.detector, 80)).to(device, memory_format=torch.channels_last).train()
    )
    planned = [_images(source.load(step, 0, 1)) for step in range(recipe.train_cfg.max_iters)]
    for images in planned:
        for name, own in images.items():
            shape = (round(fmean(image.shape[side] for image in own)) for side in (1, 2))
            pixels = torch.randn(len(own), *shape, 3, device=device).permute(0, 3, 1, 2)
            with torch.set_grad_enabled(PASSES[name] > 1), torch.autocast(device.type, torch.bfloat16, enabled=amp):
                outputs = network.bbox_head(network.extract_feat(pixels))
            if PASSES[name] > 1:
                (outputs.logits.mean() + outputs.boxes.mean()).backward()
        yield images


def measure(args: Namespace) -> dict:
    on_gpu = torch.cuda.is_available()
    warm_up = 5 if on_gpu else 1

    def recipe(settings: dict | None = None, amp: bool = False) -> Config:
        return one_device_recipe(args.coco, args.image_size, warm_up + args.steps + 1, settings, amp)

    contenders: dict[str, Callable[[], Steps]] = {
        "ours": lambda: our_steps(recipe()),
        "stock": lambda: stock_steps(recipe()),
        "floor": lambda: floor_steps(recipe()),
    }
    if on_gpu:
        contenders["ours_amp"] = lambda: our_steps(recipe(amp=True))
        contenders["ours_amp_gpu_options"] = lambda: our_steps(recipe(GPU_OPTIONS, amp=True))
        contenders["stock_amp"] = lambda: stock_steps(recipe(), amp=True)
        contenders["floor_amp"] = lambda: floor_steps(recipe(), amp=True)

    source, results = batch_source(recipe()), {}
    mean_work = fmean(work(_images(source.load(step, 0, 1))) for step in range(60))
    for name, make in contenders.items():
        with closing(make()) as steps:
            results[name] = _time(steps, warm_up, args.steps, mean_work)
    speeds = {name: result["images_a_second"] for name, result in results.items()}
    ratios = {"ours_over_stock": speeds["ours"] / speeds["stock"], "floor_over_ours": speeds["floor"] / speeds["ours"]}
    if on_gpu:
        ratios |= {f"ours_amp_over_{name}": speeds["ours_amp"] / speeds[name] for name in ("stock", "stock_amp")}
    return results | ratios | {"image_size": args.image_size, "steps": args.steps}


def _time(steps: Steps, warm_up: int, count: int, mean_work: float) -> dict[str, float]:
    for _ in range(warm_up):
        next(steps)
    done: list[int] = []
    taken = seconds(lambda: done.extend(work(next(steps)) for _ in range(count)))
    result = {"images_a_second": 5 * sum(done) / mean_work / taken, "seconds": taken}
    if torch.cuda.is_available():  # one more step, under the profiler
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            profiled = work(next(steps))
            torch.cuda.synchronize()
        kernels = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6
        result["gpu_busy"] = kernels / profiled * sum(done) / taken
    return result


def batch_source(recipe: Config) -> BatchSource:
    """The very batches that our runner draws."""
    return plan_stages(recipe, build(DATA, recipe.data), recipe.seed, recipe.train_cfg.max_iters)[0].source


def _images(batch: dict) -> Images:
    return {name: [view.image for view in batch[name]] for name in PASSES}


def stock_images(batch: dict) -> Images:
    return {name: [image for image in batch["inputs"][name] if image is not None] for name in PASSES}


def work(images: Images) -> int:
    return sum(PASSES[name] * image[0].numel() for name, own in images.items() for image in own)
