"""Fitting what follows a model's scores: the covariates' weights, the thresholds and the probabilities.

All of it is fitted on held-out scores, because a model's scores of its own training images are overconfident.
"""

import math
from copy import replace

import numpy as np

from dermprep.model.classification.cases import Cases
from dermprep.model.classification.classifier import Head, Model, OutputLayer, compute_log_softmax, compute_sigmoid
from dermprep.model.classification.covariates import CovariateEncoder
from dermprep.model.classification.inputs import Inputs

PRIOR_STD = 0.5  # in logits per unit of a score or an encoded covariate
MIN_SCALE = 1e-3  # calibration must not reverse the order of the scores
OUTLIER_SCORE_FACTOR = 1.5  # times the 99th percentile of the training images' outlier scores


def calibrate_model(model: Model, scores: np.ndarray, cases: Cases, sensitivity: float | None = None) -> Model:
    """Return a calibrated copy of `model`, given its (images, heads) held-out `scores` of `cases`.

    The threshold of a binary head has `sensitivity`, or for None a sensitivity that equals the specificity.
    """
    targets = cases.targets[:, : len(model.heads)]
    layer = None
    if cases.is_multiclass or cases.inputs.covariates:
        layer = _fit_output_layer(scores, targets, cases)
        scores = layer.transform_scores(scores, cases.inputs)
    heads: list[Head] = [replace(head) for head in model.heads]
    for index, head in enumerate([] if cases.is_multiclass else heads):
        if sensitivity is None:
            threshold = find_equal_error_threshold(scores[:, index], targets[:, index])
        else:
            threshold = find_sensitivity_threshold(scores[:, index], targets[:, index], sensitivity)
        if layer:
            layer.offsets[index] -= threshold
        else:
            head.intercept -= threshold
        head.calibration = fit_platt_scaling(scores[:, index] - threshold, targets[:, index])
    return replace(model, heads=heads, output_layer=layer or model.output_layer)


def set_outlier_limit(model: Model, training_inputs: Inputs) -> None:
    """Set the outlier score above which `model` gives no prediction."""
    outlier_scores = model.compute_outlier_scores(training_inputs)
    model.max_outlier_score = OUTLIER_SCORE_FACTOR * float(np.percentile(outlier_scores, 99))


def fit_softmax_scaling(
    scores: np.ndarray, covariates: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit ``softmax(scales * scores + offsets + covariates @ weights.T)`` to one-hot `targets`, with balanced classes.

    Returns the (classes,) scales and offsets, and the (classes, covariates) weights. A Gaussian prior shrinks the
    weights toward 0, and the scales toward their mean.
    """
    from scipy.optimize import minimize

    class_count = targets.shape[1]
    image_weights = _compute_balanced_weights(targets)[:, None]
    effective_count = 1 / (image_weights**2).sum()  # Kish's effective sample size
    smoothed_targets = (targets * effective_count + 1) / (effective_count + class_count)  # separable scores need it
    penalty = 1 / (effective_count * PRIOR_STD**2)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rows = parameters.reshape(-1, class_count)
        scales, offsets, weights = rows[0], rows[1], rows[2:]
        log_probabilities = compute_log_softmax(scales * scores + offsets + covariates @ weights)
        errors = image_weights * (np.exp(log_probabilities) - smoothed_targets)
        deviations = np.vstack([scales - scales.mean(), np.zeros(class_count), weights])
        loss = penalty * (deviations**2).sum() / 2 - (image_weights * smoothed_targets * log_probabilities).sum()
        gradient = np.vstack([(errors * scores).sum(axis=0), errors.sum(axis=0), covariates.T @ errors])
        return float(loss), (gradient + penalty * deviations).ravel()

    unbounded_count = class_count * (1 + covariates.shape[1])
    initial = [1] * class_count + [0] * unbounded_count
    bounds = [(MIN_SCALE, None)] * class_count + [(None, None)] * unbounded_count
    rows = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    rows = rows.reshape(-1, class_count)
    return rows[0], rows[1], rows[2:].T


def fit_platt_scaling(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Return the slope and offset that convert `scores` to log-odds, by logistic regression on smoothed labels.

    References
    ----------
    Platt (1999), "Probabilistic outputs for support vector machines", Advances in Large Margin Classifiers.
    """
    from scipy.optimize import minimize

    positive_count = is_positive.sum()
    negative_count = len(is_positive) - positive_count
    smoothed_labels = np.where(is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = parameters[0] * scores + parameters[1]
        errors = compute_sigmoid(logits) - smoothed_labels
        loss = (np.logaddexp(0, logits) - smoothed_labels * logits).sum()
        return float(loss), np.array([errors @ scores, errors.sum()])

    bounds = [(MIN_SCALE, None), (None, None)]
    slope, offset = minimize(compute_loss_and_gradient, [1, 0], jac=True, method="L-BFGS-B", bounds=bounds).x
    return float(slope), float(offset)


def find_equal_error_threshold(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold at which sensitivity equals specificity. For separable classes, it is their midpoint."""
    order = np.argsort(scores)
    false_negative_rates = np.cumsum(is_positive[order]) / is_positive.sum()
    specificities = np.cumsum(~is_positive[order]) / (~is_positive).sum()
    index = int(np.abs(1 - false_negative_rates - specificities)[:-1].argmin())
    return float(scores[order[index : index + 2]].mean())


def find_sensitivity_threshold(scores: np.ndarray, is_positive: np.ndarray, sensitivity: float) -> float:
    """Return a threshold that a new positive exceeds with probability `sensitivity` or more, if the sample allows.

    This is the conformal quantile: a new score is equally likely to have any rank among the n positive `scores`.
    """
    positive_scores = np.sort(scores[is_positive])
    rank = max(math.floor((1 - sensitivity) * (len(positive_scores) + 1) + 1e-9), 1)
    return float(np.nextafter(positive_scores[rank - 1], -np.inf))


def _fit_output_layer(scores: np.ndarray, targets: np.ndarray, cases: Cases) -> OutputLayer:
    encoder = CovariateEncoder.fit(cases.inputs.covariates)
    covariates = encoder.encode(cases.inputs.covariates) if encoder.covariates else np.empty((len(cases), 0))
    if cases.is_multiclass:
        scales, offsets, weights = fit_softmax_scaling(scores, covariates, targets)
    else:  # each head is a softmax over its target and the rest
        fits = [
            fit_softmax_scaling(np.outer(column, [1, 0]), covariates, np.column_stack([is_positive, ~is_positive]))
            for column, is_positive in zip(scores.T, targets.T, strict=True)
        ]
        scales, offsets, weights = map(np.array, zip(*fits, strict=True))
        scales, offsets, weights = scales[:, 0], offsets[:, 0] - offsets[:, 1], weights[:, 0] - weights[:, 1]
    return OutputLayer(
        scales=scales.tolist(),
        offsets=offsets.tolist(),
        covariate_encoder=encoder,
        covariate_weights=weights.tolist(),
        log_priors=np.log(targets.mean(axis=0)).tolist() if cases.is_multiclass else [],
    )


def _compute_balanced_weights(targets: np.ndarray) -> np.ndarray:
    """Return image weights that sum to 1, and have the same sum in each class of the one-hot `targets`."""
    weights = targets @ (1 / np.maximum(targets.sum(axis=0), 1))
    return weights / weights.sum()
