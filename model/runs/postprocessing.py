"""Converting a network's probability maps to a mask."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct, field

from dermprep.pipeline.masks.morphology import compute_convex_hull, fill_holes, find_regions

Cleanup = Literal["none", "largest", "hull"]

OUTLINE_STYLES = {"tight": -1.0, "typical": None, "loose": 1.0}  # None keeps the run's style
# Cleanup drops a region below either of these sizes.
MIN_REGION_AREA_FRACTION = 1 / 2000  # of the image
MIN_REGION_PIXEL_COUNT = 3
# It keeps a secondary region that reaches either of these.
MIN_SECONDARY_AREA_FRACTION = 0.25  # of the largest region
MIN_SECONDARY_PEAK_FRACTION = 0.5  # of the interval from the threshold to 1


class PostProcessing(Struct, frozen=True):
    """The inference settings of a run.

    Attributes
    ----------
    flips
        Whether test-time augmentation averages over flips.
    threshold
        The probability above which a pixel is lesion.
    cleanup
        ``largest`` keeps the largest region and any secondary lesion, drops small or faint regions, and fills holes.
        ``hull`` also fills each lesion's convex hull.
    style
        From -1 for the tightest mask style to 1 for the loosest.
    min_peak
        An image whose maximum probability is below this has no lesion.
    second_pass
        Whether a small lesion is segmented again, on a crop of the original image.
    """

    flips: bool = False
    threshold: float = 0.5
    cleanup: Cleanup = "none"
    style: float = 0.0
    min_peak: float = field(default=0.0, name="least_peak")
    second_pass: bool = False

    def get_style_weights(self, map_count: int) -> np.ndarray:
        """Return the weights of the tight, typical and loose maps, or [1] if `map_count` is 1."""
        weights = [max(-self.style, 0), 1 - abs(self.style), max(self.style, 0)]
        return np.array(weights if map_count > 1 else [1], np.float32)

    def blend_styles(self, maps: np.ndarray) -> np.ndarray:
        """Blend an image's (styles, S, S) probability `maps` into the (S, S) probabilities of `style`."""
        return (self.get_style_weights(len(maps))[:, None, None] * maps).sum(axis=0)

    def apply_cleanup(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply `min_peak` and `cleanup` to (S, S) `probabilities`.

        Only pixels that change class are set to 0 or 1, so that the contour keeps its subpixel position.
        """
        if probabilities.max() < self.min_peak:
            return np.zeros_like(probabilities)
        foreground = probabilities > self.threshold
        if self.cleanup == "none" or not foreground.any():
            return probabilities
        min_area = max(MIN_REGION_AREA_FRACTION * foreground.size, MIN_REGION_PIXEL_COUNT)
        largest, *others = find_regions(foreground, min_area)
        lesions = [largest, *(region for region in others if self._is_secondary_lesion(region, largest, probabilities))]
        kept = np.zeros(foreground.shape, bool)
        for region in lesions:
            kept |= compute_convex_hull(region) if self.cleanup == "hull" else fill_holes(region)
        return np.where(kept == foreground, probabilities, kept)

    def _is_secondary_lesion(self, region: np.ndarray, largest: np.ndarray, probabilities: np.ndarray) -> bool:
        required_peak = self.threshold + MIN_SECONDARY_PEAK_FRACTION * (1 - self.threshold)
        is_confident = probabilities[region].max() >= required_peak
        return bool(is_confident or region.sum() >= MIN_SECONDARY_AREA_FRACTION * largest.sum())


def merge_post_processing(members: Sequence[PostProcessing]) -> PostProcessing:
    """Return the settings of an ensemble: the mean threshold and style of `members`, and their most common cleanup."""
    return PostProcessing(
        threshold=sum(member.threshold for member in members) / len(members),
        cleanup=Counter(member.cleanup for member in members).most_common(1)[0][0],
        style=sum(member.style for member in members) / len(members),
        min_peak=min(member.min_peak for member in members) / len(members),  # one confident member is enough
        second_pass=all(member.second_pass for member in members),
    )
