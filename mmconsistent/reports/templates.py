"""Pages that need no other file, and in which users' text stays text."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmconsistent.data.outputs import write_text


def write_page(out: Path, template: str, **values: Any) -> None:
    pages = Environment(loader=PackageLoader("mmconsistent.reports", "."), autoescape=True, undefined=StrictUndefined)
    write_text(out, pages.get_template(template).render(**values))


def data_url(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
