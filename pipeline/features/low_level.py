"""Low-level color and texture statistics of a lesion, and the stored feature vector that includes them."""

import numpy as np

from dermprep.pipeline.channels.bands import LOG_TABLE
from dermprep.pipeline.channels.illumination import fit_illumination
from dermprep.pipeline.features.intuitive import Lesion
from dermprep.pipeline.features.names import STORED, TEXTURE_SCALES
from dermprep.pipeline.images.resize import resize_area
from dermprep.pipeline.masks.morphology import dilate_mask, find_largest_region

MIN_LESION_AREA = 100  # pixels
ZONE_SAMPLE_COUNT = 5000  # a larger zone is subsampled to about this many pixels
# The optical density of each 8-bit value. The offset keeps black finite, and limits the noise near it.
_DENSITY_TABLE = (LOG_TABLE[255] - np.log(np.arange(256) + 4.0)).astype(np.float32)
_OPPONENT_MATRIX = np.array([[1 / 3, 1 / 3, 1 / 3], [-1, 1, 0], [0, -1, 1]], np.float32)


def compute_stored_features(rgb: np.ndarray, mask: np.ndarray | None, predicted: bool = False) -> np.ndarray:
    """Compute one row of a store's `features` array.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array
    mask : (H, W) bool array or None
    predicted : bool
        Whether `mask` is a prediction. It is the first value of the result.

    Returns
    -------
    float64 array
        The values of `STORED`. The measurements are NaN if `extract_lesion` returns None.
    """
    values = np.full(len(STORED), np.nan)
    values[0] = np.nan if mask is None else predicted
    if lesion := extract_lesion(rgb, mask):
        zones = LesionZones(lesion)
        corrected_rgb = np.array(fit_illumination(rgb).correct_image(rgb)[lesion.crop_slices])
        statistics = zones.compute_statistics(lesion.rgb), zones.compute_statistics(corrected_rgb)
        values[1:] = np.concatenate([lesion.compute_intuitive_features(), lesion.compute_harmonics(), *statistics])
    return values


def extract_lesion(rgb: np.ndarray, mask: np.ndarray | None) -> Lesion | None:
    """Return the largest region of `mask` with its holes filled, or None if that is below `MIN_LESION_AREA`."""
    region = None if mask is None else find_largest_region(mask)
    return None if region is None or np.count_nonzero(region) < MIN_LESION_AREA else Lesion(rgb, region)


class LesionZones:
    """Sampled pixel indices in a lesion's crop: of the lesion, its core, its rim, and a ring of surrounding skin."""

    def __init__(self, lesion: Lesion) -> None:
        mask = lesion.mask
        core = ~dilate_mask(~mask, lesion.radius / 4)
        skin = dilate_mask(mask, lesion.radius / 2) & ~dilate_mask(mask, lesion.radius / 8)
        self._lesion_indices = _sample_indices(mask)
        self._contrast_indices = [_sample_indices(zone) for zone in (skin, core, mask & ~core)]
        mask_image = mask.view(np.uint8) * np.uint8(255)
        self._masks_by_scale = {scale: _downscale_image(mask_image, scale) > 127 for scale in TEXTURE_SCALES}

    def compute_statistics(self, rgb: np.ndarray) -> np.ndarray:
        """Return the features of `rgb`, a uint8 image with the shape of the crop, in the order of `LOW_LEVEL_NAMES`."""
        pixels = rgb.reshape(-1, 3)
        samples = np.ascontiguousarray(pixels[self._lesion_indices].T)
        value = samples.max(axis=0).astype(np.float32)
        saturation = (value - samples.min(axis=0)) / np.maximum(value, 1)
        opponents = _compute_opponent_colors(pixels[self._lesion_indices])
        colors = np.vstack([samples / np.float32(255), saturation, opponents])
        mean = colors.mean(axis=1, dtype=float)
        centered = colors - mean[:, None]
        std = np.sqrt((centered * centered).mean(axis=1))
        skewness = (centered * centered * centered).mean(axis=1) / np.maximum(std, 1e-3) ** 3
        tail_count = len(self._lesion_indices) // 20  # for the 5th and 95th percentiles
        low, high = np.sort(colors)[:, [tail_count, -1 - tail_count]].T
        skin, core, rim = (
            _compute_row_means(_compute_opponent_colors(pixels[indices])) for indices in self._contrast_indices
        )
        entropies = [_compute_joint_entropy(samples >> 4), _compute_joint_entropy(np.floor(opponents[1:] * 20))]
        textures = [
            _measure_texture(_downscale_image(rgb, scale), mask) for scale, mask in self._masks_by_scale.items()
        ]
        return np.concatenate([mean, std, low, high, skewness, mean[-3:] - skin, core - rim, entropies, *textures])


def _sample_indices(mask: np.ndarray) -> np.ndarray:
    """Return the flat indices of `mask`, subsampled with an odd stride."""
    indices = np.flatnonzero(mask)
    return indices[:: len(indices) // ZONE_SAMPLE_COUNT | 1]


def _downscale_image(pixels: np.ndarray, factor: int) -> np.ndarray:
    height, width = (max(round(size / factor), 1) for size in pixels.shape[:2])
    return resize_area(pixels, height, width)


def _compute_opponent_colors(pixels: np.ndarray) -> np.ndarray:
    """Return the darkness, redness and yellowness of (N, 3) `pixels`, as (3, N) optical densities."""
    return _OPPONENT_MATRIX @ _DENSITY_TABLE.take(pixels).T


def _compute_row_means(values: np.ndarray) -> np.ndarray:
    """Return the means of (C, N) `values`, which are NaN if N is 0."""
    return values.mean(axis=1, dtype=float) if values.size else np.full(len(values), np.nan)


def _compute_joint_entropy(bin_indices: np.ndarray) -> float:
    """Return the entropy in nats of the columns of (C, N) `bin_indices`."""
    counts = np.unique(1024.0 ** np.arange(len(bin_indices)) @ bin_indices, return_counts=True)[1]
    probabilities = counts / counts.sum()
    return float(-probabilities @ np.log(probabilities))


def _measure_texture(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the logarithm of each opponent color's mean Roberts cross gradient inside `mask`."""
    is_interior = np.zeros(mask.shape, bool)
    is_interior[:-1, :-1] = mask[:-1, :-1] & mask[1:, :-1] & mask[:-1, 1:] & mask[1:, 1:]
    indices = _sample_indices(is_interior)
    width = mask.shape[1]
    pixels = rgb.reshape(-1, 3)
    top_left, bottom_right, top_right, bottom_left = (
        _compute_opponent_colors(pixels.take(indices + offset, axis=0)) for offset in (0, width + 1, 1, width)
    )
    gradients = np.sqrt((top_left - bottom_right) ** 2 + (top_right - bottom_left) ** 2)
    return np.log(_compute_row_means(gradients) + 1e-3)
