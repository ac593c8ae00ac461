"""The closed-form channels: the color bands R' and V*, and the optical-density image GRAY.

References
----------
.. [1] Abhishek, Hamarneh and Drew, "Illumination-based Transformations Improve Skin Lesion Segmentation in Dermoscopic
       Images", 2020.
"""

import numpy as np

from dermprep.pipeline.jit import jit_compile

LOG_TABLE = np.log(np.maximum(np.arange(256), 1.0))  # ln(max(value, 1)) for each 8-bit value


@jit_compile
def compute_hsv_value(rgb: np.ndarray) -> np.ndarray:
    """Return the V of HSV, max(R, G, B), of a uint8 (H, W, 3) image, as uint8 (H, W)."""
    samples = rgb.reshape(-1)
    output = np.empty(samples.size // 3, np.uint8)
    for i in range(output.size):
        output[i] = max(samples[3 * i], samples[3 * i + 1], samples[3 * i + 2])
    return output.reshape(rgb.shape[:2])


@jit_compile
def compute_normalized_red(rgb: np.ndarray) -> np.ndarray:
    """Return R' = R / (R + G + B) of a uint8 (H, W, 3) image, as float32 (H, W). It is 1/3 for black."""
    samples = rgb.reshape(-1)
    output = np.empty(samples.size // 3, np.float32)
    for i in range(output.size):
        total = np.float32(samples[3 * i] + samples[3 * i + 1] + samples[3 * i + 2])
        output[i] = np.float32(samples[3 * i]) / total if total > 0 else np.float32(1 / 3)
    return output.reshape(rgb.shape[:2])


def compute_inverted_value(rgb: np.ndarray) -> np.ndarray:
    """Return V* = 1 - V of a uint8 (H, W, 3) image, as float32 (H, W) in 0..1."""
    return ~compute_hsv_value(rgb) / np.float32(255)


def compute_density_gray(rgb: np.ndarray) -> np.ndarray:
    """Return GRAY, the first principal component of the optical densities -ln(RGB), signed so that pigment is bright.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array

    Returns
    -------
    (H, W) float32 array
        Has zero mean.
    """
    pixels = rgb.reshape(-1, 3)
    mean, scatter = _compute_log_moments(pixels, LOG_TABLE)
    principal_axis = np.linalg.eigh(scatter)[1][:, -1]
    weights = -principal_axis if principal_axis.sum() > 0 else principal_axis  # density is the negative logarithm
    return _sum_lookup_tables(pixels, (LOG_TABLE - mean[:, None]) * weights[:, None]).reshape(rgb.shape[:2])


@jit_compile
def _compute_log_moments(pixels: np.ndarray, log_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3,) mean and the (3, 3) scatter matrix of the logarithms of (N, 3) `pixels`."""
    # Subtracting the first pixel makes the scatter of a constant image exactly zero.
    r0 = log_table[pixels[0, 0]]
    g0 = log_table[pixels[0, 1]]
    b0 = log_table[pixels[0, 2]]
    sum_r = sum_g = sum_b = rr = rg = rb = gg = gb = bb = 0.0
    n = len(pixels)
    for i in range(n):
        r, g, b = log_table[pixels[i, 0]] - r0, log_table[pixels[i, 1]] - g0, log_table[pixels[i, 2]] - b0
        sum_r += r
        sum_g += g
        sum_b += b
        rr += r * r
        rg += r * g
        rb += r * b
        gg += g * g
        gb += g * b
        bb += b * b
    rr = rr - sum_r * sum_r / n
    rg = rg - sum_r * sum_g / n
    rb = rb - sum_r * sum_b / n
    gg = gg - sum_g * sum_g / n
    gb = gb - sum_g * sum_b / n
    bb = bb - sum_b * sum_b / n
    mean = np.array((r0 + sum_r / n, g0 + sum_g / n, b0 + sum_b / n))
    return mean, np.array(((rr, rg, rb), (rg, gg, gb), (rb, gb, bb)))


@jit_compile
def _sum_lookup_tables(pixels: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Look up each color of (N, 3) `pixels` in its row of the (3, 256) `tables`, and sum over the colors."""
    output = np.empty(len(pixels), np.float32)
    for i in range(len(pixels)):
        output[i] = tables[0, pixels[i, 0]] + tables[1, pixels[i, 1]] + tables[2, pixels[i, 2]]
    return output
