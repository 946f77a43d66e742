import numpy as np
import pytest

from mmconsistent.data.class_matching import match_classes, respelled
from mmconsistent.errors import UserError


def match(model, labelled, **options):
    return match_classes(model, labelled, np.arange(len(labelled)), **options)


@pytest.mark.parametrize(
    ("model", "labelled", "set_labels"),
    [
        (["cat", "dog"], ["dog", "cat"], [1, 0]),
        (["Traffic Light", "STRASSE"], ["straße", "traffic_light"], [1, 0]),
        (["aeroplane", "tvmonitor", "pottedplant"], ["potted plant", "airplane", "tv"], [1, 2, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["sofa", "couch"], ["couch"], [-1, 0]),
        (["N/A", "cat", "N/A"], ["cat"], [-1, 0, -1]),
        (["A", "12", "x"], ["A-", "1-2", "x"], [-1, -1, 2]),
    ],
)
def test_names_pair_up(model, labelled, set_labels):
    assert match(model, labelled).set_labels.tolist() == set_labels


def test_what_does_not_match_is_listed():
    assert match(["Cat", "dog", "hat"], ["cat", "cow", "helmet"], rename={"hat": "helmet"}).details == {
        "classes_model_lacks": ["cow"],
        "classes_set_lacks": ["dog"],
        "classes_renamed": {"Cat": "cat", "hat": "helmet"},
    }


@pytest.mark.parametrize(
    ("model", "labelled", "rename", "message"),
    [
        (["cat"], ["0", "1"], None, "knows none of the classes"),
        (["car"], ["Car", "CAR"], None, "unclear how"),
        (["hat"], ["helmet"], {"helmet": "hat"}, "the model has no class 'helmet'"),
        (["a", "b"], ["c"], {"a": "c", "b": "c"}, "the same name"),
    ],
)
def test_refusals(model, labelled, rename, message):
    with pytest.raises(UserError, match=message):
        match(model, labelled, rename=rename)


def test_a_shared_class_without_labels_is_nothing_to_score():
    with pytest.raises(UserError, match="knows none"):
        match_classes(["cat"], ["cat", "dog"], np.array([1, 1]))


def test_names_take_another_lists_spelling_only_where_it_is_clear():
    names, like = ["sofa", "Person", "cat", "Cat", "dog", "bird"], ["couch", "person", "CAT", "Dog", "DOG"]
    assert respelled(names, like) == ("couch", "person", "cat", "Cat", "dog", "bird")
