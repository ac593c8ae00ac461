"""The high-level intuitive features of asymmetry and border irregularity [1]_. docs/method.md defines each one.

References
----------
.. [1] Amelard, Glaister, Wong and Clausi, "Melanoma Decision Support Using Lighting-Corrected Intuitive Feature
       Models", 2014.
"""

import math
from functools import cached_property

import numpy as np
from PIL import Image, ImageDraw

from dermprep.pipeline.features.names import HARMONIC_ORDERS
from dermprep.pipeline.jit import jit_compile
from dermprep.pipeline.masks.morphology import dilate_mask, trace_contour

AXIS_COUNT = 36  # 5 degrees apart
HUE_BIN_COUNT = 256
HUE_SIGMA_BINS = 2
CONTOUR_POINT_COUNT = 1000
RASTER_SIZE = 400  # pixels; the size at which reconstructed contours are compared


def _create_hue_smoothing_matrix() -> np.ndarray:
    """Return the (256, 256) circulant matrix of a Gaussian filter, truncated at 4 sigma."""
    bins = np.arange(HUE_BIN_COUNT)
    distances = np.abs((bins[:, None] - bins + HUE_BIN_COUNT // 2) % HUE_BIN_COUNT - HUE_BIN_COUNT // 2)
    weights = np.exp(-0.5 * (distances / HUE_SIGMA_BINS) ** 2) * (distances <= 4 * HUE_SIGMA_BINS)
    return weights / weights.sum(axis=1)


_HUE_SMOOTHING_MATRIX = _create_hue_smoothing_matrix()
_CONTOUR_FREQUENCIES = np.fft.fftfreq(CONTOUR_POINT_COUNT, 1 / CONTOUR_POINT_COUNT)


class Lesion:
    """A lesion, cropped with a margin of skin. Points are complex numbers x + iy, in pixels of the crop.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array
    mask : (H, W) bool array
        One connected region without holes.

    Attributes
    ----------
    crop_slices : tuple of slice
        The rows and columns of the crop.
    rgb, mask : arrays
        The cropped image and mask.
    area : int
        In pixels.
    radius : float
        The radius of a disk with that area.
    centroid : complex
    major_axis_angle : float
        In radians.
    """

    def __init__(self, rgb: np.ndarray, mask: np.ndarray) -> None:
        self.area = int(np.count_nonzero(mask))
        self.radius = math.sqrt(self.area / math.pi)
        margin = int(self.radius / 2) + 2
        rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
        self.crop_slices = tuple(slice(max(span[0] - margin, 0), span[-1] + margin + 1) for span in (rows, columns))
        self.rgb = np.array(rgb[self.crop_slices])
        self.mask = np.array(mask[self.crop_slices])
        self.centroid, self.major_axis_angle = _compute_principal_axis(self.mask)
        self._sector_histograms, self._half_areas = _accumulate_sectors(
            self.rgb, self.mask, self.centroid, self.major_axis_angle
        )

    @cached_property
    def hue_split(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The angle of the axis whose halves differ most in hue, and their (2, 256) histograms, raw and smoothed."""
        cumulative = np.cumsum(self._sector_histograms, axis=0)
        first_halves = cumulative[AXIS_COUNT - 1 : -1] - cumulative[:AXIS_COUNT] + self._sector_histograms[:AXIS_COUNT]
        histograms = np.stack([first_halves, cumulative[-1] - first_halves], axis=1)
        histograms /= np.maximum(histograms.sum(axis=2, keepdims=True), 1)
        smoothed = (histograms.reshape(-1, HUE_BIN_COUNT) @ _HUE_SMOOTHING_MATRIX).reshape(histograms.shape)
        index = int(np.abs(smoothed[:, 0] - smoothed[:, 1]).sum(axis=1).argmax())
        return self.major_axis_angle + index * math.pi / AXIS_COUNT, histograms[index], smoothed[index]

    @cached_property
    def contour(self) -> np.ndarray:
        """`CONTOUR_POINT_COUNT` points at equal arc length, after a Gaussian filter has removed the pixel steps."""
        points = trace_contour(np.pad(self.mask, 1)) - (1 + 1j)
        sigma = max(2, len(points) / 200)
        points = np.fft.ifft(np.fft.fft(points) * np.exp(-2 * (math.pi * sigma * np.fft.fftfreq(len(points))) ** 2))
        points = np.append(points, points[0])
        arc_lengths = np.append(0, np.cumsum(np.abs(np.diff(points))))
        return np.interp(np.arange(CONTOUR_POINT_COUNT) * arc_lengths[-1] / CONTOUR_POINT_COUNT, arc_lengths, points)

    @cached_property
    def low_order_masks(self) -> tuple[np.ndarray, ...]:
        """The filled reconstructions of order 1 (an ellipse) and order 2, at one scale."""
        curves = np.array([self.reconstruct_contour(1), self.reconstruct_contour(2)])[:, ::4] - self.contour.mean()
        curves = curves * (0.49 * RASTER_SIZE / np.abs(curves).max()) + RASTER_SIZE / 2 * (1 + 1j)
        return tuple(map(_rasterize_curve, curves))

    @cached_property
    def top_hat_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """The pixels that closing adds and those that opening removes, with a disk of a fifth of `radius`."""
        radius = 0.2 * self.radius
        padding = int(radius) + 1
        mask = np.pad(self.mask, padding)
        interior = (slice(padding, -padding),) * 2
        closing = ~dilate_mask(~dilate_mask(mask, radius), radius)
        opening = dilate_mask(~dilate_mask(~mask, radius), radius)
        return (closing & ~mask)[interior], (mask & ~opening)[interior]

    def reconstruct_contour(self, max_order: int) -> np.ndarray:
        """Return `contour` with only the Fourier harmonics from -`max_order` to `max_order`."""
        return np.fft.ifft(np.fft.fft(self.contour) * (np.abs(_CONTOUR_FREQUENCIES) <= max_order))

    def compute_intuitive_features(self) -> list[float]:
        """Return the features in the order of `INTUITIVE_NAMES`."""
        histograms = self.hue_split[2]
        first_order, second_order = self.low_order_masks
        smaller_halves = np.minimum(self._half_areas, self.area - self._half_areas)
        perimeter = _compute_perimeter(self.contour)
        return [
            np.abs(histograms[0] - histograms[1]).sum() / 2,
            np.count_nonzero(first_order ^ second_order) / np.count_nonzero(first_order | second_order),
            *((self.area - 2 * half) / denominator for half in smaller_halves for denominator in (self.area, half)),
            sum(map(np.count_nonzero, self.top_hat_masks)) / self.area,
            abs(perimeter - _compute_perimeter(self.reconstruct_contour(4))) / perimeter,
        ]

    def compute_harmonics(self) -> np.ndarray:
        """Return the (21,) magnitudes of the contour's harmonics -10 to 10, relative to harmonic 1. Harmonic 0 is 0."""
        magnitudes = np.abs(np.fft.fft(self.contour - self.contour.mean()))
        return magnitudes[HARMONIC_ORDERS] / magnitudes[1]


def compute_border_distance(
    harmonics: np.ndarray, is_melanoma: np.ndarray, reference: np.ndarray | None = None
) -> np.ndarray:
    """Return the squared Euclidean distance of each lesion's harmonics from those of the mean melanoma.

    Parameters
    ----------
    harmonics : (N, 21) float array
    is_melanoma : (N,) bool array
    reference : (21,) float array, optional
        The mean melanoma. By default it is the leave-one-out mean of the rows in `is_melanoma`: a mean that included a
        row would be closer to it than to an unseen melanoma.

    Returns
    -------
    (N,) float array
        NaN where there is no other melanoma.
    """
    if reference is None:
        counts = np.count_nonzero(is_melanoma) - is_melanoma[:, None]
        sums = harmonics[is_melanoma].sum(axis=0) - np.where(is_melanoma[:, None], harmonics, 0)
        reference = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return ((harmonics - reference) ** 2).sum(axis=1)


def _compute_perimeter(curve: np.ndarray) -> float:
    return float(np.abs(curve - np.roll(curve, 1)).sum())


def _rasterize_curve(curve: np.ndarray) -> np.ndarray:
    image = Image.new("1", (RASTER_SIZE, RASTER_SIZE))
    ImageDraw.Draw(image).polygon(np.stack([curve.real, curve.imag], axis=1).ravel().tolist(), fill=1)
    return np.asarray(image.convert("L")) > 0


@jit_compile
def _compute_principal_axis(mask: np.ndarray) -> tuple[complex, float]:
    """Return the centroid of `mask`, and the angle in radians of its axis of maximum variance."""
    m00 = m10 = m01 = m20 = m11 = m02 = 0  # raw image moments: m_pq is the sum of x^p y^q
    for y in range(mask.shape[0]):
        count = x_sum = square_sum = 0
        for x in range(mask.shape[1]):
            value = int(mask[y, x])
            count += value
            x_sum += value * x
            square_sum += value * x * x
        m00 += count
        m10 += x_sum
        m01 += count * y
        m20 += square_sum
        m11 += x_sum * y
        m02 += count * y * y
    cx, cy = m10 / m00, m01 / m00
    return complex(cx, cy), math.atan2(2 * (m11 / m00 - cx * cy), m20 / m00 - cx * cx - m02 / m00 + cy * cy) / 2


@jit_compile
def _accumulate_sectors(
    rgb: np.ndarray, mask: np.ndarray, centroid: complex, major_axis_angle: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (72, 256) hue histograms of the 5-degree sectors of `mask`, counted from the major axis.

    Also return the area on one side of the major axis, and on one side of the minor axis.
    """
    histograms = np.zeros((2 * AXIS_COUNT, HUE_BIN_COUNT))
    half_areas = np.zeros(2)
    cos = math.cos(major_axis_angle)
    sin = math.sin(major_axis_angle)
    sector = 0
    boundary_angles = np.arange(2 * AXIS_COUNT + 1) * (math.pi / AXIS_COUNT)
    cosines = np.cos(boundary_angles)
    sines = np.sin(boundary_angles)
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            if not mask[y, x]:
                continue
            u = (x - centroid.real) * cos + (y - centroid.imag) * sin
            v = (y - centroid.imag) * cos - (x - centroid.real) * sin
            half_areas[0] += min(max(v + 0.5, 0), 1)  # a pixel that the axis crosses counts fractionally
            half_areas[1] += min(max(u + 0.5, 0), 1)
            # Most pixels are in the sector of the previous pixel, which saves the arctangent.
            if v * cosines[sector] < u * sines[sector] or v * cosines[sector + 1] >= u * sines[sector + 1]:
                sector = int(math.atan2(v, u) * (AXIS_COUNT / math.pi) + 2 * AXIS_COUNT) % (2 * AXIS_COUNT)
            r, g, b = rgb[y, x, 0] + 0, rgb[y, x, 1] + 0, rgb[y, x, 2] + 0  # promotes uint8 to int64
            value = max(r, g, b)
            chroma = max(max(r, g, b) - min(r, g, b), 1)
            # The hue, with 6 * chroma for a full circle.
            hue = g - b + 6 * chroma if r == value else b - r + 2 * chroma if g == value else r - g + 4 * chroma
            histograms[sector, int(hue * HUE_BIN_COUNT / (6 * chroma)) % HUE_BIN_COUNT] += 1
    return histograms, half_areas
