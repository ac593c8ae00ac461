"""Resolving an image's decoded masks into one ground truth: alignment, polarity, and fusion of several annotators."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import DecodedImage, apply_orientation
from dermprep.pipeline.masks.decode import DecodedMask
from dermprep.pipeline.masks.fusion import fuse_annotations, remove_overlaps
from dermprep.pipeline.masks.rle import RunLengthMask, unite_masks
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import (
    AMBIGUOUS,
    FUSION_METHODS,
    HOLLOW,
    LESION_CLASSES,
    MAJORITY,
    NO_LESION_VALUE,
    PREDICTION_TAG,
    UNFILLED_CONTOUR_MESSAGE,
    MaskClasses,
    MaskOptions,
    has_class_names,
)

VIGNETTE_LEVEL = 40  # a pixel below this in every channel belongs to a dermoscope's black border
# Ratios of a mask's area with and without its holes filled. One of ISIC 2017's masks is a ring, but not a thin one.
RING_FILL_RATIO = 2.5
CONTOUR_FILL_RATIO = 10
MIN_VARIANCE_MARGIN = 0.06  # the difference in explained variance that decides between two orientations
SYMMETRIC_IOU = 0.95  # above this IoU between its two orientations, a mask's orientation is irrelevant


@dataclass(frozen=True)
class GroundTruth:
    """The lesion, or the classes, at the size of the EXIF-transposed image.

    Attributes
    ----------
    polarity
        "" for a bright lesion. Otherwise ``dark``, `AMBIGUOUS`, `HOLLOW` or `NO_LESION_VALUE`.
    orientation
        ``upright``, ``stored`` or `AMBIGUOUS` if the orientation was inferred from the pixels. Otherwise "".
    values
        The distinct values in the mask file.
    class_masks, ignore_masks
        For each class, its pixels and those whose class is unknown. `rle_mask` is the union of `class_masks`.
    """

    rle_mask: RunLengthMask
    polarity: str = ""
    orientation: str = ""
    values: tuple[str, ...] = ()
    class_masks: tuple[RunLengthMask, ...] = ()
    ignore_masks: tuple[RunLengthMask, ...] = ()


def resolve_ground_truth(
    masks: Sequence[DecodedMask], image: DecodedImage, rgb: np.ndarray, options: MaskOptions
) -> GroundTruth:
    """Return the ground truth of `image`, whose (S, S, 3) working image is `rgb`.

    Unless `options.annotator` fuses them, several `masks` must be copies of one, and the most exact copy is used.
    """
    ordered = sorted(_merge_layers(masks), key=lambda mask: (mask.is_lossy, -_count_pixels(mask.rle_mask)))
    truths = [_resolve_mask(mask, image, rgb, options) for mask in ordered]
    if len(truths) > 1 and options.annotator in FUSION_METHODS:
        min_count = len(truths) // 2 + 1 if options.annotator == MAJORITY else 1
        annotations = [Segmentation(truth.class_masks, truth.ignore_masks) for truth in truths]
        fused = fuse_annotations(annotations, min_count, (options.classes or LESION_CLASSES).overlap)
        return replace(
            truths[0], rle_mask=unite_masks(fused.masks), class_masks=fused.masks, ignore_masks=fused.ignore_masks
        )
    for mask, truth in zip(ordered[1:], truths[1:], strict=True):
        pairs = zip(truths[0].class_masks, truth.class_masks, strict=True)
        if not all(_is_same_mask(first, second, ordered[0], mask) for first, second in pairs):
            raise InvalidImageError(
                f"it has masks that disagree: {ordered[0].name}, {mask.name}. Keep one; or set `annotator=` to "
                f"a word in the name of the one to use, or to {' or '.join(FUSION_METHODS)}."
            )
    return truths[0]


def align_mask(
    mask: DecodedMask, image: DecodedImage, rgb: np.ndarray, orientation: str | None
) -> tuple[RunLengthMask, str]:
    """Align `mask`, which may have another size or predate the EXIF rotation, with the EXIF-transposed `image`.

    Parameters
    ----------
    rgb
        The (S, S, 3) working image.
    orientation
        Whether the mask was drawn on the ``upright`` or the ``stored`` pixels, or None to infer it.

    Returns
    -------
    The mask at the size of `image`, and its inferred orientation, or "" if none was inferred.
    """
    oriented, _, inferred = _find_orientation(mask, image, rgb, orientation)
    return _resize_mask(oriented, image.height, image.width), inferred


def _find_orientation(
    mask: DecodedMask, image: DecodedImage, rgb: np.ndarray, orientation: str | None
) -> tuple[RunLengthMask, int, str]:
    """Return `mask` oriented as `image`, the EXIF orientation that was applied to it, and the inferred orientation."""
    aligned = mask.rle_mask
    fits_upright = _has_compatible_size(aligned, image)
    applied = 1
    inferred = ""
    if mask.exif_orientation >= 5 and not fits_upright:  # drawn upright, but saved with the image's EXIF tag
        applied = {6: 8, 8: 6}.get(mask.exif_orientation, mask.exif_orientation)
        aligned = _orient_mask(aligned, applied)
    elif mask.exif_orientation == 1 != image.orientation:
        rotated = _orient_mask(aligned, image.orientation)
        if _has_compatible_size(rotated, image):
            if fits_upright and orientation is None:
                inferred = _infer_orientation(aligned, rotated, rgb)
            if not fits_upright or (orientation or inferred) == "stored":
                aligned, applied = rotated, image.orientation
    if not _has_compatible_size(aligned, image):
        raise InvalidImageError(
            f"{mask.name} is {mask.rle_mask.width}x{mask.rle_mask.height} but its image is "
            f"{image.width}x{image.height}. Save the mask at the image's size."
        )
    return aligned, applied, inferred


def _merge_layers(masks: Sequence[DecodedMask]) -> list[DecodedMask]:
    """Replace the masks of each `layer_group` with one that has the union of each class."""
    groups = defaultdict(list)
    for index, mask in enumerate(masks):
        groups[mask.layer_group or index, mask.rle_mask.height, mask.rle_mask.width].append(mask)
    return [layers[0] if len(layers) == 1 else _unite_layers(layers) for layers in groups.values()]


def _unite_layers(layers: Sequence[DecodedMask]) -> DecodedMask:
    masks_by_class = defaultdict(list)
    for layer in layers:
        for class_index, mask in (layer.class_masks or {}).items():
            masks_by_class[class_index].append(mask)
    class_masks = {class_index: unite_masks(masks) for class_index, masks in masks_by_class.items()}
    return replace(layers[0], rle_mask=unite_masks([layer.rle_mask for layer in layers]), class_masks=class_masks)


def _resolve_mask(mask: DecodedMask, image: DecodedImage, rgb: np.ndarray, options: MaskOptions) -> GroundTruth:
    is_prediction = PREDICTION_TAG in mask.tags  # an edited one
    requested = "upright" if is_prediction else options.orientation or mask.orientation
    oriented, exif_orientation, orientation = _find_orientation(mask, image, rgb, requested)
    foreground = _resize_mask(oriented, image.height, image.width)
    polarity = NO_LESION_VALUE if mask.lacks_lesion_value else ""
    if not (is_prediction or mask.has_known_polarity or mask.lacks_lesion_value):
        foreground, polarity = _apply_polarity(foreground, mask, rgb, options.lesion)
    aligned = _align_classes(mask, foreground, exif_orientation, options.classes or LESION_CLASSES)
    values = () if is_prediction else mask.values
    return GroundTruth(unite_masks(aligned.masks), polarity, orientation, values, aligned.masks, aligned.ignore_masks)


def _apply_polarity(
    bright: RunLengthMask, mask: DecodedMask, rgb: np.ndarray, lesion: str | None
) -> tuple[RunLengthMask, str]:
    """Return the lesion and the `GroundTruth.polarity` of a two-valued `mask`, given its aligned `bright` part."""
    lesion = None if has_class_names(lesion) else lesion
    polarity = "" if lesion else _infer_polarity(bright, rgb, mask.name)
    is_inverted = polarity == "dark" or (lesion == "dark" and not mask.is_alpha_mask)
    foreground = bright.to_inverted() if is_inverted else bright
    return foreground, HOLLOW if not lesion and _is_hollow(foreground, mask.name) else polarity


def _align_classes(
    mask: DecodedMask, foreground: RunLengthMask, exif_orientation: int, classes: MaskClasses
) -> Segmentation:
    """Align the classes and ignore pixels of `mask` with its `foreground`, to which `exif_orientation` was applied."""
    height, width = foreground.height, foreground.width
    empty = RunLengthMask.create_empty(height, width)

    def align_part(part: RunLengthMask | None) -> RunLengthMask:
        if part is None or not len(part.edges):
            return empty
        # Area resampling would leave background where three classes meet.
        return _resize_mask(_orient_mask(part, exif_orientation), height, width, use_area=False)

    class_count = len(classes.names)
    parts = mask.class_masks or {}
    if class_count == 1:
        class_masks = [foreground]
    elif mask.class_masks is None and foreground.area:
        raise InvalidImageError(
            f"{mask.name} is a binary mask, but `classes=` selects {class_count} classes. Replace or remove it."
        )
    else:
        class_masks = [align_part(parts.get(index)) for index in range(class_count)]
    if not classes.overlap:
        class_masks = remove_overlaps(class_masks)
    ignore_mask = align_part(mask.ignore_mask) - unite_masks(class_masks) if mask.ignore_mask else empty
    are_unknown = (mask.is_partial and index not in parts for index in range(class_count))
    return Segmentation(tuple(class_masks), tuple(empty.to_inverted() if x else ignore_mask for x in are_unknown))


def _is_same_mask(
    first: RunLengthMask, second: RunLengthMask, first_file: DecodedMask, second_file: DecodedMask
) -> bool:
    """Compare two aligned masks. A lossy or resized `second_file` may differ by a pixel along the contour."""
    min_pixel_count = min(map(_count_pixels, (first, first_file.rle_mask, second_file.rle_mask)))
    scale = (min_pixel_count / _count_pixels(first)) ** 0.5
    height, width = round(first.height * scale), round(first.width * scale)
    first, second = _resize_mask(first, height, width), _resize_mask(second, height, width)
    mismatch_count = first.area + second.area - 2 * first.count_intersection(second)
    is_exact = _count_pixels(first_file.rle_mask) == _count_pixels(second_file.rle_mask) and not second_file.is_lossy
    return mismatch_count <= (0 if is_exact else len(first.edges))


def _count_pixels(mask: RunLengthMask) -> int:
    return mask.height * mask.width


def _infer_polarity(bright: RunLengthMask, rgb: np.ndarray, name: str) -> str:
    """Return "" if the lesion is the `bright` part of a two-valued mask, ``dark`` if it is the rest, or `AMBIGUOUS`.

    A lesion seldom contains the corners or most of the border, and is usually more central and darker than the skin in
    the working image `rgb`. Each of these four cues fails on some real masks, so they vote.
    """
    if bright.area in (0, _count_pixels(bright)):
        return AMBIGUOUS
    if bright.edges[0] >= bright.width and bright.edges[-1] <= (bright.height - 1) * bright.width:
        return ""  # the common case: it touches neither the top nor the bottom row
    pixels = bright.to_array() > 0
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    inside = bright.to_resized_array(*rgb.shape[:2])
    axis = np.linspace(-1, 1, len(rgb))
    radius = np.hypot(axis[:, None], axis)
    is_skin = rgb.max(axis=2) >= VIGNETTE_LEVEL
    centrality_vote = _compare_means(radius, inside, ~inside)
    darkness_vote = _compare_means(rgb.sum(axis=2), inside & is_skin, ~inside & is_skin)
    votes = np.sign(0.5 - border.mean()) + np.sign(0.5 - corners.mean()) + centrality_vote + darkness_vote
    if (border.all() and darkness_vote > 0) or (votes < 0 and centrality_vote > 0):
        raise InvalidImageError(
            f"{name} may show a small lesion in black, or a lesion that fills the frame in white. "
            "Pass `lesion='dark'` or `lesion='bright'`."
        )
    return "" if votes > 0 else "dark" if votes < 0 else AMBIGUOUS


def _compare_means(values: np.ndarray, inside: np.ndarray, outside: np.ndarray) -> float:
    """Return 1 if the mean of `values` is lower `inside`, -1 if it is higher, and 0 if a region is empty."""
    if not inside.any() or not outside.any():
        return 0
    return np.sign(values[outside].mean() - values[inside].mean())


def _is_hollow(lesion: RunLengthMask, name: str) -> bool:
    """Return whether `lesion` may be an unfilled contour. Raises if it is too thin to be anything else."""
    row_count = (lesion.edges[-1] - lesion.edges[0]) // lesion.width + 1 if lesion.area else 0
    if len(lesion.edges) <= 3 * row_count:  # most rows cross a contour twice, and a filled shape once
        return False
    from dermprep.pipeline.masks.morphology import find_largest_region

    fill_ratio = np.count_nonzero(find_largest_region(lesion.to_array() > 0)) / lesion.area
    if fill_ratio > CONTOUR_FILL_RATIO:
        raise InvalidImageError(f"{name} {UNFILLED_CONTOUR_MESSAGE}")
    return bool(fill_ratio > RING_FILL_RATIO)


def _resize_mask(mask: RunLengthMask, height: int, width: int, use_area: bool = True) -> RunLengthMask:
    if (mask.height, mask.width) == (height, width):
        return mask
    resample = "area" if use_area and mask.height > height else "nearest"
    return RunLengthMask.from_array(mask.to_resized_array(height, width, resample))


def _orient_mask(mask: RunLengthMask, exif_orientation: int) -> RunLengthMask:
    if exif_orientation == 1:
        return mask
    return RunLengthMask.from_array(apply_orientation(mask.to_array(), exif_orientation))


def _has_compatible_size(mask: RunLengthMask, image: DecodedImage) -> bool:
    """Return whether the sizes are equal, or whether scaling one down and rounding could give the other."""
    height, width = mask.height, mask.width
    if (height, width) == (image.height, image.width):
        return True
    is_scaled = (height - image.height) * (width - image.width) > 0
    aspect_error = abs(height * image.width - width * image.height)
    return is_scaled and aspect_error < max(height, width, image.height, image.width)


def _infer_orientation(upright: RunLengthMask, rotated: RunLengthMask, rgb: np.ndarray) -> str:
    """Return ``upright`` or ``stored`` for the mask that `rgb` explains better, "" if they agree, or `AMBIGUOUS`."""
    first, second = (mask.to_resized_array(*rgb.shape[:2]) for mask in (upright, rotated))
    if np.array_equal(first, second):
        return ""
    margin = _compute_explained_variance(first, rgb) - _compute_explained_variance(second, rgb)
    if abs(margin) >= MIN_VARIANCE_MARGIN:
        return "upright" if margin > 0 else "stored"
    minority = first if first.mean() <= 0.5 else ~first
    return "" if np.count_nonzero(first != second) <= (1 - SYMMETRIC_IOU) * minority.sum() else AMBIGUOUS


def _compute_explained_variance(mask: np.ndarray, rgb: np.ndarray) -> float:
    """Return the R² of a ridge regression of `mask` on the pixel colors, outside the vignette."""
    is_skin = rgb.max(axis=2) >= VIGNETTE_LEVEL
    if mask[is_skin].all() or not mask[is_skin].any():
        return 0
    colors = rgb[is_skin] - rgb[is_skin].mean(axis=0)
    targets = mask[is_skin] - mask[is_skin].mean()
    covariance = colors.T @ targets
    return covariance @ np.linalg.solve(colors.T @ colors + np.eye(3), covariance) / (targets @ targets)
