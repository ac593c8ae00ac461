"""Removal of dark hair: detection by oriented morphology, then inpainting by linear interpolation.

The morphology runs on flattened arrays, where a translation is a slice. One 11 x 11 closing of a 512 x 768 image takes
7 ms in SciPy, and detection needs 25 closings and openings. OpenCV would need a process-wide thread setting.
scikit-image's biharmonic inpainting takes 300 ms for a hairy image of that size.
"""

import math
from itertools import pairwise

import numpy as np
from PIL import Image

from dermprep.pipeline.images.resize import resize_area, resize_nearest
from dermprep.pipeline.jit import jit_compile

DETECTION_SIZE = 512  # the shorter side above which hair is detected on a downscaled copy
MIN_IMAGE_SIZE = 32
ORIENTATION_COUNT = 12
EDGE_WIDTH = 2  # ignored pixels: many ISIC images have a bright edge, beside which a dark frame resembles a hair

# Lengths in pixels at `DETECTION_SIZE`. They scale with the image, but not below `MIN_SCALE`.
MAX_HAIR_WIDTH = 10
MIN_HAIR_LENGTH = 26
TEXTURE_CELL_SIZE = 24
MIN_SCALE = 0.5

# A pixel's threshold is MIN_CONTRAST + TEXTURE_WEIGHT * texture, in gray levels.
MIN_CONTRAST = 6
TEXTURE_WEIGHT = 2
TEXTURE_WIDTH = 4
SEED_RATIO = 1.5  # a connected component must exceed its threshold by this factor somewhere

# Maps R + 2 G + B to a gray level. The exponent raises the contrast of hair on dark skin and on lesions.
GRAY_LOOKUP_TABLE = np.rint(255 * ((np.arange(4 * 255 + 1) + 40) / (4 * 255 + 40)) ** 0.7).astype(np.uint8)
INTERPOLATION_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def remove_hair(rgb: np.ndarray) -> np.ndarray:
    """Replace dark hairs in `rgb` by the skin beside them.

    As in DullRazor [1]_, a closing by a line segment across a hair gives its contrast. An opening of that contrast by a
    longer segment along the hair [2]_ then rejects dots, globules and pigment networks. The result is thresholded with
    hysteresis, relative to the local texture, and the detected pixels are interpolated. All others keep their values.

    Hairs wider than 2% of the shorter side or shorter than 5% of it remain, as do hairs lighter than the skin. Other
    thin dark lines, such as ruler marks and straight vessels, may be removed.

    Parameters
    ----------
    rgb : (H, W, 3) uint8 array
        Not modified.

    Returns
    -------
    (H, W, 3) uint8 array
        A new array. An image whose shorter side is under 32 pixels keeps its values.

    References
    ----------
    .. [1] T. Lee, V. Ng, R. Gallagher, A. Coldman and D. McLean, "DullRazor: A Software Approach to Hair Removal from
       Images", Computers in Biology and Medicine 27(6), 1997.
    .. [2] P. Soille and H. Talbot, "Directional Morphological Filtering", IEEE Transactions on Pattern Analysis and
       Machine Intelligence 23(11), 2001.
    """
    rgb = np.require(rgb, requirements=["C", "W"])
    height, width = rgb.shape[:2]
    if min(height, width) < MIN_IMAGE_SIZE:
        return rgb.copy()
    gray = _convert_to_gray(rgb, GRAY_LOOKUP_TABLE)
    scale = DETECTION_SIZE / min(height, width)
    if scale < 1:
        mask = _detect_hair(resize_area(gray, round(height * scale), round(width * scale)))
        mask = resize_nearest(mask, height, width)
    else:
        mask = _detect_hair(gray)
    return _inpaint_mask(rgb, mask, np.flatnonzero(mask))


def _detect_hair(gray: np.ndarray) -> np.ndarray:
    """Return the boolean (H, W) hair mask of `gray`, dilated by one pixel to cover the hairs' blurred edges."""
    scale = max(min(gray.shape) / DETECTION_SIZE, MIN_SCALE)
    margin = math.ceil(MIN_HAIR_LENGTH * scale) + 1
    # Reflection would turn a thin black bar into a line.
    padded = np.pad(gray[EDGE_WIDTH:-EDGE_WIDTH, EDGE_WIDTH:-EDGE_WIDTH], margin + EDGE_WIDTH, mode="edge")
    interior = np.s_[margin:-margin, margin:-margin]
    contrast = _compute_line_contrast(padded, scale)[interior]
    thresholds = _compute_thresholds(_compute_white_top_hat(padded)[interior], scale)
    candidates = np.pad(contrast > thresholds, 1)
    seeds = np.pad(contrast > np.float32(SEED_RATIO) * thresholds, 1)
    mask = _reconstruct_from_seeds(candidates, np.flatnonzero(seeds))
    return mask[1:-1, 1:-1] | mask[:-2, 1:-1] | mask[2:, 1:-1] | mask[1:-1, :-2] | mask[1:-1, 2:]


def _compute_line_contrast(gray: np.ndarray, scale: float) -> np.ndarray:
    """Return, for each pixel of `gray`, the highest contrast that a thin dark segment through it has throughout."""
    stride = gray.shape[1]
    values = gray.reshape(-1)
    max_contrast = np.zeros_like(values)
    for index in range(ORIENTATION_COUNT):
        angle = math.pi * (index / ORIENTATION_COUNT)
        across = _decompose_segment(angle + math.pi / 2, MAX_HAIR_WIDTH * scale, stride)
        along = _decompose_segment(angle, MIN_HAIR_LENGTH * scale, stride)
        contrast = _filter_twice(values, across, np.maximum, np.minimum)
        contrast -= values
        # Dilation across the hair lets a straight segment fit a curved or one-pixel hair.
        offset = 1 if ORIENTATION_COUNT < 4 * index < 3 * ORIENTATION_COUNT else stride
        dilated = contrast.copy()
        np.maximum(dilated[offset:], contrast[:-offset], out=dilated[offset:])
        np.maximum(dilated[:-offset], contrast[offset:], out=dilated[:-offset])
        np.minimum(contrast, _filter_twice(dilated, along, np.minimum, np.maximum), out=contrast)
        np.maximum(max_contrast, contrast, out=max_contrast)
    return max_contrast.reshape(gray.shape)


def _compute_white_top_hat(gray: np.ndarray) -> np.ndarray:
    """Return the contrast of small bright details: a measure of texture to which dark hairs add little."""
    stride = gray.shape[1]
    square = _decompose_segment(0, TEXTURE_WIDTH, stride) + _decompose_segment(math.pi / 2, TEXTURE_WIDTH, stride)
    return gray - _filter_twice(gray.reshape(-1), square, np.minimum, np.maximum).reshape(gray.shape)


def _compute_thresholds(texture: np.ndarray, scale: float) -> np.ndarray:
    """Return uint8 (H, W) contrast thresholds that increase with the local mean of `texture`."""
    max_texture = (255 - MIN_CONTRAST) // TEXTURE_WEIGHT
    thresholds = Image.fromarray(texture.clip(0, max_texture) * TEXTURE_WEIGHT + MIN_CONTRAST)
    cells = thresholds.reduce(round(TEXTURE_CELL_SIZE * scale))
    return np.asarray(cells.resize(thresholds.size, Image.Resampling.BILINEAR))


def _decompose_segment(angle: float, length: float, stride: int) -> list[int]:
    """Return the flat offsets of the O(log `length`) pixel pairs whose Minkowski sum is a digital line segment.

    `angle` is in radians from the x axis, `length` is in pixels, and `stride` is the image's width.
    """
    major_component = max(abs(math.sin(angle)), abs(math.cos(angle)))
    slope_y, slope_x = math.sin(angle) / major_component, math.cos(angle) / major_component
    step_count = round(length * major_component)
    steps = [min(2**exponent - 1, step_count) for exponent in range(step_count.bit_length() + 1)]
    indices = [round(step * slope_y) * stride + round(step * slope_x) for step in steps]
    return [abs(stop - start) for start, stop in pairwise(indices)]


def _filter_twice(values: np.ndarray, offsets: list[int], first: np.ufunc, second: np.ufunc) -> np.ndarray:
    """Return the opening (`np.minimum` first) or closing (`np.maximum` first) of flat `values`.

    The structuring element is the Minkowski sum of `offsets`. The ends, where it does not fit, are copied.
    """
    extent = sum(offsets)
    buffer, spare_buffer = np.empty_like(values), np.empty_like(values)
    filtered = values
    for extremum in (first, second):
        for offset in offsets:
            buffer, spare_buffer = spare_buffer, buffer
            start = extent if extremum is second else 0  # aligns the result with `values`
            filtered = extremum(filtered[:-offset], filtered[offset:], out=buffer[start:][: len(filtered) - offset])
    buffer[:extent], buffer[-extent:] = values[:extent], values[-extent:]
    return buffer


@jit_compile
def _convert_to_gray(rgb: np.ndarray, lookup_table: np.ndarray) -> np.ndarray:
    pixels = rgb.reshape(-1)
    gray = np.empty(len(pixels) // 3, np.uint8)
    for index in range(len(gray)):
        gray[index] = lookup_table[pixels[3 * index] + 2 * pixels[3 * index + 1] + pixels[3 * index + 2]]
    return gray.reshape(rgb.shape[:2])


@jit_compile
def _reconstruct_from_seeds(candidates: np.ndarray, seed_indices: np.ndarray) -> np.ndarray:
    """Return the 8-connected components of `candidates` that contain a flat index of `seed_indices`.

    The outermost pixels of `candidates` must be False, and the seeds must be True.
    """
    stride = candidates.shape[1]
    is_candidate = candidates.reshape(-1)
    is_selected = np.zeros(candidates.size, np.bool_)
    stack = np.empty(candidates.size, np.int64)
    stack_size = len(seed_indices)
    for position, index in enumerate(seed_indices):
        stack[position] = index
        is_selected[index] = True
    while stack_size:
        stack_size -= 1
        index = stack[stack_size]
        for center in (index - stride, index, index + stride):
            for neighbor in range(center - 1, center + 2):
                if is_candidate[neighbor] and not is_selected[neighbor]:
                    is_selected[neighbor] = True
                    stack[stack_size] = neighbor
                    stack_size += 1
    return is_selected.reshape(candidates.shape)


@jit_compile
def _inpaint_mask(rgb: np.ndarray, mask: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a copy of `rgb` in which the pixels of `mask`, whose flat indices are `indices`, are interpolated.

    Each horizontal, vertical and diagonal run of masked pixels is interpolated linearly between the pixels at its ends.
    A pixel's four estimates are weighted by the inverse squared length of their runs.
    """
    height, width = mask.shape
    pixels = rgb.reshape(-1, 3)
    is_masked = mask.reshape(-1)
    ranks = np.empty(mask.size, np.uint32)
    for rank, index in enumerate(indices):
        ranks[index] = rank
    sums = np.zeros((len(indices), 4), np.float32)  # weighted R, G and B, and the weight
    for step_y, step_x in INTERPOLATION_DIRECTIONS:
        step = step_y * width + step_x
        for index in indices:
            y, x = np.uint32(index) // np.uint32(width), np.uint32(index) % np.uint32(width)
            has_start = y >= step_y and 0 <= x - step_x < width
            if has_start and is_masked[index - step]:
                continue
            length, has_end = 0, True
            while has_end and is_masked[index + length * step]:
                length += 1
                has_end = bool(y + length * step_y < height and 0 <= x + length * step_x < width)
            if not (has_start or has_end):
                continue
            start = index - step if has_start else index + length * step
            end = index + length * step if has_end else start
            weight = 1 / ((length + 1) ** 2 * (step_y**2 + step_x**2))
            for position in range(length):
                rank = ranks[index + position * step]
                end_weight = weight * (position + 1) / (length + 1)
                for channel in range(3):
                    sums[rank, channel] += (weight - end_weight) * pixels[start, channel]
                    sums[rank, channel] += end_weight * pixels[end, channel]
                sums[rank, 3] += weight
    output = pixels.copy()
    for rank, index in enumerate(indices):
        if sums[rank, 3] > 0:
            for channel in range(3):
                output[index, channel] = np.uint8(sums[rank, channel] / sums[rank, 3] + 0.5)
    return output.reshape(rgb.shape)
