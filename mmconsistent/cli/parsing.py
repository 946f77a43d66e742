"""A parser that never drops an option in silence."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """An option that is given twice is joined if it takes a list, and refused if the two values differ.

    Sub-commands get a parser of this class too. An option with an ``action`` of its own keeps it.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for default_action in (None, "store"):
            self.register("action", default_action, _StoreOnce)


class _StoreOnce(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        given = vars(namespace).setdefault("_given", set())
        if self.dest in given:
            earlier = getattr(namespace, self.dest)
            if self.nargs in ("+", "*"):
                values = [*earlier, *values]
            elif values != earlier:
                raise argparse.ArgumentError(self, f"given twice, as '{earlier}' and as '{values}', but it takes one")
        given.add(self.dest)
        setattr(namespace, self.dest, values)
