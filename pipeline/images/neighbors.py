"""Fixed-radius neighbor search in the Chebyshev distance, for large point sets.

For the colors of 100,000 images SciPy's k-d tree takes 23 s. A grid over three coordinates takes under 1 s.
"""

from collections.abc import Iterator

import numpy as np

from dermprep.pipeline.jit import jit_compile

_KEY_STRIDE = 512  # exceeds the range of a coordinate, so that the keys of adjacent cells never overlap
BATCH_SIZE = 16_384  # pairs; a batch ends with the point at which it reaches this size


def find_close_pairs(
    points: np.ndarray, tolerance: int, cluster_ids: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of pairs of `points`, each pair once, as two arrays of indices.

    `points` is (N, 12), with values in 0..255. A pair differs by at most `tolerance` in every coordinate.
    Pairs with equal `cluster_ids` are skipped. The caller may update that array in place between batches.
    """
    first, second, third = points[:, [1, -3, -1]].astype(np.int64).T
    keys = (first // tolerance * _KEY_STRIDE + second // tolerance) * _KEY_STRIDE + third
    order = np.argsort(keys)
    keys = keys[order]
    points = points[order]
    start = 0
    while start < len(points):
        indices, start = _find_batch(points, keys, cluster_ids[order], start, tolerance, BATCH_SIZE)
        pairs = order[indices].reshape(-1, 2)
        yield pairs.min(axis=1), pairs.max(axis=1)


@jit_compile
def _find_batch(
    points: np.ndarray, keys: np.ndarray, cluster_ids: np.ndarray, start: int, tolerance: int, batch_size: int
) -> tuple[np.ndarray, int]:
    """Return the flattened pairs of the points from `start` on, and the `start` of the next batch."""
    indices = [0][:0]  # an empty list whose type numba can infer
    i = start
    while i < len(points) and len(indices) < 2 * batch_size:
        # The point's cell, and the four adjacent cells with larger keys.
        for cell_offset in (0, 1, _KEY_STRIDE - 1, _KEY_STRIDE, _KEY_STRIDE + 1):
            center = keys[i] + cell_offset * _KEY_STRIDE
            first_index = max(np.searchsorted(keys, center - tolerance), i + 1)
            for j in range(first_index, np.searchsorted(keys, center + tolerance + 1)):
                if cluster_ids[i] == cluster_ids[j]:
                    continue
                distance = 0
                for axis in range(points.shape[1]):
                    distance = max(distance, abs(points[i, axis] - points[j, axis]))
                if distance <= tolerance:
                    indices.append(i)
                    indices.append(j)
        i += 1
    return np.array(indices), i
