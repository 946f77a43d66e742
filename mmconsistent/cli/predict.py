"""Predict on an image, a folder or a video, and rank the images most worth labelling next."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, or another library's detector")
    parser.add_argument("input", metavar="INPUT", help="an image, a folder of images, or a video")
    parser.add_argument("--out", required=True, type=Path, metavar="PATH", help="a new file or folder")
    parser.add_argument(
        "--format", choices=("coco", "yolo", "voc", "csv", "kaggle"), help="default: csv for a .csv file, else coco"
    )
    parser.add_argument("--draw", action="store_true", help="also write pictures with the predictions drawn in")
    parser.add_argument("--threshold", type=float, help="detectors: one score threshold, not the run's per-class ones")
    parser.add_argument("--image-size", type=int, metavar="PX", help="detectors: the long side, not the run's own")
    parser.add_argument(
        "--ensemble", nargs="+", action="extend", default=[], metavar="MODEL", help="classifiers: average these in"
    )
    parser.add_argument("--flips", action="store_true", help="classifiers: also average over the mirrored image")
    parser.add_argument(
        "--examples", metavar="DIR", help="classify by a few images of each class; MODEL may be a backbone"
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="videos: take every N-th frame")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N")


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.opening import load
    from mmconsistent.workflows.predicting import predict_to_files
    from mmconsistent.workflows.prediction_files import OutputPaths

    options = {name: getattr(args, name) for name in ("threshold", "flips", "image_size", "examples")}
    model = load(args.model, *args.ensemble, **options)
    totals = predict_to_files(model, args.input, args.out, args.format, args.draw, args.every, args.batch_size)
    outputs = OutputPaths(args.out)
    print(f"{totals.images:,} images" + (f", {totals.boxes:,} boxes" if totals.boxes else "") + f": {args.out}")
    print(f"Most worth labelling next: {outputs.ranking}")
    if args.draw:
        print(f"Pictures: {outputs.drawn}")
    return 0
