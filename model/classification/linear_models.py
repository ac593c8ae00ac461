"""Fitting the linear models of a classifier, each with its regularization selected on inner folds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dermprep.model.classification.cases import Fold, merge_test_masks
from dermprep.model.classification.classifier import (
    HARMONIC_INDICES,
    LinearSvm,
    Model,
    create_design_matrix,
    standardize_columns,
)
from dermprep.model.classification.covariates import MAX_Z_SCORE
from dermprep.model.statistics import compute_auc
from dermprep.pipeline.features.intuitive import compute_border_distance

SVM_COSTS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
RIDGE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)  # relative to a mean squared error, for unit-norm embeddings
MAX_COMPONENT_COUNT = 512  # the penalty would shrink further principal components to zero


class LinearFit(NamedTuple):
    """Linear functions of the embedding, with a column for each target. Their training scores have unit variance."""

    weights: np.ndarray  # (dimensions, targets), of the standardized embedding
    intercepts: np.ndarray  # (targets,)
    held_out_scores: np.ndarray  # (test images of the folds, targets)


def fit_embedding_scaler(embeddings: np.ndarray) -> Model:
    """Return a model with the mean and standard deviation of `embeddings`, and no heads."""
    std = embeddings.std(axis=0)
    min_std = max(0.1 * float(np.median(std)), 1e-6)  # a ReLU that was inactive in training must not dominate
    mean = embeddings.mean(axis=0)
    return Model(heads=[], embedding_mean=mean.tolist(), embedding_std=np.maximum(std, min_std).tolist())


def fit_svm(
    features: np.ndarray,
    is_positive: np.ndarray,
    feature_names: tuple[str, ...],
    folds: Sequence[Fold],
    refit_mask: np.ndarray,
) -> tuple[LinearSvm, np.ndarray]:
    """Fit a class-balanced SVM, and return it with the held-out scores of the test images of `folds`.

    Its cost is selected by AUC on `folds`, and it is then refitted on the rows that `refit_mask` marks.
    """
    scores = np.zeros((len(SVM_COSTS), len(features)))
    for train_mask, test_mask in folds:
        if 0 < is_positive[train_mask].sum() < train_mask.sum():
            svms = _fit_svm_path(features[train_mask], is_positive[train_mask], feature_names, SVM_COSTS)
            scores[:, test_mask] = [svm.compute_scores(features[test_mask]) for svm in svms]
    is_tested = merge_test_masks(folds)
    best_index = int(np.argmax([compute_auc(row[is_tested], is_positive[is_tested]) for row in scores]))
    (svm,) = _fit_svm_path(features[refit_mask], is_positive[refit_mask], feature_names, [SVM_COSTS[best_index]])
    return svm, scores[best_index, is_tested]


def fit_ridge(embeddings: np.ndarray, targets: np.ndarray, folds: Sequence[Fold], refit_mask: np.ndarray) -> LinearFit:
    """Fit a class-balanced ridge regression for each of `targets` on the principal components of `embeddings`.

    `embeddings` are standardized. One penalty for all targets is selected by mean AUC on `folds`, and the regressions
    are then refitted on the rows that `refit_mask` marks.
    """
    axes, components = _compute_principal_components(embeddings, refit_mask)
    scores = np.zeros((len(RIDGE_PENALTIES), *targets.shape))
    for train_mask, test_mask in folds:
        for index, is_positive in enumerate(targets[train_mask].T):
            if 0 < is_positive.sum() < len(is_positive):
                weights, intercepts = _fit_ridge_path(components[train_mask], is_positive, RIDGE_PENALTIES)
                scores[:, test_mask, index] = weights @ components[test_mask].T + intercepts[:, None]
    is_tested = merge_test_masks(folds)
    aucs = [list(map(compute_auc, row[is_tested].T, targets[is_tested].T, strict=True)) for row in scores]
    best_index = len(RIDGE_PENALTIES) - 1 - int(np.mean(aucs, axis=1)[::-1].argmax())  # the largest penalty of a tie
    penalty = RIDGE_PENALTIES[best_index]
    fits = [_fit_ridge_path(components[refit_mask], is_positive, [penalty]) for is_positive in targets[refit_mask].T]
    return LinearFit(
        weights=axes @ np.column_stack([weights[0] for weights, _ in fits]),
        intercepts=np.array([intercepts[0] for _, intercepts in fits]),
        held_out_scores=scores[best_index, is_tested],
    )


def _compute_principal_components(embeddings: np.ndarray, training_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (dimensions, components) axes of the rows in `training_mask`, and the projections of all rows."""
    from sklearn.utils.extmath import randomized_svd

    training_embeddings = embeddings[training_mask]
    component_count = min(MAX_COMPONENT_COUNT, *training_embeddings.shape)
    axes = randomized_svd(training_embeddings, component_count, n_iter=1, random_state=0)[2].T
    axes = axes / np.sqrt(embeddings.shape[1])
    return axes, (embeddings @ axes).astype(float)


def _fit_svm_path(
    features: np.ndarray, is_positive: np.ndarray, feature_names: tuple[str, ...], costs: Sequence[float]
) -> Iterator[LinearSvm]:
    """Yield an SVM for each of `costs`."""
    from sklearn.svm import LinearSVC

    harmonics = features[:, HARMONIC_INDICES]
    distances = compute_border_distance(harmonics, is_positive)
    design_matrix = np.ma.masked_invalid(create_design_matrix(features, feature_names, distances))
    mean = design_matrix.mean(axis=0).filled(0)
    std = np.maximum(design_matrix.std(axis=0).filled(1), 1e-9)
    z_scores = standardize_columns(design_matrix.filled(np.nan), mean, std).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    sample_weights = np.where(is_positive, 0.5 / is_positive.mean(), 0.5 / (1 - is_positive.mean()))
    for cost in costs:
        svm = LinearSVC(C=cost, dual=False, intercept_scaling=10).fit(z_scores, is_positive, sample_weights)
        score_std = float((z_scores @ svm.coef_[0]).std()) or 1.0
        yield LinearSvm(
            feature_names=feature_names,
            mean_harmonics=harmonics[is_positive].mean(axis=0).tolist(),
            mean=mean.tolist(),
            std=std.tolist(),
            weights=(svm.coef_[0] / score_std).tolist(),
            intercept=float(svm.intercept_[0]) / score_std,
            cost=cost,
        )


def _fit_ridge_path(
    components: np.ndarray, is_positive: np.ndarray, penalties: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return (penalties, components) weights and (penalties,) intercepts, scaled to scores of unit variance."""
    from sklearn.linear_model import ridge_regression

    sample_weights = np.where(is_positive, 0.5 / is_positive.sum(), 0.5 / (~is_positive).sum())
    center = sample_weights @ components
    centered = components - center
    # With a copy of the labels for each penalty, the solver computes the Gram matrix once.
    labels = np.tile(np.where(is_positive, 1.0, -1.0)[:, None], len(penalties))
    weights = np.atleast_2d(ridge_regression(centered, labels, np.array(penalties), sample_weight=sample_weights))
    weights /= np.maximum((centered @ weights.T).std(axis=0), 1e-12)[:, None]
    return weights, -weights @ center
