"""Reading the pixel values of a mask image: gray levels, palette indices or colors."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from dermprep.pipeline.errors import format_truncated_list
from dermprep.pipeline.images.decode import open_image
from dermprep.pipeline.images.integrity import is_lossy
from dermprep.pipeline.masks.rle import RunLengthMask, find_value_runs
from dermprep.pipeline.masks.spec import (
    IGNORE_INDEX,
    MAX_CLASS_COUNT,
    MAX_SELECTED_CLASS_COUNT,
    PREDICTION_TAG,
    VOC_VOID_COLOR,
)


def read_pixels(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Return (H, W) levels, or (H, W, 3) colors if `image` is not gray; and whether the levels are its alpha."""
    if image.mode in ("1", "L"):
        return np.asarray(image if image.mode == "L" else image.convert("L")), False
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(image)), False
    if image.mode == "P" and not image.has_transparency_data:
        palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        if palette[IGNORE_INDEX:].tolist() == [parse_color(VOC_VOID_COLOR).tolist()]:
            palette[IGNORE_INDEX] = palette[0]
            image.putpalette(palette.tobytes())
        if not np.ptp(palette, axis=1).any():
            return np.asarray(image.convert("L")), False
    image = image if image.mode == "RGB" and not image.has_transparency_data else image.convert("RGBA")
    bands = [np.asarray(band) for band in image.split()]  # contiguous, and so faster to compare than slices
    if len(bands) == 4 and (alpha := bands.pop()).min() < alpha.max():
        if not any(np.ptp(band[alpha > 0]) for band in bands):  # one color on a transparent layer
            return alpha, True
        bands = [(band * (alpha / np.float32(255))).round().astype(np.uint8) for band in bands]
    red, green, blue = bands
    return (red if np.array_equal(red, green) and np.array_equal(red, blue) else np.dstack(bands)), False


def read_class_pixels(image: Image.Image, by_color: bool) -> np.ndarray:
    """Return (H, W, 3) colors if `by_color` or if `image` has no indices, and otherwise (H, W) indices."""
    if by_color:
        return np.asarray(image.convert("RGB"))
    return np.asarray(image) if image.mode == "P" else read_pixels(image)[0]


def get_low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Return decoder tiles for the low bytes of 16-bit color. Pillow reads the high bytes, which empties a 0/1 mask."""
    tiles = []
    for tile in image.tile:
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(raw_mode).startswith(("RGB;16", "RGBA;16")):
            swapped_mode = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
            tiles.append(tile._replace(args=(swapped_mode, *arguments) if arguments else swapped_mode))
    return tiles


def list_distinct_values(pixels: np.ndarray, max_count: int = MAX_CLASS_COUNT) -> tuple[str, ...]:
    """Return the sorted values of `pixels` in the syntax of `lesion`, or an empty tuple if over `max_count`."""
    if pixels.ndim == 3:
        colors: Any = Image.fromarray(pixels).getcolors(max_count) or ()
        return tuple(sorted(f"#{bytes(color).hex()}" for _, color in colors))
    levels = np.unique(find_value_runs(np.ascontiguousarray(pixels))[1] if pixels.dtype == np.uint8 else pixels)
    return tuple(f"{level:g}" for level in levels.tolist()) if len(levels) <= max_count else ()


def format_values(pixels: np.ndarray) -> str:
    """Return the most frequent values of `pixels` in the syntax of `lesion`."""
    codes, counts = np.unique(pack_colors(pixels), return_counts=True)
    values = [f"#{code:06x}" if pixels.ndim == 3 else f"{code:g}" for code in codes[np.argsort(-counts)]]
    return format_truncated_list(values, 6)


def pack_colors(pixels: np.ndarray) -> np.ndarray:
    """Return an (H, W) array with 0xRRGGBB for each color. Gray levels are returned unchanged."""
    return pixels @ np.array([65536, 256, 1], np.int32) if pixels.ndim == 3 else pixels


def parse_color(value: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(value[1:]), np.uint8)


def read_class_values(data: bytes, name: str, by_color: bool) -> frozenset[str]:
    """Return a mask image's distinct indices or colors, or an empty set if it is lossy or has soft edges."""
    with open_image(data, name) as image:
        if is_lossy(image, data):
            return frozenset()
        return frozenset(list_distinct_values(read_class_pixels(image, by_color)))


def read_value_colors(data: bytes, name: str) -> dict[str, str]:
    """Return the displayed color of each index or color in a mask image.

    The result is empty if the image is lossy, has soft edges, or is a binary prediction.
    """
    with open_image(data, name) as image:
        if is_lossy(image, data):
            return {}
        by_color = image.has_transparency_data and image.mode != "P"
        pixels = read_visible_colors(image) if by_color else read_class_pixels(image, by_color=False)
        values = list_distinct_values(pixels, MAX_SELECTED_CLASS_COUNT + 2)
        if is_binary_prediction(image, values):
            return {}
        if image.mode == "P" and values:
            swatch = image.crop((0, 0, len(values), 1))
            swatch.putdata(list(map(int, values)))
            colors = [f"#{bytes(color).hex()}" for color in read_visible_colors(swatch)[0]]
            if len(set(colors)) == len(colors):  # otherwise the palette does not distinguish the indices
                return dict(zip(values, colors, strict=True))
    return {value: value if value[0] == "#" else "#" + f"{int(float(value)):02x}" * 3 for value in values}


def read_visible_colors(image: Image.Image) -> np.ndarray:
    """Return the (H, W, 3) colors of `image`, with black for its fully transparent pixels."""
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB"))
    rgba = np.asarray(image.convert("RGBA"))
    return rgba[..., :3] * (rgba[..., 3:] > 0)


def is_binary_prediction(image: Image.Image, values: Collection[str]) -> bool:
    """Return whether `predict` wrote `image`, whose distinct `values` are black and white and not class indices."""
    return PREDICTION_TAG in image.info and {"0", "255", "#000000", "#ffffff"}.issuperset(values)


def select_values(pixels: np.ndarray, value_sets: Sequence[Collection[str]]) -> list[RunLengthMask]:
    """Return the mask of each of `value_sets`, which are in the syntax of `list_distinct_values`."""
    codes = np.ascontiguousarray(pack_colors(pixels)).reshape(-1)
    if codes.dtype == np.uint8:
        starts = find_value_runs(codes)[0]
    else:
        starts = np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)
    code_sets = ([int(x[1:], 16) if x[0] == "#" else float(x) for x in values] for values in value_sets)
    return [RunLengthMask.from_runs(pixels.shape, starts, np.isin(codes[starts], x)) for x in code_sets]
