"""The expected values were recorded from the release with checkpoint format 1."""

from PIL import Image

from mmconsistent.data import format_1_splits
from tests.data.footage import boxes_on, landscape, saved


def test_the_hold_out_goes_by_file_names():
    labelled = boxes_on([f"/data/{number}.jpg" for number in range(30)], labels=[0] * 26 + [1, 1, 1, 2])
    assert format_1_splits.hold_out(labelled, None)[1].tolist() == [19, 26]


def test_the_copy_search_drops_what_it_did(tmp_path):
    pages = [Image.new("L", (400, 300), 255) for _ in range(4)]
    for page, ink in zip(pages, (0, 250, 240, 248), strict=True):  # it took faint marks for noise
        page.paste(ink, (100, ink // 2, 120, ink // 2 + 20))
    paths = saved(tmp_path, pages)
    copy, photo = saved(tmp_path, [landscape(0)] * 2, ["copy.jpg", "photo.png"])
    assert format_1_splits.find_copies([*paths[:3], copy], [paths[3], photo]).tolist() == [False, True, True, True]
