"""Trains few-shot methods with fewshot_omniglot, and prints their accuracy on the unseen alphabets."""

import argparse
from pathlib import Path

import numpy as np

import mmconsistent
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.training import evaluate, train

CONFIG = "fewshot_omniglot"
TYPE, POOLS = "model.method.type", "model.backbone.timm_args.pools"
# These two learn more slowly, and gain from more classes in a step.
LONGER = {"batches.ways": 30, "batches.queries": 1, "train_cfg.max_iters": 2000}
METHODS = {
    "dn4": {},
    "covamnet": {TYPE: "CovaMNet"},
    "covamnet-unscaled": {TYPE: "CovaMNet", "model.method.unit_covariance": False},
    "kl": {TYPE: "KLMeasure"},
    "cms": {TYPE: "KLMeasure", "model.method.contrastive": True},
    "adm": {TYPE: "ADM"},
    "protonet": {TYPE: "ProtoNet", POOLS: 4, **LONGER},
    "baseline": {TYPE: "BaselinePlusPlus", POOLS: 3, "optim_wrapper.optimizer.lr": 0.01, **LONGER},
    "defended": {"model.defence.max_epsilon": 0.2},
}
TWENTY_WAYS = {"evaluator.ways": 20, "evaluator.queries": 2, "evaluator.episodes": 100, "evaluator.val_episodes": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as write_omniglot wrote it")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--work-dir", type=Path, required=True, help="gets a run folder for each method")
    args = parser.parse_args()

    lines = ["method | 5-way 1-shot | 5-way 5-shot | 20-way 1-shot | 20-way 5-shot | the paper's runs"]
    for method in args.methods:
        run = args.work_dir / method
        if not (run / "metrics.json").exists():
            train(CONFIG, data_root=args.data, work_dir=run, resume=True, cfg_options=METHODS[method])
        results = read_metrics(run), evaluate(CONFIG, run, data_root=args.data, cfg_options=TWENTY_WAYS)
        rows = [result["tables"]["Test episodes"][shots] for result in results for shots in ("1-shot", "5-shot")]
        cells = [f"{100 * row['accuracy']:.1f} ± {100 * row['95% interval']:.1f}" for row in rows]
        lines.append(" | ".join([method, *cells, f"{100 * _accuracy_on_runs(run, args.data / 'runs'):.1f}"]))
        print(*lines, sep="\n", flush=True)


def _accuracy_on_runs(model: Path, runs: Path) -> float:
    """What `predict --examples` gets right."""
    right = [
        prediction.names[0] == Path(prediction.path).parent.name
        for run in sorted(runs.iterdir())
        for prediction in mmconsistent.load(model, examples=run / "examples").stream(run / "queries")
    ]
    return float(np.mean(right))


if __name__ == "__main__":
    main()
