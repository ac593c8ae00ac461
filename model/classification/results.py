"""The result of `classify`, and its table of held-out scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dermprep.model.classification.cases import Cases, Classes
from dermprep.model.classification.cross_validation import HeldOutPredictions, ValidationResult
from dermprep.model.classification.metrics import ClassMetrics, ClassPredictions, OverallMetrics
from dermprep.model.data.samples import categorize_subgroups


class ValidationMetrics(OverallMetrics):
    """The `OverallMetrics` of the saved model, and these keys.

    Attributes
    ----------
    labels : list of str
        The classes, in the order of `confusion_matrix`.
    confusion_matrix : list of list of float
        The number of images of each true class (row) and predicted class (column), averaged over the repeats.
    sets : dict of str to OverallMetrics
        The metrics of each feature set that was validated.
    by_label : dict of str to ClassMetrics
        The one-vs-rest metrics of each label.
    by_site : dict of str to OverallMetrics
        The metrics of each value of the column `hold_out`.
    by : dict of str to dict of str to OverallMetrics
        For each column of `by`, the metrics of each of its subgroups.
    brier : float
        The Brier score: the mean squared error of the probabilities, over images and classes.
    """

    labels: list[str]
    confusion_matrix: list[list[float]]
    sets: dict[str, OverallMetrics]
    by_label: dict[str, ClassMetrics]
    by_site: dict[str, OverallMetrics]
    by: dict[str, dict[str, OverallMetrics]]
    brier: float


class Classification(ValidationMetrics):
    """The result of `classify`: the `ValidationMetrics`, and these keys.

    Attributes
    ----------
    features : str
        The feature set of the saved model, a key of `sets`.
    covariates : list of str
        The table columns that are inputs too.
    label : str
        The name of the positive class, or "" if each label is a class.
    positive_labels, negative_labels : list of str
        The lowercase labels of each class. Without a positive class, all are negative.
    masks : str
        The origin of the masks: "dataset", "predicted", or "none" for whole images.
    positives : int
        The number of scored images in the positive class.
    cases : int
        The number of groups, such as patients, among the scored images.
    left_out : int
        The number of images that are in no class, or could not be measured.
    failed : dict of str to str
        The error of each labeled image that could not be measured, by id.
    split : str
        The scored split, or "" for cross-validation.
    hold_out : str
        The column whose values were held out, or "".
    folds, repeats : int
        The number of cross-validation folds and repeats.
    weights : dict of str to float
        The weight of each standardized handcrafted feature for the positive class.
    covariate_weights : dict of str to dict of str to float
        By class, the logits that one standard deviation or one category of each covariate adds.
    folder : str
        The directory of the saved classifier.
    report : str
        The path of the HTML report.
    notes : list of str
        Descriptions of rare labels, excluded images, and missing patient groups.

    Examples
    --------
    >>> from dermprep.model import classify
    >>> result = classify("cache/waterloo.zarr", "runs/intuitive", features="intuitive", folds=2, repeats=1)
    >>> result["features"], result["labels"], len(result["intervals"]["balanced_accuracy"])
    ('intuitive', ['melanoma', 'not melanoma'], 2)
    """

    features: str
    covariates: list[str]
    label: str
    positive_labels: list[str]
    negative_labels: list[str]
    masks: str
    positives: int
    cases: int
    left_out: int
    failed: dict[str, str]
    split: str
    hold_out: str
    folds: int
    repeats: int
    weights: dict[str, float]
    covariate_weights: dict[str, dict[str, float]]
    folder: str
    report: str
    notes: list[str]


def get_head_indices(cases: Cases, classes: Classes) -> dict[str, int]:
    """Return the index of each target of `cases` that is a single label, by label in alphabetical order."""
    head_indices = {name: index for index, name in enumerate(cases.target_names) if index or not classes.name}
    if len(classes.positive) == 1:
        head_indices[min(classes.positive)] = 0
    return dict(sorted(head_indices.items(), key=lambda item: item[0].lower()))


def create_subgroup_masks(cases: Cases, column_name: str) -> dict[str, np.ndarray]:
    """Return a boolean mask of the `cases` in each non-empty subgroup of the column `column_name`."""
    rows = [sample.row for sample in cases.samples]
    subgroups, order = categorize_subgroups(cases.samples[0].store, rows, column_name)
    return {name: np.array(subgroups) == name for name in order if name in subgroups}


def compute_validation_metrics(validation: ValidationResult, classes: Classes, by: Sequence[str]) -> ValidationMetrics:
    """Summarize `validation`, also for the subgroups of each column in `by`."""
    cases = validation.test_cases
    by_feature_set = {name: ClassPredictions.from_heads(item, cases) for name, item in validation.predictions.items()}
    heads = by_feature_set[validation.feature_set]
    exclusive_classes = heads.to_exclusive_classes()

    def compute_subgroup_metrics(masks: Mapping[str, np.ndarray]) -> dict[str, OverallMetrics]:
        return {name: heads.select_images(mask).compute_overall_metrics() for name, mask in masks.items()}

    has_two_labels = bool(classes.name) and len(heads.names) == len(classes.negative) == 1
    class_metrics = (exclusive_classes if has_two_labels else heads).compute_class_metrics()
    head_indices = get_head_indices(cases, classes) | ({min(classes.negative): 1} if has_two_labels else {})
    sets = {name: predictions.compute_overall_metrics() for name, predictions in by_feature_set.items()}
    return {
        **sets[validation.feature_set],
        "labels": list(exclusive_classes.names),
        "confusion_matrix": exclusive_classes.compute_confusion_matrix(),
        "sets": sets,
        "by_label": {label: class_metrics[head_indices[label]] for label in sorted(head_indices, key=str.lower)},
        "by_site": compute_subgroup_metrics(validation.site_masks),
        "by": {name: compute_subgroup_metrics(create_subgroup_masks(cases, name)) for name in by},
        "brier": float(((exclusive_classes.probabilities - exclusive_classes.targets) ** 2).mean()),
    }


def encode_scores(validation: ValidationResult, classes: Classes, head_indices: Mapping[str, int]) -> bytes:
    """Return a CSV file of each test image's folds and mean predictions. `head_indices` has the labels to include."""
    cases = validation.test_cases
    means = HeldOutPredictions(*np.mean(validation.predictions[validation.feature_set], axis=1, keepdims=True))
    predictions = ClassPredictions.from_heads(means, cases).to_exclusive_classes()
    scores, probabilities = means.scores[0], means.probabilities[0]
    names = np.array(predictions.names)
    records = [sample.record for sample in cases.samples]
    columns: dict[str, Any] = {"id": [record.id for record in records]}
    columns["label"] = [classes.spellings.get(record.label.lower(), record.label) for record in records]
    if classes.name:
        columns |= {"score": scores[:, 0], "probability": probabilities[:, 0]}
    columns |= {f"probability_{label}": probabilities[:, index] for label, index in head_indices.items()}
    columns["predicted_label"] = names[predictions.is_predicted[0].argmax(axis=1)]
    if cases.is_multiclass:
        columns["likeliest_label"] = names[probabilities.argmax(axis=1)]
    for number, fold_numbers in enumerate(validation.fold_numbers, start=1):
        columns["fold" if number == 1 else f"fold_repeat_{number}"] = fold_numbers
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    return cases.samples[0].store.encode_table([sample.row for sample in cases.samples], list(columns), rows)
