"""Contour overlays, and matplotlib figures that need no display."""

import io
import warnings
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath

GROUND_TRUTH_COLOR = (0, 220, 60)
PREDICTION_COLOR = (20, 90, 255)
# By name, in the order of a mask's classes. They repeat for more classes.
CLASS_COLORS = {
    "blue": PREDICTION_COLOR,
    "green": GROUND_TRUTH_COLOR,
    "yellow": (255, 230, 0),
    "magenta": (255, 0, 200),
    "cyan": (0, 230, 255),
    "orange": (255, 140, 0),
    "purple": (130, 0, 220),
    "white": (255, 255, 255),
    "red": (230, 0, 0),
    "teal": (0, 128, 128),
    "olive": (128, 128, 0),
    "navy": (0, 0, 128),
}
FIGURE_FORMATS = ("png", "pdf", "svg")
MAX_LABEL_LENGTH = 22


def resize_bicubic(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize the uint8 image `pixels` to (`height`, `width`) with bicubic interpolation, for display."""
    return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).resize((width, height), Image.Resampling.BICUBIC))


def draw_contours(rgb: np.ndarray, truth: np.ndarray | None = None, predicted: np.ndarray | None = None) -> np.ndarray:
    """Return a copy of the (H, W, 3) image with the contours of (H, W) masks: `truth` in green, `predicted` in blue."""
    overlay = np.array(rgb)
    for mask, color in ((truth, GROUND_TRUTH_COLOR), (predicted, PREDICTION_COLOR)):
        if mask is not None:
            overlay[_find_contour(mask)] = color
    return overlay


def draw_class_contours(rgb: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return a copy of the (H, W, 3) image with the contour of each class's (H, W) mask, in `CLASS_COLORS`.

    Several classes are outlined on their inside, so that a shared boundary shows both colors.
    """
    overlay = np.array(rgb)
    for mask, color in zip(masks, cycle(CLASS_COLORS.values())):
        overlay[_find_contour(mask, 2) & (mask > 0) if len(masks) > 1 else _find_contour(mask)] = color
    return overlay


def get_class_palette(class_count: int) -> np.ndarray:
    """Return the uint8 (class_count + 1, 3) colors of a label map, with black for the background."""
    return np.array([(0, 0, 0), *islice(cycle(CLASS_COLORS.values()), class_count)], np.uint8)


def describe_class_colors(names: Sequence[str]) -> str:
    """Return a sentence that gives the contour color of each class in `names`."""
    if len(names) == 1:
        return "Contours are blue."
    return f"Contours: {', '.join(f'{name} is {color}' for name, color in zip(names, cycle(CLASS_COLORS)))}."


def _find_contour(mask: np.ndarray, width_multiplier: int = 1) -> np.ndarray:
    """Return the pixels of a line that is centered on the boundary of the (H, W) `mask`."""
    offset = max(max(mask.shape) // 300, 1) * width_multiplier  # half the line width
    padded = np.pad(mask > 0, offset)
    differs_in_x = padded[offset:-offset, 2 * offset :] != padded[offset:-offset, : -2 * offset]
    differs_in_y = padded[2 * offset :, offset:-offset] != padded[: -2 * offset, offset:-offset]
    return differs_in_x | differs_in_y


def encode_jpeg(rgb: np.ndarray) -> bytes:
    """Encode `rgb` for an HTML page. Chroma subsampling is off, because it would blur thin contours."""
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=75, subsampling=0, optimize=True)
    return buffer.getvalue()


def create_figure(width: float, height: float) -> Any:
    """Return a matplotlib figure of `width` x `height` inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def show_image(axes: Any, image: np.ndarray, title: str = "", label: str = "", **imshow_options: Any) -> None:
    """Draw `image` without ticks, with `label` on the y axis. `title` and `label` are not parsed as mathtext."""
    axes.imshow(image, **{"cmap": "gray", **imshow_options})
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=10, parse_math=False)
    if len(label) > MAX_LABEL_LENGTH:
        label = f"…{label[1 - MAX_LABEL_LENGTH :]}"
    axes.set_ylabel(label, fontsize=8, parse_math=False)


def encode_figure(figure: Any, path: StrPath | None = None) -> bytes:
    """Encode `figure` in the format that the extension of `path` names, or by default as PNG."""
    file_format = Path(path).suffix[1:].lower() if path else "png"
    if file_format not in FIGURE_FORMATS:
        raise DermprepError(f"Cannot write a figure as {path}. End its name in .png, .pdf or .svg.")
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an image id with characters that the font lacks
        figure.savefig(buffer, format=file_format)
    return buffer.getvalue()
