"""Score a checkpoint on a config's validation set."""

import argparse
import json

from mmconsistent.cli.options import RUN_OPTIONS, add_run_options, chosen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or the name of a shipped one")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run folder for its best.pth")
    add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from mmengine.dist import is_main_process

    from mmconsistent.engine.distributed import leave_job
    from mmconsistent.training import evaluate

    results = evaluate(args.config, args.checkpoint, **chosen(args, RUN_OPTIONS))
    if is_main_process():
        print(json.dumps(results, indent=2, ensure_ascii=False))
    leave_job()
    return 0
