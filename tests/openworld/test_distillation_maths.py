import pytest
import torch

from mmconsistent.openworld.distillation.augment import FAMILIES
from mmconsistent.openworld.distillation.losses import class_centralisation, covariance_matching, mean_matching


def test_the_three_terms():
    real, synthetic = torch.tensor([[[1.0, 1]], [[-1, -1]]]), torch.zeros(2, 1, 2)
    assert (mean_matching(real, synthetic), covariance_matching(real, synthetic)) == (0, 4)
    assert (mean_matching(real, real), covariance_matching(real, real), mean_matching(real, real + 3)) == (0, 0, 18)
    assert class_centralisation(torch.tensor([[0.0, 0], [2, 0]])) == 2


def test_with_one_image_a_class_the_constraints_have_no_gradient():
    real, image = torch.arange(24.0).view(4, 2, 3).square(), torch.ones(1, 2, 3, requires_grad=True)
    (covariance_matching(real, image) + class_centralisation(image.flatten(1))).backward()
    assert not image.grad.any()


@pytest.mark.parametrize("family", FAMILIES.values())
def test_one_draw_changes_all_images_alike_and_passes_gradients(family):
    images = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    draws = torch.tensor([[0.6], [-0.7], [0.2]])
    changed = family(images, draws)
    torch.testing.assert_close(changed[1:2], family(images[1:2], draws))
    torch.testing.assert_close(changed, family(images, draws.expand(3, 3)))
    assert not torch.allclose(changed, images)
    assert torch.autograd.grad(changed.square().sum(), images)[0].any()
