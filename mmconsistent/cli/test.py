"""Score a model on a labelled set, or on a config's validation set, and print JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from mmconsistent.cli.options import RUN_OPTIONS, add_run_options, chosen
from mmconsistent.errors import UserError

_DATA_OPTIONS = ("data", "images", "split", "rename", "missing_labels")
_CONFIG_OPTIONS = ("data_root", "cfg_options")
_FORMS = "`mmconsistent test MODEL --data PATH`, or `mmconsistent test CONFIG MODEL`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL --data PATH [options]\n       %(prog)s CONFIG MODEL [options]"
    parser.add_argument(
        "first", metavar="MODEL", help="a run folder, a checkpoint, an exported file, hf:NAME or another library's file"
    )
    second = parser.add_argument("second", metavar="CONFIG MODEL", help="scores on the config's validation set")
    second.required = False  # with nargs="?", no option could stand between the two
    parser.add_argument("--data", metavar="PATH", help="labels in any format, or a data set's folder")
    parser.add_argument("--images", metavar="DIR", help="the images of --data (default: the usual places)")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: val, else test, else everything")
    add_rename_option(parser)
    parser.add_argument(
        "--missing-labels", choices=("auto", "unlabeled", "background"), help="what an image without labels is"
    )
    parser.add_argument("--out", metavar="FILE", help="a new .json file for a detector's boxes, as COCO results")
    add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    has_config = args.second is not None
    if not has_config and args.data is None:
        raise UserError(f"Say which images to score: {_FORMS}.")
    if unfit := [name for name in (_DATA_OPTIONS if has_config else _CONFIG_OPTIONS) if getattr(args, name)]:
        option, other = unfit[0].replace("_", "-"), "without" if has_config else "with"
        raise UserError(f"--{option} goes {other} a config. The two forms are {_FORMS}.")
    rename = renamed_classes(args)

    with _stdout_to_stderr():
        from mmconsistent.workflows.testing import evaluate, is_first_rank, test

        if has_config:
            results = evaluate(args.first, args.second, out=args.out, **chosen(args, RUN_OPTIONS))
        else:
            options = {name: getattr(args, name) for name in ("images", "split", "out", "image_size", "launcher")}
            results = test(
                args.first, args.data, rename=rename, missing_labels=args.missing_labels or "auto", **options
            )
        if "torch" in sys.modules:  # an exported file runs without it
            from mmconsistent.engine.distributed import leave_job

            leave_job()
    if is_first_rank():
        is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
        print(json.dumps(results, indent=2, ensure_ascii=not is_unicode))
    return 0


def add_rename_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rename", nargs="+", type=_pair, metavar="MODEL_CLASS=SET_CLASS", help="for classes whose names differ"
    )


def renamed_classes(args: argparse.Namespace) -> dict[str, str]:
    if len(rename := dict(args.rename or ())) < len(set(args.rename or ())):
        raise UserError("--rename gives one of the model's classes two names.")
    return rename


def _pair(text: str) -> tuple[str, str]:
    own, separator, other = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected MODEL_CLASS=SET_CLASS, got '{text}'")
    return own, other


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Libraries log to stdout, and gloo does so from C++."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
