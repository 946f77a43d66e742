"""SupCon against cross-entropy at equal tuning, as the loss of a two-layer network on frozen features.

Both end in the default's head. The validation split picks each one's rate, and the test split is reported.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.classification.features import Samples, macro_f1, stored_samples, train_head
from mmconsistent.classification.corruption import long_tail, with_wrong_labels
from mmconsistent.classification.sampling import BalancedSampler
from mmconsistent.contrastive import supcon_loss
from mmconsistent.engine.schedule import LRSchedule

RATES = (1e-4, 1e-3)
STEPS, BATCH_SIZE, WIDTH = 150, 128, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work-dir", type=Path, required=True)
    args = parser.parse_args()

    train, val, test = (stored_samples(args.data, split, args.work_dir) for split in ("train", "val", "test"))
    classes = train.labels.max() + 1
    sets = {
        "clean": train,
        "long tail": train.subset(long_tail(train.labels, 50)),
        "20% wrong": train._replace(labels=with_wrong_labels(train.labels, 0.2, classes)),
    }
    print("training set | loss | validation, at each rate | test")
    for name, samples in sets.items():
        trained = {"head alone": [train_head([(samples, BATCH_SIZE)], classes)]}
        for loss in ("cross-entropy", "SupCon"):
            trained[loss] = [_train(samples, classes, loss, rate) for rate in RATES]
        for loss, models in trained.items():
            scores = [round(macro_f1(model, val), 1) for model in models]
            print(f"{name} | {loss} | {scores} | {macro_f1(models[scores.index(max(scores))], test):.1f}", flush=True)


def _train(samples: Samples, classes: int, loss: str, rate: float) -> nn.Module:
    torch.manual_seed(0)
    width = samples.features.shape[1]
    body = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Dropout(0.2), nn.Linear(width, WIDTH), nn.ReLU())
    top = nn.Linear(WIDTH, 128 if loss == "SupCon" else classes)
    criterion = supcon_loss if loss == "SupCon" else F.cross_entropy
    optimizer = torch.optim.AdamW([*body.parameters(), *top.parameters()], rate, fused=True)
    sampler, schedule = BalancedSampler(samples.labels, classes, BATCH_SIZE, 0), LRSchedule(10, cosine_floor=0.01)
    for step in range(STEPS):
        features, labels = samples.subset(sampler.batch(step))
        optimizer.param_groups[0]["lr"] = rate * schedule.factor(step, STEPS)
        optimizer.zero_grad()
        criterion(top(body(features)), torch.from_numpy(labels)).backward()
        optimizer.step()
    body.eval().requires_grad_(False)
    return nn.Sequential(body, train_head([(samples._replace(features=body(samples.features)), BATCH_SIZE)], classes))


if __name__ == "__main__":
    main()
