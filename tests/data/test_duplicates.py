import shutil

import numpy as np
from PIL import Image, ImageDraw

from mmconsistent.data import duplicates
from mmconsistent.data.duplicates import copy_groups, find_copies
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
    assert copy_groups(candidates).tolist() == [0, 1, 0, 1, 2, 3, 4]
    assert not find_copies(candidates, []).any()
    assert len(find_copies([], candidates)) == len(copy_groups([])) == 0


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
    groups = copy_groups([*paths, str(recoded(paths[7], tmp_path / "copy.jpg", 0.75, 80))])
    assert groups.tolist() == [*range(48), 7]
    assert len(compared) <= 4 * len(groups)


def test_a_changed_file_is_read_again(tmp_path):
    first, second = (str(photo(tmp_path / name)) for name in ("a.png", "b.png"))
    assert find_copies([first], [second])[0]
    photo(tmp_path / "a.png", (70, 50), seed=1)
    assert not find_copies([first], [second])[0]


def test_real_photos(tmp_path):
    paths = find_images(real("bccd"))
    copies = [str(recoded(paths[index], tmp_path / f"{index}.jpg", 0.5, 60)) for index in range(10)]
    np.testing.assert_array_equal(copy_groups([*paths, *copies]), [*range(len(paths)), *range(10)])
