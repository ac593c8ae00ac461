"""Detection of black bars and of a dermoscope's dark frame."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

type Box = tuple[int, int, int, int]

MIN_IMAGE_SIZE = 16
GRID_SIZE = 72  # approximate sample count along the shorter side

# Brightness is max(R, G, B). The reference brightness is this quantile of the image's.
REFERENCE_QUANTILE = 0.9
MIN_REFERENCE_LEVEL = 40

# A bar or frame is darker than both an absolute level and a fraction of the reference brightness.
MAX_BAR_LEVEL = 32
MAX_BAR_RATIO = 0.2
MAX_FRAME_LEVEL = 80
MAX_FRAME_RATIO = 0.4

MIN_BAR_PURITY = 0.97  # dark fraction of each of a bar's lines
MIN_BAR_EDGE_FRACTION = 0.6  # fraction of a bar's length along which it ends in a step
BAR_EDGE_WIDTH = 0.01  # fraction of the image's extent across the bar

# Radii are relative to the ellipse that bounds the field of view.
MIN_BOUNDARY_POINT_COUNT = 12
MAX_RADIUS_ERROR = 0.03
MIN_INLIER_FRACTION = 0.7
MIN_FRAME_PURITY = 0.9
MIN_FRAME_CONTRAST = 2.0
MAX_AXIS_RATIO = 1.6  # a circle becomes an ellipse in an image whose aspect ratio was not kept
MIN_SEMI_AXIS = 0.25  # fraction of the shorter side
MAX_CENTER_OFFSET = 0.25  # fraction of each side
CROP_RADIUS = 0.97

# Pigment is darker than a fraction of the skin in its annulus. The fraction decreases where vignetting increases.
ANNULUS_RADII = (0.0, 0.6, 0.7, 0.78, 0.84, 0.88, 0.92)
MAX_PIGMENT_RATIOS = (0.88, 0.88, 0.85, 0.8, 0.75, 0.7)
SKIN_QUANTILE = 0.75
PIGMENT_MARGIN = 0.1  # fraction of the shorter side


class _Ellipse(NamedTuple):
    """An axis-aligned ellipse. Both fields are (y, x) arrays."""

    center: np.ndarray
    semi_axes: np.ndarray

    def compute_radii(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the distances of the points (`y`, `x`) from the center, which are 1 on the ellipse."""
        return np.sqrt(
            ((y - self.center[0]) / self.semi_axes[0]) ** 2 + ((x - self.center[1]) / self.semi_axes[1]) ** 2
        )


def crop_border(rgb: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of `find_content_box`, which is how a preprocessing step crops."""
    top, left, bottom, right = find_content_box(rgb)
    return slice(top, bottom), slice(left, right)


def find_content_box(rgb: np.ndarray) -> Box:
    """Return the box of `rgb` that excludes black bars and a dermoscope's dark frame.

    A bar is a black band along a whole side that ends in a straight step. A frame is a dark region outside an ellipse,
    which is fitted to its boundary by least squares [1]_. The box is the largest rectangle within that ellipse,
    extended to contain every patch that is darker than the skin. Dark corners therefore remain around a large lesion.
    A lesion that fills the field of view and has no darker patch near its edge is not protected.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array

    Returns
    -------
    top, left, bottom, right : int
        The content is ``rgb[top:bottom, left:right]``, which is never empty. It is the whole image if there is no
        border.

    References
    ----------
    .. [1] W. Gander, G. H. Golub and R. Strebel, "Least-Squares Fitting of Circles and Ellipses", BIT Numerical
       Mathematics 34(4), 1994.
    """
    height, width = rgb.shape[:2]
    if min(height, width) < MIN_IMAGE_SIZE:
        return 0, 0, height, width
    step = max(round(min(height, width) / GRID_SIZE), 1)
    reference = _compute_quantile(_compute_brightness(rgb[::step, ::step]), REFERENCE_QUANTILE)
    if reference < MIN_REFERENCE_LEVEL:
        return 0, 0, height, width

    bar_level = min(MAX_BAR_LEVEL, MAX_BAR_RATIO * reference)
    rows, columns = rgb[:, ::step], rgb[::step].swapaxes(0, 1)
    top, bottom = _measure_bar(rows, bar_level), height - _measure_bar(rows[::-1], bar_level)
    left, right = _measure_bar(columns, bar_level), width - _measure_bar(columns[::-1], bar_level)

    content = rgb[top:bottom, left:right]
    frame_level = min(MAX_FRAME_LEVEL, MAX_FRAME_RATIO * reference)
    inner_top, inner_left, inner_bottom, inner_right = _exclude_frame(content, step, frame_level)
    return top + inner_top, left + inner_left, top + inner_bottom, left + inner_right


def _compute_brightness(rgb: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])  # a reduction over axis -1 is far slower


def _compute_quantile(levels: np.ndarray, quantile: float) -> int:
    """Return a quantile of uint8 `levels` from their histogram, or 0 if there are none."""
    return int(np.bincount(levels.ravel(), minlength=1).cumsum().searchsorted(quantile * levels.size))


def _measure_bar(lines: np.ndarray, max_level: float) -> int:
    """Return how many of the first (N, M, 3) `lines` form a bar no brighter than `max_level`: fewer than N / 2."""
    if np.mean(_compute_brightness(lines[0]) <= max_level) < MIN_BAR_PURITY:
        return 0
    brightness = _compute_brightness(lines[: len(lines) // 2])
    thickness = int(np.argmax((brightness <= max_level).mean(axis=1) < MIN_BAR_PURITY))
    if not thickness:
        return 0
    # A shadow fades gradually, and a lesion's border is not straight.
    inner_line = _compute_brightness(lines[thickness + max(round(BAR_EDGE_WIDTH * len(lines)), 2)])
    return thickness if np.mean(inner_line > 2 * max_level) >= MIN_BAR_EDGE_FRACTION else 0


def _exclude_frame(rgb: np.ndarray, step: int, max_level: float) -> Box:
    """Return the box of `rgb` without a frame no brighter than `max_level`, from samples `step` pixels apart."""
    height, width = rgb.shape[:2]
    inset = max(step // 2, 1)  # many ISIC images have a bright one-pixel edge outside their frame
    samples = rgb[inset:-inset:step, inset:-inset:step]
    if not samples.size:
        return 0, 0, height, width
    ellipse = _find_field_of_view(_compute_brightness(samples), max_level)
    if ellipse is None:
        return 0, 0, height, width

    # Each row is the (y, x) corner of one candidate rectangle.
    angles = np.linspace(0, np.pi / 2, 65)[1:-1]
    half_sizes = CROP_RADIUS * ellipse.semi_axes * np.stack([np.sin(angles), np.cos(angles)], axis=1)
    limits = samples.shape[:2]
    starts, stops = (ellipse.center - half_sizes).clip(0, limits), (ellipse.center + half_sizes).clip(0, limits)
    best = (stops - starts).prod(axis=1).argmax()
    pigment_start, pigment_stop = _find_pigment_bounds(samples, ellipse)
    size = np.array([height, width])
    top, left = np.floor(np.minimum(starts[best], pigment_start) / limits * size)
    bottom, right = np.ceil(np.maximum(stops[best], pigment_stop) / limits * size)
    return int(top), int(left), int(bottom), int(right)


def _find_field_of_view(brightness: np.ndarray, max_level: float) -> _Ellipse | None:
    """Return the ellipse outside which `brightness` is at most `max_level`, or None if there is no such frame."""
    is_dark = brightness <= max_level
    if is_dark[[0, 0, -1, -1], [0, -1, 0, -1]].sum() < 2:
        return None
    points = _find_boundary_points(is_dark)
    for is_circle in (True, False):  # two short arcs determine a circle, but not an ellipse
        ellipse = _fit_ellipse(points, np.array(brightness.shape), is_circle)
        if ellipse is not None and _is_frame_boundary(ellipse, brightness, is_dark):
            return ellipse
    return None


def _is_frame_boundary(ellipse: _Ellipse, brightness: np.ndarray, is_dark: np.ndarray) -> bool:
    """Return whether `ellipse` is large, round and central, with a steep drop in `brightness` to a dark exterior."""
    if (
        ellipse.semi_axes.min() < MIN_SEMI_AXIS * min(brightness.shape)
        or ellipse.semi_axes.max() > MAX_AXIS_RATIO * ellipse.semi_axes.min()
        or np.abs(ellipse.center / brightness.shape - 0.5).max() > MAX_CENTER_OFFSET
    ):
        return False
    y, x = np.ogrid[: brightness.shape[0], : brightness.shape[1]]
    radii = ellipse.compute_radii(y, x)
    is_outside = radii > 1
    if not is_outside.any() or is_dark[is_outside].mean() < MIN_FRAME_PURITY:
        return False
    # Uneven lighting also darkens corners, but without a steep gradient.
    inner_level = _compute_quantile(brightness[(radii > 0.85) & (radii < 0.9)], SKIN_QUANTILE)
    outer_level = _compute_quantile(brightness[is_outside & (radii < 1.15)], 0.5)
    return inner_level > MIN_FRAME_CONTRAST * outer_level


def _find_boundary_points(is_dark: np.ndarray) -> np.ndarray:
    """Return the (N, 2) coordinates at which the runs of `is_dark` that start at the image's edges end."""
    points = []
    for lines, axis_order in ((is_dark, [0, 1]), (is_dark.T, [1, 0])):
        leading, trailing = lines.argmin(axis=1), lines[:, ::-1].argmin(axis=1)
        for lengths, positions in ((leading, leading), (trailing, lines.shape[1] - trailing)):
            indices = np.flatnonzero(lengths)
            points.append(np.stack([indices, positions[indices] - 0.5], axis=1)[:, axis_order])
    return np.concatenate(points)


def _fit_ellipse(points: np.ndarray, shape: np.ndarray, is_circle: bool) -> _Ellipse | None:
    """Fit an ellipse to the (N, 2) `points` of an image of `shape`, or return None if too few of them lie on one."""
    if len(points) < MIN_BOUNDARY_POINT_COUNT:
        return None
    centered = points - shape / 2
    squares = (centered**2).sum(axis=1, keepdims=True) if is_circle else centered**2
    terms = np.concatenate([squares, centered], axis=1)  # the ellipse is terms @ coefficients == 1
    is_inlier = np.ones(len(points), bool)
    for _ in range(5):  # trimming discards text on the frame, and hair or a lesion that touches it
        coefficients = np.linalg.lstsq(terms[is_inlier], np.ones(is_inlier.sum()))[0]
        residuals = np.abs(terms @ coefficients - 1)
        is_inlier = residuals <= np.sort(residuals)[int(MIN_INLIER_FRACTION * len(points))]
    quadratic, linear = np.broadcast_to(coefficients[:-2], 2), coefficients[-2:]
    if (quadratic <= 0).any():
        return None
    offset = -linear / (2 * quadratic)
    ellipse = _Ellipse(shape / 2 + offset, np.sqrt((1 + quadratic @ offset**2) / quadratic))
    errors = np.abs(ellipse.compute_radii(points[is_inlier, 0], points[is_inlier, 1]) - 1)
    return ellipse if errors.max() <= MAX_RADIUS_ERROR else None


def _find_pigment_bounds(samples: np.ndarray, ellipse: _Ellipse) -> tuple[np.ndarray, np.ndarray]:
    """Return the (y, x) start and stop of a box around the center of `ellipse` and all pigment within it."""
    blue = samples[..., 2]  # melanin has the most contrast in this channel
    y, x = np.ogrid[: blue.shape[0], : blue.shape[1]]
    radii = ellipse.compute_radii(y, x)
    is_pigment = np.zeros(blue.shape, bool)
    skin_level = 0
    annuli = list(zip(pairwise(ANNULUS_RADII), MAX_PIGMENT_RATIOS, strict=True))
    for (inner_radius, outer_radius), max_ratio in reversed(annuli):
        in_annulus = (radii >= inner_radius) & (radii < outer_radius)
        # Vignetting darkens the skin outward, so an annulus darker than an outer one is covered by the lesion.
        skin_level = max(skin_level, _compute_quantile(blue[in_annulus], SKIN_QUANTILE))
        is_pigment |= in_annulus & (blue < max_ratio * skin_level)
    # An erosion by 3 x 3 samples discards hairs and ruler marks.
    is_pigment = is_pigment[:-2] & is_pigment[1:-1] & is_pigment[2:]
    is_pigment = is_pigment[:, :-2] & is_pigment[:, 1:-1] & is_pigment[:, 2:]
    points = np.vstack([np.argwhere(is_pigment) + 1, ellipse.center])
    margin = PIGMENT_MARGIN * min(blue.shape) + 1
    start = np.maximum(points.min(axis=0) - margin, ellipse.center - ellipse.semi_axes)
    stop = np.minimum(points.max(axis=0) + margin, ellipse.center + ellipse.semi_axes)
    return start.clip(0, blue.shape), stop.clip(0, blue.shape)
