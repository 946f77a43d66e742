"""Pairing a model's classes with those of a set that it was not trained on."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmconsistent.errors import UserError, suggest

# Pascal VOC's names for four of COCO's classes. Many published COCO models use them too.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


class ClassMatch(NamedTuple):
    set_labels: np.ndarray  # (model's classes,) each one's label in the set; -1 where the set lacks it
    unknown: list[str]  # the classes that occur in the set, and that the model lacks
    details: dict[str, Any]  # whatever did not match letter for letter, for the user to see


def match_classes(
    model_classes: Sequence[str],
    set_classes: Sequence[str],
    labels: np.ndarray,
    rename: Mapping[str, str] | None = None,
) -> ClassMatch:
    """Pairs first by ``rename`` (the model's name to the set's), then by equal names, then by other spellings of them.

    ``labels`` are those that occur in the set. Raises UserError if the model knows none of them.
    """
    pairs = _renamed(model_classes, set_classes, rename or {})
    for key in (str, _spelling):
        ours, theirs = _by_key(model_classes, key, set(pairs)), _by_key(set_classes, key, set(pairs.values()))
        for name in ours.keys() & theirs.keys():
            if key is _spelling and len(ours[name]) + len(theirs[name]) > 2:
                raise UserError(
                    f"It is unclear how the model's {_listed([model_classes[i] for i in ours[name]])} and the set's "
                    f"{_listed([set_classes[i] for i in theirs[name]])} pair up. Say so with --rename."
                )
            pairs.update(zip(ours[name], theirs[name], strict=False))

    occurring = np.unique(labels).tolist()
    unknown = [set_classes[label] for label in occurring if label not in pairs.values()]
    if len(unknown) == len(occurring):
        raise UserError(
            f"The model knows none of the classes that the set uses. The model has {_listed(model_classes)}; the set "
            f"has {_listed(unknown)}. If they are the same under other names, use --rename MODEL_CLASS=SET_CLASS ..."
        )
    named = {model_classes[own]: set_classes[other] for own, other in sorted(pairs.items())}
    details = {
        "classes_model_lacks": unknown,
        "classes_set_lacks": list(dict.fromkeys(name for name in model_classes if name not in named)),
        "classes_renamed": {own: other for own, other in named.items() if own != other},
    }
    set_labels = np.array([pairs.get(label, -1) for label in range(len(model_classes))], np.int64)
    return ClassMatch(set_labels, unknown, {key: value for key, value in details.items() if value})


def respelled(names: Sequence[str], like: Sequence[str]) -> tuple[str, ...]:
    """``names``, each as ``like`` spells it, where that is clear."""
    ours, theirs = (_by_key(classes, _spelling, set()) for classes in (names, like))
    clear = {key: like[labels[0]] for key, labels in theirs.items() if len(labels) == len(ours.get(key, ())) == 1}
    return tuple(clear.get(_spelling(name), name) for name in names)


def _renamed(model_classes: Sequence[str], set_classes: Sequence[str], rename: Mapping[str, str]) -> dict[int, int]:
    for names, classes, owner in ((rename.keys(), model_classes, "model"), (rename.values(), set_classes, "set")):
        if strange := [name for name in names if name not in classes]:
            raise UserError(f"--rename: the {owner} has no class '{strange[0]}'. {suggest(strange[0], classes)}")
    if len(set(rename.values())) < len(rename):
        raise UserError("--rename gives two of the model's classes the same name. Each needs its own.")
    return {model_classes.index(own): set_classes.index(other) for own, other in rename.items()}


def _by_key(classes: Sequence[str], key: Any, paired: set[int]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for label, name in enumerate(classes):
        if label not in paired:
            groups.setdefault(key(name), []).append(label)
    return groups


def _spelling(name: str) -> str:
    """The same for "Traffic Light" and "traffic_light", but not for "A" and "A-", or "1-2" and "12"."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip()
    plain = re.sub(r"(?<=[^\W\d_])[\s_-]+(?=\w)", "", plain)
    return _SYNONYMS.get(plain, plain)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
