"""The geometry between an image and its square stored array: the crop that is kept, and the padding around it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dermprep.pipeline.images.resize import fit_size


class Box(NamedTuple):
    """A rectangle of pixels. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def scale_coordinates(self, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Box:
        """Return this box of an image of `shape` in a copy that is resized to `new_shape`. It is never empty."""
        top, bottom = _scale_interval(self.top, self.bottom, shape[0], new_shape[0])
        left, right = _scale_interval(self.left, self.right, shape[1], new_shape[1])
        return Box(top, left, bottom, right)

    def add_margin(self, fraction: float) -> Box:
        """Return this box with each edge moved outward by `fraction` of its height or width."""
        rows, columns = (round(fraction * length) for length in self.shape)
        return Box(self.top - rows, self.left - columns, self.bottom + rows, self.right + columns)

    def clip_to(self, outer: Box) -> Box:
        """Return the part of this box within `outer`, or the nearest pixels of `outer` if there is none."""
        top = min(max(self.top, outer.top), outer.bottom - 1)
        left = min(max(self.left, outer.left), outer.right - 1)
        bottom = max(min(self.bottom, outer.bottom), top + 1)
        return Box(top, left, bottom, max(min(self.right, outer.right), left + 1))

    def to_relative(self, outer: Box, new_shape: tuple[int, ...]) -> Box:
        """Return this box in a crop to `outer` that is resized to `new_shape`."""
        shifted = Box(self.top - outer.top, self.left - outer.left, self.bottom - outer.top, self.right - outer.left)
        return shifted.scale_coordinates(outer.shape, new_shape)

    def to_float_bounds(self, outer: Box, new_shape: tuple[int, ...]) -> tuple[float, float, float, float]:
        """Return `to_relative` without rounding, as the (left, top, right, bottom) that Pillow takes."""
        top, bottom = ((y - outer.top) * new_shape[0] / outer.shape[0] for y in (self.top, self.bottom))
        left, right = ((x - outer.left) * new_shape[1] / outer.shape[1] for x in (self.left, self.right))
        return left, top, right, bottom


@dataclass(frozen=True)
class Frame:
    """Maps an EXIF-transposed image of `height` x `width` pixels to a stored array of `size` x `size`.

    Attributes
    ----------
    crop
        The part of the image that is kept.
    content
        The part of the stored array to which `crop` is resized. The rest is padding.
    """

    height: int
    width: int
    size: int
    crop: Box
    content: Box

    @classmethod
    def from_crop(cls, height: int, width: int, crop: tuple[int, ...], size: int, is_padded: bool = False) -> Frame:
        """Return the frame of an image. An empty `crop` means the whole image."""
        box = Box(*crop) if crop else Box(0, 0, height, width)
        content_shape = fit_size(*box.shape, size) if is_padded else (size, size)
        return cls(height, width, size, box, center_box(content_shape, (size, size)))

    @property
    def is_cropped(self) -> bool:
        return self.crop.shape != (self.height, self.width)

    def scale_crop(self, height: int, width: int) -> Box:
        """Return `crop` in a copy of the image that is resized to (`height`, `width`)."""
        return self.crop.scale_coordinates((self.height, self.width), (height, width))

    def add_padding(self, values: np.ndarray, fill_value: int = 0) -> np.ndarray:
        """Return (..., h, w) `values` of the shape of `content` as a (..., size, size) array."""
        padded = np.full((*values.shape[:-2], self.size, self.size), fill_value, values.dtype)
        padded[..., *self.content.slices] = values
        return padded

    def remove_padding(self, values: np.ndarray) -> np.ndarray:
        """Return the view of `content` in (..., size, size) `values`."""
        return values[..., *self.content.slices]


def center_box(shape: tuple[int, int], outer_shape: tuple[int, ...]) -> Box:
    """Return the box of `shape` at the center of an image of `outer_shape`."""
    top = (outer_shape[0] - shape[0]) // 2
    left = (outer_shape[1] - shape[1]) // 2
    return Box(top, left, top + shape[0], left + shape[1])


def _scale_interval(start: int, stop: int, length: int, new_length: int) -> tuple[int, int]:
    new_start = min(round(start * new_length / length), new_length - 1)
    return new_start, max(round(stop * new_length / length), new_start + 1)
