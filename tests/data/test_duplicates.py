import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

from mmconsistent.data import duplicates, nearest, thumbnails
from mmconsistent.data.duplicates import find_copies, match_copies
from mmconsistent.data.image_cache import CACHE_FILE
from mmconsistent.data.images import find_images
from tests.data.samples import photo, real, write


def recoded(source, target, scale, quality):
    with Image.open(source) as image:
        image.resize((round(image.width * scale), round(image.height * scale))).save(target, quality=quality)
    return target


def test_copies_of_every_kind(tmp_path):
    first, second, other = (photo(tmp_path / f"{seed}.png", (300, 200), seed) for seed in range(3))
    broken = write(tmp_path / "broken.jpg", "text")
    copies = [
        first,
        shutil.copy(second, tmp_path / "bytes.png"),
        recoded(first, tmp_path / "recoded.jpg", 1, 50),
        recoded(second, tmp_path / "small.jpg", 0.4, 80),
    ]
    candidates = list(map(str, [*copies, other, broken, tmp_path / "gone.jpg"]))
    assert find_copies(candidates, [str(broken), str(first), str(second)]).tolist() == [True] * 4 + [False] * 3
    assert not find_copies(candidates, []).any()
    assert len(find_copies([], candidates)) == 0


def test_scenes_on_one_background_differ_at_linear_cost(tmp_path, monkeypatch):
    background = Image.open(photo(tmp_path / "background.png", (200, 200)))
    paths = []
    for index in range(48):
        scene, (x, y) = background.copy(), (10 + 22 * (index // 2 % 8), 20 + 50 * (index // 16))
        ImageDraw.Draw(scene).ellipse((x, y, x + 8, y + 8), fill=("red", "green")[index % 2])
        paths.append(str(tmp_path / f"{index}.png"))
        scene.save(paths[-1], compress_level=1)
    compared, compare = [], duplicates._same_photo
    monkeypatch.setattr(duplicates, "_same_photo", lambda *pair: compared.append(pair) or compare(*pair))
    candidates = [*paths[::2], str(recoded(paths[7], tmp_path / "copy.jpg", 0.75, 80))]
    assert match_copies(candidates, paths[1::2]).tolist() == [-1] * 24 + [3]
    assert len(compared) <= 2 * len(candidates)


def test_small_digits_are_not_copies_of_each_other(tmp_path):
    digits = load_digits()
    paths = []
    for number, pixels in enumerate(digits.images[digits.target == 1]):  # the ones are the most alike
        paths.append(str(tmp_path / f"{number}.png"))
        Image.fromarray((pixels * 15).astype(np.uint8)).save(paths[-1])
    assert not find_copies(paths[::2], paths[1::2]).any()


@pytest.mark.parametrize(("suffix", "ink"), [("png", 0), ("jpg", 0), ("png", 235)])
def test_small_or_faint_marks_on_a_plain_background_tell_images_apart(tmp_path, suffix, ink):
    paths = [str(tmp_path / f"{digit}.{suffix}") for digit in "3568"]
    for digit, path in zip("3568", paths, strict=True):
        page = Image.new("L", (400, 300), 255)
        ImageDraw.Draw(page).text((100, 200), digit, fill=ink)
        page.save(path)
    assert not find_copies(paths[:2], paths[2:]).any()


def test_a_second_start_decodes_nothing_and_a_broken_cache_only_costs_time(tmp_path, monkeypatch):
    first = photo(tmp_path / "a.png", (300, 200))
    files = [str(recoded(first, tmp_path / "a.jpg", 1, 80))], [str(first)]
    assert find_copies(*files)[0]
    with monkeypatch.context() as patch:
        patch.delattr(thumbnails, "read_image")
        patch.delattr(duplicates, "read_image")
        assert find_copies(*files)[0]
    write(tmp_path / "damaged" / CACHE_FILE, "no database" * 100)
    for folder in (first, tmp_path / "damaged"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        assert find_copies(*files)[0]


def test_nearest_rows_are_exact_when_few_and_close_pairs_are_found_when_many(monkeypatch):
    rng = np.random.default_rng(0)
    references = rng.integers(-200, 200, (1500, 30))
    queries = references + rng.integers(-5, 6, references.shape)
    exact = np.argsort(cdist(queries, references, "sqeuclidean"), axis=1, kind="stable")[:, :3]
    np.testing.assert_array_equal(nearest.nearest(queries, references, 3), exact)
    monkeypatch.setattr(nearest, "_EXACT_PAIRS", 0)
    monkeypatch.setattr(nearest, "_LEAF", 100)
    found = nearest.nearest(queries, references, 3)
    assert (found[:, 0] == exact[:, 0]).mean() > 0.99
    assert all(len(set(row)) == 3 for row in found.tolist())


def test_a_changed_file_is_read_again(tmp_path):
    first, second = (str(photo(tmp_path / name)) for name in ("a.png", "b.png"))
    assert find_copies([first], [second])[0]
    photo(tmp_path / "a.png", (70, 50), seed=1)
    assert not find_copies([first], [second])[0]


def test_real_photos(tmp_path):
    paths = find_images(real("bccd"))
    copies = [str(recoded(paths[index], tmp_path / f"{index}.jpg", 0.5, 60)) for index in range(10)]
    assert match_copies([*copies, *paths[100:]], paths[:100]).tolist() == [*range(10)] + [-1] * (len(paths) - 100)
