"""`Segmentation`: the masks of an image's classes, and the pixels to ignore. A binary mask is the one-class case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dermprep.pipeline.images.frame import Box
from dermprep.pipeline.masks.rle import RunLengthMask, find_value_runs, unite_masks
from dermprep.pipeline.masks.spec import IGNORE_INDEX

_SEPARATOR = ";"


@dataclass(frozen=True, eq=False)
class Segmentation:
    """For each class, its mask and the pixels on which it is unknown. All have one size."""

    masks: tuple[RunLengthMask, ...]
    ignore_masks: tuple[RunLengthMask, ...]

    @classmethod
    def from_masks(cls, masks: Sequence[RunLengthMask]) -> Segmentation:
        """Return the segmentation that ignores no pixel."""
        return cls(tuple(masks), (RunLengthMask.create_empty(masks[0].height, masks[0].width),) * len(masks))

    @classmethod
    def from_text(cls, text: str) -> Segmentation:
        masks = tuple(map(RunLengthMask.from_text, text.split(_SEPARATOR)))
        return cls(masks[: len(masks) // 2], masks[len(masks) // 2 :])

    @classmethod
    def from_array(cls, values: np.ndarray) -> Segmentation:
        """The inverse of `to_resized_array`."""
        return cls(*(tuple(map(RunLengthMask.from_array, values == value)) for value in (1, IGNORE_INDEX)))

    @classmethod
    def from_exclusive_scores(
        cls, scores: np.ndarray, threshold: float, create_mask: Callable[[np.ndarray, float], RunLengthMask]
    ) -> Segmentation:
        """Give each pixel whose (K, h, w) `scores` sum to over `threshold` the class with the highest score.

        `create_mask` interpolates (h, w) values and thresholds them. Interpolation is linear, so comparing the classes
        in pairs equals taking the argmax at full size, and leaves no gap between them.
        """
        foreground = create_mask(scores.sum(axis=0), threshold)
        masks = [foreground] * len(scores)
        for second in range(len(scores)):
            for first in range(second):
                if masks[first].area or masks[second].area:
                    second_wins = create_mask(scores[second] - scores[first], 0)
                    masks[first] -= second_wins
                    masks[second] &= second_wins
        return cls.from_masks(masks)

    @classmethod
    def from_label_map(cls, labels: np.ndarray, class_count: int) -> Segmentation:
        """The inverse of `to_label_map`."""
        starts, values = find_value_runs(np.ascontiguousarray(labels, np.uint8))
        return cls.from_masks(
            [RunLengthMask.from_runs(labels.shape, starts, values == label) for label in range(1, class_count + 1)]
        )

    def to_label_map(self) -> np.ndarray:
        """Return exclusive classes as uint8 (H, W): 0 on the background, and else the class's number from 1."""
        labels = np.zeros(self.shape, np.uint8)
        for label, mask in enumerate(self.masks, start=1):
            labels |= mask.to_array() & label
        return labels

    def to_text(self) -> str:
        """Return the `RunLengthMask.to_text` of `masks`, then of `ignore_masks`, separated by semicolons."""
        return _SEPARATOR.join(mask.to_text() for mask in (*self.masks, *self.ignore_masks))

    @property
    def shape(self) -> tuple[int, int]:
        return self.masks[0].height, self.masks[0].width

    @cached_property
    def foreground(self) -> RunLengthMask:
        """The union of the classes."""
        return unite_masks(self.masks)

    @cached_property
    def ignored_foreground(self) -> RunLengthMask:
        """The pixels for which it is unknown whether they are in `foreground`."""
        return unite_masks(self.ignore_masks) - self.foreground

    def to_cropped(self, box: Box) -> Segmentation:
        return Segmentation(*(tuple(x.to_cropped(box) for x in masks) for masks in (self.masks, self.ignore_masks)))

    def to_resized_array(self, height: int, width: int, resample: str = "area", overlap: bool = False) -> np.ndarray:
        """Return uint8 (K, `height`, `width`): 1 on a class, `IGNORE_INDEX` where it is unknown, and 0 elsewhere.

        Unless classes `overlap`, each pixel of the resized `foreground` gets the one class that covers most of it.
        """
        if overlap or resample == "nearest":
            values = np.stack([mask.to_resized_array(height, width, resample) for mask in self.masks])
            is_known = values
        else:
            is_known = self.foreground.to_resized_array(height, width)
            class_indices = np.argmax([mask.compute_coverage(height, width) for mask in self.masks], axis=0)
            values = is_known & (class_indices == np.arange(len(self.masks))[:, None, None])
        is_ignored = np.stack([mask.to_resized_array(height, width, resample) for mask in self.ignore_masks])
        return np.where(is_ignored & ~is_known, IGNORE_INDEX, values).astype(np.uint8)


def convert_to_label_map(values: np.ndarray) -> np.ndarray:
    """Convert the (K, H, W) array of exclusive classes to uint8 (H, W): 0, a class from 1, or `IGNORE_INDEX`."""
    labels = np.where((values == 1).any(axis=0), (values == 1).argmax(axis=0) + 1, 0)
    return np.where((values == IGNORE_INDEX).any(axis=0), IGNORE_INDEX, labels).astype(np.uint8)
