"""Predict on an image, a folder or a video, and rank the images most worth labelling next."""

import argparse
from pathlib import Path
from typing import Any

from mmconsistent.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL INPUT --out PATH [options]\n       %(prog)s INPUT --examples DIR --out PATH [options]"
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a checkpoint, an exported file, or another library's detector"
    )
    source = parser.add_argument("input", metavar="INPUT", help="an image, a folder of images, or a video")
    source.required = False  # MODEL may be left out; with nargs="?", no option could stand between the two
    parser.add_argument(
        "--out", required=True, type=Path, metavar="PATH", help="a new file or folder; for a video, also a .mp4 file"
    )
    parser.add_argument(
        "--format", choices=("coco", "yolo", "voc", "csv", "kaggle"), help="default: csv for a .csv file, else coco"
    )
    parser.add_argument(
        "--draw", action="store_true", help="also write the pictures or the video, with the predictions drawn in"
    )
    parser.add_argument("--threshold", type=float, help="detectors: one score threshold, not the run's per-class ones")
    parser.add_argument("--image-size", type=int, metavar="PX", help="detectors: the long side, not the run's own")
    parser.add_argument(
        "--ensemble", nargs="+", action="extend", default=[], metavar="MODEL", help="classifiers: average these in"
    )
    parser.add_argument("--flips", action="store_true", help="classifiers: also average over the mirrored image")
    parser.add_argument(
        "--examples", metavar="DIR", help="classify by a few images of each class; MODEL may be a backbone, or left out"
    )
    parser.add_argument("--select", type=int, metavar="N", help="write the N images to label next, for your tool")
    parser.add_argument("--exclude", nargs="+", default=[], metavar="DIR", help="with --select: never these images")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="videos: take every N-th frame")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU for a checkpoint, else the CPU)")


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.inputs import is_video
    from mmconsistent.workflows.opening import load
    from mmconsistent.workflows.predicting import check_request, predict_to_files
    from mmconsistent.workflows.prediction_files import OutputPaths

    if args.input is None:
        if args.examples is None:
            raise UserError("Give a MODEL and an INPUT. Only --examples needs no model.")
        args.model, args.input = None, args.model
    options = {name: getattr(args, name) for name in ("threshold", "flips", "image_size", "examples", "device")}
    if args.select is not None or args.exclude:
        return _select(args, options)
    request = args.input, args.out, args.format, args.draw, args.every, args.batch_size
    check_request(*request)
    totals = predict_to_files(load(args.model, *args.ensemble, **options), *request)
    outputs, has_frames = OutputPaths(args.out), is_video(Path(args.input))
    found = f", {totals.boxes:,} boxes" if totals.boxes else ""
    print(f"{totals.images:,} {'frames' if has_frames else 'images'}{found}: {args.out}")
    if not outputs.is_video:
        print(f"Most worth labelling next: {outputs.ranking}")
        if args.draw:
            print(f"Video: {outputs.drawn_video}" if has_frames else f"Pictures: {outputs.drawn}")
    if outputs.is_video or (has_frames and args.draw):
        print(f"By frame and time: {outputs.table}")
    return 0


def _select(args: argparse.Namespace, options: dict[str, Any]) -> int:
    from mmconsistent.workflows.selecting import select

    if args.select is None:
        raise UserError("--exclude goes with --select.")
    if args.format or args.draw:
        raise UserError("--select writes one folder for every labelling tool, so it takes no --format or --draw.")
    models = [args.model, *args.ensemble]
    print(select(models, args.input, args.out, args.select, args.exclude, args.every, args.batch_size, **options))
    return 0
