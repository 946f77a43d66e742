"""Saving a video's frames as images, and telling whether the video is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from mmconsistent.data.outputs import make_output_folder, save_picture
from mmconsistent.errors import UserError

_BROADCAST = ("mpegts", "mpeg")  # a recording of these may begin between two key frames
_TRANSPORT_PACKETS = (188, 192, 204)  # bytes
_WITHOUT_INDEX = ("matroska,webm", "asf")  # they state no number of frames, and their faults show only in the log
_DEEP_GREY = ("gray10le", "gray12le", "gray16le", "gray16be")


def extract_frames(video: Path, folder: Path, every: int) -> str | None:
    """Save every n-th frame under its number, so that predictions refer to files, as labels do.

    Frames that are there already stay. Reading goes on past any damage; what is returned then describes it.
    """
    with _error_log() as log:
        try:
            container = av.open(str(video.absolute()), metadata_errors="replace")
        except av.FFmpegError as error:
            raise _no_frame(video, f" ({error.strerror})") from None
        with container:
            reading = _Reading(container, log)
            for number, frame in reading.frames() if container.streams.video else ():
                if number % every == 0:
                    _save(frame, folder / f"frame_{number:06d}")
    if not reading.readable:
        raise _no_frame(video, "")
    if reading.first_fault is None:
        return None
    number, seconds = reading.first_fault
    stated = f" of the {reading.stated:,} that it states" if reading.stated > reading.readable else ""
    return (
        f"{video} is damaged or cut off. The first fault is near frame {number:,} ({seconds:.1f} s), and "
        f"{reading.readable:,} frames{stated} could be read."
    )


class _Reading:
    """One pass over a video. A frame count alone proves nothing: most are estimates, or include hidden frames."""

    def __init__(self, container: Any, log: list[tuple[int, str, str]]) -> None:
        self.container, self.log, self.kind = container, log, container.format.name
        self.readable = self.stated = 0
        self.first_fault: tuple[int, float] | None = None
        self._number, self._seconds = 0, 0.0

    def frames(self) -> Iterator[tuple[int, Any]]:
        stream = self.container.streams.best("video")
        self.stated, packets = stream.frames, 0
        start = latest = step = None  # decoding times
        try:
            for packet in self.container.demux(stream):
                packets += packet.size > 0
                if packet.dts is not None:
                    start, step = (packet.dts, packet.duration) if latest is None else (start, packet.dts - latest)
                    latest = packet.dts
                yield from self._decoded(packet, stream)
        except av.FFmpegError:
            self._fault()
            yield from self._decoded(None, stream)
        length = self.stated if self.kind == "avi" else stream.duration  # in the stream's ticks
        if packets < self.stated and length and latest is not None and latest - start + 1.5 * (step or 1) < length:
            self._fault()
        if self.kind == "mpegts" and all(self.container.size % size for size in _TRANSPORT_PACKETS):
            self._fault()
        if self.kind in _WITHOUT_INDEX and any(source == self.kind for _, source, _ in self.log):
            self._fault()

    def _decoded(self, packet: Any, stream: Any) -> Iterator[tuple[int, Any]]:
        if packet is not None and packet.is_corrupt:
            self._fault()
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            self._fault()
            self._number += 1
            return
        for frame in frames:
            if frame.pts is not None:
                self._seconds = float((frame.pts - (stream.start_time or 0)) * stream.time_base)
            if frame.is_corrupt:
                self._fault()
            yield self._number, frame
            self._number, self.readable = self._number + 1, self.readable + 1

    def _fault(self) -> None:
        if self.first_fault is None and (self.readable or self.kind not in _BROADCAST):
            self.first_fault = self._number, self._seconds


def _save(frame: Any, stem: Path) -> None:
    is_deep = frame.format.name in _DEEP_GREY
    if not (path := stem.with_suffix(".png" if is_deep else ".jpg")).exists():
        make_output_folder(path.parent)
        pixels = frame.to_ndarray() if is_deep else frame.to_ndarray(format="rgb24")
        save_picture(Image.fromarray(np.rot90(pixels, round(frame.rotation / 90))), path, quality=95)


def _no_frame(video: Path, reason: str) -> UserError:
    return UserError(f"{video} has no frame that can be read{reason}. It is cut off, damaged or not a video.")


@contextmanager
def _error_log() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's errors, as level, source and text."""
    level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)  # or one video's error would hide the next one's
    try:
        with av.logging.Capture(local=False) as log:
            yield log
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeats)
