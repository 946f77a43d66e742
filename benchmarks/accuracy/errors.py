"""What the errors of a finished benchmark's models are made of: the AP that mending each kind would add (TIDE)."""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.accuracy.folds import validation_set
from benchmarks.accuracy.peer import peer_detections
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.detection.scoring.scorer import BoxScorer
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.opening import open_model
from mmconsistent.scoring.box_metrics import error_costs

MODELS = ("default/best.pth", "default/fast.pth", "detector/best.pth", "peer/run/weights/last.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path)
    folder = parser.parse_args().work_dir
    val = validation_set(folder / "fold")
    for name in filter(lambda name: (folder / name).exists(), MODELS):
        if name.startswith("peer"):
            rows = peer_detections(folder / "peer", val)
        else:
            rows = detections(open_model(str(folder / name)), val)
        for overlap in (0.5, 0.75):
            costs = {kind: round(100 * cost, 1) for kind, cost in error_costs(val, rows, overlap).items()}
            print(name, overlap, json.dumps(costs))


def detections(model: Checkpoint, val: DetectionSet) -> np.ndarray:
    predictor = DetectorPredictor(model)
    return BoxScorer(val, predictor.framing).detect_all(predictor.detector)


if __name__ == "__main__":
    main()
