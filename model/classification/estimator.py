"""The feature sets of `classify`, and fitting a linear model on each of them."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dermprep.model.classification.calibration import calibrate_model, set_outlier_limit
from dermprep.model.classification.cases import Cases, merge_test_masks
from dermprep.model.classification.classifier import Head, LinearSvm, Model
from dermprep.model.classification.cross_validation import Predictor, TrainingData
from dermprep.model.classification.inputs import Inputs
from dermprep.model.classification.linear_models import LinearFit, fit_embedding_scaler, fit_ridge, fit_svm
from dermprep.model.statistics import compute_auc
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.features.names import BORDER_DISTANCE, CORRECTED_NAMES, INTUITIVE_NAMES, LOW_LEVEL_NAMES

SVM_BLEND_WEIGHTS = (0.0, 0.25, 0.5, 0.75)  # candidates for the SVM's weight in a blend with the embedding's model
_CORRECTED_SUFFIX = ", corrected"  # of a key of `FEATURE_SETS`


class FeatureSet(NamedTuple):
    """The inputs of a model."""

    feature_names: tuple[str, ...] = ()  # the handcrafted ones
    has_embedding: bool = False


# Illumination correction preserves hue and shape, so it changes only the low-level features.
_INTUITIVE_NAMES = (*INTUITIVE_NAMES, BORDER_DISTANCE)
HANDCRAFTED_FEATURE_SETS = {
    "intuitive": FeatureSet(_INTUITIVE_NAMES),
    "low-level": FeatureSet(LOW_LEVEL_NAMES),
    "low-level, corrected": FeatureSet(CORRECTED_NAMES),
    "combined": FeatureSet((*_INTUITIVE_NAMES, *LOW_LEVEL_NAMES)),
    "combined, corrected": FeatureSet((*_INTUITIVE_NAMES, *CORRECTED_NAMES)),
}
FEATURE_SETS = HANDCRAFTED_FEATURE_SETS | {
    "embedding": FeatureSet(has_embedding=True),
    "all": FeatureSet((*_INTUITIVE_NAMES, *LOW_LEVEL_NAMES), has_embedding=True),
    "all, corrected": FeatureSet((*_INTUITIVE_NAMES, *CORRECTED_NAMES), has_embedding=True),
}


class LinearPredictor(NamedTuple):
    """A model of the inputs that the cases already have."""

    model: Model

    def compute_inputs(self, cases: Cases) -> Inputs:
        return cases.inputs


@dataclass(frozen=True)
class LinearEstimator:
    """Fits a model on each of `feature_sets`, which are keys of `FEATURE_SETS`. The first is the one to save."""

    feature_sets: Sequence[str]
    sensitivity: float | None = None  # at the threshold; None for the equal error rate
    is_parallel: bool = True

    def fit_predictors(self, data: TrainingData) -> dict[str, Predictor]:
        fitter = _ModelFitter(data, self.sensitivity)
        # A set that is only compared needs no head for the single labels that follow a positive class.
        return {
            name: LinearPredictor(fitter.fit_model(FEATURE_SETS[name], has_all_heads=index == 0))
            for index, name in enumerate(self.feature_sets)
        }


def select_feature_set(features: str, correction: bool | None) -> str:
    """Return the key of `FEATURE_SETS` for the arguments of `classify`."""
    choices = [name for name in FEATURE_SETS if not name.endswith(_CORRECTED_SUFFIX)]
    if features not in choices:
        raise DermprepError(f"`features={features!r}` must be one of {', '.join(choices)}.")
    is_correctable = features + _CORRECTED_SUFFIX in FEATURE_SETS
    if correction and not is_correctable:
        raise DermprepError(f"`correction=True` has no effect: `features={features!r}` uses the uncorrected image.")
    return features + _CORRECTED_SUFFIX if is_correctable and correction is not False else features


def list_comparable_sets(name: str) -> list[str]:
    """Return the feature set `name`, followed by the others that need no further inputs."""
    feature_set = FEATURE_SETS[name]
    handcrafted_sets = HANDCRAFTED_FEATURE_SETS if feature_set.feature_names else ()
    return list(dict.fromkeys([name, *handcrafted_sets, *(["embedding"] if feature_set.has_embedding else [])]))


class _ModelFitter:
    """Fits models on one `TrainingData`. It caches each SVM and the embedding's model, which feature sets share."""

    def __init__(self, data: TrainingData, sensitivity: float | None) -> None:
        self._data = data
        self._sensitivity = sensitivity
        self._svms: dict[tuple[tuple[str, ...], int], tuple[LinearSvm, np.ndarray]] = {}
        self._held_out_cases = data.cases[merge_test_masks(data.folds)]

    def fit_model(self, feature_set: FeatureSet, has_all_heads: bool) -> Model:
        cases = self._data.cases
        head_count = cases.targets.shape[1] if has_all_heads or cases.is_multiclass else 1
        heads = [Head() for _ in range(head_count)]
        scores = np.zeros((len(self._held_out_cases), head_count))
        svm_weights = np.zeros(head_count)
        if feature_set.feature_names:
            svms, columns = zip(*(self._fit_svm(feature_set.feature_names, i) for i in range(head_count)), strict=True)
            scores = np.column_stack(columns)
            svm_weights = self._select_svm_weights(scores) if feature_set.has_embedding else np.ones(head_count)
            for head, svm, weight in zip(heads, svms, svm_weights.tolist(), strict=True):
                head.svm = replace(svm, weights=[weight * x for x in svm.weights], intercept=weight * svm.intercept)
        if feature_set.has_embedding:
            scores = self._blend_scores(scores, svm_weights)
            for index, (head, weight) in enumerate(zip(heads, 1 - svm_weights, strict=True)):
                head.embedding_weights = (weight * self._embedding_fit.weights[:, index]).tolist()
                head.intercept = float(weight * self._embedding_fit.intercepts[index])
        model = replace(self._embedding_scaler, heads=heads) if feature_set.has_embedding else Model(heads=heads)
        set_outlier_limit(model, cases.inputs[self._data.refit_mask])
        return calibrate_model(model, scores, self._held_out_cases, self._sensitivity)

    def _select_svm_weights(self, svm_scores: np.ndarray) -> np.ndarray:
        """Return each head's weight. Mutually exclusive classes share one, because their scores are compared."""
        targets = self._held_out_cases.targets[:, : svm_scores.shape[1]]
        blends = [self._blend_scores(svm_scores, weight) for weight in SVM_BLEND_WEIGHTS]
        aucs = np.array([list(map(compute_auc, scores.T, targets.T, strict=True)) for scores in blends])
        if self._held_out_cases.is_multiclass:
            aucs[:] = aucs.mean(axis=1, keepdims=True)
        return np.array(SVM_BLEND_WEIGHTS)[aucs.argmax(axis=0)]

    def _blend_scores(self, svm_scores: np.ndarray, svm_weights: np.ndarray | float) -> np.ndarray:
        embedding_scores = self._embedding_fit.held_out_scores[:, : svm_scores.shape[1]]
        return svm_weights * svm_scores + (1 - svm_weights) * embedding_scores

    def _fit_svm(self, feature_names: tuple[str, ...], target_index: int) -> tuple[LinearSvm, np.ndarray]:
        key = feature_names, target_index
        if key not in self._svms:
            cases, folds, refit_mask, _ = self._data
            is_positive = cases.targets[:, target_index]
            self._svms[key] = fit_svm(cases.inputs.features, is_positive, feature_names, folds, refit_mask)
        return self._svms[key]

    @cached_property
    def _embedding_scaler(self) -> Model:
        return fit_embedding_scaler(self._data.cases.inputs.embeddings[self._data.refit_mask])

    @cached_property
    def _embedding_fit(self) -> LinearFit:
        cases, folds, refit_mask, _ = self._data
        embeddings = self._embedding_scaler.standardize_embeddings(cases.inputs)
        return fit_ridge(embeddings, cases.targets, folds, refit_mask)
