"""Overlap metrics for each mask class."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from dermprep.model.statistics import compute_mean_intervals
from dermprep.pipeline.masks.segmentation import Segmentation

CLASS_METRIC_KEYS = ("jaccard", "dice")


class ClassScores(TypedDict):
    """The scores of one mask class. Ignore pixels are left out of all of them.

    Attributes
    ----------
    images : int
        The number of images whose ground truth has the class.
    jaccard, dice : float
        The means over those images, as MONAI's metrics give them with ``ignore_empty=True``. NaN if there are none.
    intervals : dict of str to list of float
        The bounds of each mean's 95% bootstrap interval, from resampling groups.
    false_positive_images : int
        The number of other images in which the class is predicted. They do not affect the means.
    pooled_jaccard, pooled_dice : float
        The scores over the pixels of all images, as scikit-learn's ``jaccard_score`` and ``f1_score`` give them. NaN
        if the class is neither present nor predicted.
    """

    images: int
    jaccard: float
    dice: float
    intervals: dict[str, list[float]]
    false_positive_images: int
    pooled_jaccard: float
    pooled_dice: float


def count_class_pixels(truth: Segmentation, predicted: Segmentation) -> np.ndarray:
    """Return (K, 3) pixel counts outside the ignore masks: the intersection, the true area and the predicted area."""
    layers = zip(truth.masks, truth.ignore_masks, predicted.masks, strict=True)
    return np.array(
        [(true.count_intersection(mask), true.area, (mask - ignored).area) for true, ignored, mask in layers]
    )


def compute_class_columns(names: Sequence[str], counts: np.ndarray) -> dict[str, float]:
    """Return one image's ``jaccard_<class>`` and ``dice_<class>``, which are NaN if it lacks the class."""
    scores = np.where(counts[:, 1:2] > 0, _compute_scores(counts), math.nan).tolist()
    return {
        f"{key}_{name}": value
        for name, values in zip(names, scores, strict=True)
        for key, value in zip(CLASS_METRIC_KEYS, values, strict=True)
    }


def summarize_classes(names: Sequence[str], counts: np.ndarray, group_ids: np.ndarray) -> dict[str, ClassScores]:
    """Aggregate the (N, K, 3) `counts` from `count_class_pixels`."""
    return {name: _summarize_class(counts[:, index], group_ids) for index, name in enumerate(names)}


def _summarize_class(counts: np.ndarray, group_ids: np.ndarray) -> ClassScores:
    is_present = counts[:, 1] > 0
    scores = _compute_scores(counts[is_present])
    jaccard, dice = scores.mean(axis=0).tolist() if len(scores) else (math.nan, math.nan)
    pooled_jaccard, pooled_dice = _compute_scores(counts.sum(axis=0)).tolist()
    intervals = compute_mean_intervals(scores, group_ids[is_present]).tolist()
    return ClassScores(
        images=len(scores),
        jaccard=jaccard,
        dice=dice,
        intervals=dict(zip(CLASS_METRIC_KEYS, intervals, strict=True)),
        false_positive_images=int((counts[~is_present, 2] > 0).sum()),
        pooled_jaccard=pooled_jaccard,
        pooled_dice=pooled_dice,
    )


def _compute_scores(counts: np.ndarray) -> np.ndarray:
    """Return the (..., 2) Jaccard index and Dice coefficient of (..., 3) `counts`, or NaN if both areas are 0."""
    intersection = counts[..., 0]
    total = counts[..., 1] + counts[..., 2]
    with np.errstate(invalid="ignore"):
        return np.stack([intersection / (total - intersection), 2 * intersection / total], axis=-1)
