"""`Prediction`: a network's probability maps as masks in the frame of the original image. Imports no torch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.pipeline.images.frame import Frame
from dermprep.pipeline.masks.morphology import count_regions
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.masks.spec import LESION_CLASSES, MaskClasses

CONFIDENT_PROBABILITY = 0.9
CONFIDENCE_AREA_EXPONENT = 0.07  # the same boundary error costs a small lesion more of its Jaccard index


@dataclass(frozen=True, eq=False)
class Prediction:
    """The segmentation of one image, from `Segmenter.predict`. Derived attributes are computed on first access.

    Attributes
    ----------
    maps : ndarray of float32, shape (maps, S, S)
        The networks' probabilities at the store's size S: the tight, typical and loose maps, or one for each class.
    post_processing : PostProcessing
        The mask style, threshold and cleanup that turn `maps` into `mask`.
    frame : Frame
        The part of the image that the network saw. Outside it, masks are false and probabilities are 0.
    classes : MaskClasses
        The `names` of the classes, and whether they can `overlap`.
    height, width : int
        The image's size H and W, in pixels.
    mask : ndarray of bool, shape (H, W)
        True on the lesion, or on any class.
    class_masks : dict of str to ndarray of bool, shape (H, W)
        The mask of each class, by name. A binary model has the one class ``lesion``.
    probabilities : ndarray of float32, shape (H, W)
        The probabilities of `mask`, before the threshold and the cleanup.
    confidence : float
        From 0 to 1, and 0 for an empty mask. It ranks masks by their expected accuracy, and is not a probability.
    regions : int
        The number of 8-connected regions in `mask`.
    touches_border : bool
        Whether `mask` includes a pixel on the image's edge.

    Examples
    --------
    >>> import numpy as np
    >>> from dermprep.model import load
    >>> prediction = load("runs/isic-default").predict(np.full((300, 400, 3), 180, np.uint8))
    >>> prediction.mask.shape, prediction.probabilities.dtype, 0 <= prediction.confidence <= 1
    ((300, 400), dtype('float32'), True)
    """

    maps: np.ndarray
    post_processing: PostProcessing
    frame: Frame
    classes: MaskClasses = LESION_CLASSES

    @property
    def height(self) -> int:
        return self.frame.height

    @property
    def width(self) -> int:
        return self.frame.width

    @cached_property
    def scores(self) -> np.ndarray:
        """The (h, w) probabilities of the foreground, without padding."""
        return self._merge_classes(self._class_scores)

    @cached_property
    def segmentation(self) -> Segmentation:
        """The run-length encoding of `class_masks`."""
        return self.compute_segmentation(self.height, self.width)

    @property
    def rle_mask(self) -> RunLengthMask:
        """The run-length encoding of `mask`."""
        return self.segmentation.foreground

    @cached_property
    def mask(self) -> np.ndarray:
        """The (H, W) boolean mask."""
        return self.rle_mask.to_array() > 0

    @cached_property
    def class_masks(self) -> dict[str, np.ndarray]:
        """The (H, W) boolean mask of each class."""
        pairs = zip(self.classes.names, self.segmentation.masks, strict=True)
        return {name: mask.to_array() > 0 for name, mask in pairs}

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The (H, W) bilinear interpolation of `scores`."""
        crop = self.frame.crop
        probabilities = np.zeros((self.height, self.width), np.float32)
        resized = Image.fromarray(self.scores).resize(crop.shape[::-1], Image.Resampling.BILINEAR)
        probabilities[crop.slices] = np.asarray(resized)
        return probabilities

    @cached_property
    def confidence(self) -> float:
        """The confident area over the possible area, reduced for a small lesion.

        Those are the tightest and the loosest style's, or else the most probable class's and the foreground's.
        """
        mask = self._merge_classes(self.cleaned_scores) > self.post_processing.threshold
        if not mask.any():
            return 0.0
        maps = self.frame.remove_padding(self.maps)
        tight, loose = (maps[0], maps[-1]) if len(self.classes.names) == 1 else (maps.max(axis=0), self.scores)
        confident_area = int((tight > CONFIDENT_PROBABILITY).sum())
        possible_area = int((loose > 1 - CONFIDENT_PROBABILITY).sum())
        return float(confident_area / max(possible_area, 1) * mask.mean() ** CONFIDENCE_AREA_EXPONENT)

    @cached_property
    def regions(self) -> int:
        """The number of 8-connected regions in `mask`."""
        return count_regions(self.rle_mask.split_into_rows())

    @cached_property
    def touches_border(self) -> bool:
        """Whether `mask` includes a pixel on the image's edge."""
        rows, starts, stops = self.rle_mask.split_into_rows().T
        return bool(((rows == 0) | (rows == self.height - 1) | (starts == 0) | (stops == self.width)).any())

    def compute_segmentation(self, height: int, width: int) -> Segmentation:
        """Return the masks for a copy of the whole image that is resized to (`height`, `width`)."""
        crop = self.frame.scale_crop(height, width)
        threshold = self.post_processing.threshold

        def create_mask(scores: np.ndarray, threshold: float) -> RunLengthMask:
            return RunLengthMask.from_scores(scores, threshold, *crop.shape).to_embedded(crop, height, width)

        if self.classes.overlap:
            return Segmentation.from_masks([create_mask(scores, threshold) for scores in self.cleaned_scores])
        return Segmentation.from_exclusive_scores(self.cleaned_scores, threshold, create_mask)

    @cached_property
    def _class_scores(self) -> np.ndarray:
        """The (K, h, w) probabilities of the classes, in the selected mask style."""
        maps = self.frame.remove_padding(self.maps)
        return self.post_processing.blend_styles(maps)[None] if len(self.classes.names) == 1 else maps

    @cached_property
    def cleaned_scores(self) -> np.ndarray:
        """The (K, h, w) probabilities of the classes after the cleanup."""
        return np.stack([self.post_processing.apply_cleanup(scores) for scores in self._class_scores])

    def _merge_classes(self, scores: np.ndarray) -> np.ndarray:
        return scores.max(axis=0) if self.classes.overlap else scores.sum(axis=0)
