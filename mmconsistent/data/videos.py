"""Reading a video's frames, telling whether it is whole, and writing one."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from mmconsistent.data.outputs import make_output_folder, save_picture, written_atomically
from mmconsistent.errors import UserError

_BROADCAST = ("mpegts", "mpeg")  # a recording of these may begin between two key frames
_TRANSPORT_PACKETS = (188, 192, 204)  # bytes
_WITHOUT_INDEX = ("matroska,webm", "asf")  # they state no number of frames, and their faults show only in the log
_DEEP_GREY = ("gray10le", "gray12le", "gray16le", "gray16be")
_USUAL_RATE = Fraction(25)  # frames a second, where a video states none
_TICK = Fraction(1, 60000)  # of a second. At the usual rates, a frame lasts a whole number of them
# Without this, PyAV before 19 (all that Python 3.10 gets) stops at a title that is not UTF-8. Later ones refuse it.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float
    pixels: np.ndarray  # upright: (H, W, 3) uint8 RGB, or (H, W) uint16 from a deep grey video


class Video:
    """A file that has been found to be a video.

    Attributes:
        rate, stated: The frames a second, and the number of frames or 0, as the file states them.
        damage: Once ``frames`` has ended, what is wrong with the file, if anything.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: str | None = None
        with self._opened() as container:
            stream = container.streams.best("video")
            self.rate, self.stated = stream.guessed_rate or _USUAL_RATE, stream.frames

    def frames(self, every: int = 1) -> Generator[Frame, None, None]:
        """Every n-th frame. Reading goes on past any damage."""
        with _error_log() as log, self._opened() as container:
            reading = _Reading(container, log)
            for number, frame in reading.frames():
                if number % every == 0:
                    is_deep = frame.format.name in _DEEP_GREY
                    pixels = frame.to_ndarray() if is_deep else frame.to_ndarray(format="rgb24")
                    seconds = float(number / self.rate) if frame.pts is None else reading.seconds
                    yield Frame(number, round(seconds, 6), np.rot90(pixels, round(frame.rotation / 90)))
        if not reading.readable:
            raise _no_frame(self.path, "")
        if reading.first_fault is not None:
            number, seconds = reading.first_fault
            stated = f" of the {reading.stated:,} that it states" if reading.stated > reading.readable else ""
            self.damage = (
                f"{self.path} is damaged or cut off. The first fault is near frame {number:,} ({seconds:.1f} s), and "
                f"{reading.readable:,} frames{stated} could be read."
            )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            container = av.open(str(self.path.absolute()), **_ANY_TAGS)
        except av.FFmpegError as error:
            raise _no_frame(self.path, f" ({error.strerror})") from None
        with container:
            if not container.streams.video:
                raise _no_frame(self.path, "")
            yield container


def extract_frames(path: Path, folder: Path, every: int) -> str | None:
    """Save every n-th frame under its number, so that predictions refer to files, as labels do.

    Frames that are there already stay. Returns the video's damage.
    """
    with closing((video := Video(path)).frames(every)) as frames:
        for number, _, pixels in frames:
            if not (file := folder / f"frame_{number:06d}.{'png' if pixels.ndim == 2 else 'jpg'}").exists():
                make_output_folder(folder)
                save_picture(Image.fromarray(pixels), file, quality=95)
    return video.damage


def frame_number(file: str) -> int:
    """Of a file from ``extract_frames``; -1 for any other."""
    digits = Path(file).stem.removeprefix("frame_")
    return int(digits) if digits.isdecimal() else -1


@contextmanager
def video_written(path: Path, rate: Fraction) -> Iterator[Callable[[Image.Image, float], None]]:
    """A function that adds a picture, at a time in seconds, to an MP4 file. The file appears once it is whole."""
    latest = -1

    def add(picture: Image.Image, seconds: float) -> None:
        nonlocal latest
        if latest < 0:
            stream.width, stream.height = (side + side % 2 for side in picture.size)  # H.264 needs even sides
        frame = av.VideoFrame.from_image(picture)
        frame.time_base, frame.pts = _TICK, (latest := max(latest + 1, round(seconds / _TICK)))
        container.mux(stream.encode(frame))

    with written_atomically(path) as file, av.open(file, "w", format="mp4") as container:
        codec, options = ("libx264", {"preset": "veryfast"}) if "libx264" in av.codecs_available else ("mpeg4", {})
        stream: Any = container.add_stream(codec, rate.limit_denominator(1001), options, time_base=_TICK)
        stream.pix_fmt = "yuv420p"
        yield add
        container.mux(stream.encode())


class _Reading:
    """One pass over a video. A frame count alone proves nothing: most are estimates, or include hidden frames."""

    def __init__(self, container: Any, log: list[tuple[int, str, str]]) -> None:
        self.container, self.log, self.kind = container, log, container.format.name
        self.readable = self.stated = 0
        self.first_fault: tuple[int, float] | None = None
        self._number, self.seconds = 0, 0.0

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
                self.seconds = float((frame.pts - (stream.start_time or 0)) * stream.time_base)
            if frame.is_corrupt:
                self._fault()
            yield self._number, frame
            self._number, self.readable = self._number + 1, self.readable + 1

    def _fault(self) -> None:
        if self.first_fault is None and (self.readable or self.kind not in _BROADCAST):
            self.first_fault = self._number, self.seconds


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
