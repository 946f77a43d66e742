"""Plants a fault in a tenth of a set's images, trains a quick model on them, and audits them.

It prints the share of the faulty images that are in the first fifth of the list, and the same for each witness alone.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.audit import models
from benchmarks.audit.planting import Planted, plant_boxes, plant_classes
from mmconsistent.auditing.findings import Finding, ranked
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import detect_task, read_classification, read_detection
from mmconsistent.workflows.auditing import gather_evidence, write_audit

VALIDATION_IMAGES = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--count", type=int, default=480, help="how many training images to take")
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--crops", action="store_true", help="classify the boxes of a detection set, one an image")
    parser.add_argument("--work-dir", type=Path, required=True)
    args = parser.parse_args()

    if detect_task(args.data_root) == "classification":
        whole = read_classification(args.data_root)
    else:
        whole = read_detection(args.data_root, split="train").upright().without_empty_boxes()
        if args.crops:
            whole = ClassificationSet.from_boxes(whole)
            whole = whole.subset(np.unique(list(whole.paths), return_index=True)[1])
    plant, write, train = (plant_boxes, models.write_boxes, models.train_detector)
    if isinstance(whole, ClassificationSet):
        plant, write, train = (plant_classes, models.write_classes, models.train_classifier)

    order, folder = np.random.default_rng(0).permutation(len(whole)), args.work_dir.absolute()
    faulty, planted = plant(whole.subset(order[: args.count]), np.random.default_rng(1))
    labels = write(faulty, folder / "trained")
    if not (folder / "run/metrics.json").exists():
        val = write(whole.subset(order[-VALIDATION_IMAGES:]), folder / "val")
        train(labels, val, folder / "run", args.image_size, args.steps)

    labelled, evidence = gather_evidence(folder / "run", labels)
    doubts, silent = evidence.doubts, np.zeros(len(evidence.suspects))
    rankings = {
        "audit": doubts.scores(),
        "model alone": doubts._replace(second_opinion=silent, is_seen=silent > 0).scores(),
        "second opinion alone": doubts._replace(model=silent).scores(),
    }
    for name, scores in rankings.items():
        print(f"{name:>22}: {_caught(ranked(evidence.findings(scores)), planted, len(labelled) // 5)}")
    if not (folder / "audit.csv").exists():
        print(write_audit(labelled, evidence, folder / "audit.csv").summary)


def _caught(findings: list[Finding], planted: Planted, count: int) -> str:
    first = list(dict.fromkeys(Path(finding.image).stem for finding in findings))[:count]
    caught, kinds = (
        Counter(kind for path, kind in planted.items() if Path(path).stem in first),
        Counter(planted.values()),
    )
    by_kind = ", ".join(f"{kind} {caught[kind]}/{total}" for kind, total in kinds.items())
    return f"{caught.total() / len(planted):.0%} ({by_kind})"


if __name__ == "__main__":
    main()
