import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mmconsistent.data.images import find_images
from mmconsistent.data.videos import extract_frames
from mmconsistent.errors import UserError

FRAMES = 30
KINDS = {
    "a.mp4": {"codec": "libx264", "options": {"movflags": "faststart"}},
    "fragments.mp4": {"codec": "libx264", "options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.avi": {"codec": "mjpeg"},
    "a.mkv": {"codec": "libx264"},
    "a.webm": {"codec": "libvpx"},
    "a.ts": {"codec": "libx264"},
    "a.mpg": {"codec": "mpeg2video"},
    "a.wmv": {"codec": "wmv2"},
    # These state, or imply, more frames than they show.
    "pauses.avi": {"codec": "mjpeg", "pause": 17},
    "pauses.mkv": {"codec": "libx264", "pause": 17},
    "long_sound.mkv": {"codec": "libx264", "sound": 3},
}


def write_video(path, codec, options=None, pause=0, sound=0, first=0):
    rng = np.random.RandomState(0)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=25, width=64, height=48, gop_size=5)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = sound and container.add_stream("aac", rate=8000)
        for number in range(FRAMES):
            frame = av.VideoFrame.from_ndarray(rng.randint(0, 256, (48, 64, 3), np.uint8), "rgb24")
            frame.pts, frame.time_base = first + number + number // 10 * pause, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def extracted(path):
    folder = path.with_name(f"frames_{path.stat().st_size}")
    return extract_frames(path, folder, 1), find_images(folder)


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_video_passes_and_a_cut_one_says_how_far_it_got(tmp_path, name):
    path = write_video(tmp_path / name, **KINDS[name])
    damage, frames = extracted(path)
    assert (damage, len(frames)) == (None, FRAMES)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    damage, frames = extracted(path)
    assert 5 < len(frames) < FRAMES
    assert f"and {len(frames)} frames" in damage


def test_a_tag_that_is_not_utf8_does_not_stop_the_reading(tmp_path):
    path = write_video(tmp_path / "a.avi", "mjpeg")
    before, name, after = path.read_bytes().partition(b"Lavf")  # in the tag that names the encoder
    assert name
    path.write_bytes(before + "Café".encode("latin-1") + after)
    damage, frames = extracted(path)
    assert (damage, len(frames)) == (None, FRAMES)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_a_cut_between_two_frames_is_found(tmp_path, name):
    path = write_video(tmp_path / name, **KINDS[name])
    path.write_bytes(path.read_bytes()[: sum(packet_spans(path)[19])])
    assert "20 frames of the 30" in extracted(path)[0]


def test_reading_goes_on_past_damage_and_frames_keep_their_numbers(tmp_path):
    path = write_video(tmp_path / "a.avi", "mjpeg")
    content = bytearray(path.read_bytes())
    for start, size in packet_spans(path)[10:12]:
        content[start : start + size] = bytes(size)
    path.write_bytes(content)
    damage, frames = extracted(path)
    assert "near frame 10 (0.4 s), and 28 frames of the 30" in damage
    assert [int(frame[-10:-4]) for frame in frames] == [*range(10), *range(12, 30)]


def test_trimmed_videos_are_whole(tmp_path):
    damage, frames = extracted(write_video(tmp_path / "trimmed.mp4", "libx264", first=-12))
    assert (damage, len(frames)) == (None, FRAMES - 12)
    path = write_video(tmp_path / "joined_late.ts", "libx264")
    path.write_bytes(path.read_bytes()[packet_spans(path)[7][0] :])
    assert extracted(path)[0] is None


def test_a_phones_video_is_turned_upright(tmp_path):
    path = write_video(tmp_path / "a.mp4", "libx264")
    stored = np.array(Image.open(extracted(path)[1][0]), float)
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 65536, 0, -65536, 0)  # a quarter turn clockwise
    path.write_bytes(content)
    extract_frames(path, tmp_path / "turned", 100)
    assert np.abs(np.array(Image.open(tmp_path / "turned/frame_000000.jpg")) - np.rot90(stored, -1)).mean() < 5


def test_a_thermal_video_keeps_its_values(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=25, width=64, height=48, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64), 7701, np.uint16), "gray16le")))
        container.mux(stream.encode())
    assert Image.open(extracted(tmp_path / "a.mkv")[1][0]).getpixel((0, 0)) == 7701


def test_a_video_that_lost_its_index_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", "libx264")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"no frame.*cut off"):
        extract_frames(path, tmp_path / "frames", 1)
    assert not (tmp_path / "frames").exists()
