"""An audit's table, and its page of pictures."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from mmconsistent.auditing.findings import Finding
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.source import LabelledSet
from mmconsistent.data.images import read_image, readable_name
from mmconsistent.data.writers import relative_to_file, write_csv
from mmconsistent.reports.templates import data_url, write_page

PICTURES = 60
SIDE = 360
SURROUNDINGS = 4  # a picture is this many times as wide as its box


def write_table(findings: Sequence[Finding], out: Path) -> None:
    header = ("image", "problem", "score", "xmin", "ymin", "xmax", "ymax", "label", "suggestion")
    rows = (
        (relative_to_file(image, out), problem, round(score, 4), *(box or [""] * 4), *classes)
        for image, problem, score, box, *classes in findings
    )
    write_csv(out, header, rows)


def write_pictures(
    findings: Sequence[Finding], labelled: LabelledSet, summary: str, notes: Sequence[str], table: Path, out: Path
) -> None:
    positions = {path: index for index, path in enumerate(labelled.paths)}
    cards = []
    for finding in findings[:PICTURES]:
        file = io.BytesIO()
        _picture(finding, labelled, positions[finding.image]).save(file, "jpeg", quality=85)
        cards.append((finding, readable_name(Path(finding.image).name), data_url(file.getvalue(), "jpeg")))
    values = {"summary": summary, "notes": notes, "table": readable_name(table.name), "cards": cards}
    write_page(out, "audit.html", has_boxes=isinstance(labelled, DetectionSet), **values)


def _picture(finding: Finding, labelled: LabelledSet, index: int) -> Image.Image:
    if not isinstance(labelled, DetectionSet):
        return ImageOps.pad(Image.fromarray(labelled.read(index, SIDE)), (SIDE, SIDE), color="#eeeeee")
    box, size = np.array(finding.box), labelled.sizes[index]
    sides = np.minimum(size, max(SURROUNDINGS * (box[2:] - box[:2]).max(), SIDE / 3))
    corner = ((box[:2] + box[2:] - sides) / 2).clip(0, size - sides)
    scale = SIDE / sides.max()
    whole = Image.fromarray(read_image(finding.image, pixel_range=labelled.pixel_range))
    window = (*corner, *np.minimum(corner + sides, whole.size))
    picture = whole.resize(tuple(np.ceil(sides * scale).astype(int).tolist()), box=window)
    draw = ImageDraw.Draw(picture)
    for own, colour, width in (*((one, "#30e060", 2) for one in labelled.boxes[labelled.span(index)]), (box, "red", 3)):
        draw.rectangle(((own - np.tile(corner, 2)) * scale).tolist(), outline=colour, width=width)
    return ImageOps.pad(picture, (SIDE, SIDE), color="#eeeeee")
