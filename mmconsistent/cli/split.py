"""Divide a detection data set into labeled.json and unlabeled.json."""

import argparse
from pathlib import Path

from mmconsistent.cli.check import add_missing_labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS", help="labels, or a data set's folder")
    parser.add_argument("--percent", type=float, metavar="P", help="the percentage of images that keep their labels")
    parser.add_argument("--fold", type=int, default=1, metavar="F", help="the seed of the draw (default: 1)")
    parser.add_argument(
        "--protocol", default="reference", metavar="NAME", help="reference (default), unbiased-teacher or ids"
    )
    parser.add_argument(
        "--protocol-file",
        type=Path,
        metavar="FILE",
        help="Unbiased Teacher's COCO_supervision.txt, or the list of labelled image ids",
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images (default: the usual places)")
    add_missing_labels(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the two files")


def run(args: argparse.Namespace) -> int:
    from mmconsistent.data.fold_files import write_fold

    fold = write_fold(
        args.annotations,
        args.out,
        percent=args.percent,
        fold=args.fold,
        protocol=args.protocol,
        protocol_file=args.protocol_file,
        images=args.images,
        missing_labels=args.missing_labels,
    )
    print(f"{args.out / 'labeled.json'}: {fold.labeled:,} images")
    print(f"{args.out / 'unlabeled.json'}: {fold.unlabeled:,} images")
    print(f"split hash: {fold.hash}")
    return 0
