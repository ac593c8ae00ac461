"""Connected components, hole filling, convex hulls, dilation and contour tracing for boolean (H, W) masks.

scikit-image has these too, but a lesion's features need each several times. On a 512 x 384 mask it takes 8.8 ms against
0.8 for the largest component, 22 against 0.4 for the hull, 15 against 0.5 for a dilation and 1.1 against 0.2 for a
contour.
"""

import numpy as np

from dermprep.pipeline.jit import jit_compile


def find_largest_region(mask: np.ndarray) -> np.ndarray:
    """Return the largest 8-connected component of `mask`, with its holes filled."""
    regions = find_regions(mask, np.inf)
    return fill_holes(regions[0]) if regions else np.zeros(mask.shape, bool)


def find_regions(mask: np.ndarray, min_area: float) -> list[np.ndarray]:
    """Return the largest 8-connected component of `mask`, followed by the others of at least `min_area` pixels."""
    runs, labels = _find_labeled_runs(np.ascontiguousarray(mask, bool), 1)
    areas = np.bincount(labels, runs[:, 2] - runs[:, 1])
    order = np.argsort(-areas, kind="stable")
    regions = []
    for label in order[: max(np.count_nonzero(areas >= min_area), 1)]:
        regions.append(np.zeros(mask.shape, bool))
        _fill_runs(regions[-1], runs[labels == label], True)
    return regions


def count_regions(runs: np.ndarray) -> int:
    """Count the 8-connected components of a mask that is given as (N, 3) runs: row, start and stop."""
    return int(np.count_nonzero(_label_runs(runs, 1) == np.arange(len(runs))))


def fill_holes(region: np.ndarray) -> np.ndarray:
    """Return `region` with the background components that do not reach the image's edge filled."""
    background = np.ones((region.shape[0] + 2, region.shape[1] + 2), bool)
    background[1:-1, 1:-1] = ~region
    runs, labels = _find_labeled_runs(background, 0)
    filled = np.ones(background.shape, bool)
    _fill_runs(filled, runs[labels == 0], False)
    return np.ascontiguousarray(filled[1:-1, 1:-1])


def compute_convex_hull(region: np.ndarray) -> np.ndarray:
    """Return the pixels whose centers lie in the convex hull of the pixel centers of a connected `region`."""
    rows = np.flatnonzero(region.any(axis=1))
    left, right = (_compute_lower_hull(x.argmax(axis=1).astype(float)) for x in (region[rows], region[rows, ::-1]))
    columns = np.arange(region.shape[1]) + 1e-6
    hull = np.zeros(region.shape, bool)
    hull[rows] = (columns >= left[:, None]) & (columns[::-1] >= right[:, None])
    return hull


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return the dilation of `mask` by a disk of `radius` pixels."""
    row_offsets = np.arange(-int(radius), int(radius) + 1)
    half_widths = np.sqrt(radius**2 - row_offsets**2).astype(np.int64)
    return _dilate_runs(_find_labeled_runs(mask, 1)[0], half_widths, *mask.shape)


@jit_compile
def trace_contour(region: np.ndarray) -> np.ndarray:
    """Return the outer contour of a `region` that does not touch the array's edge, by crack following.

    Each point is x + iy at the midpoint of a pixel's side.
    """
    y, x = divmod(np.argmax(region), region.shape[1])
    start = (y, x, 0, 1)  # on the top side of the first pixel, with the region to the right
    dy = 0
    dx = 1
    points = [0j][:0]
    while True:
        points.append(complex(x + dy / 2, y - dx / 2))
        if region[y + dy - dx, x + dx + dy]:
            y, x, dy, dx = y + dy - dx, x + dx + dy, -dx, dy
        elif region[y + dy, x + dx]:
            y = y + dy
            x = x + dx
        else:
            dy, dx = dx, -dy
        if (y, x, dy, dx) == start:
            return np.array(points)


@jit_compile
def _compute_lower_hull(values: np.ndarray) -> np.ndarray:
    """Return the greatest convex minorant of `values`, by Andrew's monotone chain algorithm (1979)."""
    out = values.copy()
    vertices = np.empty(len(values), np.int64)
    vertex_count = 0
    for i in range(len(values)):
        while vertex_count > 1:
            a, b = vertices[vertex_count - 2], vertices[vertex_count - 1]
            if (values[b] - values[a]) * (i - a) < (values[i] - values[a]) * (b - a):
                break
            vertex_count -= 1
        vertices[vertex_count] = i
        vertex_count += 1
    for k in range(vertex_count - 1):
        a, b = vertices[k], vertices[k + 1]
        for i in range(a, b):
            out[i] = values[a] + (values[b] - values[a]) * (i - a) / (b - a)
    return out


@jit_compile
def _find_labeled_runs(mask: np.ndarray, corner_gap: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 3) row, start and stop of the runs of `mask`, and their labels from `_label_runs`."""
    height, width = mask.shape
    runs = np.empty((height * (width // 2 + 1), 3), np.int64)
    run_count = 0
    for y in range(height):
        x = 0
        while x < width:
            start = x
            is_foreground = mask[y, x]
            while x < width and mask[y, x] == is_foreground:
                x += 1
            if is_foreground:
                runs[run_count, 0] = y
                runs[run_count, 1] = start
                runs[run_count, 2] = x
                run_count += 1
    return runs[:run_count], _label_runs(runs[:run_count], corner_gap)


@jit_compile
def _label_runs(runs: np.ndarray, corner_gap: int) -> np.ndarray:
    """Return for each run the index of the first run in its component, by union-find.

    `corner_gap` is 1 for 8-connectivity and 0 for 4-connectivity.
    """
    parent = np.arange(len(runs))
    first = 0  # the first run of the previous row that may still touch the current one
    for i in range(len(runs)):
        y, start, stop = runs[i]
        while runs[first, 0] < y - 1 or (runs[first, 0] < y and runs[first, 2] + corner_gap <= start):
            first += 1
        for other in range(first, i):
            if runs[other, 0] == y or runs[other, 1] >= stop + corner_gap:
                break
            a, b = other, i
            while parent[a] != a:
                a = parent[a]
            while parent[b] != b:
                b = parent[b]
            parent[a] = parent[b] = parent[i] = min(a, b)
    for i in range(len(runs)):
        parent[i] = parent[parent[i]]
    return parent


@jit_compile
def _fill_runs(image: np.ndarray, runs: np.ndarray, value: bool) -> None:
    for i in range(len(runs)):
        image[runs[i, 0], runs[i, 1] : runs[i, 2]] = value


@jit_compile
def _dilate_runs(runs: np.ndarray, half_widths: np.ndarray, height: int, width: int) -> np.ndarray:
    """`half_widths` has the half-width of each row of the structuring element."""
    deltas = np.zeros((height, width + 1), np.int32)
    radius = len(half_widths) // 2
    for i in range(len(runs)):
        for y in range(max(runs[i, 0] - radius, 0), min(runs[i, 0] + radius + 1, height)):
            half_width = half_widths[y - runs[i, 0] + radius]
            deltas[y, max(runs[i, 1] - half_width, 0)] += 1
            deltas[y, min(runs[i, 2] + half_width, width)] -= 1
    out = np.empty((height, width), np.bool_)
    for y in range(height):
        cover_count = 0
        for x in range(width):
            cover_count += deltas[y, x]
            out[y, x] = cover_count > 0
    return out
