"""Count a data set's images and labels, and list everything that is wrong with them."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.data.checks import CheckResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", type=Path, nargs="+", metavar="PATH", help="labels, or a data set's folder; several are joined"
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="the images (default: the usual places)")
    parser.add_argument("--val", type=Path, metavar="PATH", help="validation labels, if PATH does not hold them")
    parser.add_argument("--unlabeled", type=Path, metavar="DIR", help="a folder of unlabelled images")
    add_missing_labels(parser)
    parser.add_argument(
        "--task", choices=("detection", "classification"), help="where a folder holds both (default: detection)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE",
        help="a new .jpg or .png for the contact sheet (default: a temporary file)",
    )


def add_missing_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--missing-labels",
        choices=("auto", "background", "unlabeled"),
        default="auto",
        help="what every image without boxes is (default: unlabelled, unless it has empty labels)",
    )


def run(args: argparse.Namespace) -> int:
    from mmconsistent.data.checks import check_path, write_contact_sheet
    from mmconsistent.data.writers import refuse_existing

    if args.sheet:
        if args.sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            raise UserError(f"{args.sheet}: the contact sheet's name must end in .jpg or .png.")
        refuse_existing(args.sheet)
        _refuse_inside(args.sheet, {*args.paths, args.images, args.val, args.unlabeled})
    result = check_path(
        args.paths, args.images, args.val, args.unlabeled, missing_labels=args.missing_labels, task=args.task
    )
    sheet = None
    if args.sheet:
        _refuse_inside(args.sheet, _image_folders(result))
        sheet = args.sheet if write_contact_sheet(result, args.sheet) else None
    elif not args.json:
        sheet = Path(tempfile.mkdtemp(prefix="mmconsistent-")) / "contact-sheet.jpg"
        if not write_contact_sheet(result, sheet):
            sheet.parent.rmdir()
            sheet = None

    if args.json:
        print(json.dumps({**result.to_json(), "sheet": sheet and str(sheet)}, indent=2))
    else:
        print(result.summary())
        print(f"Contact sheet: {sheet or 'none, as no labelled image could be read'}")
    return 1 if result.errors else 0


def _image_folders(result: "CheckResult") -> set[Path | None]:
    unusable = {problem.file for problem in result.errors}
    return {Path(path).parent for labelled in result.splits.values() for path in labelled.paths if path not in unusable}


def _refuse_inside(sheet: Path, folders: set[Path | None]) -> None:
    for folder in folders:
        if folder and sheet.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{sheet} is inside {folder}, where it would be taken for data. Put the sheet elsewhere.")
