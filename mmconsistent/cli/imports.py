"""``--import``: the user's own modules, which register types that a model uses."""

import argparse
import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmconsistent.errors import UserError


def add_import_option(parser: argparse.ArgumentParser) -> None:
    """To the command, or to each of its sub-commands."""
    nested = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    for command in nested[0].choices.values() if nested else [parser]:
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="imports your own module or .py file first, for the types that it registers; repeatable",
        )


def import_user_module(name: str) -> None:
    """A dotted name, which may be below the current folder, or a .py file or package anywhere."""
    path = Path(name).absolute()
    is_path = path.suffix == ".py" or Path(name).name != name
    if is_path and not path.exists():
        raise UserError(f"--import: there is no {name}.")
    folder, parts = (path.parent, [path.stem]) if is_path else (Path.cwd(), [name])
    while is_path and (folder / "__init__.py").is_file():  # under the name that a config's custom_imports has for it
        folder, parts = folder.parent, [folder.name, *parts]
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that the user's other files hide no library
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            module = importlib.import_module(".".join(part for part in parts if part != "__init__"))
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(f"--import {name} failed: {error}") from error
    if is_path and not Path(getattr(module, "__file__", None) or "/").resolve().is_relative_to(path.resolve()):
        raise UserError(f"--import {name}: Python has another module named '{module.__name__}'. Rename the file.")
