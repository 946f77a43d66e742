import copy

import torch
from torch.nn.functional import pad

from mmconsistent.backbones import FrozenBackbones, map_store

MEMBER = {"type": "TimmBackbone", "weights": None, "mean": (0.5,) * 3, "std": (0.5,) * 3}


def stored_backbones():
    frozen = FrozenBackbones([MEMBER | {"name": "test_vit"}, MEMBER | {"name": "test_resnet", "strides": (4, 8)}])
    passes = []
    frozen.members[0].register_forward_hook(lambda *_: passes.append(1))
    return frozen.train(), passes


def test_an_images_maps_are_computed_once_whatever_its_batch_pads_it_to():
    (frozen, passes), image = stored_backbones(), torch.randn(1, 3, 32, 64)
    exact = frozen(image)
    frozen.store_maps()
    first, padded = frozen(image), frozen(pad(image, (0, 32, 0, 32)))
    assert len(passes) == 2
    assert not any(parameter.requires_grad for parameter in frozen.parameters())
    for wanted, stored, larger in zip(exact, first, padded, strict=True):
        assert (stored - wanted).norm() < 0.03 * wanted.norm()
        assert torch.equal(larger, pad(stored, (0, stored.shape[3] // 2, 0, stored.shape[2])))


def test_a_full_store_gives_the_same_maps(monkeypatch):
    monkeypatch.setattr(map_store, "MAX_BYTES", 0)
    (frozen, passes), image = stored_backbones(), torch.randn(1, 3, 32, 32)
    frozen.store_maps()
    assert all(torch.equal(*pair) for pair in zip(frozen(image), frozen(image), strict=True))
    assert len(passes) == 2


def test_a_copy_uses_the_same_store():
    (frozen, passes), image = stored_backbones(), torch.randn(1, 3, 32, 32)
    frozen.store_maps()
    stored = frozen(image)
    assert torch.equal(copy.deepcopy(frozen)(image)[0], stored[0])  # as scoring makes one, for crowded images
    assert len(passes) == 1
