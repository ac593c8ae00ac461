"""Synthetic lesion images, for the demo, the tests and the figures in the docs."""

from pathlib import Path

import numpy as np
from PIL import Image

# Absorbance in R, G and B per unit of concentration.
_MELANIN_ABSORBANCE = (0.5, 0.8, 1.05)
_HEMOGLOBIN_ABSORBANCE = (0.05, 0.6, 0.45)


def generate_lesion(seed: int, height: int = 192, width: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 (H, W, 3) image of a lesion on unevenly illuminated skin, and its boolean (H, W) mask."""
    rng = np.random.default_rng(seed)
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")

    def generate_noise(grid_size: int) -> np.ndarray:
        grid = Image.fromarray(rng.normal(size=(grid_size, grid_size)).astype(np.float32))
        return np.asarray(grid.resize((width, height), Image.Resampling.BICUBIC))

    dx = (x - rng.uniform(-0.25, 0.25)) * width / height
    dy = y - rng.uniform(-0.25, 0.25)
    polar_angle = np.arctan2(dy, dx)
    harmonics = sum(rng.uniform(0, 0.3 / k) * np.cos(k * polar_angle + rng.uniform(0, 7)) for k in range(2, 8))
    signed_distance = rng.uniform(0.3, 0.65) * (1 + harmonics) - np.hypot(dx, dy)
    soft_mask = 1 / (1 + np.exp(-signed_distance / rng.uniform(0.01, 0.05)))
    melanin = rng.uniform(0.1, 0.45) + 0.03 * generate_noise(24)
    melanin = melanin + soft_mask * rng.uniform(0.5, 1.4) * (1 + 0.2 * generate_noise(12))
    hemoglobin = rng.uniform(0.1, 0.3) + 0.03 * generate_noise(8)
    # The Beer-Lambert law.
    reflectance = np.exp(-melanin[..., None] * _MELANIN_ABSORBANCE - hemoglobin[..., None] * _HEMOGLOBIN_ABSORBANCE)
    illumination = 0.9 + rng.uniform(-0.12, 0.12) * x + rng.uniform(-0.12, 0.12) * y
    illumination = illumination - rng.uniform(0, 0.15) * (x * x + y * y)
    pixels = 255 * reflectance * illumination[..., None] + rng.normal(0, 1.5, (height, width, 3))
    return pixels.clip(0, 255).round().astype(np.uint8), signed_distance > 0


def write_lesions(directory: Path, count: int, first_seed: int = 0, height: int = 192, width: int = 256) -> Path:
    """Write ``images/lesion_<seed>.jpg`` and ``masks/lesion_<seed>.png`` for `count` seeds, and return `directory`."""
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        rgb, mask = generate_lesion(seed, height, width)
        Image.fromarray(rgb).save(directory / "images" / f"lesion_{seed:04}.jpg", quality=92)
        Image.fromarray(mask).convert("L").save(directory / "masks" / f"lesion_{seed:04}.png")
    return directory
