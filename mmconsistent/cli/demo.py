"""Train a small detector on generated scenes, with and without the unlabelled ones. Downloads nothing."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    parser.add_argument("--resume", action="store_true", help="continues the demo in that folder")
    parser.add_argument("--max-iters", type=int, metavar="N", help="a shorter or longer demo")


def run(args: argparse.Namespace) -> int:
    from mmconsistent.reports.summary import summary
    from mmconsistent.workflows.demo import run_demo

    metrics = run_demo(args.work_dir, args.resume, args.max_iters)
    print("", *summary(metrics), sep="\n")
    print(f"Labelled only:    {100 * metrics['comparison']['labeled_only']:.1f} mAP")
    print(f"Semi-supervised:  {100 * metrics['comparison']['with_unlabeled']:.1f} mAP")
    print(f"Report: {args.work_dir / 'report.html'}")
    return 0
