"""Resizing in exact integer arithmetic, so that area averaging commutes with flips and 90-degree rotations.

From 536 x 356 to 128 x 128, `resize_area` takes 0.3 ms, Pillow's box filter 0.9 ms, and scikit-image's local mean 8.4.
"""

import numpy as np

from dermprep.pipeline.jit import jit_compile


def resize_area(pixels: np.ndarray, height: int, width: int, extent: tuple[int, int, int] | None = None) -> np.ndarray:
    """Resize by area averaging: each output pixel is the mean of the input area that it covers, rounded half up.

    Parameters
    ----------
    pixels : (H, W) or (H, W, 3) uint8 array
    height, width : int
        The output size.
    extent : (full_height, full_width, scale), optional
        For a JPEG decoded at 1/scale, whose last row and column may cover less than `scale` pixels.
    """
    full_height, full_width, scale = extent or (*pixels.shape[:2], 1)
    rows = np.require(pixels, requirements="C").reshape(len(pixels), -1).view()
    rows.flags.writeable = False  # one compiled signature then serves writable and read-only arrays
    vertical = _compute_overlaps(full_height, height, scale)
    horizontal = _compute_overlaps(full_width, width, scale)
    output = _average_areas(rows, rows.shape[1] // pixels.shape[1], *vertical, *horizontal, full_height * full_width)
    return output.reshape(height, width, *pixels.shape[2:])


def resize_nearest(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (H, W, ...) `pixels` by sampling the input pixel at each output pixel's center."""
    rows = (2 * np.arange(height) + 1) * pixels.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * pixels.shape[1] // (2 * width)
    return pixels.take(rows, axis=0).take(columns, axis=1)


def fit_size(height: int, width: int, max_size: int) -> tuple[int, int]:
    """Scale (`height`, `width`) so that the larger is `max_size`, keeping the aspect ratio."""
    scale = max_size / max(height, width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


@jit_compile
def _compute_overlaps(input_size: int, output_size: int, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each output pixel on one axis, the (first index, count) of the input pixels under it.

    Also return the length of each overlap, in units of 1 / `output_size` full-resolution pixels.
    """
    step = scale * output_size
    spans = np.empty((output_size, 2), np.uint32)
    weights = np.zeros((output_size, input_size // step + 2), np.uint32)
    for i in range(output_size):
        start = i * input_size
        stop = (i + 1) * input_size
        first = start // step
        count = (stop - 1) // step - start // step + 1
        spans[i, 0] = first
        spans[i, 1] = count
        for k in range(count):
            weights[i, k] = min(stop, (first + k + 1) * step) - max(start, (first + k) * step)
    return spans, weights


@jit_compile
def _average_areas(
    rows: np.ndarray,
    channel_count: int,
    y_spans: np.ndarray,
    y_weights: np.ndarray,
    x_spans: np.ndarray,
    x_weights: np.ndarray,
    area: int,
) -> np.ndarray:
    """Apply the separable weights of `_compute_overlaps` to (H, W * `channel_count`) `rows`, and divide by `area`."""
    output = np.empty((len(y_spans), len(x_spans) * channel_count), np.uint8)
    column_sums = np.empty(rows.shape[1], np.uint32)
    inverse_area = 1 / area
    for y in range(len(y_spans)):
        column_sums[:] = 0
        for k in range(y_spans[y, 1]):
            row = rows[y_spans[y, 0] + k]
            y_weight = y_weights[y, k]
            for i in range(len(column_sums)):
                column_sums[i] += np.uint32(y_weight * row[i])
        for x in range(len(x_spans)):
            r = g = b = area // 2 + 0.25  # rounds half up despite the rounding error in `inverse_area`
            for k in range(x_spans[x, 1]):
                index = np.uint32((x_spans[x, 0] + k) * channel_count)
                x_weight = float(x_weights[x, k])
                r += x_weight * column_sums[index]
                if channel_count == 3:
                    g += x_weight * column_sums[index + 1]
                    b += x_weight * column_sums[index + 2]
            output[y, x * channel_count] = np.uint8(r * inverse_area)
            if channel_count == 3:
                output[y, 3 * x + 1] = np.uint8(g * inverse_area)
                output[y, 3 * x + 2] = np.uint8(b * inverse_area)
    return output
