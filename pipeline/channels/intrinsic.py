"""The intrinsic (illumination-invariant) image [1]_, and the shading-attenuated image SA that is derived from it.

The angle search runs over the unique colors, weighted by their counts. Each angle needs two order statistics. They
change little from one degree to the next, so only the values near an extrapolated estimate go through selection.

References
----------
.. [1] Finlayson, Drew and Lu, "Intrinsic Images by Entropy Minimization", 2004.
"""

import math

import numpy as np

from dermprep.pipeline.channels.bands import LOG_TABLE, compute_hsv_value
from dermprep.pipeline.jit import jit_compile, jit_compile_reassociating

MIN_SPREAD = 1e-9  # smaller differences in log-chromaticity are rounding errors
LOWER_QUANTILE = 0.05
UPPER_QUANTILE = 0.95
SA_QUANTILES = (0.01, 0.99)


def find_invariant_angle(rgb: np.ndarray) -> float:
    """Find the direction in log-chromaticity space on which the projection has minimum entropy [1]_.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array

    Returns
    -------
    float
        Whole degrees, 1 to 360. Opposite directions have equal entropy; this is the one whose projection correlates
        positively with brightness.
    """
    colors, counts = _count_unique_colors(rgb.reshape(-1, 3))
    chi1, chi2 = _compute_log_chromaticity(colors, LOG_TABLE)
    entropies = _compute_entropies(chi1, chi2, counts)
    degrees = int(np.argmax(entropies <= entropies.min() + 1e-12)) + 1
    projection = _winsorize_and_center(_project_chromaticity(chi1, chi2, degrees), counts)
    # No dot products: at this size BLAS would start threads, which busy-wait afterwards.
    brightness = _winsorize_and_center(colors[:, 0].astype(float) + colors[:, 1] + colors[:, 2], counts)
    covariance = (projection * brightness * counts).sum()
    return float(degrees + 180 if covariance < -MIN_SPREAD * counts.sum() else degrees)


def compute_intrinsic(rgb: np.ndarray, angle: float) -> np.ndarray:
    """Return the intrinsic image exp(χ₁ cos θ + χ₂ sin θ), where χ is the log-chromaticity [1]_.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array
    angle : float
        θ in degrees, as from `find_invariant_angle`.

    Returns
    -------
    (H, W) float64 array
    """
    chi1, chi2 = _compute_log_chromaticity(rgb.reshape(-1, 3), LOG_TABLE)
    return np.exp(_project_chromaticity(chi1, chi2, angle).reshape(rgb.shape[:2]))


def attenuate_shading(rgb: np.ndarray, intrinsic: np.ndarray) -> np.ndarray:
    """Return SA: the image with the histogram of V matched to that of `intrinsic` (Madooei et al. 2012).

    The 1st and 99th percentiles of `intrinsic` are first mapped onto those of V. Hue and saturation are unchanged.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array
    intrinsic : (H, W) float array
        The result of `compute_intrinsic`.

    Returns
    -------
    (3, H, W) float32 array
        RGB in 0..1.
    """
    value = compute_hsv_value(rgb)
    sorted_intrinsic = np.sort(intrinsic, axis=None)
    ranks = np.array(SA_QUANTILES) * (sorted_intrinsic.size - 1)
    adjacent_ranks = np.array([np.floor(ranks), np.ceil(ranks)], np.intp)

    def interpolate_quantiles(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        return lower + (upper - lower) * (ranks % 1)

    intrinsic_range = interpolate_quantiles(*sorted_intrinsic[adjacent_ranks])
    value_table = np.arange(256) / 255
    if intrinsic_range[1] - intrinsic_range[0] >= MIN_SPREAD:
        cumulative_counts = np.cumsum(np.bincount(value.ravel(), minlength=256))
        value_range = interpolate_quantiles(*np.searchsorted(cumulative_counts, adjacent_ranks, side="right") / 255)
        # The map onto `value_range` is linear, so it is applied to the 256 matched levels and not to every pixel.
        clipped = np.minimum(np.maximum(sorted_intrinsic, intrinsic_range[0]), intrinsic_range[1])
        run_ends = np.append(np.flatnonzero(clipped[1:] != clipped[:-1]), clipped.size - 1)
        matched_levels = np.interp(cumulative_counts, run_ends + 1, clipped[run_ends])
        value_table = np.interp(matched_levels, intrinsic_range, value_range)
    return _remap_value(rgb.reshape(-1, 3), value.ravel(), value_table).reshape(3, *value.shape)


def _project_chromaticity(chi1: np.ndarray, chi2: np.ndarray, degrees: float) -> np.ndarray:
    return chi1 * math.cos(math.radians(degrees)) + chi2 * math.sin(math.radians(degrees))


def _winsorize_and_center(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Clip `values`, weighted by `counts`, to `LOWER_QUANTILE` and `UPPER_QUANTILE`, and subtract their mean."""
    total = counts.sum()
    low, high = (_interpolate_rank(values, counts, q * (total - 1)) for q in (LOWER_QUANTILE, UPPER_QUANTILE))
    clipped = np.minimum(np.maximum(values, low), high)
    return clipped - (clipped * counts).sum() / total


@jit_compile
def _count_unique_colors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, 3) unique rows of (N, 3) `pixels` and their (K,) counts, with an open-addressing hash table."""
    max_count = min(len(pixels), 1 << 24)
    hash_bits = int(math.log2(max_count)) + 2
    slots = np.full(1 << hash_bits, -1, np.int32)
    keys = np.empty(max_count, np.int32)
    counts = np.zeros(max_count)
    colors = np.empty((max_count, 3), np.uint8)
    unique_count = 0
    for i in range(len(pixels)):
        key = np.int64(pixels[i, 0]) << 16 | np.int64(pixels[i, 1]) << 8 | np.int64(pixels[i, 2])
        slot = (key * 2654435761 & 0xFFFFFFFF) >> (32 - hash_bits)  # Knuth's multiplicative hash
        while slots[slot] >= 0 and keys[slots[slot]] != key:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = unique_count
            keys[unique_count] = key
            colors[unique_count, 0] = pixels[i, 0]
            colors[unique_count, 1] = pixels[i, 1]
            colors[unique_count, 2] = pixels[i, 2]
            unique_count += 1
        counts[slots[slot]] += 1
    return colors[:unique_count], counts[:unique_count]


@jit_compile
def _compute_log_chromaticity(pixels: np.ndarray, log_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates χ₁ and χ₂ of ln(`pixels`) in the plane orthogonal to (1, 1, 1), each (N,)."""
    chi1 = np.empty(len(pixels))
    chi2 = np.empty(len(pixels))
    for i in range(len(pixels)):
        r, g, b = log_table[pixels[i, 0]], log_table[pixels[i, 1]], log_table[pixels[i, 2]]
        chi1[i] = (r - g) / math.sqrt(2)
        chi2[i] = (r + g - 2 * b) / math.sqrt(6)
    return chi1, chi2


@jit_compile_reassociating
def _interpolate_rank(values: np.ndarray, counts: np.ndarray, rank: float) -> float:
    """Return the order statistic at the fractional `rank`, interpolated linearly."""
    lower = _select_rank(values, counts, np.floor(rank))
    cumulative_count = 0.0
    for i in range(len(values)):
        cumulative_count += counts[i] * (values[i] <= lower)
    if rank <= cumulative_count - 1:
        return lower
    return lower + (_select_rank(values, counts, np.ceil(rank)) - lower) * (rank % 1)


@jit_compile
def _compute_entropies(chi1: np.ndarray, chi2: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the entropy of the middle 90% of the projection, at each of 1 to 180 degrees."""
    n = len(counts)
    total = counts.sum()
    integer_counts = counts.astype(np.uint32)
    # A value is strictly between the interpolated quantiles if it is strictly between the values at these ranks.
    ranks = (np.floor(LOWER_QUANTILE * (total - 1)), np.ceil(UPPER_QUANTILE * (total - 1)))
    values = np.empty(n)
    entropies = np.zeros(180)
    flags = np.zeros(n // 8 * 8 + 8, np.uint8)
    index_buffer = np.empty(n + 1, np.uint32)
    # For each of the two ranks: its value at the previous angle, its last change, and the radius to search.
    quantiles = np.zeros(2)
    deltas = np.zeros(2)
    radii = np.full(2, 100.0)
    for step in range(180):
        cos = math.cos(math.radians(step + 1))
        sin = math.sin(math.radians(step + 1))
        for i in range(n):
            values[i] = chi1[i] * cos + chi2[i] * sin
        low, high, minimum, trimmed_count, std = _compute_trimmed_statistics(
            values, counts, ranks, quantiles + deltas, radii, flags, index_buffer
        )
        for k, quantile in enumerate((low, high)):
            error = abs(quantile - quantiles[k] - deltas[k])
            radii[k] = 0.8 * radii[k] + error + 1e-5 if step > 1 else 5e-3 if step == 0 else 1e-3
            deltas[k] = quantile - quantiles[k] if step else 0.0
            quantiles[k] = quantile
        if std >= MIN_SPREAD:
            inverse_bin_width = trimmed_count ** (1 / 3) / (3.5 * std)  # Scott's rule
            entropies[step] = _compute_histogram_entropy(
                values, integer_counts, minimum, high, inverse_bin_width, trimmed_count, index_buffer
            )
    return entropies


@jit_compile
def _compute_trimmed_statistics(
    values: np.ndarray,
    counts: np.ndarray,
    ranks: tuple[float, float],
    estimates: np.ndarray,
    radii: np.ndarray,
    flags: np.ndarray,
    index_buffer: np.ndarray,
) -> tuple[float, float, float, float, float]:
    """Return the values at the two `ranks`, and the minimum, count and std of the values strictly between them.

    The values within `radii` of the two `estimates` are candidates for selection. The inner values, between those two
    windows, are only summed. The radii are tripled until the windows contain both ranks and the minimum. `flags` and
    `index_buffer` are work arrays.
    """
    scale = 1.0
    while True:
        inner_low = estimates[0] + scale * radii[0]
        inner_high = estimates[1] - scale * radii[1]
        outer_low = estimates[0] - scale * radii[0]
        outer_high = estimates[1] + scale * radii[1]
        scale *= 3
        below_count, inner_count, offset_sum, square_sum = _partition_values(
            values, counts, min(outer_low, inner_low), inner_low, inner_high, max(outer_high, inner_high), flags
        )
        indices = _find_nonzero(flags, index_buffer)
        candidates = values[indices]
        weights = counts[indices]
        if ranks[0] < below_count or ranks[1] >= below_count + inner_count + weights.sum():
            continue
        if inner_count:
            first_inner_rank = below_count + (weights * (candidates <= inner_low)).sum()
            if not ranks[0] < first_inner_rank <= ranks[1] - inner_count:
                continue
        low = _select_rank(candidates, weights, ranks[0] - below_count)
        high = _select_rank(candidates, weights, ranks[1] - below_count - inner_count)
        count = inner_count
        minimum = np.inf
        origin = inner_low if inner_count else low
        for i in range(len(indices)):
            weight = weights[i] * ((candidates[i] > low) & (candidates[i] < high))
            offset = candidates[i] - origin
            count += weight
            offset_sum += weight * offset
            square_sum += weight * offset * offset
            minimum = min(minimum, candidates[i] if candidates[i] > low else np.inf)
        if not inner_count or minimum <= inner_low:
            variance = square_sum / count - (offset_sum / count) ** 2
            return low, high, minimum, count, math.sqrt(variance) if variance > 1e-13 * square_sum / count else 0.0


@jit_compile_reassociating
def _partition_values(
    values: np.ndarray,
    counts: np.ndarray,
    outer_low: float,
    inner_low: float,
    inner_high: float,
    outer_high: float,
    flags: np.ndarray,
) -> tuple[float, float, float, float]:
    """Set `flags` for the values that are in the closed outer interval but not in the open inner one.

    Returns the count below `outer_low`, and the inner values' count, sum and sum of squares relative to `inner_low`.
    """
    below_count = inner_count = offset_sum = square_sum = 0.0
    for i in range(len(values)):
        value = values[i]
        count = counts[i]
        is_inner = (value > inner_low) & (value < inner_high)
        flags[i] = (value >= outer_low) & (value <= outer_high) & ~is_inner
        weight = count if is_inner else 0.0
        below_count += count if value < outer_low else 0.0
        inner_count += weight
        weighted_offset = weight * (value - inner_low)
        offset_sum += weighted_offset
        square_sum += weighted_offset * (value - inner_low)
    return below_count, inner_count, offset_sum, square_sum


@jit_compile
def _find_nonzero(flags: np.ndarray, index_buffer: np.ndarray) -> np.ndarray:
    """Return the indices of the set values in the sparse uint8 `flags`, as a view of `index_buffer`."""
    words = flags.view(np.uint64)
    index_count = np.uint32(0)
    word_offsets = np.empty(len(words), np.uint32)
    word_count = np.uint32(0)
    for word in range(len(words)):  # branch-free, because the branches would be unpredictable
        word_offsets[word_count] = 8 * word
        word_count = np.uint32(word_count + (words[word] != 0))
    for offset in word_offsets[:word_count]:
        for i in range(8):
            index_buffer[index_count] = offset + i
            index_count = np.uint32(index_count + flags[np.uint32(offset + i)])
    return index_buffer[:index_count]


@jit_compile_reassociating
def _select_rank(values: np.ndarray, weights: np.ndarray, rank: float) -> float:
    """Return the order statistic at the zero-based `rank`, by weighted quickselect."""
    values, weights, n = values.copy(), weights.copy(), len(values)
    while True:
        pivot = values[n // 2]
        less_weight = 0.0
        equal_weight = 0.0
        for i in range(n):
            less_weight += weights[i] * (values[i] < pivot)
            equal_weight += weights[i] * (values[i] == pivot)
        if less_weight <= rank < less_weight + equal_weight:
            return pivot
        sign = -1.0 if rank < less_weight else 1.0
        if sign > 0:
            rank -= less_weight + equal_weight
        remaining_count = 0
        for i in range(n):
            value = values[i]
            values[remaining_count] = value
            weights[remaining_count] = weights[i]
            remaining_count += (value - pivot) * sign > 0
        n = remaining_count


@jit_compile
def _compute_histogram_entropy(
    values: np.ndarray,
    counts: np.ndarray,
    low: float,
    high: float,
    inverse_bin_width: float,
    total: float,
    index_buffer: np.ndarray,
) -> float:
    """Return the entropy in nats of the histogram of the `values` in [`low`, `high`), whose `counts` sum to `total`."""
    overflow_bin = int((high - low) * inverse_bin_width) + 1
    for i in range(len(values)):
        value = values[i]
        bin_index = np.int32((value - low) * inverse_bin_width if (value >= low) & (value < high) else overflow_bin)
        # Four counters for each bin: consecutive values often share a bin, and their increments would be serialized.
        index_buffer[i] = 4 * bin_index + (np.int32(i) & 3)
    histogram = np.zeros(4 * overflow_bin + 4, np.uint32)
    for i in range(len(values)):
        histogram[index_buffer[i]] += counts[i]
    entropy = 0.0
    for offset in range(0, 4 * overflow_bin, 4):
        count = histogram[offset] + histogram[offset + 1] + histogram[offset + 2] + histogram[offset + 3]
        if count:
            entropy -= count / total * math.log(count / total)
    return entropy


@jit_compile
def _remap_value(pixels: np.ndarray, value: np.ndarray, value_table: np.ndarray) -> np.ndarray:
    """Scale (N, 3) `pixels` so that their 8-bit V, `value`, becomes ``value_table[value]``. Returns float32 (3, N)."""
    output = np.empty((3, len(pixels)), np.float32)
    gain = np.zeros(256)
    for level in range(1, 256):
        gain[level] = value_table[level] / level
    for i in range(len(pixels)):
        for c in range(3):
            output[c, i] = pixels[i, c] * gain[value[i]] if value[i] else value_table[0]  # black becomes gray
    return output
