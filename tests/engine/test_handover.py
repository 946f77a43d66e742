import pickle

import pytest
import torch

from mmconsistent.engine import handover
from mmconsistent.engine.handover import Handover


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setattr(handover, "_files", own := [])
    yield own
    for file in own:
        file.close()


def sent(result):
    return pickle.dumps(Handover(result))


def test_tensors_of_any_type_and_layout_arrive():
    values = torch.arange(24.0).view(2, 3, 4)
    tensors = [values.permute(2, 0, 1), values[1:], values[:, ::2], values[0, 0, 0], values[:0], values > 5]
    tensors += [values.bfloat16(), values[0, 0].long().expand(3, 4), values[:1, :1, 1:2].byte()]
    received, size = pickle.loads(sent((tensors, (4, 3)))).result
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)
    assert (received[0].stride(), size) == (tensors[0].stride(), (4, 3))


def test_a_file_is_used_again_only_once_it_has_been_read(files):
    first, second = sent(torch.full((9000,), 1)), sent(torch.full((5,), 2))
    received = [pickle.loads(first).result]
    third = sent(torch.full((7,), 3))
    received += [pickle.loads(own).result for own in (second, third)]
    assert [own.tolist() for own in received] == [[1] * 9000, [2] * 5, [3] * 7]
    assert len(files) == 2


def test_tensors_are_read_into_pinned_memory_when_asked(monkeypatch):
    asked, empty_strided = [], torch.empty_strided

    def without_a_gpu(*layout, dtype, pin_memory):
        asked.append(pin_memory)
        return empty_strided(*layout, dtype=dtype)

    messages = [pickle.dumps(Handover(torch.ones(2), pin_memory)) for pin_memory in (True, False)]
    monkeypatch.setattr(torch, "empty_strided", without_a_gpu)
    assert [pickle.loads(message).result.sum() for message in messages] == [2, 2]
    assert asked == [True, False]
