"""Train detection configs over labelled percentages and folds, and write the table."""

import argparse

from mmconsistent.cli.options import TRAIN_OPTIONS, add_train_options, chosen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--percents", nargs="+", type=float, required=True, metavar="P")
    parser.add_argument("--folds", nargs="+", type=int, default=[1, 2, 3, 4, 5], metavar="F", help="default: 1 to 5")
    parser.add_argument(
        "--backbones",
        nargs="+",
        default=[],
        metavar="NAME_OR_FILE",
        help="a row for each; {percent} and {fold} in a name stand for the run's own",
    )
    parser.add_argument("--detectors", nargs="+", default=[], metavar="X", help="a row for each, as for --detector")
    parser.add_argument(
        "--ranks", type=int, choices=range(1, 65), default=1, metavar="N", help="processes for each run"
    )
    parser.add_argument("--only", choices=("estimate", "table", "slurm"), help="do this instead of training")
    add_train_options(parser, work_dir_required=True)


def run(args: argparse.Namespace) -> int:
    from mmconsistent.workflows.sweeping import Sweep

    options = chosen(
        args, (*TRAIN_OPTIONS, "configs", "percents", "folds", "backbones", "detectors", "ranks", "imports")
    )
    sweep = Sweep(**options)
    if args.only == "slurm":
        print(f"Submit it with: sbatch --partition PARTITION {sweep.write_slurm_array()}")
        return 0
    if args.only != "table":
        print(sweep.estimate(), flush=True)
    if args.only is None:
        sweep.run()
    if args.only != "estimate":
        print(sweep.write_tables())
    return 0
