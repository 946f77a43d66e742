"""Writes Omniglot's minimal splits as class folders, and its twenty one-shot runs as examples and queries.

OUT/train is the first minimal split. Of the second one's other alphabets, Tagalog is OUT/val, and Katakana and Sanskrit
are OUT/test. In training and validation, each quarter turn of a character is a class of its own.
"""

import argparse
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

from PIL import Image

SIDE = 56  # twice the recipe's, so that its crops stay sharp
PARTS = {
    "train": ("images_background_small1.zip", ("Balinese", "Early_Aramaic", "Greek", "Korean", "Latin")),
    "val": ("images_background_small2.zip", ("Tagalog",)),
    "test": ("images_background_small2.zip", ("Japanese_(katakana)", "Sanskrit")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zips", type=Path, help="the folder `python` of github.com/brendenlake/omniglot")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    for part, (name, alphabets) in PARTS.items():
        with ZipFile(args.zips / name) as archive:
            write_characters(archive, alphabets, (0,) if part == "test" else (0, 90, 180, 270), args.out / part)
    with ZipFile(next(args.zips.rglob("all_runs.zip"))) as archive:
        write_runs(archive, args.out / "runs")


def write_characters(archive: ZipFile, alphabets: tuple[str, ...], angles: tuple[int, ...], out: Path) -> None:
    for path in map(PurePosixPath, archive.namelist()):
        if path.match("images_*/*/*/*.png") and path.parts[-3] in alphabets:
            drawing = _read(archive, str(path))
            for angle in angles:
                _save(drawing.rotate(angle), out / f"{path.parts[-3]}_{path.parts[-2]}_{angle}" / path.name)


def write_runs(archive: ZipFile, out: Path) -> None:
    """Each line of a run's labels names a query and the example of its character."""
    for run in (f"run{number:02}" for number in range(1, 21)):
        for line in archive.read(f"{run}/class_labels.txt").decode().splitlines():
            query, example = line.split()
            for kind, name in (("queries", query), ("examples", example)):
                _save(_read(archive, name), out / run / kind / Path(example).stem / Path(name).name)


def _read(archive: ZipFile, name: str) -> Image.Image:
    with archive.open(name) as file:
        return Image.open(file).convert("L").resize((SIDE, SIDE), Image.Resampling.BOX)


def _save(drawing: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.save(path)


if __name__ == "__main__":
    main()
