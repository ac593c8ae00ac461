"""The text of a `Classification`, which the terminal and the HTML report share."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dermprep.pipeline.errors import format_truncated_list

if TYPE_CHECKING:
    from dermprep.model.classification.results import Classification

RESEARCH_DISCLAIMER = "This is a research tool. Its scores are not a diagnosis."
METRIC_HEADINGS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "auc": "AUC",
    "f1": "F1",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "macro_auc": "macro AUC",
}
_BINARY_KEYS = ("sensitivity", "specificity", "auc")
_MULTICLASS_KEYS = ("balanced_accuracy", "macro_f1", "macro_auc")
_MASK_DESCRIPTIONS = {
    "dataset": "ground-truth masks",
    "predicted": "masks from the same run",
    "none": "whole images, with no masks",
}

type Table = list[list[str]]  # the header, and then the rows


def describe_study(result: Classification) -> list[str]:
    """Return sentences on the images, protocol, classes and inputs of `result`."""
    if result["split"]:
        protocol = f"the {result['split']} split"
    elif result["hold_out"]:
        protocol = f"each {result['hold_out']} held out"
    else:
        protocol = f"{result['repeats']} x {result['folds']} folds"
    classes = f"{result['positives']} {result['label']}" if result["label"] else f"{len(result['labels'])} classes"
    sentences = [f"{result['images']} images in {result['cases']} cases, {classes}; {protocol}; 95% intervals."]
    if result["label"]:
        sentences.append(
            f"Positive: {format_truncated_list(result['positive_labels'], 12)}. "
            f"Negative: {format_truncated_list(result['negative_labels'], 12)}."
        )
    else:
        sentences.append("The predicted label is the one whose probability is highest relative to its prevalence.")
    if result["covariates"]:
        sentences.append(f"Covariates: {', '.join(result['covariates'])}.")
    sentences.append(f"The metrics apply to {_MASK_DESCRIPTIONS[result['masks']]}.")
    if result["left_out"]:
        sentences.append(f"{result['left_out']} images are in no class, or could not be measured, and are excluded.")
    return sentences


def create_metric_tables(result: Classification) -> list[Table]:
    """Return the tables of the feature sets, the labels, the held-out sites and each column of subgroups."""
    keys = _BINARY_KEYS if result["label"] else _MULTICLASS_KEYS
    sets = {f"{name} (saved)" if name == result["features"] else name: row for name, row in result["sets"].items()}
    tables = [_create_table("features", sets, keys)]
    if len(result["by_label"]) > 2 or not result["label"]:
        tables.append(_create_table("label", result["by_label"], ("images", *_BINARY_KEYS, "f1")))
    subgroup_keys = ("images", *keys) if result["label"] else ("images", "class_count", *keys)
    for heading, subgroups in [("held out", result["by_site"]), *result["by"].items()]:
        if subgroups:
            tables.append(_create_table(heading, subgroups, subgroup_keys))
    return tables


def create_confusion_table(result: Classification) -> Table:
    labels = result["labels"]
    rows = zip(labels, result["confusion_matrix"], strict=True)
    return [["true \\ predicted", *labels], *([label, *(f"{round(x, 1):g}" for x in row)] for label, row in rows)]


def create_covariate_table(result: Classification) -> Table:
    weights = result["covariate_weights"]
    names = next(iter(weights.values()), {})
    return [["covariate", *weights], *([name, *(f"{row[name]:+z.2f}" for row in weights.values())] for name in names)]


def _create_table(heading: str, metrics_by_name: Mapping[str, Mapping[str, Any]], keys: Sequence[str]) -> Table:
    headings = METRIC_HEADINGS | {"images": "images", "class_count": "classes"}
    rows = [[name, *(_format_value(metrics, key) for key in keys)] for name, metrics in metrics_by_name.items()]
    return [[heading, *(headings[key] for key in keys)], *rows]


def _format_value(metrics: Mapping[str, Any], key: str) -> str:
    value = metrics[key]
    if key not in METRIC_HEADINGS:
        return str(value)
    low, high = metrics["intervals"][key]
    interval = "" if math.isnan(low) else f" ({low:.2f} to {high:.2f})"
    return "-" if math.isnan(value) else f"{value:.3f}{interval}"
