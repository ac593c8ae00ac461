"""Illumination correction (Amelard, Glaister, Wong and Clausi 2014) and area averaging in NumPy and Python."""

import numpy as np

MODEL_SIZE = 64


def resize_area(pixels, height, width):
    """Resize uint8 (H, W, ...) `pixels` by area averaging."""

    def compute_overlaps(input_size, output_size):
        edges = np.arange(output_size + 1)[:, None] * input_size
        return np.diff(np.clip(edges - np.arange(input_size) * output_size, 0, output_size), axis=0).astype(float)

    y_weights, x_weights = compute_overlaps(pixels.shape[0], height), compute_overlaps(pixels.shape[1], width)
    sums = np.einsum("yi,ij...,xj->yx...", y_weights, pixels.astype(float), x_weights, optimize=True)
    return np.floor(sums / (pixels.shape[0] * pixels.shape[1]) + 0.5).astype(np.uint8)


def estimate_illumination(value):
    """Return the Monte Carlo estimate of the illumination, from the (64, 64) V channel in 0..1."""
    rng = np.random.RandomState(0)
    offsets = rng.randint(-4, 5, (2, MODEL_SIZE, MODEL_SIZE, 16))
    uniform_samples = 1 - rng.random_sample((MODEL_SIZE, MODEL_SIZE, 16))
    log_value = np.log(np.maximum(value, 1 / 255))
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(log_value, 1, mode="edge"), (3, 3))
    mirrored = np.pad(np.arange(MODEL_SIZE), 4, mode="reflect")
    y, x = mirrored[np.mgrid[:MODEL_SIZE, :MODEL_SIZE][..., None] + offsets + 4]
    variance = np.maximum(patches.var(axis=(2, 3)), 1e-4)[..., None]
    probabilities = np.exp(-((patches[y, x] - patches[:, :, None]) ** 2).mean(axis=(3, 4)) / (2 * variance))
    weights = np.where(uniform_samples < probabilities, probabilities, 0)
    return np.exp((log_value + (weights * log_value[y, x]).sum(axis=2)) / (1 + weights.sum(axis=2)))


def segment_regions(rgb, q=256):
    """Return the (H, W) labels of Statistical Region Merging (Nock and Nielsen 2004)."""
    height, width = rgb.shape[:2]
    pixels = rgb.reshape(-1, 3).astype(float)
    pairs = []
    for i in range(len(pixels)):
        pairs += [(i, i + 1)] * (i % width < width - 1) + [(i, i + width)] * (i // width < height - 1)
    pairs.sort(key=lambda pair: np.abs(pixels[pair[0]] - pixels[pair[1]]).max())
    labels, sums, sizes = np.arange(len(pixels)), pixels.copy(), np.ones(len(pixels))

    def compute_squared_bound(n):
        return 256**2 / (2 * q * n) * (min(256, n) * np.log(1 + n) + 2 * np.log(6 * len(pixels)))

    for i, j in pairs:
        a, b = labels[i], labels[j]
        if (
            a != b
            and (
                (sums[a] / sizes[a] - sums[b] / sizes[b]) ** 2
                < compute_squared_bound(sizes[a]) + compute_squared_bound(sizes[b])
            ).all()
        ):
            labels[labels == b] = a
            sums[a] += sums[b]
            sizes[a] += sizes[b]
    return labels.reshape(height, width)


def create_quadratic_basis(height, width):
    y, x = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij")
    return np.stack([x * x, x * y, y * y, x, y, np.ones_like(x)], axis=-1)


def compute_corrected_value(rgb):
    """Return the corrected V of a uint8 (H, W, 3) image, as (H, W) in 0..1."""
    value, resized_rgb = rgb.max(axis=2) / 255, resize_area(rgb, MODEL_SIZE, MODEL_SIZE)
    resized_value, is_bright = resized_rgb.max(axis=2) / 255, resized_rgb.max(axis=2) >= 40
    corners = np.ones((MODEL_SIZE, MODEL_SIZE), bool)
    corners[10:-10] = corners[:, 10:-10] = False
    corners &= is_bright
    labels = segment_regions(resized_rgb)
    skin = np.isin(labels, labels[corners]) & is_bright
    if skin.mean() < 0.25:
        return value
    coefficients = np.linalg.lstsq(
        create_quadratic_basis(MODEL_SIZE, MODEL_SIZE)[skin], estimate_illumination(resized_value)[skin]
    )[0]
    surface = np.maximum(create_quadratic_basis(MODEL_SIZE, MODEL_SIZE) @ coefficients, 0.05)
    before, after = resized_value[corners], (resized_value / surface)[corners]
    if after.std() / after.mean() > before.std() / before.mean():
        return value
    return np.clip(
        value / np.maximum(create_quadratic_basis(*value.shape) @ coefficients, 0.05) * surface[skin].mean(), 0, 1
    )
