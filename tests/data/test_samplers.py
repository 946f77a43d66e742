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
    batches = np.array([GroupedBatches(is_landscape, batch_size, 0, "key").batch(n) for n in range(len(shapes))])
    assert (np.bincount(batches.flatten()) == batch_size).all()
    if min(is_landscape.sum(), (~is_landscape).sum()) >= batch_size:
        assert (is_landscape[batches] == is_landscape[batches[:, :1]]).all()


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_cover_everything_once(count, parts):
    assert [position for part in range(parts) for position in share_of(count, part, parts)] == list(range(count))
