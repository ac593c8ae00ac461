import pytest
import torch

from dermprep.model.training.losses import LOSSES, reduce_style_losses


@pytest.fixture
def logits():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_with_ignored_half_equals_loss_of_other_half(name, logits):
    weights = (torch.arange(8) < 4).float().expand(2, 1, 8, 8)
    masks = torch.eye(8) * weights
    assert torch.allclose(LOSSES[name](logits, masks, weights), LOSSES[name](logits[..., :4], masks[..., :4]))


@pytest.mark.parametrize("name", LOSSES)
def test_wholly_ignored_image_has_no_gradient(name, logits):
    zeros = torch.zeros(2, 1, 8, 8)
    reduce_style_losses(LOSSES[name](logits, zeros, zeros), zeros, torch.tensor([0, 1])).backward()
    assert not logits.grad.any()
