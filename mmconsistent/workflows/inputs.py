"""What ``predict`` reads: an image, a folder of images, or a video."""

from pathlib import Path

from mmconsistent.data.images import PathList, find_images
from mmconsistent.errors import UserError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"} | {".mts", ".m2ts", ".ts"}
)


def is_video(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in VIDEO_SUFFIXES


def list_images(source: Path) -> PathList:
    if not source.exists():
        raise UserError(f"There is no {source}.")
    paths = find_images(source) if source.is_dir() else PathList([source])
    if not len(paths):
        raise UserError(f"There are no images in {source}.")
    return paths
