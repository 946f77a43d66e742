import torch
from hypothesis import given
from hypothesis import strategies as st

from mmconsistent.detection.boxes import transfer_boxes

SIZE = (200, 300)
numbers = st.floats(-2, 2).map(lambda value: round(value, 2))
boxes = st.tuples(*[st.integers(0, 60)] * 2, *[st.integers(1, 40)] * 2).map(
    lambda box: torch.tensor([[box[0], box[1], box[0] + box[2], box[1] + box[3]]]).float()
)


@given(boxes, st.tuples(*[numbers] * 6))
def test_a_transferred_box_lies_in_the_image_and_holds_every_visible_point_of_the_original(box, entries):
    matrix = torch.tensor([*entries, 0, 0, 1]).view(3, 3) * torch.tensor([1, 1, 60])
    ((x1, y1, x2, y2),), _ = transfer_boxes(box, matrix, SIZE)
    assert 0 <= x1 <= x2 <= 300 and 0 <= y1 <= y2 <= 200
    inside = torch.cartesian_prod(torch.linspace(*box[0, 0::2], 5), torch.linspace(*box[0, 1::2], 5))
    x, y = (inside @ matrix[:2, :2].T + matrix[:2, 2]).T
    visible = (x > 0) & (x < 300) & (y > 0) & (y < 200)
    assert ((x > x1 - 1e-3) & (x < x2 + 1e-3) & (y > y1 - 1e-3) & (y < y2 + 1e-3))[visible].all()


@given(boxes, st.floats(0.2, 2), st.booleans())
def test_resizing_and_flipping_are_undone_by_their_inverse(box, scale, flip):
    matrix = torch.tensor([[-scale if flip else scale, 0, 300 * flip], [0, scale, 0], [0, 0, 1]])
    there, kept = transfer_boxes(box, matrix, SIZE, min_visible=0.99)
    assert kept.all()
    torch.testing.assert_close(transfer_boxes(there, matrix.inverse(), SIZE)[0], box, atol=1e-3, rtol=0)
