"""The ten channels of Abhishek, Hamarneh and Drew (2020) in NumPy and scikit-image. `rgb` is uint8 (H, W, 3)."""

import numpy as np
from skimage.color import hsv2rgb, rgb2hsv
from skimage.exposure import match_histograms


def compute_log_rgb(rgb):
    return np.log(np.maximum(rgb.astype(float), 1))


def compute_log_chromaticity(rgb):
    r, g, b = np.moveaxis(compute_log_rgb(rgb), 2, 0)
    return (r - g) / np.sqrt(2), (r + g - 2 * b) / np.sqrt(6)


def project_chromaticity(chi, degrees):
    return chi[0] * np.cos(np.radians(degrees)) + chi[1] * np.sin(np.radians(degrees))


def compute_trimmed_entropy(values):
    """Return the entropy of the middle 90% of `values`, binned by Scott's rule."""
    low, high = np.percentile(values, [5, 95])
    trimmed = values[(values > low) & (values < high)]
    std = trimmed.std() if trimmed.size else 0
    if std < 1e-9:
        return 0.0
    counts = np.bincount(((trimmed - trimmed.min()) / (3.5 * std * trimmed.size ** (-1 / 3))).astype(int))
    probabilities = counts[counts > 0] / trimmed.size
    return -np.sum(probabilities * np.log(probabilities))


def find_invariant_angle(rgb):
    """Return the direction of minimum entropy, 1 to 360 degrees, whose projection increases with brightness."""
    chi = compute_log_chromaticity(rgb)
    entropies = [compute_trimmed_entropy(project_chromaticity(chi, degrees).ravel()) for degrees in range(1, 181)]
    degrees = int(np.argmin(entropies)) + 1
    projection, brightness = (
        np.clip(values, *np.percentile(values, [5, 95]))
        for values in (project_chromaticity(chi, degrees).ravel(), rgb.sum(axis=2).ravel())
    )
    covariance = np.mean((projection - projection.mean()) * (brightness - brightness.mean()))
    return degrees + 180 if covariance < -1e-9 else degrees


def compute_density_gray(rgb):
    density = -compute_log_rgb(rgb).reshape(-1, 3)
    density -= density.mean(axis=0)
    axis = np.linalg.eigh(density.T @ density)[1][:, -1]
    return (density @ (axis if axis.sum() > 0 else -axis)).reshape(rgb.shape[:2])


def attenuate_shading(rgb, intrinsic):
    hsv = rgb2hsv(rgb)
    intrinsic_range = np.percentile(intrinsic, [1, 99])
    if intrinsic_range[1] - intrinsic_range[0] >= 1e-9:
        template = np.interp(intrinsic, intrinsic_range, np.percentile(hsv[..., 2], [1, 99]))
        hsv[..., 2] = match_histograms(hsv[..., 2], template)
    return np.moveaxis(hsv2rgb(hsv), 2, 0)


def compute_channels(rgb, degrees=None):
    """Return each channel and the angle, by output name. The angle is searched for unless `degrees` is set."""
    degrees = find_invariant_angle(rgb) if degrees is None else degrees
    total = rgb.sum(axis=2)
    intrinsic = np.exp(project_chromaticity(compute_log_chromaticity(rgb), degrees))
    return {
        "rgb": np.moveaxis(rgb, 2, 0) / 255,
        "r_norm": np.where(total > 0, rgb[..., 0] / np.maximum(total, 1), 1 / 3),
        "v_star": 1 - rgb.max(axis=2) / 255,
        "intrinsic": intrinsic,
        "gray": compute_density_gray(rgb),
        "sa": attenuate_shading(rgb, intrinsic),
        "angle": degrees,
    }


def stack_paper_channels(rgb):
    """Return the channels in the order of the network's input, as float32 (10, H, W)."""
    arrays = [value.reshape(-1, *rgb.shape[:2]) for name, value in compute_channels(rgb).items() if name != "angle"]
    return np.concatenate(arrays).astype(np.float32)
