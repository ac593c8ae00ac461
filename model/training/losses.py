"""The losses that a recipe can name.

Each takes (N, outputs, H, W) `logits`, and `masks` with as many channels or with one. Optional `weights` of the shape
of `masks` are 0 on ignore pixels and padding, where `masks` is 0 too. The dimensions `dims` are reduced.
"""

import torch
from torch import Tensor, nn

SPATIAL_DIMS = (2, 3)


def compute_dice_loss(
    logits: Tensor, masks: Tensor, weights: Tensor | None = None, dims: tuple[int, ...] = SPATIAL_DIMS
) -> Tensor:
    """Return the soft Dice loss (Milletari et al. 2016)."""
    intersection, total = _compute_overlap(logits, masks, weights, dims)
    return 1 - (2 * intersection + 1) / (total + 1)


def compute_jaccard_bce_loss(
    logits: Tensor, masks: Tensor, weights: Tensor | None = None, dims: tuple[int, ...] = SPATIAL_DIMS
) -> Tensor:
    """Return the soft Jaccard loss (Rahman and Wang 2016) plus binary cross-entropy."""
    intersection, total = _compute_overlap(logits, masks, weights, dims)
    jaccard_loss = 1 - (intersection + 1) / (total - intersection + 1)
    if weights is None:
        return jaccard_loss + _compute_cross_entropy(logits, masks).mean(dim=dims)
    valid_fractions = (masks / weights.clamp(min=1e-3)).clamp(max=1)  # resizing blends in ignore pixels as 0
    cross_entropy = (_compute_cross_entropy(logits, valid_fractions) * weights).sum(dim=dims)
    return jaccard_loss + cross_entropy / weights.sum(dim=dims).clamp(min=1)


def reduce_style_losses(losses: Tensor, masks: Tensor, styles: Tensor) -> Tensor:
    """Reduce (N, styles) `losses` to a scalar. A mask trains the output at its index in `styles`, an empty mask all."""
    selected = losses.gather(1, styles[:, None])[:, 0]
    return torch.where(masks.amax(dim=(1, 2, 3)) > 0, selected, losses.mean(dim=1)).mean()


def _compute_cross_entropy(logits: Tensor, masks: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, masks.expand_as(logits), reduction="none")


def _compute_overlap(
    logits: Tensor, masks: Tensor, weights: Tensor | None, dims: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return the soft intersection, and the sum of both areas."""
    probabilities = logits.sigmoid()
    predicted = probabilities if weights is None else probabilities * weights
    return (probabilities * masks).sum(dim=dims), (predicted + masks).sum(dim=dims)


LOSSES = {"dice": compute_dice_loss, "jaccard_and_cross_entropy": compute_jaccard_bce_loss}
