"""Writing files that are whole or absent, and marking the folders that we write so that they never become input."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from PIL import Image

OUTPUT_MARK = ".mmconsistent-output"
_RUN_FILES = ("config.py", "history.jsonl")


@contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of ``path`` only once it is whole and on disk."""
    partial = _partial(path)
    try:
        with naming_errors(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def folder_written_atomically(path: Path, last: Sequence[str] = ()) -> Iterator[Path]:
    """A hidden folder to write into, which becomes ``path`` once it is whole.

    A folder that exists may be a mount point, and stays: the entries move into it, those named in ``last`` last.
    """
    existed = path.is_dir()
    partial = path / ".partial" if existed else _partial(path)
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    try:
        with naming_errors(path):
            partial.mkdir(parents=True)
            yield partial
        if existed:
            with ExitStack() as undo:
                for entry in sorted(partial.iterdir(), key=lambda entry: entry.name in last):
                    undo.callback(entry.replace(path / entry.name).replace, entry)
                undo.pop_all()
        else:
            partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with written_atomically(path) as file:
        file.write(text.encode())


def save_picture(picture: Image.Image, path: Path, **options: Any) -> None:
    """In the format that the suffix names. ``options`` are those of Pillow's ``save``."""
    with written_atomically(path) as file:
        picture.save(file, Image.registered_extensions().get(path.suffix.lower()), **options)


def make_output_folder(path: Path) -> None:
    """Creates a folder that searches for images and labels pass over, unless the user names it."""
    path.mkdir(parents=True, exist_ok=True)
    (path / OUTPUT_MARK).touch()


def is_output_folder(path: str | os.PathLike[str]) -> bool:
    """Whether it is marked, or a run folder."""
    return os.path.lexists(Path(path, OUTPUT_MARK)) or all(os.path.lexists(Path(path, name)) for name in _RUN_FILES)


def is_leftover(name: str) -> bool:
    """Whether a write that was cut short may have left this behind."""
    return name == OUTPUT_MARK or (name.startswith(".") and name.endswith((".partial", ".lock")))


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """A full disk's error names no file, and others would name the hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or ".partial" in str(error.filename)):
            error.filename = str(path)
        raise


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name[-60:]}.partial")  # a name may have 255 bytes, and a letter four
