"""What ``predict`` reads: an image, a folder of images, or a video."""

from pathlib import Path

from mmconsistent.data.images import PathList, find_images, is_image_name, walk_files
from mmconsistent.errors import UserError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"} | {".mts", ".m2ts", ".ts"}
)


def is_video(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in VIDEO_SUFFIXES


def is_stream(source: Path) -> bool:
    return source.is_dir() or is_video(source)


def check_counts(every: int, batch_size: int) -> None:
    for option, value in (("--every", every), ("--batch-size", batch_size)):
        if value < 1:
            raise UserError(f"{option} must be at least 1, not {value}.")


def check_source(source: Path) -> None:
    """Without listing a whole folder."""
    if not source.exists():
        raise UserError(f"There is no {source}.")
    if source.is_dir() and not any(map(is_image_name, walk_files(source))):
        raise UserError(f"There are no images in {source}.")


def list_images(source: Path) -> PathList:
    check_source(source)
    return find_images(source) if source.is_dir() else PathList([source])
