"""Held-out classification metrics, with intervals from resampling patients."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self, TypedDict

import numpy as np

from dermprep.model.classification.cases import Cases
from dermprep.model.classification.cross_validation import HeldOutPredictions
from dermprep.model.statistics import INTERVAL_PERCENTILES, compute_auc, generate_bootstrap_weights

RESAMPLE_COUNT = 1000
MIN_DEFINED_RESAMPLE_COUNT = 100  # a resample that lacks a class has no value
CLASS_METRIC_KEYS = ("sensitivity", "specificity", "auc", "f1")
MACRO_METRIC_KEYS = {"balanced_accuracy": "sensitivity", "macro_f1": "f1", "macro_auc": "auc"}  # and what each averages


class ClassMetrics(TypedDict):
    """Held-out metrics of one class against the rest, averaged over the repeats. They are NaN if either is absent.

    Attributes
    ----------
    images : int
        The number of images.
    sensitivity : float
        The fraction of the images of the class that are predicted as it.
    specificity : float
        The fraction of the other images that are not predicted as the class.
    auc : float
        The area under the ROC curve.
    f1 : float
        The harmonic mean of precision and sensitivity.
    intervals : dict of str to list of float
        The bounds of each metric's 95% bootstrap interval, from resampling groups.
    """

    images: int
    sensitivity: float
    specificity: float
    auc: float
    f1: float
    intervals: dict[str, list[float]]


class OverallMetrics(ClassMetrics):
    """The `ClassMetrics` of the positive class, or else their means over the classes, and these keys.

    Attributes
    ----------
    class_count : int
        The number of classes that the images have. The means are over these, and NaN for a single one.
    balanced_accuracy : float
        The mean sensitivity of the classes.
    macro_f1, macro_auc : float
        The mean F1 score and one-vs-rest AUC of the classes.
    """

    class_count: int
    balanced_accuracy: float
    macro_f1: float
    macro_auc: float


@dataclass(frozen=True, kw_only=True)
class ClassPredictions:
    """Held-out predictions, with a column for each of the classes `names`."""

    names: tuple[str, ...]
    targets: np.ndarray  # (images, classes) bool
    ranking_scores: np.ndarray  # (repeats, images, classes), for ROC curves
    probabilities: np.ndarray  # (repeats, images, classes)
    is_predicted: np.ndarray  # (repeats, images, classes) bool
    group_ids: np.ndarray  # (images,)
    is_multiclass: bool

    @classmethod
    def from_heads(cls, predictions: HeldOutPredictions, cases: Cases) -> Self:
        """Return a column for each head."""
        scores, probabilities = predictions
        head_count = scores.shape[2]
        is_multiclass = cases.is_multiclass
        return cls(
            names=cases.target_names[:head_count],
            targets=cases.targets[:, :head_count],
            ranking_scores=probabilities if is_multiclass else scores,
            probabilities=probabilities,
            is_predicted=np.eye(head_count, dtype=bool)[scores.argmax(axis=2)] if is_multiclass else scores > 0,
            group_ids=cases.group_ids,
            is_multiclass=is_multiclass,
        )

    def to_exclusive_classes(self) -> Self:
        """Return classes of which each image has one: these if `is_multiclass`, or else the first and the rest."""
        if self.is_multiclass:
            return self
        name, scores, probabilities = self.names[0], self.ranking_scores[..., 0], self.probabilities[..., 0]
        return replace(
            self,
            names=(name, f"not {name}"),
            targets=self.targets[:, :1] == [True, False],
            ranking_scores=np.stack([scores, -scores], axis=2),
            probabilities=np.stack([probabilities, 1 - probabilities], axis=2),
            is_predicted=self.is_predicted[..., :1] == [True, False],
        )

    def select_images(self, mask: np.ndarray) -> Self:
        return replace(
            self,
            targets=self.targets[mask],
            ranking_scores=self.ranking_scores[:, mask],
            probabilities=self.probabilities[:, mask],
            is_predicted=self.is_predicted[:, mask],
            group_ids=self.group_ids[mask],
        )

    def compute_confusion_matrix(self) -> list[list[float]]:
        """Return the image count of each true (row) and predicted class, averaged over the repeats."""
        counts = self.targets.T.astype(int) @ self.is_predicted
        return (counts[0] if len(counts) == 1 else counts.mean(axis=0)).tolist()

    def compute_class_metrics(self) -> list[ClassMetrics]:
        """Return the metrics of each class."""
        values = self._compute_resampled_metrics()
        return [
            _summarize({key: x[index] for key, x in values.items()}, images=int(target.sum()))
            for index, target in enumerate(self.targets.T)
        ]

    def compute_overall_metrics(self) -> OverallMetrics:
        """Return the metrics of the classes of `to_exclusive_classes`."""
        classes = self.to_exclusive_classes()
        values = classes._compute_resampled_metrics()
        is_present = classes.targets.any(axis=0)
        means = {key: x[is_present].mean(axis=0) * (1 if is_present.sum() > 1 else np.nan) for key, x in values.items()}
        overall = means if self.is_multiclass else {key: x[0] for key, x in values.items()}
        macro = {key: means[class_key] for key, class_key in MACRO_METRIC_KEYS.items()}
        return _summarize(overall | macro, images=len(self.targets), class_count=int(is_present.sum()))

    def _compute_resampled_metrics(self) -> dict[str, np.ndarray]:
        """Return (classes, 1 + resamples) values by metric. The first column is for the images as they are."""
        batches = [np.ones((1, len(self.group_ids)))]
        has_interval = len(np.unique(self.group_ids)) > 1
        resamples = generate_bootstrap_weights(self.group_ids, RESAMPLE_COUNT) if has_interval else ()
        with np.errstate(invalid="ignore"):
            values = [self._compute_weighted_metrics(weights) for weights in chain(batches, resamples)]
        return dict(zip(CLASS_METRIC_KEYS, np.concatenate(values, axis=2), strict=True))

    def _compute_weighted_metrics(self, weights: np.ndarray) -> np.ndarray:
        """Return the (metrics, classes, resamples) values for (resamples, images) `weights`."""
        positives, negatives = weights @ self.targets, weights @ ~self.targets
        repeat_metrics = []
        for scores, is_predicted in zip(self.ranking_scores, self.is_predicted, strict=True):
            true_positives = weights @ (is_predicted & self.targets)
            false_positives = weights @ (is_predicted & ~self.targets)
            sensitivity = true_positives / positives
            f1 = np.where(positives, 2 * true_positives / (true_positives + false_positives + positives), np.nan)
            aucs = [
                compute_auc(column, target, weights) for column, target in zip(scores.T, self.targets.T, strict=True)
            ]
            repeat_metrics.append([sensitivity.T, 1 - (false_positives / negatives).T, aucs, f1.T])
        return np.mean(repeat_metrics, axis=0)


def _summarize(values: dict[str, np.ndarray], **counts: int) -> Any:
    """Return `counts`, the first of each metric's `values` as its estimate, and ``intervals`` from the others."""
    intervals = {}
    for key, row in values.items():
        resamples = row[1:][~np.isnan(row[1:])]
        has_interval = len(resamples) >= MIN_DEFINED_RESAMPLE_COUNT
        intervals[key] = np.percentile(resamples, INTERVAL_PERCENTILES).tolist() if has_interval else [np.nan, np.nan]
    return counts | {key: float(row[0]) for key, row in values.items()} | {"intervals": intervals}
