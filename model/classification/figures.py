"""The figures of `classify`, each sized for one column of a paper."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dermprep.model.classification.classifier import LinearSvm
from dermprep.model.classification.metrics import MIN_DEFINED_RESAMPLE_COUNT, ClassMetrics, ClassPredictions
from dermprep.model.statistics import INTERVAL_PERCENTILES, generate_bootstrap_weights
from dermprep.pipeline.plotting import create_figure

FIGURE_WIDTH = 4.4  # inches
BAND_RESAMPLE_COUNT = 400
MAX_BIN_COUNT = 10  # of a curve in the reliability diagram
MIN_POSITIVES_PER_BIN = 15
MAX_INSET_LEGEND_SHAPE = (8, 42)  # rows and characters; a larger legend is below the axes
# Okabe and Ito's palette for color-vision deficiencies. It repeats with another line style.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", ":", "-.")
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a label may contain "$"
    "pdf.fonttype": 42,  # TrueType, because many journals reject Type 3 fonts
}
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)


class Curve(NamedTuple):
    """One column of `predictions`, and its metrics."""

    predictions: ClassPredictions
    column_index: int
    metrics: ClassMetrics


def plot_roc_curves(curves: Mapping[str, Curve]) -> Any:
    """Plot the mean of each of `curves` over the repeats, with its pointwise 95% band and any threshold."""
    figure, axes = _create_unit_axes("1 \N{MINUS SIGN} specificity", "Sensitivity")
    lines = {}
    for index, (name, curve) in enumerate(curves.items()):
        metrics, group_ids = curve.metrics, curve.predictions.group_ids
        if np.isnan(metrics["auc"]):
            continue
        style = _get_line_style(index)
        (sensitivities,) = _compute_roc_curves(curve, np.ones((1, len(group_ids))))
        low, high = metrics["intervals"]["auc"]
        interval = "" if np.isnan(low) else f" ({low:.2f}\N{EN DASH}{high:.2f})"
        (lines[f"{name}: {metrics['auc']:.2f}{interval}"],) = axes.plot(
            [0, *_FALSE_POSITIVE_RATES], [0, *sensitivities], linewidth=1.3, **style
        )
        if not curve.predictions.is_multiclass:  # a choice among several classes is not a point of the curve
            axes.plot(1 - metrics["specificity"], metrics["sensitivity"], "o", color=style["color"], markersize=4)
        batches = generate_bootstrap_weights(group_ids, BAND_RESAMPLE_COUNT)
        resamples = np.concatenate([_compute_roc_curves(curve, weights) for weights in batches])
        if len(resamples) >= MIN_DEFINED_RESAMPLE_COUNT:
            band = np.percentile(resamples, INTERVAL_PERCENTILES, axis=0)
            axes.fill_between(_FALSE_POSITIVE_RATES, *band, color=style["color"], alpha=0.12, linewidth=0)
    _add_legend(axes, lines, "AUC (95% interval)")
    return figure


def plot_reliability_diagram(curves: Mapping[str, Curve]) -> Any:
    """Plot the observed frequency of each of `curves` against its predicted probability.

    A curve's bins have equal sums of probabilities. With equal image counts, most bins of a rare class would be at 0.
    """
    figure, axes = _create_unit_axes("Predicted probability", "Observed frequency")
    lines = {}
    for index, (name, (predictions, column_index, _)) in enumerate(curves.items()):
        is_positive = predictions.targets[:, column_index]
        probabilities = predictions.probabilities[..., column_index].ravel()
        order = np.argsort(probabilities)
        bin_count = np.clip(is_positive.sum() // MIN_POSITIVES_PER_BIN, 2, MAX_BIN_COUNT)
        sums = probabilities[order].cumsum()
        bins = np.split(order, np.searchsorted(sums, np.linspace(0, sums[-1], bin_count + 1)[1:-1]))
        points = [(probabilities[x].mean(), is_positive[x % len(is_positive)].mean()) for x in bins if len(x)]
        style = _get_line_style(index)
        (lines[name],) = axes.plot(*np.transpose(points), marker="o", markersize=3.5, linewidth=1.1, **style)
    _add_legend(axes, lines)
    return figure


def plot_confusion_matrix(matrix: Sequence[Sequence[float]], names: Sequence[str]) -> Any:
    """Plot the image counts in `matrix`, whose rows are the true classes, shaded by their fraction of the row."""
    counts = np.array(matrix)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    margin = 0.07 * max(map(len, names))
    size = max(0.45 * len(names), 2.2) + 0.8 + margin
    figure = create_figure(size + 0.7, size - (margin if len(names) == 2 else 0))
    axes = figure.subplots()
    mesh = axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=0.5)
    for (row, column), fraction in np.ndenumerate(fractions):
        text = f"{round(matrix[row][column], 1):g}"
        color = "white" if fraction > 0.55 else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color)
    _label_heatmap(axes, names, names)
    axes.set(xlabel="Predicted label", ylabel="True label")
    figure.colorbar(mesh, label="Fraction of the true label", aspect=30)
    return figure


def plot_weights(svms: Mapping[str, LinearSvm]) -> Any:
    """Plot the weight of each handcrafted feature in `svms`, by class: as bars for one, and otherwise as a heatmap."""
    weights = np.array([svm.weights for svm in svms.values()]).T
    order = np.argsort(-np.abs(weights).max(axis=1))
    weights = weights[order]
    feature_names = np.array(next(iter(svms.values())).feature_names)[order].tolist()
    margin = 0 if len(svms) == 1 else 0.07 * max(map(len, svms))  # for rotated labels
    figure = create_figure(max(6, 3.5 + 0.35 * len(svms)), 1.2 + margin + 0.16 * len(weights))
    axes = figure.subplots()
    if len(svms) == 1:
        axes.barh(feature_names, weights[:, 0], color=np.where(weights[:, 0] > 0, COLORS[1], COLORS[0]))
        axes.set(xlabel=f"Weight per standard deviation;\npositive favors {min(svms)}", ylim=(len(weights), -1))
    else:
        limit = np.abs(weights).max()
        mesh = axes.pcolormesh(weights, cmap="RdBu_r", vmin=-limit, vmax=limit)
        _label_heatmap(axes, feature_names, list(svms))
        figure.colorbar(mesh, label="Weight per standard deviation", aspect=50)
    axes.tick_params(axis="y", labelsize=8)
    return figure


def _compute_roc_curves(curve: Curve, weights: np.ndarray) -> np.ndarray:
    """Return the sensitivities at `_FALSE_POSITIVE_RATES`, for each row of image `weights` that has both classes."""
    is_positive = curve.predictions.targets[:, curve.column_index]
    weights = weights[(weights @ is_positive > 0) & (weights @ ~is_positive > 0)]
    repeats = curve.predictions.ranking_scores[..., curve.column_index]
    sensitivities = np.zeros((len(weights), len(_FALSE_POSITIVE_RATES)))
    for scores in repeats:
        order = np.argsort(-scores)
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # the last image of each tie
        counts = np.array([(weights * mask)[:, order].cumsum(axis=1)[:, ends] for mask in (~is_positive, is_positive)])
        rates = np.insert(counts / counts[..., -1:], 0, 0, axis=2)
        for row, false_positive_rates, true_positive_rates in zip(sensitivities, *rates, strict=True):
            row += np.interp(_FALSE_POSITIVE_RATES, false_positive_rates, true_positive_rates)
    return sensitivities / len(repeats)


def _get_line_style(index: int) -> dict[str, str]:
    style_index, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "linestyle": LINE_STYLES[style_index % len(LINE_STYLES)]}


def _create_unit_axes(x_label: str, y_label: str) -> tuple[Any, Any]:
    """Return a figure and its square axes, with the diagonal from (0, 0) to (1, 1)."""
    figure = create_figure(FIGURE_WIDTH, FIGURE_WIDTH)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linestyle=":", linewidth=0.8)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect=1)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _add_legend(axes: Any, lines: Mapping[str, Any], title: str | None = None) -> None:
    options = {"title": title, "frameon": False, "alignment": "left"}
    max_row_count, max_length = MAX_INSET_LEGEND_SHAPE
    if len(lines) > max_row_count or any(len(text) > max_length for text in lines):
        axes.figure.set_figheight(FIGURE_WIDTH + 0.3 + 0.17 * len(lines))
        axes.figure.legend(lines.values(), lines.keys(), loc="outside lower center", **options)
    elif lines:
        axes.legend(lines.values(), lines.keys(), loc="lower right", **options | {"frameon": True, "edgecolor": "none"})


def _label_heatmap(axes: Any, row_names: Sequence[str], column_names: Sequence[str]) -> None:
    is_rotated = len(column_names) > 2 and max(map(len, column_names)) > 5
    options = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
    axes.set_xticks(np.arange(len(column_names)) + 0.5, column_names, **options)
    axes.set_yticks(np.arange(len(row_names)) + 0.5, row_names)
    axes.tick_params(length=0)
    axes.invert_yaxis()
