"""The assigner, the thresholds and COCO scoring, each on one CPU thread."""

import contextlib
import io
import json
import tempfile
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmdet.models.task_modules import DynamicSoftLabelAssigner
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData

from benchmarks.speed.stock import sklearn_threshold
from benchmarks.speed.timing import in_turn, one_thread, peak_tensor_megabytes, seconds
from mmconsistent.data.formats import read_detection
from mmconsistent.detection import asa_assign, gmm_thresholds
from mmconsistent.detection.detectors.levels import Levels
from mmconsistent.scoring.box_metrics import score_boxes

CLASSES, HEIGHT, WIDTH = 80, 800, 1216
SCENES = 5


def random_queues() -> torch.Tensor:
    """Full queues, each a mix of low and high scores."""
    rng, shape = np.random.default_rng(0), (CLASSES, 100)
    return torch.tensor(np.where(rng.random(shape) < 0.6, rng.beta(2, 8, shape), rng.beta(6, 3, shape))).float()


@one_thread()
def assigner(args: Namespace) -> dict:
    """Over five scenes whose boxes have the sizes and places of real ones."""
    real = read_detection(args.coco)
    shares = real.boxes / np.tile(real.sizes[real.owners], 2)
    strides = (8, 16, 32, 64, 128)
    priors = Levels([torch.empty(1, 1, -(-HEIGHT // s), -(-WIDTH // s)) for s in strides], strides).priors()
    torch.manual_seed(0)
    logits = torch.randn(len(priors), CLASSES) - 4.6
    reach = priors[:, 2:] * (2 + 4 * torch.rand(len(priors), 4))
    boxes = torch.cat([priors[:, :2] - reach[:, :2], priors[:, :2] + reach[:, 2:]], 1)
    predictions = InstanceData(priors=priors[:, [0, 1, 2, 2]], scores=logits, bboxes=boxes)

    def scenes(count: int) -> list[InstanceData]:
        drawn = np.random.default_rng(count).choice(shares, (SCENES, count)) * (WIDTH, HEIGHT, WIDTH, HEIGHT)
        return [
            InstanceData(bboxes=torch.tensor(own).float(), labels=torch.randint(CLASSES, (count,))) for own in drawn
        ]

    def ours(truths: list[InstanceData]) -> None:
        for truth in truths:
            asa_assign(priors, logits[None], boxes[None], [truth.bboxes], [truth.labels])

    def stock(truths: list[InstanceData]) -> None:
        for truth in truths:
            DynamicSoftLabelAssigner(topk=13, iou_weight=2.0).assign(predictions, truth)

    results = {}
    for count, rounds in ((7, 3), (50, 1)):
        truths = scenes(count)
        results[f"{count}_boxes_in_{SCENES}_images"] = in_turn(partial(ours, truths), partial(stock, truths), rounds)
    for count in (50, 500):
        crowded = partial(ours, scenes(count))
        results[f"ms_a_box_at_{count}"] = 1000 * median(seconds(crowded) for _ in range(2)) / SCENES / count
    return results | {"extra_megabytes_at_500": peak_tensor_megabytes(crowded)}


@one_thread()
def thresholds(args: Namespace) -> dict:
    queues = random_queues()

    def stock() -> list[float]:
        return [sklearn_threshold(queue) for queue in queues.numpy()]

    difference = (gmm_thresholds(queues) - torch.tensor(stock())).abs().max().item()
    return in_turn(lambda: gmm_thresholds(queues), stock, 5) | {"largest_difference": difference}


@one_thread()
def scoring(args: Namespace) -> dict:
    """The validation images, repeated up to 1,000, with 100 detections each scattered about their objects."""
    truth, rng = read_detection(args.coco, split="val"), np.random.default_rng(0)
    truth = truth.subset(np.resize(np.flatnonzero(np.diff(truth.offsets)), 1000))
    truth = replace(truth, image_ids=np.arange(1, len(truth) + 1))
    near = rng.integers(truth.offsets[:-1], truth.offsets[1:], (100, len(truth))).T
    boxes = truth.boxes[near] + 0.12 * rng.normal(size=(*near.shape, 4)) * np.tile(
        truth.boxes[near][..., 2:] - truth.boxes[near][..., :2], 2
    )
    labels = np.where(
        rng.random(near.shape) < 0.5, truth.labels[near], rng.integers(len(truth.classes), size=near.shape)
    )
    found = np.dstack([np.indices(near.shape)[0], boxes, rng.random(near.shape), labels]).astype(np.float32)
    scores = {}

    def ours() -> None:
        scores["ours"] = list(score_boxes(truth, found.reshape(-1, 7)).scores.values())

    def stock() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            metric = CocoMetric(
                str(labels_file),
                metric_items=[
                    "mAP",
                    "mAP_50",
                    "mAP_75",
                    "mAP_s",
                    "mAP_m",
                    "mAP_l",
                    "AR@100",
                    "AR@300",
                    "AR@1000",
                    "AR_s@1000",
                    "AR_m@1000",
                    "AR_l@1000",
                ],
                proposal_nums=(1, 10, 100),
            )
            metric.dataset_meta = {"classes": truth.classes}
            for number, rows in enumerate(torch.from_numpy(found), 1):
                instances = {"bboxes": rows[:, 1:5], "scores": rows[:, 5], "labels": rows[:, 6].long()}
                metric.process({}, [{"img_id": number, "ori_shape": (0, 0), "pred_instances": instances}])
            scores["stock"] = list(metric.evaluate(len(truth)).values())

    MMLogger.get_instance("speed", log_level="ERROR")
    with tempfile.TemporaryDirectory() as folder:
        labels_file = Path(folder, "val.json")
        labels_file.write_text(json.dumps(truth.to_coco()))
        timed = in_turn(ours, stock, 1)
    # CocoMetric rounds to three places.
    return timed | scores | {"same_twelve": [round(score, 3) for score in scores["ours"]] == scores["stock"]}
