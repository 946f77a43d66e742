import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from mmconsistent.data.images import UnreadableImage, find_pixel_range, image_size, read_image, unread_parts
from mmconsistent.data.pixel_range import BY_DEPTH

BACKGROUND, OBJECT = (5, 5), (30, 30)


def scene(background, thing, dtype=np.uint16, noise=0.02, seed=0):
    """(48, 64), with a square object."""
    values = np.full((48, 64), background, np.float64)
    values[20:40, 20:40] = thing
    return (values + np.random.RandomState(seed).uniform(0, noise * abs(thing - background), (48, 64))).astype(dtype)


def saved(path, values, **options):
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **options)
    else:
        cv2.imwrite(str(path), values[..., [2, 1, 0, 3][: values.shape[2]]] if values.ndim == 3 else values)
    return str(path)


def contrast(pixels):
    return int(pixels[OBJECT][0]) - int(pixels[BACKGROUND][0])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("thermal.png", scene(7700, 7830)),
        ("thermal.pgm", scene(7700, 7830)),
        ("twelve_bits.png", scene(100, 3900)),
        ("colour.png", np.dstack([scene(30, 700)] * 3)),
        ("colour.ppm", np.dstack([scene(30, 700)] * 3)),
        ("colour.tif", np.dstack([scene(30, 700)] * 3)),
        ("big_endian.tif", scene(7700, 7830, ">u2")),
        ("signed.tif", scene(-1000, -200, np.int16)),
        ("signed_bytes.tif", scene(-100, 50, np.int8)),
        ("wide.tif", scene(3e9, 3e9 + 200, np.uint32)),
        ("celsius.tif", scene(-12.5, -11, np.float32)),
        ("kelvin.tif", scene(293.1, 293.6, np.float64)),
        ("faint.tif", scene(1e-4, 3e-4, np.float32)),
        ("half.tif", scene(20, 37, np.float16)),
    ],
)
def test_the_object_stays_visible(tmp_path, name, values):
    path = saved(tmp_path / name, values)
    assert image_size(path) == (64, 48)
    assert contrast(read_image(path)) > 150
    assert contrast(read_image(path, pixel_range=find_pixel_range([path]))) > 150


@pytest.mark.parametrize(
    ("dtype", "where", "value"),
    [
        (np.uint16, np.s_[9, 9], 42000),
        (np.uint16, np.s_[0, 0], 42000),
        (np.uint16, np.s_[:, 50], 300),
        (np.uint16, np.s_[:, 50:], 0),
        (np.uint16, np.s_[:, 50:], 65535),
        (np.int16, np.s_[:, 50:], -9999),
        (np.float32, np.s_[:, 50:], np.nan),
        (np.float32, np.s_[:, 50:], np.inf),
        (np.float32, np.s_[:, 50:], np.finfo(np.float32).min),
    ],
)
def test_faulty_pixels_and_missing_data_leave_the_brightness_alone(tmp_path, dtype, where, value):
    values = scene(7700, 7830, dtype)
    clean = read_image(saved(tmp_path / "clean.tif", values))
    values[where] = value
    faulty = read_image(saved(tmp_path / "faulty.tif", values))
    np.testing.assert_allclose([faulty[BACKGROUND], faulty[OBJECT]], [clean[BACKGROUND], clean[OBJECT]], atol=4)


def test_one_value_is_one_brightness_throughout_a_set(tmp_path):
    things = [7705, 7760, 7830, 7830, 7900, 7801, 7790, 30000]  # the last image looks into a lamp
    paths = [saved(tmp_path / f"{n}.png", scene(7700, thing, noise=0)) for n, thing in enumerate(things)]
    pixel_range = find_pixel_range([*paths, str(tmp_path / "missing.png")])
    assert pixel_range == pytest.approx((7690, 7910))
    images = [read_image(path, pixel_range=pixel_range) for path in paths]
    assert {int(image[BACKGROUND][0]) for image in images} == {12}
    assert [int(image[OBJECT][0]) for image in images] == [17, 81, 162, 162, 243, 129, 116, 255]


@pytest.mark.parametrize("levels", [[7700, 29500], [7700] * 9 + [29500], [7700, 7720, 29500, 50000]])
def test_cameras_that_lie_far_apart_share_one_rising_scale(tmp_path, levels):
    paths = [saved(tmp_path / f"{n}.png", scene(level, level + 130)) for n, level in enumerate(levels)]
    images = [read_image(path, pixel_range=find_pixel_range(paths)) for path in paths]
    assert min(map(contrast, images)) > 35
    assert images[0].max() < images[-1].min()


def test_a_drifting_camera_gets_a_range_for_each_image_unless_the_level_is_all_there_is(tmp_path):
    levels = range(7000, 27000, 1000)
    assert find_pixel_range([saved(tmp_path / f"{level}.png", scene(level, level + 130)) for level in levels]) is None
    noise = np.random.RandomState(0).normal(0, 5, (48, 64))
    blank = [saved(tmp_path / f"{level}.png", (level + noise).astype(np.uint16)) for level in levels]
    assert find_pixel_range(blank) == pytest.approx([6050, 26950], abs=20)


def test_a_deep_copy_of_a_photo_reads_like_the_photo(tmp_path):
    photo = np.dstack([scene(40, 220, np.uint8), scene(90, 60, np.uint8), scene(10, 100, np.uint8)])
    plain, deep = saved(tmp_path / "8.png", photo), saved(tmp_path / "16.png", photo * np.uint16(257))
    assert (find_pixel_range([plain]), find_pixel_range([plain, deep])) == (None, [0, 65535])
    for pixels in (read_image(deep), read_image(plain, pixel_range=(7000, 8000))):
        np.testing.assert_array_equal(pixels, photo)


def test_the_first_models_read_by_bit_depth(tmp_path):
    for name, values, expected in [
        ("a.png", scene(7700, 7830), 30),
        ("b.tif", scene(100, 2056, noise=0), 128),
        ("c.png", np.dstack([scene(30, 700)] * 3), 2),
        ("d.tif", np.dstack([scene(30, 700)] * 3), 2),
        ("e.tif", scene(0, 0.2, np.float32, noise=0), 51),
    ]:
        assert read_image(saved(tmp_path / name, values), pixel_range=BY_DEPTH)[OBJECT][0] == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("bands", "first", "options"),
    [
        (4, False, {}),  # tagged as alpha
        (4, False, {"photometric": "rgb", "extrasamples": ["assocalpha"], "compression": "lzw"}),
        (4, False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (5, False, {}),  # a page for each row
        (6, True, {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib", "tile": (16, 16)}),
        (5, True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (2, False, {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    ],
)
def test_further_bands_are_not_transparency(tmp_path, dtype, bands, first, options):
    levels = np.random.RandomState(0).randint(0, 256, (48, 64, bands)).astype(dtype)
    values = levels * dtype(np.iinfo(dtype).max // 255)
    path = saved(tmp_path / "a.tif", values.transpose(2, 0, 1) if first else values, **options)
    expected = levels[..., :3] if bands > 2 else levels[..., [0, 0, 0]]
    np.testing.assert_array_equal(read_image(path, pixel_range=(0, 65535)), expected)
    assert image_size(path) == (64, 48)
    assert f"{bands} bands" in unread_parts(path)


@pytest.mark.parametrize(("name", "dtype"), [("a.tif", np.uint8), ("a.tif", np.uint16), ("a.png", np.uint16)])
def test_a_true_mask_is_transparency(tmp_path, name, dtype):
    values = np.zeros((48, 64, 4), dtype)
    values[20:40, 20:40, [0, 3]] = np.iinfo(dtype).max
    pixels = read_image(path := saved(tmp_path / name, values))
    assert (pixels[BACKGROUND].tolist(), pixels[OBJECT].tolist(), unread_parts(path)) == ([255] * 3, [255, 0, 0], None)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_stack_gives_its_first_page_and_says_so(tmp_path, dtype):
    path = saved(tmp_path / "a.tif", np.stack([scene(10, 200, dtype), *[scene(200, 10, dtype)] * 5]))
    assert contrast(read_image(path)) > 150
    assert "6 pages" in unread_parts(path)


def test_a_deep_tiff_is_turned_upright(tmp_path):
    values = scene(7700, 7830)
    turned = saved(tmp_path / "turned.tif", np.rot90(values), extratags=[(274, "H", 1, 6)])
    np.testing.assert_array_equal(read_image(turned), read_image(saved(tmp_path / "upright.tif", values)))
    assert image_size(turned) == (64, 48)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "misnamed.jpg"])
def test_a_heic_photo_opens_upright(tmp_path, name):
    upright, exif = np.dstack([scene(20, 230, np.uint8)] * 3), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_bytes("RGB", (48, 64), np.rot90(upright).tobytes()).save(tmp_path / name, exif=exif.tobytes())
    assert image_size(tmp_path / name) == (64, 48)
    assert np.abs(read_image(tmp_path / name).astype(int) - upright).mean() < 4


@pytest.mark.parametrize("name", ["a.heic", "a.png", "a.tif", "lzw.tif"])
def test_cut_files_are_unreadable(tmp_path, name):
    path, values = tmp_path / name, np.dstack([scene(30, 700)] * 3)
    if name == "a.heic":
        pillow_heif.from_bytes("RGB", (64, 48), values.astype(np.uint8).tobytes()).save(path)
    else:
        saved(path, values, compression="lzw" if name == "lzw.tif" else None)
    whole = path.read_bytes()
    for length in (6, 14, 100, len(whole) * 3 // 4):
        path.write_bytes(whole[:length])
        with pytest.raises(UnreadableImage):
            read_image(path)


def test_a_damaged_tiff_header_is_read_or_named(tmp_path):
    path = tmp_path / "a.tif"
    saved(path, np.ones((8, 8, 5), np.uint16), photometric="minisblack", planarconfig="contig")
    whole, refused = path.read_bytes(), 0
    for position in range(8, 160):
        path.write_bytes(whole[:position] + b"\2" + whole[position + 1 :])
        try:
            assert read_image(path).shape[1::-1] == image_size(path)
        except UnreadableImage:
            refused += 1
    assert refused > 10
