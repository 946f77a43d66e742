import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmconsistent.data.samplers import GroupedBatches, ShuffledStream, share_of


@given(st.integers(1, 30), st.integers(0, 10**6))
def test_each_pass_of_a_stream_holds_every_member_once_from_any_position(count, epoch):
    taken = ShuffledStream(np.arange(count), 0, "key").take(epoch * count, 2 * count)
    assert sorted(taken[:count]) == sorted(taken[count:]) == list(range(count))
    assert ShuffledStream(np.arange(count), 0, "key").take((epoch + 1) * count, 1) == [taken[count]]


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 6))
def test_grouped_batches_draw_every_image_equally_often_whatever_the_shapes(shapes, batch_size):
    is_landscape = np.array(shapes)
    sizes = np.column_stack([1 + 2 * is_landscape, np.full(len(shapes), 2)])
    batches = np.array([GroupedBatches(sizes, batch_size, 0, "key").batch(n) for n in range(len(shapes))])
    assert (np.bincount(batches.flatten()) == batch_size).all()
    if min(is_landscape.sum(), (~is_landscape).sum()) >= batch_size:
        assert (is_landscape[batches] == is_landscape[batches[:, :1]]).all()


@given(st.integers(1, 200), st.integers(1, 3))
def test_halved_groups_still_draw_every_image_equally_often(count, batch_size):
    sizes = np.random.default_rng(count).integers(50, 99, (count, 2))
    order = GroupedBatches(sizes, batch_size, 0, "key", halvings=2)
    assert (np.bincount([index for n in range(count) for index in order.batch(n)]) == batch_size).all()


def test_halved_groups_hold_one_shape_each():
    sizes = np.array([(width, 10) for width in (5, 11, 13, 15, 17)] * 16)
    order = GroupedBatches(sizes, 2, 0, "key", halvings=2)
    assert all(np.ptp(sizes[order.batch(n), 0]) == 0 for n in range(80))


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_cover_everything_once(count, parts):
    assert [position for part in range(parts) for position in share_of(count, part, parts)] == list(range(count))
