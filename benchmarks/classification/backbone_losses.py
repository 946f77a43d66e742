"""SupCon against cross-entropy at equal tuning, as the loss that trains a MobileNet.

The validation split picks each loss's backbone rate for each training set, and the test split is reported.
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.classification.short_runs import Scores, short_run

SETS = {"clean": {}, "long tail": {"data.imbalance": 50}, "20% wrong": {"data.wrong_labels": 0.2}}
# Each recipe, and the steps of its stages before the classifier's.
LOSSES = {
    "cross-entropy": ("cassava_ce_tiny", {"finetune": 128}),
    "SupCon": ("cassava_supcon_tiny", {"warmup": 32, "supcon": 96}),
    "frozen": ("cassava_linear_tiny", {}),
}
RATE_FACTORS = (0.2, 1.0)  # the backbone's, of 1e-3
CLASSIFIER_STEPS = 320


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    print("training set | loss | validation, by rate factor | test")
    for name, loss in product(SETS, LOSSES):
        factors = [1.0] if loss == "frozen" else RATE_FACTORS
        runs = {factor: _run(args.data, name, loss, factor, args.seed) for factor in factors}
        on_val = {factor: round(run.val, 1) for factor, run in runs.items()}
        chosen = max(runs.values(), key=lambda run: run.val)
        print(f"{name} | {loss} | {on_val} | {chosen.test:.1f}", flush=True)


def _run(data: Path, training_set: str, loss: str, rate_factor: float, seed: int) -> Scores:
    config, stages = LOSSES[loss]
    options = {
        "model.backbone.frozen_stages": 1,  # these two halve the time
        "model.backbone.frozen_depthwise": True,
        "optim_wrapper.lr_factors.backbone": rate_factor,
    }
    for stage, steps in (stages | {"classifier": CLASSIFIER_STEPS}).items():
        options |= {f"stages.{stage}.epochs": None, f"stages.{stage}.steps": steps}
    return short_run(config, data, options | SETS[training_set], seed)


if __name__ == "__main__":
    main()
