"""Augmentations that change a lesion's scale: crops around it, box prompts, and pasting it onto other skin.

Coordinates run from -1 to 1, and random values are uniform in [-1, 1). Nothing here synchronizes with the host.
"""

import torch
from torch import Tensor, nn

from dermprep.model.recipes import BOX_CROP_SCALE, MAX_BOX_ERROR

LOG_CROP_SCALE_RANGE = (0.35, 1.35)  # of a crop's size over the lesion's longer side
MAX_CROP_SHIFT = 0.2  # as a fraction of half the crop's size
MIN_HALF_EXTENT = 0.02
MAX_PASTED_AREA_FRACTION = 0.4  # a larger lesion leaves too little skin around it to measure
_EXTENT_GRID_SIZE = 128
_BLEND_KERNEL_SIZE = 9


def create_crop_affine(masks: Tensor, rotation: Tensor, is_prompted: Tensor, random_values: Tensor) -> Tensor:
    """Return the (N, 2, 3) matrices from the coordinates of a crop around each lesion to those of its image.

    Parameters
    ----------
    masks
        (N, K, S, S) targets. The result for an empty one is finite, and meaningless.
    rotation
        (N, 2, 2) orthogonal matrices, along whose columns the crops are aligned.
    is_prompted
        (N,). Where true, the crop is that of a box prompt: the lesion's bounding box with an error on each edge,
        enlarged by `BOX_CROP_SCALE`. Elsewhere it is a square of random size.
    random_values
        (N, 5).
    """
    low, high = _measure_extents(masks, rotation)
    center = (low + high) / 2
    half_extent = ((high - low) / 2).clamp(min=MIN_HALF_EXTENT)
    strength, first, second = random_values.split([1, 2, 2], dim=1)

    max_error = MAX_BOX_ERROR * (0.65 + 0.35 * strength) * half_extent
    box_center = center + max_error * (first + second)
    box_half_size = (half_extent + max_error * (second - first)) * BOX_CROP_SCALE

    min_log, max_log = LOG_CROP_SCALE_RANGE
    scale = ((min_log + max_log + strength * (max_log - min_log)) / 2).exp()
    square_half_size = (half_extent.amax(dim=1, keepdim=True) * scale).clamp(max=1)
    square_center = (center + MAX_CROP_SHIFT * square_half_size * first).clamp(
        square_half_size - 1, 1 - square_half_size
    )

    half_size = torch.where(is_prompted[:, None], box_half_size, square_half_size)
    crop_center = torch.where(is_prompted[:, None], box_center, square_center)
    return rotation @ torch.cat([torch.diag_embed(half_size), crop_center[..., None]], dim=2)


def can_paste(masks: Tensor) -> Tensor:
    """Return whether each of the (N, K, S, S) `masks` is small and clear of its image's border, as (N,)."""
    foreground = masks.float().amax(dim=1)
    border = torch.cat([foreground[:, 0], foreground[:, -1], foreground[..., 0], foreground[..., -1]], dim=1)
    return (border.amax(dim=1) == 0) & (foreground.mean(dim=(1, 2)) < MAX_PASTED_AREA_FRACTION)


def paste_lesions(inputs: Tensor, masks: Tensor, backgrounds: Tensor) -> Tensor:
    """Add to `backgrounds` each lesion's difference from the skin around it, with a feathered edge.

    `inputs` and `backgrounds` are (N, C, H, W), and `masks` is (N, K, H, W).
    """
    foreground = masks.amax(dim=1, keepdim=True)
    blurred = nn.functional.avg_pool2d(foreground, _BLEND_KERNEL_SIZE, 1, _BLEND_KERNEL_SIZE // 2)
    ring = ((blurred > 0) & (blurred < 0.15)).float()
    skin = (inputs * ring).sum(dim=(2, 3), keepdim=True) / ring.sum(dim=(2, 3), keepdim=True).clamp(min=1)
    return backgrounds + (2 * blurred).clamp(max=1) * (inputs - skin)


def _measure_extents(masks: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, 2) minimum and maximum coordinates of each mask along the columns of its `rotation`."""
    size = min(_EXTENT_GRID_SIZE, masks.shape[-1])
    foreground = nn.functional.interpolate(masks.float().amax(dim=1, keepdim=True), size, mode="bilinear") >= 0.5
    pixel_centers = (torch.arange(size, device=masks.device) * 2 + 1) / size - 1
    points = torch.stack(torch.meshgrid(pixel_centers, pixel_centers, indexing="xy"), dim=-1).view(1, -1, 2)
    coordinates = points @ rotation
    is_background = ~foreground.view(len(masks), -1, 1)
    low = coordinates.masked_fill(is_background, 2).amin(dim=1)
    high = coordinates.masked_fill(is_background, -2).amax(dim=1)
    return low - 1 / size, high + 1 / size
