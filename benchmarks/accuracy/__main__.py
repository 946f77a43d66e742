"""Scores `fit detection` and a fine-tuned YOLO on one fold of a data set, with the same labels and image size.

Each finished row is added to WORK_DIR/results.json, and the same command again continues the rest.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import mmconsistent
from benchmarks.accuracy.errors import detections
from benchmarks.accuracy.folds import VARIANTS, validation_set, write_fold
from benchmarks.accuracy.peer import train_peer
from mmconsistent.detection import DetectionData
from mmconsistent.detection.inference.alone import detector_alone
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.scoring.box_metrics import mean_ap
from mmconsistent.workflows.fit_data import FitData
from mmconsistent.workflows.planning import plan

ROWS = ("default", "detector", "peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--percent", type=float, required=True)
    parser.add_argument("--fold", type=int, required=True)
    parser.add_argument("--weights", type=Path, required=True, help="Ultralytics' yolo26n.pt")
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--compare", action="store_true", help="also run fit's labelled-only baseline")
    parser.add_argument("--variant", choices=VARIANTS, default="photos")
    parser.add_argument("--best-only", action="store_true", help="stop the default before the stage of fast.pth")
    args = parser.parse_args()

    folder, data = args.work_dir.absolute(), DetectionData(args.data_root, 384, percent=args.percent, fold=args.fold)
    write_fold(data, fold := folder / "fold", args.variant)
    labeled, paths = fold / "labeled.json", {"val": fold / "val.json", "unlabeled": fold / "unlabeled"}
    results = json.loads(file.read_text()) if (file := folder / "results.json").exists() else {}
    for row in (row for row in args.rows if row not in results):
        started = time.process_time()
        if row == "peer":
            image_size = plan("tiny", FitData("detection", [labeled], val=[paths["val"]]), {}).data.image_size
            scores = {"best.pth": train_peer(args.weights, data, image_size, folder / row)}
        else:
            options = {"detector": args.weights if row == "detector" else None, "compare": args.compare, "resume": True}
            if args.best_only and row == "default":
                options["cfg_options"] = {"stages.main.steps": 0}
            metrics = mmconsistent.fit("detection", labeled, **paths, work_dir=folder / row, size="tiny", **options)
            scores = {"best.pth": metrics["delivered"]["mAP"], "comparison": metrics.get("comparison")}
            scores |= {name: model["mAP"] for name, model in metrics.get("models", {}).items()}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        results[row] = scores | {"cpu_minutes": (time.process_time() - started) / 60, "peak_gb_so_far": peak}
        if row == "detector":
            results[row]["labels_alone"] = labels_alone(folder / row, fold)
        file.write_text(json.dumps(results, indent=2))
    print(json.dumps(results, indent=2))


def labels_alone(run: Path, fold: Path) -> float:
    """The mAP of the user's detector after the stage in which it learns only the labels."""
    tuned, val = detector_alone(load_checkpoint(RunFolder(run).checkpoints()[0]), "tuned"), validation_set(fold)
    return mean_ap(val, detections(tuned, val))


if __name__ == "__main__":
    main()
