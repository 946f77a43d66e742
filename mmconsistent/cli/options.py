"""Options that several commands share."""

import argparse
import ast
from typing import Any

from mmconsistent.errors import UserError

RUN_OPTIONS = ("data_root", "image_size", "launcher", "cfg_options")
TRAIN_OPTIONS = (*RUN_OPTIONS, "work_dir", "resume", "max_iters", "seed", "detector", "backbone", "init", "amp")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-root", metavar="DIR", help="replaces the config's data folder, such as data/coco")
    parser.add_argument("--image-size", type=int, metavar="PX", help="scales every size; PX is the test long side")
    parser.add_argument("--launcher", choices=("none", "pytorch", "slurm"), default="none", help="torchrun needs none")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        type=_setting,
        default=[],
        metavar="KEY=VALUE",
        help="changes settings, such as data.fold=2",
    )


def add_train_options(parser: argparse.ArgumentParser, work_dir_required: bool = False) -> None:
    parser.add_argument("--work-dir", metavar="DIR", required=work_dir_required, help="the run folder")
    parser.add_argument("--resume", action="store_true", help="continues the run in that folder")
    parser.add_argument("--max-iters", type=int, metavar="N", help="scales the whole schedule to N optimiser steps")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument(
        "--detector", metavar="X", help="an MMDetection config or its name, hf:NAME_OR_FOLDER, or an Ultralytics file"
    )
    parser.add_argument("--backbone", metavar="NAME_OR_FILE", help="a timm name or a backbone file")
    parser.add_argument("--init", metavar="MODEL", help="starts from an earlier model, which may have other classes")
    parser.add_argument("--amp", action="store_true", help="mixed precision on GPUs")
    add_run_options(parser)


def chosen(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The named options as keyword arguments."""
    settings = dict(args.cfg_options)
    for key, value in args.cfg_options:
        if value is not settings[key] and value != settings[key]:
            raise UserError(f"--cfg-options gives {key} twice, as {value!r} and as {settings[key]!r}.")
    return {name: getattr(args, name) for name in names} | {"cfg_options": settings}


def _setting(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got '{text}'")
    try:
        return key, ast.literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    except (ValueError, SyntaxError):
        return key, value
