"""Decoding mask images to class masks, and distinguishing them from natural images, from the file alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from dermprep.pipeline.errors import InvalidImageError, format_truncated_list
from dermprep.pipeline.images.decode import apply_orientation, get_orientation, open_image, read_exif
from dermprep.pipeline.images.integrity import decode_verified_pixels, is_lossy
from dermprep.pipeline.masks.pixels import (
    format_values,
    get_low_byte_tiles,
    is_binary_prediction,
    list_distinct_values,
    pack_colors,
    parse_color,
    read_class_pixels,
    read_pixels,
    read_visible_colors,
    select_values,
)
from dermprep.pipeline.masks.rle import RunLengthMask, find_value_runs, unite_masks
from dermprep.pipeline.masks.spec import (
    ALL_CLASSES,
    BLACK_VALUES,
    IGNORE_INDEX,
    MAX_CLASS_COUNT,
    MAX_SELECTED_CLASS_COUNT,
    PREDICTION_TAG,
    SEVERAL_CLASSES_ADVICE,
    ClassEncoding,
    parse_lesion_values,
)

LUMA_WEIGHTS = np.array([77, 150, 29], np.uint16)  # JPEG keeps luma sharper than chroma
SATURATION_TOLERANCE = 8  # levels within which a pixel counts as black or white
LOSSY_TOLERANCE = 32  # levels by which a lossy file may miss a value in `lesion`

_NOT_A_MASK_MESSAGE = "is a natural image, not a mask. Rename it, or move it out of the mask directory."


@dataclass(frozen=True)
class DecodedMask:
    """One decoded mask, before it is aligned with its image.

    Attributes
    ----------
    rle_mask
        The pixels whose values `lesion` lists, or else the opaque or brighter part. `exif_orientation` is applied.
    is_alpha_mask
        Whether it is one color on a transparent layer, so that it has no dark or bright part.
    tags
        The file's metadata, such as PNG text chunks.
    has_known_polarity
        Whether an annotation or a class map says that `rle_mask` is the lesion.
    orientation
        ``upright`` if its annotation tool applies the image's EXIF orientation.
    layer_group
        Masks with the same non-empty value are layers of one mask.
    values
        Its distinct pixel values, if they are few.
    lacks_lesion_value
        Whether it is not blank, and has none of the values in `lesion`.
    class_masks
        The parts of `rle_mask` by their index in `MaskClasses.names`, or None if the file does not distinguish classes.
    ignore_mask
        The pixels whose class is unknown, if the format can mark any.
    is_partial
        Whether the classes that `class_masks` lacks are unknown, and not absent.
    """

    name: str
    rle_mask: RunLengthMask
    is_lossy: bool = False
    is_alpha_mask: bool = False
    exif_orientation: int = 1
    tags: dict[Any, Any] = field(default_factory=dict)
    has_known_polarity: bool = False
    orientation: str | None = None
    layer_group: str = ""
    values: tuple[str, ...] = ()
    lacks_lesion_value: bool = False
    class_masks: Mapping[int, RunLengthMask] | None = None
    ignore_mask: RunLengthMask | None = None
    is_partial: bool = False


class MultiClassMaskError(InvalidImageError):
    """A mask has several classes, and neither `lesion` nor a class map selects among them."""

    def __init__(self, name: str, values: Sequence[str]) -> None:
        examples = format_truncated_list(values, 6)
        super().__init__(f"{name} has several classes ({examples}). {SEVERAL_CLASSES_ADVICE}")
        self.values = values


def decode_mask(data: bytes, name: str, lesion: str | None = None, may_lack_lesion: bool = False) -> DecodedMask:
    """Decode the mask image `data`.

    Parameters
    ----------
    name
        The file name, for messages.
    lesion
        The `lesion` option. Unless it lists pixel values, the mask must have two classes, and is thresholded at half
        its range.
    may_lack_lesion
        Whether the file is a model's output, which may be noisy or have none of the values in `lesion`.
    """
    lesion_values = parse_lesion_values(lesion)
    with open_image(data, name) as image:
        decode_verified_pixels(image, data)
        lossy = is_lossy(image, data)
        low_byte_tiles = get_low_byte_tiles(image)
        pixels, is_alpha = read_pixels(image)
        if low_byte_tiles and not pixels.any():
            with open_image(data, name) as reopened:
                reopened.tile = low_byte_tiles
                pixels, is_alpha = read_pixels(reopened)
        orientation = get_orientation(read_exif(image))
        values = () if lossy or is_alpha else list_distinct_values(pixels)
        lacks_lesion_value = False
        if lesion_values and PREDICTION_TAG not in image.info:
            selected = _match_lesion_values(image, pixels, lesion_values, lossy)
            lacks_lesion_value = not selected.any() and bool((pixels != pixels[0, 0]).any())
            if lacks_lesion_value and not (may_lack_lesion or values):
                raise InvalidImageError(
                    f"{name} has none of the values in `lesion={lesion!r}`. Its values are {format_values(pixels)}."
                )
            mask = RunLengthMask.from_array(apply_orientation(selected, orientation))
        else:
            pixels = apply_orientation(pixels, orientation)
            mask = _encode_two_levels(pixels) or RunLengthMask.from_array(_binarize_mask(pixels, lossy, name, values))
            if not (lossy or is_alpha or values or may_lack_lesion) and _has_speckle(_compute_levels(pixels)):
                raise InvalidImageError(f"{name} {_NOT_A_MASK_MESSAGE}")
            values = values if len(values) <= 2 else ()  # any further values are soft edges
    return DecodedMask(
        name, mask, lossy, is_alpha, orientation, image.info, values=values, lacks_lesion_value=lacks_lesion_value
    )


def decode_class_mask(data: bytes, name: str, encoding: ClassEncoding) -> DecodedMask:
    """Decode a mask image of class indices or colors, or one layer of a mask, as `encoding` says."""
    if encoding.layer_group:
        mask = decode_mask(data, name)
        return replace(
            mask,
            has_known_polarity=True,
            layer_group=encoding.layer_group,
            class_masks={encoding.layer_class_index: mask.rle_mask},
            is_partial=encoding.is_partial,
        )
    by_color = "#" in "".join((encoding.class_values, *encoding.selected_values))
    max_count = max(MAX_CLASS_COUNT, len(_split_values(encoding.class_values)) + 2)
    orientation, tags = 1, {}
    with open_image(data, name) as image:
        decode_verified_pixels(image, data)
        if encoding.selected_values:
            orientation, tags = get_orientation(read_exif(image)), image.info
            pixels = read_visible_colors(image) if by_color else read_class_pixels(image, by_color)
            pixels = np.ascontiguousarray(apply_orientation(pixels, orientation))
            max_count = max_count if encoding.class_values else MAX_SELECTED_CLASS_COUNT + 2
        else:
            pixels = read_class_pixels(image, by_color)
        values = () if is_lossy(image, data) else list_distinct_values(pixels, max_count)
        if encoding.selected_values and values and is_binary_prediction(image, values):
            return decode_mask(data, name)
    if not values and not (by_color and encoding.class_values):
        return _decode_soft_binary_mask(data, name, encoding)
    if values:
        mask = _select_classes(pixels, values, name, encoding)
    else:
        colors = sorted({*_split_values(encoding.class_values), "#000000"})
        mask = replace(_select_classes(_snap_to_colors(pixels, colors), colors, name, encoding), is_lossy=True)
    return replace(mask, exif_orientation=orientation, tags=tags)


def is_natural_image(data: bytes, name: str) -> bool:
    """Return whether the image file `data` has the texture of a camera image, and not the flat regions of a mask."""
    with open_image(data, name) as image:
        if image.mode == "1":
            return False
        image.draft(None, (256, 256))
        image.thumbnail((512, 512), Image.Resampling.NEAREST, reducing_gap=None)
        pixels = read_pixels(image)[0]
        lossy = is_lossy(image, data)
    levels = _compute_levels(pixels)
    return _has_texture(pixels, _threshold_at_midrange(levels)) or (not lossy and _has_speckle(levels))


def is_mask_like(rgb: np.ndarray) -> bool:
    """Return whether the (S, S, 3) `rgb` has only flat colors unlike skin: black, white, a primary or class indices."""
    if rgb.min() > SATURATION_TOLERANCE:  # the common case
        return False
    step = max(len(rgb) // 64, 1)
    sample = rgb[::step, ::step].reshape(-1, 3).astype(np.int16)
    red, green, blue = sample.T
    minima = np.minimum(np.minimum(red, green), blue)
    maxima = np.maximum(np.maximum(red, green), blue)
    if maxima.max() <= SATURATION_TOLERANCE:
        return bool((minima == maxima).all() and minima.min() == 0 < minima.max())
    flat_regions = [maxima <= SATURATION_TOLERANCE, minima >= 255 - SATURATION_TOLERANCE]
    color = sample[np.argmax(maxima - minima)]
    if np.ptp(color) > SATURATION_TOLERANCE:
        if color.min() > SATURATION_TOLERANCE or color.max() < 128:  # skin inside a black vignette
            return False
        distances = np.abs(red - color[0]) + np.abs(green - color[1]) + np.abs(blue - color[2])
        flat_regions.append(distances <= 3 * SATURATION_TOLERANCE)
    counts = [np.count_nonzero(region) for region in flat_regions]
    return bool(np.count_nonzero(counts) >= 2 and sum(counts) >= 0.85 * len(sample))


def _match_lesion_values(
    image: Image.Image, pixels: np.ndarray, values: tuple[int | tuple[int, ...], ...], lossy: bool
) -> np.ndarray:
    """Return where `image` has one of `values`. A number is a gray level, or a palette index if no pixel has it."""
    rgba = np.asarray(image.convert("RGBA"), np.int16)
    tolerance = LOSSY_TOLERANCE if lossy else 0
    selected = np.zeros(pixels.shape[:2], bool)
    for value in values:
        if isinstance(value, tuple):
            selected |= (np.abs(rgba[..., :3] - value).max(axis=2) <= tolerance) & (rgba[..., 3] > 0)
            continue
        has_level = np.abs(np.atleast_3d(pixels).astype(np.float32) - value).max(axis=2) <= tolerance
        selected |= np.asarray(image) == value if image.mode == "P" and not has_level.any() else has_level
    return selected


def _encode_two_levels(pixels: np.ndarray) -> RunLengthMask | None:
    """Encode the common case, an 8-bit gray mask with one or two levels, in one pass. Otherwise return None."""
    if pixels.ndim == 3 or pixels.dtype != np.uint8:
        return None
    starts, values = find_value_runs(pixels)
    if (values[2:] != values[:-2]).any():
        return None
    return RunLengthMask.from_runs(pixels.shape, starts, values == max(values.max(), 1))


def _compute_levels(pixels: np.ndarray) -> np.ndarray:
    """Return the (H, W) luma of `pixels`, or their packed colors if all have the same luma."""
    levels = pixels @ LUMA_WEIGHTS if pixels.ndim == 3 else pixels
    return pack_colors(pixels) if levels.min() == levels.max() else levels


def _threshold_at_midrange(levels: np.ndarray) -> np.ndarray:
    low, high = float(levels.min()), float(levels.max())
    return levels > ((low + high) / 2 if low < high else 0)


def _binarize_mask(pixels: np.ndarray, lossy: bool, name: str, distinct_values: Sequence[str]) -> np.ndarray:
    """Return the brighter part of `pixels`. Raises if they are a natural image, or have several classes."""
    levels = _compute_levels(pixels)
    is_bright = _threshold_at_midrange(levels)
    if _has_texture(pixels, is_bright):
        raise InvalidImageError(f"{name} {_NOT_A_MASK_MESSAGE}")
    if _has_several_classes(pixels, levels, lossy):
        if distinct_values:
            raise MultiClassMaskError(name, distinct_values)
        raise InvalidImageError(
            f"{name} has several classes ({format_values(pixels)}), or is not a mask. {SEVERAL_CLASSES_ADVICE}"
        )
    return is_bright


def _has_texture(pixels: np.ndarray, is_bright: np.ndarray) -> bool:
    """Return whether the bright or the dark region varies. In a mask both are flat; skin is flat only if saturated."""
    if pixels.dtype != np.uint8:
        pixels = pixels * (255 / max(float(pixels.max()), 1))
    step = max(min(is_bright.shape) // 128, 1)
    pixels = np.atleast_3d(pixels)[::step, ::step]
    is_bright = is_bright[::step, ::step]
    regions = [region for region in (pixels[is_bright], pixels[~is_bright]) if len(region)]
    medians = [np.median(region, axis=0) for region in regions]
    are_saturated = [median.max() < 16 or median.min() > 239 for median in medians]
    for region, median, is_saturated in zip(regions, medians, are_saturated, strict=True):
        is_flat = np.abs(region - median).max(axis=1) <= (16 if is_saturated else 2)  # JPEG rings at black and white
        if len(region) > is_bright.size / 5 and is_flat.mean() < (1 / 3 if any(are_saturated) else 3 / 4):
            return True
    return False


def _has_speckle(levels: np.ndarray) -> bool:
    """Return whether the mid-tones have local extrema, as in a high-contrast copy of a natural image.

    A soft edge is monotonic. At about 100 x 100 pixels, blurred real masks have at most 4 extrema.
    """
    step = max(min(levels.shape) // 96, 1)
    sample = levels[::step, ::step].astype(np.float32)
    sample = (sample - sample.min()) / (np.ptp(sample) or 1)
    center = sample[1:-1, 1:-1]
    is_extremum = (center - sample[1:-1, :-2]) * (center - sample[1:-1, 2:]) > 0
    is_extremum &= (center - sample[:-2, 1:-1]) * (center - sample[2:, 1:-1]) > 0
    is_midtone = (center > 0.15) & (center < 0.85)
    return bool(np.count_nonzero(is_extremum & is_midtone) >= max(10, np.count_nonzero(is_midtone) / 100))


def _has_several_classes(pixels: np.ndarray, levels: np.ndarray, lossy: bool) -> bool:
    """Soft edges and JPEG noise add levels too, but only a class fills 3 x 3 neighborhoods with one level."""
    low, high = float(levels.min()), float(levels.max())
    span = high - low
    codes = pack_colors(pixels)
    center = codes[1:-1, 1:-1]
    is_flat = np.ones(center.shape, bool)
    for y, x in np.ndindex(3, 3):
        is_flat &= codes[y : y + center.shape[0], x : x + center.shape[1]] == center
    flat_codes, first_indices, areas = np.unique(center[is_flat], return_index=True, return_counts=True)
    distinct_count = len(np.unique(codes))
    if distinct_count <= 2:
        return False
    flat_levels = levels[1:-1, 1:-1][is_flat][first_indices]
    if distinct_count <= MAX_CLASS_COUNT and not lossy:  # any flat level is a class, however low its contrast
        return len(flat_codes) > 2 or bool(((flat_levels > low) & (flat_levels < high)).any())
    bright_count = np.count_nonzero(levels > low + span / 8)
    is_large = areas >= max(9, 0.02 * min(bright_count, np.count_nonzero(levels < high - span / 8)))
    # JPEG overshoots beside an edge, most of all in color, so large flat regions give the true range.
    background = flat_levels[is_large].min() if lossy and is_large.any() else low
    if lossy and is_large.any() and flat_levels[is_large].max() > low + span / 3:
        high = float(flat_levels[is_large].max())
        span = high - low
    is_intermediate = (flat_levels > background + span / 8) & (flat_levels < high - span / 4)
    midtone_fraction = np.count_nonzero((levels > low + span / 4) & (levels < high - span / 4)) / levels.size
    return bool((is_large & is_intermediate).any() or midtone_fraction > 0.25)


def _split_values(text: str) -> set[str]:
    return set(filter(None, text.split(",")))


def _select_classes(pixels: np.ndarray, values: Sequence[str], name: str, encoding: ClassEncoding) -> DecodedMask:
    """Return the classes and ignore pixels of `encoding` in `pixels`, whose distinct values are `values`."""
    class_values = _split_values(encoding.class_values)
    value_sets = list(map(_split_values, encoding.selected_values or [encoding.lesion_values]))
    ignored = _split_values(encoding.ignore_values) | ({str(IGNORE_INDEX)} if encoding.ignore_255 else set())
    ignored = ignored.intersection(values).difference(*value_sets)
    values = tuple(value for value in values if value not in ignored)
    foreground = set(values) - BLACK_VALUES
    if class_values and foreground - class_values:
        raise InvalidImageError(f"{name} has values that its class list lacks. Its values are {format_values(pixels)}.")
    if (
        encoding.selected_values
        and pixels.ndim == 3
        and "#" not in "".join(encoding.selected_values)
        and not class_values
    ):
        raise InvalidImageError(f"{name} has colors ({format_values(pixels)}), but `classes=` lists indices.")
    is_unlisted = not (class_values or encoding.selected_values)
    if is_unlisted and not value_sets[0] and len(foreground) > 1:
        raise MultiClassMaskError(name, values)
    if is_unlisted and value_sets[0] <= {ALL_CLASSES}:
        value_sets = [foreground]
    ignore_mask, *class_masks = select_values(pixels, [ignored, *(x.intersection(values) for x in value_sets)])
    union = unite_masks(class_masks)
    return DecodedMask(
        name,
        union,
        has_known_polarity=True,
        values=values if is_unlisted else (),
        lacks_lesion_value=is_unlisted and bool(foreground) and not union.area,
        class_masks=dict(enumerate(class_masks)),
        ignore_mask=ignore_mask,
    )


def _snap_to_colors(pixels: np.ndarray, colors: Sequence[str]) -> np.ndarray:
    """Replace each of the (H, W, 3) `pixels`, which smoothing or compression has altered, with the nearest color."""
    palette = np.array(list(map(parse_color, colors)))
    distances = [np.abs(pixels.astype(np.int16) - color).sum(axis=2, dtype=np.int16) for color in palette]
    return palette[np.argmin(distances, axis=0)]


def _decode_soft_binary_mask(data: bytes, name: str, encoding: ClassEncoding) -> DecodedMask:
    """Decode a class mask in which smoothing or lossy compression has left values between the classes."""
    if not encoding.is_single_class:
        raise InvalidImageError(
            f"{name} has smoothed or compressed values, so its classes cannot be distinguished. Save it as PNG."
        )
    return replace(decode_mask(data, name), has_known_polarity=True)
