"""Train a config."""

import argparse

from mmconsistent.cli.options import TRAIN_OPTIONS, add_train_options, chosen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or the name of a shipped one")
    add_train_options(parser)


def run(args: argparse.Namespace) -> int:
    from mmconsistent.engine.distributed import leave_job
    from mmconsistent.training import train

    train(args.config, **chosen(args, TRAIN_OPTIONS))
    leave_job()
    return 0
