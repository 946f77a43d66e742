"""The paths of a config's ``data``, which lie below its ``root``."""

import os
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from mmconsistent.data.images import StrPath
from mmconsistent.errors import UserError


def each(paths: StrPath | Sequence[StrPath] | None) -> list[str]:
    """A setting that takes one path or several, as a list."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]


def move_root(data: MutableMapping[str, Any], root: StrPath, replaced: Collection[str] = ()) -> None:
    """Point a config's ``data`` at another root. An absolute path moves along, or is refused if it lay elsewhere.

    ``replaced`` names settings, such as "data.val.labels", that are about to get other values.
    """
    old = Path(data.get("root", "")).resolve()

    def moved(value: Any, name: str) -> Any:
        if name in (*replaced, "data.root", "data.classes"):
            return value
        if isinstance(value, Mapping):
            return {key: moved(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [moved(item, name) for item in value]
        if not isinstance(value, str) or not Path(value).is_absolute():
            return value
        path = Path(value).resolve()
        if not path.is_relative_to(old):
            raise UserError(
                f"--data-root cannot replace {name}, which is the absolute path {value}. Set it as well, with "
                f"--cfg-options {name}=PATH, or remove it with {'.'.join(name.split('.')[:2])}=None."
            )
        return str(path.relative_to(old))

    if Path(root).resolve() != old:
        data.update(moved(data, "data"))
    data["root"] = str(root)


def below(root: Path, relative: str | Sequence[str], expected: Iterable[str], kind: str) -> list[Path]:
    """Paths that must exist. The message for one that does not shows all the ``expected``, or the ``kind`` of data."""
    paths = [root / path for path in each(relative)]
    if missing := [path for path in paths if not path.exists()]:
        named = sorted(set(expected) - {"", "."})
        layout = "".join(f"\n    {path}{'' if (root / path).exists() else '   <- missing'}" for path in named)
        raise UserError(
            f"There is no {missing[0]}. Put the data there, or point --data-root at it. Expected:\n"
            f"  {root}/{layout or f'  ({kind})'}"
        )
    return paths
