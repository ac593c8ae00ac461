"""Conversion between shapes and masks. Each shape is rasterized with the library that its annotation tool uses."""

import base64
import math
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np
from PIL import Image, ImageDraw

from dermprep.pipeline.errors import InvalidImageError
from dermprep.pipeline.images.decode import MAX_PIXELS, open_image
from dermprep.pipeline.masks.decode import DecodedMask
from dermprep.pipeline.masks.morphology import fill_holes
from dermprep.pipeline.masks.rle import RunLengthMask, unite_masks
from dermprep.pipeline.masks.spec import PREDICTION_TAG, Annotation, Shape

SIMPLIFICATION_TOLERANCE = 0.006  # relative to the square root of the area of a region's bounding box
MAX_PERIMETER_PIXELS = 10_000_000  # pycocotools allocates memory for each

_BACKGROUND_INDEX, _IGNORED_INDEX = -1, -2  # the class indices of erased shapes


def rasterize_annotation(annotation: Annotation, name: str, height: int, width: int) -> DecodedMask:
    """Return the mask of `annotation`, in which a later shape covers an earlier one.

    The image's `height` and `width` apply if `annotation` has no size.
    """
    height = annotation.height or height
    width = annotation.width or width
    if height * width > MAX_PIXELS:
        raise InvalidImageError(
            f"{name} gives the size {width}x{height}, over {MAX_PIXELS // 10**6} megapixels. Correct it."
        )
    is_coco = any(shape.shape_type.startswith("coco") for shape in annotation.shapes)
    masks: dict[int, RunLengthMask] = {}
    try:
        for class_index, items in groupby(enumerate(annotation.shapes), lambda x: _get_class_index(annotation, x[0])):
            shapes = [shape for _, shape in items]
            if is_coco:
                layer = _rasterize_with_pycocotools(shapes, height, width)
            else:
                layer = _rasterize_with_pillow(shapes, height, width, name)
            painted = unite_masks([masks.pop(class_index), layer]) if class_index in masks else layer
            masks = {index: mask - layer for index, mask in masks.items()} | {class_index: painted}
    except (ValueError, TypeError) as error:
        raise InvalidImageError(f"{name} has a shape that cannot be drawn ({error}). Correct it.") from error
    class_masks = {index: mask for index, mask in masks.items() if index not in (_BACKGROUND_INDEX, _IGNORED_INDEX)}
    return DecodedMask(
        name,
        unite_masks([*class_masks.values()] or [RunLengthMask.create_empty(height, width)]),
        is_lossy=True,  # a mask image of the same shapes may differ along the contour
        tags={PREDICTION_TAG: annotation.prediction_digest} if annotation.prediction_digest else {},
        has_known_polarity=True,
        orientation="upright" if annotation.is_exif_transposed else None,
        class_masks=class_masks,
        ignore_mask=masks.get(_IGNORED_INDEX),
    )


def trace_polygons(mask: RunLengthMask, through_centers: bool) -> list[np.ndarray]:
    """Return an (N, 2) array of x and y for each component of `mask`, with its holes filled.

    The polygons are simplified (Douglas and Peucker 1973) to few enough vertices for manual editing. With
    `through_centers` they pass through the centers of the boundary pixels, for tools that paint a polygon's border.
    Otherwise they enclose those pixels, as COCO expects.
    """
    from skimage.measure import approximate_polygon, find_contours  # too slow to import in every worker

    if not mask.area:
        return []
    pixels = mask.to_array()
    rows = np.flatnonzero(pixels.any(axis=1))
    columns = np.flatnonzero(pixels.any(axis=0))
    crop = np.pad(pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] > 0, 1)
    polygons = []
    for contour in find_contours(fill_holes(crop), 0.99 if through_centers else 0.5, fully_connected="high"):
        tolerance = max(SIMPLIFICATION_TOLERANCE * np.ptp(contour, axis=0).prod() ** 0.5, 0.5)
        vertices = approximate_polygon(contour, tolerance)[:-1, ::-1] + [columns[0] - 1, rows[0] - 1]
        if len(vertices) >= 3:
            polygons.append(vertices.round() if through_centers else vertices + 0.5)
    return polygons


def _get_class_index(annotation: Annotation, shape_index: int) -> int:
    if shape_index in annotation.erased_indices:
        return _IGNORED_INDEX if shape_index in annotation.ignored_indices else _BACKGROUND_INDEX
    return annotation.class_indices[shape_index] if annotation.class_indices else 0


def _rasterize_with_pycocotools(shapes: Sequence[Shape], height: int, width: int) -> RunLengthMask:
    from pycocotools import mask as coco

    parts = []
    for shape in shapes:
        if shape.shape_type == "coco polygon":
            if np.abs(np.diff(np.reshape(shape.values, (-1, 2)), axis=0)).sum() > MAX_PERIMETER_PIXELS:
                raise ValueError(f"its perimeter is over {MAX_PERIMETER_PIXELS:,} pixels")
            encoded = coco.frPyObjects([list(shape.values)], height, width)[0]
        elif shape.data:
            encoded = {"size": [height, width], "counts": shape.data.encode()}
        else:
            encoded = coco.frPyObjects({"size": [height, width], "counts": list(map(int, shape.values))}, height, width)
        pixels = coco.decode(encoded)
        # pycocotools does not check that a compressed RLE reaches the end of the image.
        if shape.data and coco.encode(pixels)["counts"] != encoded["counts"]:
            raise ValueError("its RLE does not cover the image")
        parts.append(RunLengthMask.from_array(pixels.T.view(bool)))  # COCO's RLE is column-major
    return RunLengthMask.from_votes(parts, 1).to_transposed()


def _rasterize_with_pillow(shapes: Sequence[Shape], height: int, width: int, name: str) -> RunLengthMask:
    canvas = Image.new("L", (width, height))
    draw = ImageDraw.Draw(canvas)
    for shape in shapes:
        xs = shape.values[::2]
        ys = shape.values[1::2]
        if shape.shape_type == "polygon":
            draw.polygon(shape.values, fill=1, outline=1)
        elif shape.shape_type == "relative polygon":
            _fill_polygon_with_border(draw, [(int(x * width), int(y * height)) for x, y in zip(xs, ys, strict=True)])
        elif shape.shape_type == "rectangle":
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), fill=1, outline=1)
        elif shape.shape_type == "circle":
            radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
            draw.ellipse((xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius), fill=1, outline=1)
        else:
            with open_image(base64.b64decode(shape.data), name) as patch:
                canvas.paste(1, (int(xs[0]), int(ys[0])), Image.fromarray(np.asarray(patch.convert("L")) > 0))
    return RunLengthMask.from_array(np.asarray(canvas).view(bool))


def _fill_polygon_with_border(draw: ImageDraw.ImageDraw, points: list[tuple[int, int]]) -> None:
    """Reproduce OpenCV's polygon fill, which YOLO uses. OpenCV is too large a dependency for this alone."""
    draw.polygon(points, fill=1)
    for endpoints in pairwise([*points, points[0]]):
        draw.line([max(endpoints), min(endpoints)], fill=1)  # from right to left, Pillow rounds as OpenCV does
