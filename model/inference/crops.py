"""The geometry of a second pass and of box prompts, and combining their predictions. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from dermprep.model.inference.prediction import Prediction
from dermprep.model.recipes import BOX_CROP_SCALE, MAX_BOX_ERROR
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline.datasets.tables.boxes import clip_box, create_box
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.images.frame import Box, Frame

SECOND_PASS_CROP_SCALE = 2.3  # of the longer side of the first mask's bounding box
MAX_SECOND_PASS_AREA_FRACTION = 0.5  # of the first pass's frame; a larger crop adds too little resolution
FIRST_PASS_WEIGHT = 0.3
PROMPT_THRESHOLD = 0.35  # where a border is uncertain, a threshold below 0.5 gives a higher Jaccard index
MERGED_MAP_SIZE = 1024


def parse_box(box: Any, height: int, width: int) -> Box:
    """Return the pixels of a (`height`, `width`) image that `box` covers. It is (x_min, y_min, x_max, y_max)."""
    try:
        x_min, y_min, x_max, y_max = map(float, box)
        pixels = create_box((x_min, y_min, x_max, y_max), "`box=`")
    except (TypeError, ValueError, OverflowError) as error:
        raise DermprepError(f"`box={box!r}` must be four finite numbers: x_min, y_min, x_max and y_max.") from error
    return clip_box(pixels, "`box=`", "the image", height, width)


def choose_second_pass_region(first: Prediction) -> Box | None:
    """Return the square around the lesions of `first`, or None if there are none or they are large.

    It does not depend on the mask style or the threshold, so that these can be calibrated on the resulting maps.
    """
    typical = replace(first, post_processing=msgspec.structs.replace(first.post_processing, style=0.0, threshold=0.5))
    rows, starts, stops = typical.rle_mask.split_into_rows().T
    if not len(rows):
        return None
    extent = first.frame.crop
    lesion = Box(int(rows.min()), int(starts.min()), int(rows.max()) + 1, int(stops.max()))
    height, width = (min(round(SECOND_PASS_CROP_SCALE * max(lesion.shape)), length) for length in extent.shape)
    if height * width > MAX_SECOND_PASS_AREA_FRACTION * math.prod(extent.shape):
        return None
    top = min(max((lesion.top + lesion.bottom - height) // 2, extent.top), extent.bottom - height)
    left = min(max((lesion.left + lesion.right - width) // 2, extent.left), extent.right - width)
    return Box(top, left, top + height, left + width)


def combine_passes(first: Prediction, second: Prediction) -> Prediction:
    """Return the weighted mean of both passes in the frame of `second`, or `first` if the mean has no lesion."""
    bounds = second.frame.crop.to_float_bounds(first.frame.crop, first.frame.content.shape)
    resized = _resize_maps(first.frame.remove_padding(first.maps), second.maps.shape[1:], bounds)
    combined = replace(
        second,
        maps=FIRST_PASS_WEIGHT * resized + (1 - FIRST_PASS_WEIGHT) * second.maps,
        post_processing=msgspec.structs.replace(second.post_processing, min_peak=0.0),
    )
    return combined if combined.maps.mean(axis=0).max() > 0.5 else first


def get_prompt_region(box: Box) -> Box:
    """Return the region that the network sees for the prompt `box`. It may leave the image."""
    return box.add_margin((BOX_CROP_SCALE - 1) / 2)


def restrict_to_box(prediction: Prediction, box: Box, is_trained: bool) -> Prediction:
    """Zero the maps of a prompt outside `box`. A network that `is_trained` on boxes may correct their edges."""
    frame = prediction.frame
    allowed = box.add_margin(MAX_BOX_ERROR if is_trained else 0).clip_to(frame.crop)
    slices = allowed.to_relative(frame.crop, frame.content.shape).slices
    maps = np.zeros_like(prediction.maps)
    frame.remove_padding(maps)[:, *slices] = frame.remove_padding(prediction.maps)[:, *slices]
    settings = msgspec.structs.replace(prediction.post_processing, min_peak=0.0)
    if is_trained:  # a calibrated threshold was fitted to the other outputs
        settings = msgspec.structs.replace(settings, threshold=PROMPT_THRESHOLD)
    return replace(prediction, maps=maps, post_processing=settings)


def unite_predictions(predictions: Sequence[Prediction]) -> Prediction:
    """Return the union of the `predictions` for several boxes in one image, each after its own cleanup."""
    first = predictions[0]
    if len(predictions) == 1:
        return first
    tops, lefts, bottoms, rights = zip(*(prediction.frame.crop for prediction in predictions), strict=True)
    extent = Box(min(tops), min(lefts), max(bottoms), max(rights))
    frame = Frame.from_crop(first.height, first.width, extent, MERGED_MAP_SIZE)
    maps = np.zeros((len(first.classes.names), MERGED_MAP_SIZE, MERGED_MAP_SIZE), np.float32)
    for prediction in predictions:
        view = maps[:, *prediction.frame.crop.to_relative(extent, frame.content.shape).slices]
        np.maximum(view, _resize_maps(prediction.cleaned_scores, view.shape[1:]), out=view)
    return Prediction(maps, PostProcessing(threshold=first.post_processing.threshold), frame, first.classes)


def _resize_maps(
    maps: np.ndarray, shape: tuple[int, ...], bounds: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """Resize the part `bounds` (left, top, right, bottom) of each of the (maps, h, w) `maps` to `shape`."""
    size = shape[1], shape[0]
    images = (Image.fromarray(values).resize(size, Image.Resampling.BILINEAR, bounds) for values in maps)
    return np.stack(list(map(np.asarray, images)))
