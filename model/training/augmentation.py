"""Augmenting whole batches on their device. Sampling the random parameters is separate from applying them.

Coordinates run from -1 to 1, and a sampling grid is (N, size, size, 2). Random values are uniform in [-1, 1).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dermprep.model.data.scaling import Scaling, find_rgb_slice
from dermprep.model.training.batches import Batch
from dermprep.model.training.crops import can_paste, create_crop_affine, paste_lesions

# The limits of color jitter, as natural logarithms of a gain.
MAX_LOG_CONTRAST = 0.18
MAX_LOG_SATURATION = 0.18
MAX_LOG_BRIGHTNESS = 0.1
MAX_LOG_TINT = 0.03
CHANNEL_DROPOUT_PROBABILITY = 0.15  # of each stored channel other than RGB
MEAN_LOG_PASTE_SHRINK = 1.0
MAX_LOG_PASTE_SHRINK_OFFSET = 0.4
MAX_PASTE_SHIFT = 0.4  # as a fraction of half the image size


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What is applied in addition to random flips and rotations.

    Attributes
    ----------
    log_zoom_range, max_log_aspect
        Limits of the field of view and of the aspect ratio, as natural logarithms.
    max_shift
        As a fraction of half the image size.
    color_jitter
        Whether to apply color jitter and channel dropout.
    max_shading
        The steepest slope of the illumination's logarithm.
    max_noise_std
        Of Gaussian noise, in units of the standardized channels.
    two_lesion_probability, no_lesion_probability
        Of resampling an image to show two lesions, or only skin. Training sets lack both cases.
    crop_probability, box_probability, paste_probability
        Of a crop around the lesion, of a crop that is a box prompt, and of shrinking the lesion onto the skin of
        another image in the batch. Each overrides the settings above, except for color, shading and noise.
    """

    log_zoom_range: tuple[float, float] = (0.0, 0.0)
    max_log_aspect: float = 0.0
    max_shift: float = 0.0
    color_jitter: bool = False
    max_shading: float = 0.0
    max_noise_std: float = 0.0
    two_lesion_probability: float = 0.0
    no_lesion_probability: float = 0.0
    crop_probability: float = 0.0
    box_probability: float = 0.0
    paste_probability: float = 0.0


AUGMENTATIONS = {
    "flips_and_rotations": Augmentation(),
    "strong": Augmentation(log_zoom_range=(-0.25, 0.15), max_log_aspect=0.15, max_shift=0.08, color_jitter=True),
    "other_clinics": Augmentation(
        log_zoom_range=(-0.45, 0.5),
        max_log_aspect=0.15,
        max_shift=0.08,
        color_jitter=True,
        max_shading=0.25,
        max_noise_std=0.08,
        two_lesion_probability=0.06,
        no_lesion_probability=0.065,
    ),
}
AUGMENTATIONS["all_scales"] = replace(
    AUGMENTATIONS["other_clinics"], crop_probability=0.2, box_probability=0.25, paste_probability=0.08
)


class AugmentationParameters(NamedTuple):
    """The random parameters of one batch. All but `affine` are random values, or None if unused."""

    affine: Tensor  # (N, 2, 3), from output to input coordinates
    color: Tensor | None  # (N, 6 + 2 C)
    illumination: Tensor | None  # (N, 5)
    lesion_count: Tensor | None  # (N, 8)
    scale: Tensor | None = None  # (N, 12)


class Augmenter:
    """Applies an `Augmentation` to batches that `scaling` has normalized, with no host synchronization."""

    def __init__(self, augmentation: Augmentation, scaling: Scaling, device: torch.device) -> None:
        names = scaling.channel_names
        self.augmentation = augmentation
        self.device = device
        self.channel_count = len(names)
        self.rgb_slice = find_rgb_slice(names)
        # The tensor channels of one stored channel share the random values of its first.
        self.first_indices = torch.tensor([names.index(name) for name in names], device=device)
        self.mean = torch.tensor(scaling.mean, device=device)[:, None, None]
        self.std = torch.tensor(scaling.std, device=device)[:, None, None]

    def sample_parameters(self, batch_size: int, generator: torch.Generator) -> AugmentationParameters:
        """Draw the parameters for `batch_size` images from `generator`."""

        def sample_uniform(column_count: int) -> Tensor:
            return torch.rand(batch_size, column_count, generator=generator, device=self.device) * 2 - 1

        settings = self.augmentation
        changes_lesion_count = settings.two_lesion_probability or settings.no_lesion_probability
        changes_scale = settings.crop_probability or settings.box_probability or settings.paste_probability
        random_values = sample_uniform(12 + 2 * self.channel_count)
        return AugmentationParameters(
            affine=self._create_affine(random_values[:, :6]),
            color=random_values[:, 6:] if settings.color_jitter else None,
            illumination=sample_uniform(5) if settings.max_shading or settings.max_noise_std else None,
            lesion_count=sample_uniform(8) if changes_lesion_count else None,
            scale=sample_uniform(12) if changes_scale else None,
        )

    def transform_batch(self, batch: Batch, parameters: AugmentationParameters, size: int) -> Batch:
        """Return the augmented `batch` in float32, with a height and width of `size`."""
        pixel_centers = _create_pixel_centers(size, self.device)
        if parameters.scale is None:
            batch = _resample_batch(batch, self._create_grid(pixel_centers, parameters, batch.targets))
        else:
            batch = self._resample_at_random_scales(batch, parameters, parameters.scale, size)
        inputs = batch.inputs
        if parameters.color is not None:
            inputs = self._jitter_color(inputs, parameters.color[..., None, None])
        if parameters.illumination is not None and self.rgb_slice:
            inputs[:, self.rgb_slice] = self._add_shading_and_noise(
                inputs[:, self.rgb_slice], pixel_centers, parameters.illumination[..., None, None]
            )
        return batch._replace(inputs=inputs)

    def _resample_at_random_scales(
        self, batch: Batch, parameters: AugmentationParameters, random_values: Tensor, size: int
    ) -> Batch:
        """Replace some images by crops, box prompts or pasted lesions. Supersampling by 2 limits aliasing."""
        settings = self.augmentation
        selector, angle, flip = random_values[:, :3].T
        crop_values, patch_values = random_values[:, 3:].split([5, 4], dim=1)
        selector = (selector + 1) / 2
        has_lesion = batch.targets.amax(dim=(1, 2, 3)) > 0.5
        is_prompted = has_lesion & (selector < settings.box_probability)
        is_cropped = has_lesion & (selector < settings.box_probability + settings.crop_probability)
        rotation = _create_rotation(angle, flip)
        pixel_centers = _create_pixel_centers(2 * size, self.device)

        def create_affine_grid(affine: Tensor) -> Tensor:
            return _apply_affine(affine, pixel_centers[:, None], pixel_centers[:, None, None])

        others = batch.map_tensors(lambda tensor: tensor.roll(1, dims=0))
        patch_grid = _tile_border_patch(create_affine_grid(parameters.affine), patch_values[:, None, None])
        backgrounds = _resample_batch(others, patch_grid, pooling=2)
        is_pasted = (selector > 1 - settings.paste_probability) & can_paste(batch.targets)
        is_pasted &= backgrounds.targets.amax(dim=(1, 2, 3)) == 0
        shrink = (MEAN_LOG_PASTE_SHRINK + MAX_LOG_PASTE_SHRINK_OFFSET * crop_values[:, :1, None]).exp()
        paste_affine = torch.cat([rotation, MAX_PASTE_SHIFT * crop_values[:, 1:3, None]], dim=2) * shrink
        crop_affine = create_crop_affine(batch.targets, rotation, is_prompted, crop_values)

        grid = torch.where(
            (is_cropped | is_pasted).view(-1, 1, 1, 1),
            create_affine_grid(torch.where(is_pasted.view(-1, 1, 1), paste_affine, crop_affine)),
            self._create_grid(pixel_centers, parameters, batch.targets),
        )
        batch = _resample_batch(batch, grid, pooling=2)
        pasted_inputs = paste_lesions(batch.inputs, batch.targets, backgrounds.inputs)
        inputs = torch.where(is_pasted.view(-1, 1, 1, 1), pasted_inputs, batch.inputs)
        return batch._replace(inputs=inputs, is_prompted=is_prompted)

    def _create_affine(self, random_values: Tensor) -> Tensor:
        settings = self.augmentation
        angle, flip, zoom, aspect, shift_x, shift_y = random_values.T
        low, high = settings.log_zoom_range
        log_zoom = (low + high + zoom * (high - low)) / 2
        scale_x = (log_zoom + settings.max_log_aspect / 2 * aspect).exp()
        scale_y = (log_zoom - settings.max_log_aspect / 2 * aspect).exp()
        linear = torch.stack([scale_x, scale_y], dim=1)[..., None] * _create_rotation(angle, flip)
        return torch.cat([linear, torch.stack([shift_x, shift_y], dim=1)[..., None] * settings.max_shift], dim=2)

    def _create_grid(self, pixel_centers: Tensor, parameters: AugmentationParameters, masks: Tensor) -> Tensor:
        x = pixel_centers[:, None]
        y = pixel_centers[:, None, None]
        grid = _apply_affine(parameters.affine, x, y)
        if parameters.lesion_count is None:
            return grid
        selector, mirror_values, patch_values = parameters.lesion_count[:, None, None].split([1, 3, 4], dim=-1)
        selector = (selector + 1) / 2
        patch_grid = _tile_border_patch(grid, patch_values)
        is_patch_empty = _sample_grid(masks, patch_grid).amax(dim=(1, 2, 3), keepdim=True) == 0
        mirrored_grid = _apply_affine(parameters.affine, *_mirror_coordinates(x, y, mirror_values))
        grid = torch.where(selector < self.augmentation.two_lesion_probability, mirrored_grid, grid)
        return torch.where(is_patch_empty & (selector > 1 - self.augmentation.no_lesion_probability), patch_grid, grid)

    def _add_shading_and_noise(self, rgb: Tensor, pixel_centers: Tensor, random_values: Tensor) -> Tensor:
        """Multiply standardized `rgb` by a gradient and a vignette, and add sensor noise."""
        slope_x, slope_y, vignette, strength, noise = random_values.split(1, dim=1)
        x = pixel_centers
        y = pixel_centers[:, None]
        profile = slope_x * x + slope_y * y - (0.2 + vignette / 2) * (x**2 + y**2)
        illumination = (self.augmentation.max_shading * (strength + 1) / 2 * profile).exp()
        mean = self.mean[self.rgb_slice]
        std = self.std[self.rgb_slice]
        rgb = (((rgb * std + mean) * illumination).clamp_(0, 1) - mean) / std
        return rgb + torch.randn_like(illumination) * (self.augmentation.max_noise_std * ((noise + 1) / 2) ** 2)

    def _jitter_color(self, inputs: Tensor, random_values: Tensor) -> Tensor:
        # Derived channels cannot be recomputed from the jittered RGB, so each gets an independent gain.
        gain_values, dropout_values = random_values[:, 6:].chunk(2, dim=1)
        gain = (MAX_LOG_CONTRAST * gain_values[:, self.first_indices]).exp()
        if self.rgb_slice is None:
            return inputs * gain
        is_kept = dropout_values[:, self.first_indices] > 2 * CHANNEL_DROPOUT_PROBABILITY - 1
        outputs = inputs * (gain * is_kept)
        mean = self.mean[self.rgb_slice]
        std = self.std[self.rgb_slice]
        contrast, saturation, brightness = random_values[:, :3].chunk(3, dim=1)
        rgb = inputs[:, self.rgb_slice] * std + mean
        rgb = torch.lerp(rgb.mean(dim=(2, 3), keepdim=True), rgb, (MAX_LOG_CONTRAST * contrast).exp())
        rgb = torch.lerp(rgb.mean(dim=1, keepdim=True), rgb, (MAX_LOG_SATURATION * saturation).exp())
        rgb = (rgb * (MAX_LOG_BRIGHTNESS * brightness + MAX_LOG_TINT * random_values[:, 3:6]).exp()).clamp_(0, 1)
        outputs[:, self.rgb_slice] = (rgb - mean) / std
        return outputs


def _create_pixel_centers(size: int, device: torch.device) -> Tensor:
    return (torch.arange(size, device=device) * 2 + 1) / size - 1


def _create_rotation(angle: Tensor, flip: Tensor) -> Tensor:
    """Return (N, 2, 2) rotations by `angle` half turns, with a reflection where `flip` is negative."""
    cos = (angle * math.pi).cos()
    sin = (angle * math.pi).sin()
    flip_sign = torch.ones_like(flip).copysign(flip)
    return torch.stack([cos * flip_sign, -sin, sin * flip_sign, cos], dim=1).view(-1, 2, 2)


def _apply_affine(affine: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the sampling grid of the (N, 2, 3) `affine`. `x` and `y` broadcast to (N, size, size, 1)."""
    affine = affine[:, None, None]
    return affine[..., 0] * x + (affine[..., 1] * y + affine[..., 2])


def _resample_batch(batch: Batch, grid: Tensor, pooling: int = 1) -> Batch:
    """Sample the images of `batch` at `grid`, and average blocks of `pooling` x `pooling` pixels."""

    def resample_images(images: Tensor) -> Tensor:
        sampled = _sample_grid(images, grid)
        return sampled if pooling == 1 else torch.nn.functional.avg_pool2d(sampled, pooling)

    return batch.map_tensors(lambda tensor: resample_images(tensor) if tensor.ndim == 4 else tensor)


def _mirror_coordinates(x: Tensor, y: Tensor, random_values: Tensor) -> tuple[Tensor, Tensor]:
    """Reflect coordinates about a random line, so that a smaller copy of the image lies on each side of it."""
    angle, offset, zoom = random_values.split(1, dim=-1)
    cos = (angle * math.pi).cos()
    sin = (angle * math.pi).sin()
    normal = x * cos + y * sin + 0.15 * offset
    tangent = y * cos - x * sin
    scale = 1.65 + 0.35 * zoom
    return (normal.abs() - 0.5) * scale, tangent * scale


def _tile_border_patch(grid: Tensor, random_values: Tensor) -> Tensor:
    """Map `grid` into a random patch at the image's border, which is upscaled or tiled with reflection."""
    size, direction, zoom = random_values.split([1, 2, 1], dim=-1)
    half_size = 0.3 + 0.1 * size
    center = direction / direction.abs().amax(dim=-1, keepdim=True).clamp(min=1e-6) * (1 - half_size)
    scaled_grid = grid * half_size ** (-(zoom + 1) / 2)
    return center + half_size * (1 - (torch.remainder(scaled_grid + 1, 4) - 2).abs())


def _sample_grid(images: Tensor, grid: Tensor) -> Tensor:
    # Clamping to the outermost pixel centers equals `padding_mode="border"`, which MPS may lack.
    limit = 1 - 1 / images.shape[-1]
    return torch.nn.functional.grid_sample(images.float(), grid.clamp(-limit, limit), align_corners=False)
