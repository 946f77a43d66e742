"""What ``predict`` reads: an image, a folder of images, or a video."""

from pathlib import Path

import cv2
from PIL import Image

from mmconsistent.data.images import PathList, find_images
from mmconsistent.errors import UserError

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts"})


def is_video(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in VIDEO_SUFFIXES


def list_images(source: Path) -> PathList:
    if not source.exists():
        raise UserError(f"There is no {source}.")
    paths = find_images(source) if source.is_dir() else PathList([source])
    if not len(paths):
        raise UserError(f"There are no images in {source}.")
    return paths


def extract_frames(video: Path, folder: Path, every: int) -> None:
    """Save every n-th frame as a JPEG named by its number, so that predictions refer to files, as labels do."""
    if every < 1:
        raise UserError(f"--every must be at least 1, not {every}.")
    capture, number = cv2.VideoCapture(str(video.absolute())), 0
    try:
        while capture.grab():
            if number % every == 0:
                folder.mkdir(parents=True, exist_ok=True)
                frame = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
                Image.fromarray(frame).save(folder / f"frame_{number:06d}.jpg", quality=95)
            number += 1
    finally:
        capture.release()
    if number == 0:
        raise UserError(f"{video} has no frame that can be read. Convert it to MP4.")
