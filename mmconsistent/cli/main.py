"""The ``mmconsistent`` command.

A command's module has ``add_arguments(parser)`` and ``run(args) -> int``, and its docstring is its help. It imports
what it needs inside ``run``, so that ``--help`` answers at once.
"""

import argparse
import importlib
import io
import os
import sys
import time
from collections.abc import Sequence

from mmconsistent import __version__
from mmconsistent.cli.imports import add_import_option, import_user_module
from mmconsistent.cli.parsing import Parser
from mmconsistent.cli.starting import started_quickly
from mmconsistent.errors import RunStopped, UserError

COMMANDS = ("demo", "check", "fit", "audit", "predict", "export", "train", "test", "split", "sweep", "report")
_WITHOUT_A_MODEL = ("demo", "check", "split", "report")
_ONLY_RUN_A_MODEL = ("predict", "export", "test", "audit")


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = Parser(prog="mmconsistent", description="Vision with few labels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in commands:
        module = importlib.import_module(f"mmconsistent.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        if name not in _WITHOUT_A_MODEL:
            add_import_option(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the letters of a class's name
    args = build_parser(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS).parse_args(argv)
    try:
        for name in getattr(args, "imports", ()):
            import_user_module(name)
        with started_quickly(trains=argv[0] not in _ONLY_RUN_A_MODEL):
            return args.run(args)
    except RunStopped as error:  # the ranks stop together, and a launcher that was signalled waits for them all
        return _refuse(str(error), patience=3)
    except (UserError, OSError) as error:
        return _refuse(str(error))
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "mmengine"):
            return _refuse(f"Without {error.name}, only exported files run. For the rest, install with `pip install .`")
        if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
            raise
        return _refuse(f"OpenCV needs a system library ({error}). On Debian or Ubuntu: apt install libgl1 libglib2.0-0")
    except KeyboardInterrupt:
        return 130


def _refuse(message: str, patience: float = 30) -> int:
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        time.sleep(patience)  # if the first rank has the same message, the launcher ends this one before it repeats it
    print(f"error: {message}", file=sys.stderr)
    return 2
