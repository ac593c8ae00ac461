"""Segmentation metrics for each image, and their aggregation into an `Evaluation`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import numpy as np

from dermprep.model.data.samples import Sample
from dermprep.model.evaluation.class_metrics import (
    ClassScores,
    compute_class_columns,
    count_class_pixels,
    summarize_classes,
)
from dermprep.model.statistics import compute_mean_intervals, get_group_ids
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.provenance.masks import is_distinctive

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run

# The display name of each metric, by key.
OVERLAP_METRIC_NAMES = {
    "accuracy": "Accuracy",
    "dice": "Dice",
    "jaccard": "Jaccard",
    "thresholded_jaccard": "Thresholded Jaccard",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
METRIC_NAMES = OVERLAP_METRIC_NAMES | {"hd95": "HD95", "assd": "ASSD"}
JACCARD_THRESHOLD = 0.65
LESION_FRACTION_BINS = {"under 5%": 0.05, "5% to 25%": 0.25, "over 25%": math.inf}  # exclusive upper bounds


class OverlapMetrics(TypedDict):
    """The pixel-wise metrics of the ISIC Challenge, from 0 to 1.

    Attributes
    ----------
    accuracy : float
        The fraction of pixels that are classified correctly.
    dice : float
        The Dice coefficient (F1 score).
    jaccard : float
        The Jaccard index (intersection over union, IoU).
    thresholded_jaccard : float
        The Jaccard index, or 0 for an image where it is below 0.65.
    sensitivity : float
        The fraction of lesion pixels that are predicted as lesion.
    specificity : float
        The fraction of background pixels that are predicted as background.
    """

    accuracy: float
    dice: float
    jaccard: float
    thresholded_jaccard: float
    sensitivity: float
    specificity: float


class DistanceMetrics(TypedDict):
    """Distances between the predicted and the true contour, in pixels.

    Attributes
    ----------
    hd95 : float
        The 95th percentile Hausdorff distance.
    assd : float
        The average symmetric surface distance.
    """

    hd95: float
    assd: float


class Metrics(OverlapMetrics, DistanceMetrics):
    """The keys of `OverlapMetrics` and `DistanceMetrics`."""


class ImageMetrics(Metrics):
    """One row of `Evaluation.table`: the `Metrics` of one image, and these keys.

    With mask classes, it also has ``jaccard_<class>`` and ``dice_<class>``, which are NaN if the image lacks the class.

    Attributes
    ----------
    id : str
        The image id.
    split : str
        The image's split.
    label : str
        The image's diagnosis, or "".
    lesion_share : float
        The area of the ground truth, as a fraction of the image.
    confidence : float, optional
        The prediction's confidence. Only for a run.
    problem : str, optional
        Why the mask is scored as empty, or "". Only for a mask directory.
    """

    id: str
    split: str
    label: str
    lesion_share: float
    confidence: NotRequired[float]
    problem: NotRequired[str]


class MeanMetrics(Metrics):
    """The mean of each of the `Metrics` over a set of images, and these keys.

    Attributes
    ----------
    images : int
        The number of images.
    patients : int
        The number of groups. An image without a patient or lesion id is its own group.
    intervals : dict of str to list of float
        The bounds of each mean's 95% bootstrap interval, from resampling groups. NaN for a single group.
    """

    images: int
    patients: int
    intervals: dict[str, list[float]]


class Summary(MeanMetrics):
    """The output of ``dermprep evaluate --json``: the `MeanMetrics` of all scored images, and these keys.

    Attributes
    ----------
    standard_error : Metrics
        The standard error of each mean, with images treated as independent.
    runs : list of str
        The run directories, or the mask directory.
    store : str
        The store's location.
    split : str
        The requested split.
    scored_at : str
        "native size", or the store's size, such as "128x128".
    outline : str
        The mask style, or "" for a mask directory.
    second_pass : bool
        Whether small lesions were segmented again on a crop. False for a mask directory.
    left_out : int
        The number of images that were excluded to prevent leakage.
    missing : int
        The number of masks in a mask directory that are absent or unusable.
    empty : int
        The number of empty predicted masks, including the missing ones.
    by_class : dict of str to ClassScores
        The scores of each mask class, if the store keeps classes apart. All other keys describe their union.
    by_diagnosis : dict of str to MeanMetrics
        The means for each label. Empty if the images have no labels.
    by_size : dict of str to MeanMetrics
        The means for lesions that cover under 5%, 5% to 25% and over 25% of the image.
    by : dict of str to dict of str to MeanMetrics
        The means for each column in `by`, and each of its values.
    notes : list of str
        Descriptions of excluded images, overlap with the training set, and unusable masks.
    departures : list of str
        For a run of the paper's recipe, its deviations from the paper.
    without_overlap : MeanMetrics, optional
        The means without the images that overlap the training set. Only if some, but not all, do.
    table : str, optional
        The path of the CSV file with a row for each image, if one was written.
    report : str, optional
        The path of the run's HTML report, if it was written.
    """

    standard_error: Metrics
    runs: list[str]
    store: str
    split: str
    scored_at: str
    outline: str
    second_pass: bool
    left_out: int
    missing: int
    empty: int
    by_class: dict[str, ClassScores]
    by_diagnosis: dict[str, MeanMetrics]
    by_size: dict[str, MeanMetrics]
    by: dict[str, dict[str, MeanMetrics]]
    notes: list[str]
    departures: list[str]
    without_overlap: NotRequired[MeanMetrics]
    table: NotRequired[str]
    report: NotRequired[str]


@dataclass(kw_only=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes
    ----------
    runs : list of Run
        The scored runs. It is empty for a mask directory.
    samples : list of Sample
        The store and row index of each scored image.
    segmentations : list of Segmentation
        The predicted classes of each of `samples`, at the size at which it was scored.
    masks : list of RunLengthMask
        The foreground of each of `segmentations`.
    table : list of ImageMetrics
        The metrics of each of `samples`.
    summary : Summary
        The means and their intervals.
    model_id : str
        The digest of the model, or "" for another tool's masks.
    overlapping : set of Sample
        The `samples` that overlap the training set.

    Examples
    --------
    >>> from dermprep.model import evaluate
    >>> evaluation = evaluate("runs/isic-default", "cache/isic.zarr")
    >>> len(evaluation.table) == len(evaluation.masks) == evaluation.summary["images"]
    True
    """

    runs: list[Run]
    samples: list[Sample]
    segmentations: list[Segmentation]
    table: list[ImageMetrics]
    summary: Summary
    model_id: str = ""
    overlapping: set[Sample] = field(default_factory=set)

    @cached_property
    def masks(self) -> list[RunLengthMask]:
        return [segmentation.foreground for segmentation in self.segmentations]

    @property
    def input_digest(self) -> str:
        """The digest of the scored image files."""
        return compute_value_digest([sample.record.file_digest for sample in self.samples])


@dataclass(kw_only=True)
class EvaluationBuilder:
    """Accumulates the metrics of each image. The fields are those of `Evaluation` and `Summary`."""

    model_paths: list[str]  # the runs, or the mask directory
    requested_samples: Sequence[Sample]  # including those that are excluded
    split: str
    native: bool
    class_names: Sequence[str] = ()  # those to score separately
    outline: str = ""
    second_pass: bool = False
    model_id: str = ""
    overlapping: set[Sample] = field(default_factory=set)
    self_labeled_ids: list[str] = field(default_factory=list)  # whose ground truth is the model's own prediction
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    segmentations: list[Segmentation] = field(default_factory=list)
    class_counts: list[np.ndarray] = field(default_factory=list)
    table: list[ImageMetrics] = field(default_factory=list)

    def exclude_if_self_labeled(self, sample: Sample, truth: RunLengthMask, predicted: RunLengthMask) -> bool:
        """Return whether `truth` is a copy of `predicted` that the build could not recognize, and record it if so."""
        is_copy = is_distinctive(truth) and np.array_equal(truth.edges, predicted.edges)
        if is_copy:
            self.self_labeled_ids.append(sample.record.id)
        return is_copy

    def add_sample(self, sample: Sample, truth: Segmentation, predicted: Segmentation) -> ImageMetrics:
        """Score `predicted` against `truth`, and return the new row of `table`."""
        record = sample.record
        ignored = truth.ignored_foreground
        row: ImageMetrics = {
            "id": record.id,
            "split": record.split,
            "label": record.label,
            "lesion_share": truth.foreground.area / math.prod(truth.shape),
            **compute_overlap_metrics(truth.foreground, predicted.foreground, ignored),
            **compute_distance_metrics(truth.foreground, predicted.foreground - ignored),
        }
        if self.class_names:
            self.class_counts.append(count_class_pixels(truth, predicted))
            cast(dict[str, Any], row).update(compute_class_columns(self.class_names, self.class_counts[-1]))
        self.samples.append(sample)
        self.segmentations.append(predicted)
        self.table.append(row)
        return row

    def build_evaluation(self) -> Evaluation:
        """Aggregate the rows. Raises if every sample was self-labeled."""
        if self.self_labeled_ids:
            ids = format_truncated_list(self.self_labeled_ids, 3)
            if not self.samples:
                raise DermprepError(f"Every mask of these images is this run's own prediction: {ids}.")
            count = len(self.self_labeled_ids)
            self.notes.append(f"Excluded, because their masks are this run's own predictions ({count}): {ids}.")
        if accepted_ids := [sample.record.id for sample in self.samples if sample.record.is_mask_accepted]:
            self.notes.append(
                "Masks that are accepted predictions, and inflate the score of the model that predicted them "
                f"({len(accepted_ids)}): {format_truncated_list(accepted_ids, 3)}."
            )
        return Evaluation(
            runs=self.runs,
            samples=self.samples,
            segmentations=self.segmentations,
            table=self.table,
            summary=self._compute_summary(),
            model_id=self.model_id,
            overlapping=self.overlapping,
        )

    def _compute_summary(self) -> Summary:
        table = self.table
        group_ids = get_group_ids(self.samples)
        store_size = self.requested_samples[0].store.parameters.size
        has_labels = any(row["label"] for row in table)
        labels = [row["label"] or "unlabelled" for row in table]
        size_bins = [
            next(name for name, bound in LESION_FRACTION_BINS.items() if row["lesion_share"] < bound) for row in table
        ]
        summary: Summary = {
            **_compute_means(table, group_ids),
            "standard_error": cast(
                Metrics, {name: compute_standard_error(get_column(table, name)) for name in METRIC_NAMES}
            ),
            "runs": self.model_paths,
            "store": " + ".join(dict.fromkeys(str(sample.store) for sample in self.requested_samples)),
            "split": self.split,
            "scored_at": "native size" if self.native else f"{store_size}x{store_size}",
            "outline": self.outline,
            "second_pass": self.second_pass,
            "left_out": len(self.requested_samples) - len(table),
            "missing": sum(bool(row.get("problem")) for row in table),
            "empty": sum(not segmentation.foreground.area for segmentation in self.segmentations),
            "by_class": summarize_classes(self.class_names, np.array(self.class_counts), group_ids),
            "by_diagnosis": compute_subgroup_means(table, group_ids, labels, sorted(labels)) if has_labels else {},
            "by_size": compute_subgroup_means(table, group_ids, size_bins, list(LESION_FRACTION_BINS)),
            "by": {},
            "notes": self.notes,
            "departures": self.departures,
        }
        if indices := find_non_overlapping(self.samples, self.overlapping):
            summary["without_overlap"] = _compute_means([table[index] for index in indices], group_ids[indices])
        return summary


def compute_overlap_metrics(
    truth: RunLengthMask, predicted: RunLengthMask, ignored: RunLengthMask | None = None
) -> OverlapMetrics:
    """Compare two masks of the same size, except on the `ignored` pixels, which `truth` lacks.

    A ratio with a zero denominator is 1.

    References
    ----------
    Codella et al. (2019), "Skin lesion analysis toward melanoma detection 2018", arXiv:1902.03368.
    """
    pixel_count = truth.height * truth.width
    if ignored is not None:
        predicted -= ignored
        pixel_count -= ignored.area
    intersection = truth.count_intersection(predicted)
    union = truth.area + predicted.area - intersection
    jaccard = _compute_ratio(intersection, union)
    return {
        "accuracy": _compute_ratio(intersection + pixel_count - union, pixel_count),
        "dice": _compute_ratio(2 * intersection, intersection + union),
        "jaccard": jaccard,
        "thresholded_jaccard": jaccard if jaccard >= JACCARD_THRESHOLD else 0.0,
        "sensitivity": _compute_ratio(intersection, truth.area),
        "specificity": _compute_ratio(pixel_count - union, pixel_count - truth.area),
    }


def compute_distance_metrics(truth: RunLengthMask, predicted: RunLengthMask) -> DistanceMetrics:
    """Measure the distances between the border pixels of two masks of the same size.

    They are 0 if both masks are empty, and the image's diagonal if only one is.

    References
    ----------
    MONAI's ``compute_hausdorff_distance(percentile=95)`` and ``compute_average_surface_distance(symmetric=True)``.
    """
    from scipy.spatial import KDTree

    if not (truth.area and predicted.area):
        distance = math.hypot(truth.height, truth.width) if truth.area or predicted.area else 0.0
        return {"hd95": distance, "assd": distance}
    predicted_border = predicted.find_border_pixels()
    true_border = truth.find_border_pixels()
    distances_to_truth = KDTree(true_border, leafsize=64).query(predicted_border)[0]
    distances_to_prediction = KDTree(predicted_border, leafsize=64).query(true_border)[0]
    return {
        "hd95": float(max(np.percentile(distances_to_truth, 95), np.percentile(distances_to_prediction, 95))),
        "assd": float(np.concatenate([distances_to_truth, distances_to_prediction]).mean()),
    }


def compute_subgroup_means(
    table: Sequence[ImageMetrics], group_ids: np.ndarray, subgroups: Sequence[str], order: Sequence[str]
) -> dict[str, MeanMetrics]:
    """Return the means of each subgroup that occurs, in `order`. `subgroups` has an item for each row of `table`."""
    indices = defaultdict(list)
    for index, name in enumerate(subgroups):
        indices[name].append(index)
    names = [name for name in dict.fromkeys(order) if name in indices]
    return {name: _compute_means([table[i] for i in indices[name]], group_ids[indices[name]]) for name in names}


def find_non_overlapping(samples: Sequence[Sample], overlapping: set[Sample]) -> list[int]:
    """Return the indices of the `samples` outside `overlapping`, or [] if that would be all of them."""
    indices = [index for index, sample in enumerate(samples) if sample not in overlapping]
    return indices if len(indices) < len(samples) else []


def get_column(table: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    """Return the value of `key` in each row of `table`."""
    return np.array([row[key] for row in table])


def compute_standard_error(values: Sequence[float] | np.ndarray) -> float:
    """Return the standard error of the mean of `values`, or NaN for fewer than two."""
    return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _compute_means(table: Sequence[ImageMetrics], group_ids: np.ndarray) -> MeanMetrics:
    values = np.column_stack([get_column(table, name) for name in METRIC_NAMES])
    counts = {"images": len(table), "patients": len(np.unique(group_ids))}
    means = dict(zip(METRIC_NAMES, values.mean(axis=0).tolist(), strict=True))
    intervals = dict(zip(METRIC_NAMES, compute_mean_intervals(values, group_ids).tolist(), strict=True))
    return cast(MeanMetrics, counts | means | {"intervals": intervals})


def _compute_ratio(numerator: int, denominator: int) -> float:
    return numerator / denominator if denominator else 1.0
