"""Computing the channels of a region of an image from its original pixels, for a second pass or a box prompt."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from PIL import Image

from dermprep.pipeline.datasets.pairing import IMAGE_ROLE
from dermprep.pipeline.images.decode import DecodedImage
from dermprep.pipeline.images.frame import Box, Frame
from dermprep.pipeline.outputs.preprocess import Preprocessed, Preprocessor
from dermprep.pipeline.outputs.source_image import SourceImage, wrap_working_image
from dermprep.pipeline.outputs.spec import STRETCH
from dermprep.pipeline.outputs.step_registry import resolve_steps
from dermprep.pipeline.outputs.steps import apply_steps, resize_to_min_size


def preprocess_region(
    preprocessor: Preprocessor, image: SourceImage, region: Box, channels: Sequence[str]
) -> Preprocessed:
    """Compute `channels` for `region`, stretched to a square. Where it leaves the image, edge pixels are repeated.

    Preprocessing steps see the whole image, as they did in training.
    """
    parameters = preprocessor.parameters
    size = parameters.size
    pixels, extent = _read_pixels(preprocessor, image, size / min(region.shape))
    crop = region.clip_to(extent)
    content = crop.to_relative(region, (size, size))
    bounds = crop.to_float_bounds(extent, pixels.shape)
    resized = np.asarray(Image.fromarray(pixels).resize(content.shape[::-1], Image.Resampling.BILINEAR, bounds))
    padding = (content.top, size - content.bottom), (content.left, size - content.right), (0, 0)
    square = wrap_working_image(np.pad(resized, padding, "edge"), replace(parameters, aspect=STRETCH), image.outputs)
    values = {name: square.compute_stored_output(name, preprocessor.get_spec(name)) for name in channels}
    return Preprocessed(values, Frame(image.frame.height, image.frame.width, size, crop, content))


def _read_pixels(preprocessor: Preprocessor, image: SourceImage, scale: float) -> tuple[np.ndarray, Box]:
    """Return (h, w, 3) pixels, and the box of the image that they cover.

    They have `scale` times the native resolution, up to 1, or else the resolution at which the steps run.
    """
    parameters = preprocessor.parameters
    decoded = image.decoded_image
    if parameters.preprocess:
        return apply_steps(decoded, resolve_steps(parameters.preprocess, preprocessor.custom_steps), parameters)
    min_size = int(np.ceil(scale * min(decoded.height, decoded.width)))
    if image.files and min_size > decoded.min_decoded_size < min(decoded.height, decoded.width):
        decoded = DecodedImage(image.read_content(IMAGE_ROLE), image.files[IMAGE_ROLE].name, min_size)
    return resize_to_min_size(decoded, min_size), Box(0, 0, decoded.height, decoded.width)
