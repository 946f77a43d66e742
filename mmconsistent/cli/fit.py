"""Check your data, write a config for it, and train it."""

import argparse
from pathlib import Path

from mmconsistent.cli.check import add_missing_labels
from mmconsistent.cli.options import TRAIN_OPTIONS, add_train_options, chosen
from mmconsistent.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tasks = parser.add_subparsers(dest="task", required=True)
    detection = tasks.add_parser("detection", help="boxes, from labelled and unlabelled images")
    detection.add_argument(
        "--labeled",
        required=True,
        nargs="+",
        metavar="PATH",
        help="labels in any format, or their folder; several sets are joined",
    )
    add_missing_labels(detection)
    detection.add_argument("--config", metavar="CONFIG", help="trains this recipe, at its own size and length")
    classification = tasks.add_parser("classification", help="a class for each image")
    classification.add_argument(
        "--data",
        dest="labeled",
        required=True,
        nargs="+",
        metavar="PATH",
        help="class folders, or a CSV; several sets are joined",
    )
    classification.add_argument(
        "--config", metavar="CONFIG", help="trains this recipe, at a length that suits the data"
    )
    classification.set_defaults(missing_labels="auto")
    for task in (detection, classification):
        task.add_argument("--unlabeled", nargs="+", metavar="PATH", help="folders of images, nested or not")
        task.add_argument("--no-compare", dest="compare", action="store_false", help="skip the labelled-only run")
        task.add_argument(
            "--val", nargs="+", metavar="PATH", help="default: the data's own validation split, else a held-out fifth"
        )
        task.add_argument("--images", metavar="DIR", help="the labelled images (default: the usual places)")
        task.add_argument("--size", choices=("tiny", "base"), help="default: base with a GPU, tiny without")
        task.add_argument("--hours", type=float, help="a time budget for the whole command")
        add_train_options(task, work_dir_required=True)


def run(args: argparse.Namespace) -> int:
    _refuse_at_once(args)

    from mmconsistent.engine.distributed import leave_job
    from mmconsistent.reports.summary import summary
    from mmconsistent.workflows.fitting import fit

    options = chosen(
        args, (*TRAIN_OPTIONS, "unlabeled", "compare", "val", "images", "missing_labels", "size", "config", "hours")
    )
    metrics = fit(args.task, args.labeled, **options)
    leave_job()
    print("", *summary(metrics), metrics["data"], sep="\n")
    print(f"Model: {args.work_dir}/best.pth\nReport: {args.work_dir}/report.html")
    return 0


def _refuse_at_once(args: argparse.Namespace) -> None:
    """The commonest mistakes, before the seconds that importing torch takes."""
    from mmconsistent.engine.run_contents import refuse_used

    refuse_used(Path(args.work_dir).absolute(), args.resume)
    for name in () if args.resume else (*args.labeled, *(args.val or ()), *(args.unlabeled or ())):
        if not (path := Path(args.data_root or "", name)).exists():
            raise UserError(f"{path}: no such file or folder.")
