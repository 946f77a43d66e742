import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmconsistent.data.drawing import contact_sheet, draw_boxes, label_colour
from mmconsistent.data.images import PathList, UnreadableImage, find_images, image_size, read_image
from mmconsistent.errors import UserError
from tests.data.samples import marked_photo, photo, write


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    path = marked_photo(tmp_path / f"a.{suffix}", (8, 8, 24, 16), orientation=orientation)
    with path.open("rb") as file:
        expected = np.array(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))
    np.testing.assert_array_equal(read_image(path), expected)
    assert image_size(path) == expected.shape[1::-1] == ((40, 80) if orientation > 4 else (80, 40))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("P", (10, 20, 30), "png", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 255), "png", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), "png", (255, 255, 255)),
        ("LA", (90, 255), "png", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 257 * 128, "png", (128, 128, 128)),
        ("I;16", 2056, "tif", (128, 128, 128)),
        ("F", 0.2, "tif", (51, 51, 51)),
    ],
)
def test_pixel_modes_become_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (6, 4), colour).save(tmp_path / f"a.{suffix}")
    pixels = read_image(tmp_path / f"a.{suffix}")
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    np.testing.assert_allclose(pixels[0, 0], expected, atol=1)


@pytest.mark.parametrize(("wanted", "shape"), [(200, (100, 200)), (201, (200, 400)), (5000, (400, 800))])
def test_draft_keeps_the_long_side(tmp_path, wanted, shape):
    assert read_image(photo(tmp_path / "a.jpg", (800, 400)), min_long_side=wanted).shape[:2] == shape


def test_broken_files_are_named(tmp_path):
    whole = photo(tmp_path / "whole.jpg", (300, 300)).read_bytes()
    write(tmp_path / "cut.jpg", whole[: len(whole) // 2])
    write(tmp_path / "text.jpg", "hello")
    for name, reason in [("cut.jpg", "truncated"), ("text.jpg", "corrupt"), ("gone.jpg", "missing")]:
        with pytest.raises(UnreadableImage, match=f"{name}.*{reason}") as caught:
            read_image(tmp_path / name)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_pixel_limit_is_checked_in_the_header(tmp_path):
    def png_that_claims(side):
        content = bytearray(photo(tmp_path / "a.png").read_bytes())
        content[16:24] = struct.pack(">II", side, side)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        return write(tmp_path / "a.png", bytes(content))

    assert image_size(png_that_claims(11_000)) == (11_000, 11_000)
    for side in (13_000, 100_000):
        with pytest.raises(UnreadableImage, match="160 megapixels"):
            read_image(png_that_claims(side))


def test_find_images_skips_system_files_and_follows_links_once(tmp_path):
    root = tmp_path / "root"
    hidden = ["._a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg", "sub/@eaDir/a.jpg", "Thumbs.db", "jpg"]
    for name in ["b.JPG", "sub/é 猫.png", "../other/c.jpeg", *hidden]:
        write(root / name, "")
    for link, target in [("sub/loop", root), ("alias", root / "sub"), ("more", tmp_path / "other"), ("up", tmp_path)]:
        (root / link).symlink_to(target)
    assert list(find_images(root)) == [str(root / name) for name in ("b.JPG", "more/c.jpeg", "sub/é 猫.png")]
    with pytest.raises(UserError, match="no such folder"):
        find_images(root / "gone")


def test_path_list_is_a_sequence():
    names = ["/a/é.jpg", "/b/\udcff.jpg", "/c.jpg"]
    paths = pickle.loads(pickle.dumps(PathList(iter(names))))
    assert list(paths) == names
    assert (paths[-1], paths[np.int64(1)], list(paths[1:])) == (names[2], names[1], names[1:])
    assert list(paths.subset([2, 0])) == [names[2], names[0]]
    assert paths.subset(np.array([True, False, False])) == PathList(names[:1])
    assert len(paths.subset([])) == 0


def test_boxes_are_drawn_in_their_colour_on_a_copy():
    image = np.zeros((400, 600, 3), np.uint8)
    picture = draw_boxes(image, [[100, 100, 200, 200], [900, 50, 300, -5]], ["é\n猫", ""], [3, 4])
    assert picture.getpixel((150, 200)) == label_colour(3) != label_colour(4) == picture.getpixel((400, 50))
    assert picture.getpixel((150, 150)) == (0, 0, 0)
    assert not image.any()
    assert draw_boxes(image[:32, :48], [], [], []).size == (384, 256)


def test_contact_sheet_shows_every_picture():
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    sheet = contact_sheet(
        [Image.new("RGB", (30, 20 * i + 10), c) for i, c in enumerate(colours)], ["x" * 500, "", "a\nb"]
    )
    assert set(colours) <= {colour for _, colour in sheet.getcolors(2**20)}


def test_the_data_commands_do_not_import_torch():
    code = (
        "import sys, mmconsistent.cli.check, mmconsistent.cli.split; assert 'numpy' not in sys.modules;"
        "import mmconsistent.data.checks, mmconsistent.data.fold_files;"
        "print([name for name in ('torch', 'mmengine', 'mmdet') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
