import torch

from mmconsistent.engine.class_rows import with_earlier_class_rows


def test_each_anchor_keeps_the_rows_of_classes_of_the_same_name_and_the_background():
    earlier = torch.tensor([10.0, 11, 12, 20, 21, 22, 99])  # two anchors of a, b, c; then the background
    merged = with_earlier_class_rows(-torch.arange(5.0), ("c", "new"), earlier, "abc", trailing=1)
    assert merged.tolist() == [12, -1, 22, -3, 99]


def test_a_class_may_have_several_rows():
    merged = with_earlier_class_rows(torch.zeros(4, 1), "bx", torch.arange(4.0)[:, None], "ab", per_class=2)
    assert merged[:, 0].tolist() == [2, 3, 0, 0]


def test_no_shared_class_leaves_the_rows_as_they_are():
    assert with_earlier_class_rows(torch.zeros(2), "xy", torch.ones(3), "abc").tolist() == [0, 0]


def test_another_number_of_anchors_is_left_for_loading_to_refuse():
    assert with_earlier_class_rows(torch.zeros(2), "ab", torch.ones(6), "ab").shape == (6,)
