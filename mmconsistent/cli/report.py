"""Write the HTML report of a run, or compare several runs."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, finished or not")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: RUN/report.html, or comparison.html for several"
    )


def run(args: argparse.Namespace) -> int:
    from mmconsistent.errors import UserError
    from mmconsistent.reports.page import write_report

    if args.out and args.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, not '{args.out.name}'.")
    print(write_report(args.runs, args.out or (Path("comparison.html") if len(args.runs) > 1 else None)))
    return 0
