"""Rank a labelled set's likely faults, in a table and on a page of pictures."""

import argparse
import sys

from mmconsistent.cli.check import add_missing_labels
from mmconsistent.cli.test import add_rename_option, renamed_classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, hf:NAME or another library's file")
    parser.add_argument("--data", required=True, metavar="PATH", help="labels in any format, or a data set's folder")
    parser.add_argument("--images", metavar="DIR", help="the images of --data (default: the usual places)")
    parser.add_argument("--out", required=True, metavar="FILE", help="a new .csv file; the page goes beside it")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: every part")
    parser.add_argument(
        "--backbone", metavar="NAME_OR_FILE", help="the frozen network of the second opinion (default: DINOv2-S)"
    )
    add_rename_option(parser)
    add_missing_labels(parser)


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.auditing import audit

    options = {name: getattr(args, name) for name in ("images", "out", "split", "backbone", "missing_labels")}
    result = audit(args.model, args.data, rename=renamed_classes(args), **options)
    for note in result.notes:
        print(f"warning: {note}", file=sys.stderr)
    print(f"{result.summary}\nTable: {args.out}\nPictures: {result.page}")
    return 0
