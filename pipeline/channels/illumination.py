"""Multi-stage illumination modeling and correction [1]_.

The model is fitted on a 64 x 64 copy of the image. It is a quadratic surface, so it applies at any resolution.

References
----------
.. [1] Amelard, Glaister, Wong and Clausi, "Melanoma Decision Support Using Lighting-Corrected Intuitive Feature
       Models", 2014.
.. [2] Nock and Nielsen, "Statistical Region Merging", 2004.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from dermprep.pipeline.channels.bands import LOG_TABLE, compute_hsv_value
from dermprep.pipeline.images.resize import resize_area
from dermprep.pipeline.jit import jit_compile

MODEL_SIZE = 64  # pixels
SEARCH_RADIUS = 4  # pixels; the maximum offset of a Monte Carlo sample on each axis
SAMPLE_COUNT = 16  # for each pixel
CORNER_SIZE = 10  # pixels
MIN_SKIN_VALUE = 40  # 8-bit V; the frame of a dermoscope is darker
MIN_SKIN_FRACTION = 0.25
MIN_ILLUMINATION = 0.05
REGION_COMPLEXITY = 256  # Q in [2]; a larger value gives more regions


def _draw_samples() -> tuple[np.ndarray, np.ndarray]:
    """Return the flat pixel index and the acceptance threshold of each Monte Carlo sample, both (64, 64, 16).

    All images use the same samples, so the result is deterministic. NumPy guarantees the stream of `RandomState`.
    """
    rng = np.random.RandomState(0)
    shape = (MODEL_SIZE, MODEL_SIZE, SAMPLE_COUNT)
    offsets = rng.randint(-SEARCH_RADIUS, SEARCH_RADIUS + 1, (2, *shape))
    coordinates = np.abs(np.mgrid[:MODEL_SIZE, :MODEL_SIZE][..., None] + offsets)
    y, x = np.minimum(coordinates, 2 * MODEL_SIZE - 2 - coordinates)  # reflected at the borders
    thresholds = -np.log1p(-rng.random_sample(shape))  # u < exp(-distance) is equivalent to distance < -ln(u)
    return (y * MODEL_SIZE + x).astype(np.uint16), thresholds


def _create_quadratic_basis() -> np.ndarray:
    """Return x², xy, y², x, y and 1 at each pixel center, as (6, 64 * 64)."""
    centers = (2 * np.arange(MODEL_SIZE) + 1) / MODEL_SIZE - 1
    y, x = (axis.ravel() for axis in np.meshgrid(centers, centers, indexing="ij"))
    return np.stack([x * x, x * y, y * y, x, y, np.ones_like(x)])


_SAMPLE_INDICES, _ACCEPTANCE_THRESHOLDS = _draw_samples()
_QUADRATIC_BASIS = _create_quadratic_basis()
_IS_NEAR_BORDER = np.minimum(np.arange(MODEL_SIZE), np.arange(MODEL_SIZE)[::-1]) < CORNER_SIZE
_CORNER_MASK = np.outer(_IS_NEAR_BORDER, _IS_NEAR_BORDER)


@dataclass(frozen=True)
class IlluminationModel:
    """A fitted illumination surface, and the intermediate results of the fit.

    Attributes
    ----------
    initial_estimate : (64, 64) float array
        The Monte Carlo estimate of the illumination, in 0..1.
    region_labels : (64, 64) int array
        The result of `segment_regions`.
    skin_mask : (64, 64) bool array
        The pixels on which the surface is fitted.
    coefficients : (6,) float array
        Of x², xy, y², x, y and 1, where x and y range from -1 to 1 across the image.
    mean_illumination : float
        The mean of the surface over `skin_mask`.
    """

    initial_estimate: np.ndarray
    region_labels: np.ndarray
    skin_mask: np.ndarray
    coefficients: np.ndarray
    mean_illumination: float

    def compute_gain(self, height: int, width: int) -> np.ndarray:
        """Return the float32 (`height`, `width`) factors that correct V."""
        return _compute_gain_rows(self.coefficients, self.mean_illumination, height, width, 0, height)

    def correct_image(self, rgb: np.ndarray) -> np.ndarray:
        """Return the uint8 (H, W, 3) image with corrected V, and unchanged hue and saturation."""
        height, width = rgb.shape[:2]
        rows = rgb.reshape(height, 3 * width)
        return _apply_gain(rows, self.coefficients, self.mean_illumination).reshape(rgb.shape)


def compute_corrected_value(rgb: np.ndarray) -> np.ndarray:
    """Return the illumination-corrected V of a uint8 (H, W, 3) image, as float32 (H, W) in 0..1."""
    gain = fit_illumination(rgb).compute_gain(*rgb.shape[:2])
    return np.minimum(compute_hsv_value(rgb) / np.float32(255) * gain, 1)


def fit_illumination(rgb: np.ndarray) -> IlluminationModel:
    """Fit a quadratic illumination surface to the skin in a uint8 (H, W, 3) image, as in [1]_.

    Skin is every region that touches a corner. The surface is constant if less than `MIN_SKIN_FRACTION` of the image is
    skin, or if the correction would increase the variation of V in the corners.
    """
    resized_rgb = resize_area(rgb, MODEL_SIZE, MODEL_SIZE)
    value = compute_hsv_value(resized_rgb)
    estimate = np.exp(_estimate_log_illumination(value, LOG_TABLE, _SAMPLE_INDICES, _ACCEPTANCE_THRESHOLDS)) / 255
    labels = segment_regions(resized_rgb)
    is_bright = value >= MIN_SKIN_VALUE
    corner_mask = _CORNER_MASK & is_bright
    is_corner_label = np.zeros(MODEL_SIZE * MODEL_SIZE, bool)
    is_corner_label[labels[corner_mask]] = True
    skin_mask = is_corner_label[labels] & is_bright
    if np.count_nonzero(skin_mask) >= MIN_SKIN_FRACTION * skin_mask.size:
        masked_basis = _QUADRATIC_BASIS * skin_mask.ravel()
        coefficients = np.linalg.lstsq(masked_basis @ _QUADRATIC_BASIS.T, masked_basis @ estimate.ravel())[0]
        # Not `@`: at this size BLAS would start threads, which busy-wait afterwards.
        surface = np.maximum(np.einsum("k,kn", coefficients, _QUADRATIC_BASIS), MIN_ILLUMINATION).reshape(value.shape)
        corner_values = value[corner_mask]
        if _measure_variation(corner_values / surface[corner_mask]) <= _measure_variation(corner_values / 255):
            return IlluminationModel(estimate, labels, skin_mask, coefficients, float(surface[skin_mask].mean()))
    return IlluminationModel(estimate, labels, skin_mask, np.array([0, 0, 0, 0, 0, 1.0]), 1.0)


def segment_regions(rgb: np.ndarray) -> np.ndarray:
    """Segment a uint8 (H, W, 3) image by Statistical Region Merging [2]_.

    Returns (H, W) labels. A region's label is the flat index of one of its pixels.
    """
    height, width = rgb.shape[:2]
    pixels = rgb.reshape(-1, 3).astype(np.int32)
    edges = _sort_edges(pixels, width)
    return _merge_regions(pixels, width, edges, _compute_squared_bounds(len(pixels))).reshape(height, width)


def _measure_variation(values: np.ndarray) -> float:
    """Return (1 + CV²) / n, which increases with the coefficient of variation CV of the n `values`."""
    return values @ values / values.sum() ** 2


@cache
def _compute_squared_bounds(pixel_count: int) -> np.ndarray:
    """Return b²(R) of the merging predicate for each region size from 0 to `pixel_count`."""
    n = np.maximum(np.arange(pixel_count + 1), 1)
    return 256**2 / (2 * REGION_COMPLEXITY * n) * (np.minimum(256, n) * np.log1p(n) + 2 * np.log(6 * pixel_count))


@jit_compile
def _sort_edges(pixels: np.ndarray, width: int) -> np.ndarray:
    """Counting-sort the edges of the 4-connected pixel graph by their largest color difference.

    Edge 2i joins pixel i to its right neighbor, and edge 2i + 1 joins it to the pixel below.
    """
    n = len(pixels)
    differences = np.full(2 * n, 256, np.int32)  # 256 marks an edge that leaves the image
    offsets = np.zeros(258, np.int32)
    for a in range(n):
        for is_vertical in range(2):
            b = a + width if is_vertical else a + 1
            if b < n and (is_vertical or np.uint32(b) % np.uint32(width)):
                red = abs(pixels[a, 0] - pixels[b, 0])
                green = abs(pixels[a, 1] - pixels[b, 1])
                differences[2 * a + is_vertical] = max(red, green, abs(pixels[a, 2] - pixels[b, 2]))
            offsets[differences[2 * a + is_vertical] + 1] += 1
    for difference in range(257):
        offsets[difference + 1] += offsets[difference]
    order = np.empty(2 * n, np.int32)
    for edge in range(2 * n):
        order[offsets[differences[edge]]] = edge
        offsets[differences[edge]] += 1
    return order[: offsets[255]]


@jit_compile
def _merge_regions(pixels: np.ndarray, width: int, edges: np.ndarray, squared_bounds: np.ndarray) -> np.ndarray:
    """Merge regions with similar mean colors across `edges`, by union-find. Return the root of each pixel."""
    n = len(pixels)
    parent = np.arange(n)
    size = np.ones(n, np.int64)
    sums = pixels.astype(np.float64)
    for edge in edges:
        a, b = edge >> 1, (edge >> 1) + (width if edge & 1 else 1)
        while parent[a] != a:
            a = parent[a]
        while parent[b] != b:
            b = parent[b]
        if a == b:
            continue
        difference = 0.0
        for c in range(3):
            difference = max(difference, abs(sums[a, c] / size[a] - sums[b, c] / size[b]))
        if difference * difference < squared_bounds[size[a]] + squared_bounds[size[b]]:
            if size[a] < size[b]:
                a, b = b, a
            parent[b] = a
            size[a] += size[b]
            for c in range(3):
                sums[a, c] += sums[b, c]
    for i in range(n):
        while parent[parent[i]] != parent[i]:
            parent[i] = parent[parent[i]]
    return parent


@jit_compile
def _estimate_log_illumination(
    value: np.ndarray, log_table: np.ndarray, sample_indices: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return each pixel's mean of ln(`value`) over its accepted samples, weighted by acceptance probability.

    That probability is exp(-distance), where the distance between 3 x 3 patches is relative to the local variance.
    """
    patches = np.empty((MODEL_SIZE * MODEL_SIZE, 9))
    for y in range(MODEL_SIZE):
        for x in range(MODEL_SIZE):
            for j in range(9):
                row = min(max(y + j // 3 - 1, 0), MODEL_SIZE - 1)
                column = min(max(x + j % 3 - 1, 0), MODEL_SIZE - 1)
                patches[y * MODEL_SIZE + x, j] = log_table[value[row, column]]
    output = np.empty((MODEL_SIZE, MODEL_SIZE))
    distances = np.empty(SAMPLE_COUNT + 1)
    samples = np.empty(SAMPLE_COUNT + 1)
    for y in range(MODEL_SIZE):
        for x in range(MODEL_SIZE):
            index = y * MODEL_SIZE + x
            patch_sum = 0.0
            square_sum = 0.0
            for j in range(9):
                patch_sum += patches[index, j]
                square_sum += patches[index, j] ** 2
            scale = 1 / (18 * max(square_sum / 9 - (patch_sum / 9) ** 2, 1e-4))
            accepted_count = 0
            for k in range(SAMPLE_COUNT):
                sample_index = sample_indices[y, x, k]
                distance = 0.0
                for j in range(9):
                    distance += (patches[sample_index, j] - patches[index, j]) ** 2
                # Branch-free: the next sample overwrites a rejected one.
                distances[accepted_count] = distance * scale
                samples[accepted_count] = patches[sample_index, 4]
                accepted_count += distance * scale < thresholds[y, x, k]
            weighted_sum = patches[index, 4]
            total_weight = 1.0
            for k in range(accepted_count):
                probability = math.exp(-distances[k])
                weighted_sum += probability * samples[k]
                total_weight += probability
            output[y, x] = weighted_sum / total_weight
    return output


@jit_compile
def _compute_gain_rows(
    coefficients: np.ndarray, mean_illumination: float, height: int, width: int, start_row: int, stop_row: int
) -> np.ndarray:
    """Return `mean_illumination` divided by the surface, for rows `start_row`:`stop_row` of an image."""
    output = np.empty((stop_row - start_row, width), np.float32)
    step = 2 / width
    for row in range(start_row, stop_row):
        y = (2 * row + 1) / height - 1
        quadratic = coefficients[0]
        linear = coefficients[1] * y + coefficients[3]
        constant = (coefficients[2] * y + coefficients[4]) * y + coefficients[5]
        for column in range(width):
            x = (np.int32(column) + 0.5) * step - 1
            illumination = max((quadratic * x + linear) * x + constant, MIN_ILLUMINATION)
            output[row - start_row, column] = np.float32(mean_illumination) / np.float32(illumination)
    return output


@jit_compile
def _apply_gain(rows: np.ndarray, coefficients: np.ndarray, mean_illumination: float) -> np.ndarray:
    """Multiply the uint8 (H, 3 * W) `rows` by the gain, one row at a time."""
    height, width = rows.shape[0], rows.shape[1] // 3
    output = np.empty_like(rows)
    half = np.float32(0.5)
    for y in range(height):
        gain = _compute_gain_rows(coefficients, mean_illumination, height, width, y, y + 1)[0]
        row = rows[y]
        output_row = output[y]
        for x in range(width):
            r, g, b = np.float32(row[3 * x]), np.float32(row[3 * x + 1]), np.float32(row[3 * x + 2])
            factor = min(gain[x], np.float32(255) / max(r, g, b, half))  # clipping each channel would change the hue
            output_row[3 * x] = np.uint8(r * factor + half)
            output_row[3 * x + 1] = np.uint8(g * factor + half)
            output_row[3 * x + 2] = np.uint8(b * factor + half)
    return output
