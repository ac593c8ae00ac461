"""Applying preprocessing steps to a decoded image, and making it square, while tracking what is cropped."""

from collections.abc import Sequence

import numpy as np

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.images.decode import DecodedImage, get_decode_size
from dermprep.pipeline.images.frame import Box, Frame, center_box
from dermprep.pipeline.images.resize import resize_area, resize_nearest
from dermprep.pipeline.outputs.spec import CROP, Parameters
from dermprep.pipeline.outputs.step_registry import Step


def transform_image(image: DecodedImage, steps: Sequence[Step], parameters: Parameters) -> tuple[np.ndarray, Frame]:
    """Apply `steps` and `parameters.aspect`. Return uint8 (h, w, 3) pixels of the frame's content, and the frame."""
    pixels, box = apply_steps(image, steps, parameters, crops_center=parameters.aspect == CROP)
    frame = parameters.create_frame(image.height, image.width, box)
    resize = resize_nearest if parameters.resample == "nearest" else resize_area
    return resize(pixels, *frame.content.shape), frame


def apply_steps(
    image: DecodedImage, steps: Sequence[Step], parameters: Parameters, crops_center: bool = False
) -> tuple[np.ndarray, Box]:
    """Return the uint8 (h, w, 3) result of `steps`, and its box in `image`. `crops_center` then makes it square.

    The steps receive `image` with `get_decode_size` pixels on its shorter side, or at full size if it has fewer.
    """
    decode_size = get_decode_size(parameters.size, parameters.resample, parameters.step_resolutions)
    pixels = resize_to_min_size(image, decode_size)
    shape = pixels.shape
    box = Box(0, 0, *shape[:2])
    for step in steps:
        result = _call_step(step, pixels)
        pixels, box = _crop_pixels(pixels, box, result) if isinstance(result, Box) else (result, box)
    if crops_center:
        pixels, box = _crop_pixels(pixels, box, center_box((min(box.shape), min(box.shape)), box.shape))
    return pixels, box.scale_coordinates(shape, (image.height, image.width))


def resize_to_min_size(image: DecodedImage, min_size: int | None) -> np.ndarray:
    """Return the pixels of `image`, downscaled so that the shorter side has `min_size`, if it has more."""
    scale = (min_size or np.inf) / min(image.height, image.width)
    if scale >= 1:
        return image.to_array()
    return image.to_resized_array(round(image.height * scale), round(image.width * scale))


def _call_step(step: Step, pixels: np.ndarray) -> np.ndarray | Box:
    """Return the validated result of `step`: new pixels, or the box to keep. It gets a copy, which it may modify."""
    name = step.record.name
    try:
        result = step.function(pixels.copy())
    except Exception as error:
        raise DermprepError(f"step {name} raised {type(error).__name__}: {error}") from error
    if isinstance(result, tuple) and len(result) == 2 and all(isinstance(item, slice) for item in result):
        rows, columns = (range(*item.indices(length)) for item, length in zip(result, pixels.shape, strict=False))
        if not (rows and columns and rows.step == columns.step == 1):
            raise DermprepError(f"step {name} returned the slices {result}, which select no contiguous pixels")
        return Box(rows.start, columns.start, rows.stop, columns.stop)
    if isinstance(result, np.ndarray) and result.dtype == np.uint8 and result.shape == pixels.shape:
        return result
    actual = f"{result.dtype} of shape {result.shape}" if isinstance(result, np.ndarray) else type(result).__name__
    raise DermprepError(
        f"step {name} returned {actual}. It must return uint8 of shape {pixels.shape}, "
        "or the slices (rows, columns) to crop"
    )


def _crop_pixels(pixels: np.ndarray, box: Box, inner: Box) -> tuple[np.ndarray, Box]:
    """Crop `pixels`, which are the part `box` of an image, to `inner`. Return the result and its box in that image."""
    top, left = box.top + inner.top, box.left + inner.left
    return pixels[inner.slices], Box(top, left, top + inner.shape[0], left + inner.shape[1])
