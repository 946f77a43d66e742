import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mmconsistent.engine.ema import EMATeacherHook, ema_decay, update_ema
from mmconsistent.engine.schedule import LRSchedule
from mmconsistent.engine.stages import share_steps
from mmconsistent.errors import UserError


def test_the_teacher_starts_as_a_running_mean():
    assert [ema_decay(step, 0.9995) for step in (0, 1, 3, 1999, 5000)] == [0, 0.5, 0.75, 0.9995, 0.9995]


def test_the_ema_covers_parameters_and_buffers_and_copies_counters():
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    for tensor in student.state_dict().values():
        tensor.fill_(11)
    update_ema(teacher, student, 0.9)
    expected = {"weight": 2, "bias": 1.1, "running_mean": 1.1, "running_var": 2, "num_batches_tracked": 11}
    assert {key: value.item() for key, value in teacher.state_dict().items()} == pytest.approx(expected)
    update_ema(teacher, student, 0)
    torch.testing.assert_close(teacher.state_dict(), student.state_dict(), rtol=0, atol=0)


def test_a_decay_of_one_is_refused():
    with pytest.raises(UserError, match="teacher's share"):
        EMATeacherHook(decay=1.0)


def test_the_papers_warm_up_and_milestones():
    schedule = LRSchedule(warmup_steps=500, warmup_start=0.001, milestone_steps=(600, 700))
    factors = [schedule.factor(step, 1000) for step in (0, 250, 500, 599, 600, 700)]
    assert factors == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.01])


def test_warm_up_and_cosine():
    schedule = LRSchedule(warmup_share=0.5, cosine_floor=0.1)
    assert [schedule.factor(step, 200) for step in (0, 99, 100, 150, 200, 300)] == pytest.approx(
        [0.01, 1, 1, 0.55, 0.1, 0.1]
    )


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=4), st.integers(4, 10_000))
def test_stages_share_all_steps_and_each_gets_one(lengths, total):
    shares = share_steps(total, lengths)
    assert sum(shares) == total
    assert all(
        share >= 1 and abs(share - total * length / sum(lengths)) <= 5
        for share, length in zip(shares, lengths, strict=True)
    )


def test_milestones_given_as_shares_follow_the_stages_length():
    schedule = LRSchedule(milestone_shares=[0.5])
    assert [schedule.factor(step, total) for step, total in ((4, 10), (5, 10), (5, 100))] == [1, 0.1, 1]
