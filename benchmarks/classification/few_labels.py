"""Macro-F1 of the default classifier's head from a few labels a class, with the other images unlabelled and without."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.classification.features import RECIPE, Samples, macro_f1, stored_samples, train_head
from mmconsistent.classification.pseudo_labels import pseudo_labels
from mmconsistent.workflows.planning_classification import unlabeled_in_a_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", help="the part that is scored")
    parser.add_argument("--labels", type=int, nargs="+", default=[10], help="for each class")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--work-dir", type=Path, required=True)
    args = parser.parse_args()

    train, scored = (stored_samples(args.data, split, args.work_dir) for split in ("train", args.split))
    print("labels a class | draw | labels alone | with unlabelled | gain")
    for count in args.labels:
        rows = np.array([_both_scores(train, scored, count, draw) for draw in range(args.draws)])
        for draw, (alone, taught) in [*enumerate(rows), ("mean", rows.mean(axis=0))]:
            print(f"{count} | {draw} | {alone:.1f} | {taught:.1f} | {taught - alone:+.1f}", flush=True)


def _both_scores(train: Samples, scored: Samples, count: int, draw: int) -> tuple[float, float]:
    random, classes = np.random.RandomState(draw), train.labels.max() + 1
    chosen = np.concatenate([random.permutation(np.flatnonzero(train.labels == one))[:count] for one in range(classes)])
    labeled, pool = train.subset(chosen), train.features[np.setdiff1d(np.arange(len(train.labels)), chosen)]
    guessed = pseudo_labels(labeled.features.numpy(), labeled.labels, pool.numpy())
    batch_size = RECIPE.batches.batch_size
    taught = Samples(pool, guessed).subset(guessed >= 0), unlabeled_in_a_step(batch_size, labeled.labels, len(pool))
    alone, both = (train_head([(labeled, batch_size), *more], classes, draw) for more in ([], [taught]))
    return macro_f1(alone, scored), macro_f1(both, scored)


if __name__ == "__main__":
    main()
