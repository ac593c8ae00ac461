"""The three validation protocols of `classify`, for any estimator: by group, by site, and on one split."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import replace
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from dermprep.model.classification.cases import (
    INNER_FOLD_COUNT,
    Cases,
    Fold,
    create_fold,
    create_group_folds,
    create_inner_folds,
    create_site_folds,
    get_split_mask,
)
from dermprep.model.classification.classifier import Model
from dermprep.model.classification.inputs import Inputs
from dermprep.pipeline.datasets.names import SPLIT_ALIASES
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import Progress
from dermprep.pipeline.resources import get_thread_count

MIN_VALIDATION_GROUP_COUNT = 10  # in each class of every target, to select hyperparameters on the validation split
FINAL_FIT_NAME = "final"


class TrainingData(NamedTuple):
    """The cases of one fit. None of their groups has an image that the fitted model is tested on."""

    cases: Cases
    folds: Sequence[Fold]  # for selecting hyperparameters, and for calibration
    refit_mask: np.ndarray  # the cases to fit on with the selected hyperparameters
    name: str  # unique within a validation: "fold-1", "repeat-2-fold-1" or `FINAL_FIT_NAME`


class Predictor(Protocol):
    """A fitted model, and how its inputs are obtained."""

    @property
    def model(self) -> Model: ...

    def compute_inputs(self, cases: Cases) -> Inputs: ...


class Estimator(Protocol):
    """A learning algorithm."""

    @property
    def is_parallel(self) -> bool:
        """Whether several fits may run concurrently, each on one thread."""

    def fit_predictors(self, data: TrainingData) -> Mapping[str, Predictor]:
        """Return a predictor for each feature set, by name. The first is the one to save."""


class HeldOutPredictions(NamedTuple):
    """Predictions for images outside the training set. Both arrays have shape (repeats, images, targets)."""

    scores: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ValidationResult:
    """The final model, and the held-out predictions that estimate its performance."""

    predictor: Predictor
    training_cases: Cases  # all that the model was fitted or tuned on
    test_cases: Cases
    predictions: dict[str, HeldOutPredictions]  # for `test_cases`, by feature set; the first is that of `predictor`
    fold_numbers: np.ndarray  # (repeats, images), from 1: the fold in which each of `test_cases` was tested
    site_masks: dict[str, np.ndarray] = field(default_factory=dict)  # of `test_cases`, by held-out site
    notes: list[str] = field(default_factory=list)

    @property
    def feature_set(self) -> str:
        """The key of the final model in `predictions`."""
        return next(iter(self.predictions))


class _FoldTask(NamedTuple):
    repeat_index: int
    fold_number: int
    fold: Fold
    seed: int

    @property
    def name(self) -> str:
        return (f"repeat-{self.repeat_index + 1}-" if self.repeat_index else "") + f"fold-{self.fold_number}"


@dataclass(frozen=True, kw_only=True)
class Validator:
    """Estimates the performance of `estimator`, and fits the final model."""

    estimator: Estimator
    seed: int
    progress: Progress

    def cross_validate_groups(self, cases: Cases, fold_count: int, repeat_count: int) -> ValidationResult:
        """Run repeated, nested, stratified group cross-validation, and fit the final model on all `cases`."""
        seeds = range(self.seed * repeat_count, (self.seed + 1) * repeat_count)
        folds_by_seed = {seed: create_group_folds(cases.strata, cases.group_ids, fold_count, seed) for seed in seeds}
        for folds in folds_by_seed.values() if cases.is_multiclass else ():
            for train_mask, _ in folds:  # patients with several labels may defeat the stratification
                _check_group_counts(cases[train_mask], "A training fold", min_count=2)
        return self._cross_validate_folds(cases, folds_by_seed)

    def cross_validate_sites(self, cases: Cases, column_name: str) -> ValidationResult:
        """Hold out each value of the column `column_name` in turn, and fit the final model on all `cases`."""
        folds = create_site_folds(cases, column_name)
        for site, (train_mask, _) in folds.items():
            _check_group_counts(cases[train_mask], f"Without {column_name} {site}, the store")
        result = self._cross_validate_folds(cases, {self.seed: list(folds.values())})
        return replace(result, site_masks={site: test_mask for site, (_, test_mask) in folds.items()})

    def validate_on_split(self, cases: Cases, split: str) -> ValidationResult:
        """Fit on the training and validation splits, without the groups of `split`, and score `split`."""
        test_mask = get_split_mask(cases, split)
        if not test_mask.any():
            raise DermprepError(f"`split={split!r}` has no labeled image that can be measured.")
        candidate_mask = (get_split_mask(cases, "train") | get_split_mask(cases, "validation")) & ~test_mask
        training_cases = cases[create_fold(cases, candidate_mask, test_mask)[0]]
        notes = []
        if count := int(candidate_mask.sum()) - len(training_cases):
            notes.append(f"{count} images are not trained on, as they or their patients are in the {split} split.")
        _check_group_counts(training_cases, f"Without `split={split!r}`, the store")
        fold = create_fold(training_cases, *(get_split_mask(training_cases, name) for name in ("train", "validation")))
        if min(min(training_cases[mask].minority_group_counts) for mask in fold) >= MIN_VALIDATION_GROUP_COUNT:
            data = TrainingData(training_cases, [fold], fold[0], FINAL_FIT_NAME)
        else:
            data = _create_training_data(training_cases, self.seed, FINAL_FIT_NAME)
            if SPLIT_ALIASES[split] == "test":
                notes.append("The validation split is too small for model selection, so it joins the training folds.")
        name, predictor = next(iter(self.estimator.fit_predictors(data).items()))
        return ValidationResult(
            predictor=predictor,
            training_cases=training_cases,
            test_cases=cases[test_mask],
            predictions={name: _predict_cases(predictor, cases[test_mask])},
            fold_numbers=np.ones((1, test_mask.sum()), int),
            notes=notes,
        )

    def _cross_validate_folds(self, cases: Cases, folds_by_seed: Mapping[int, Sequence[Fold]]) -> ValidationResult:
        """Each item of `folds_by_seed` is one repeat, whose folds must test every image once."""
        tasks = [
            _FoldTask(repeat_index, fold_number, fold, seed)
            for repeat_index, (seed, folds) in enumerate(folds_by_seed.items())
            for fold_number, fold in enumerate(folds, start=1)
        ]
        fold_numbers = np.empty((len(folds_by_seed), len(cases)), int)
        predictions: dict[str, HeldOutPredictions] = {}
        for task, result in zip(tasks, self._predict_folds(cases, tasks), strict=True):
            selection = task.repeat_index, task.fold[1]
            fold_numbers[selection] = task.fold_number
            for name, (scores, probabilities) in result.items():
                if name not in predictions:
                    predictions[name] = HeldOutPredictions(*np.empty((2, *fold_numbers.shape, scores.shape[2])))
                predictions[name].scores[selection] = scores[0]
                predictions[name].probabilities[selection] = probabilities[0]
        predictors = self.estimator.fit_predictors(_create_training_data(cases, self.seed, FINAL_FIT_NAME))
        return ValidationResult(
            predictor=next(iter(predictors.values())),
            training_cases=cases,
            test_cases=cases,
            predictions=predictions,
            fold_numbers=fold_numbers,
        )

    def _predict_folds(self, cases: Cases, tasks: Sequence[_FoldTask]) -> Iterator[dict[str, HeldOutPredictions]]:
        def predict_fold(task: _FoldTask) -> dict[str, HeldOutPredictions]:
            train_mask, test_mask = task.fold
            predictors = self.estimator.fit_predictors(_create_training_data(cases[train_mask], task.seed, task.name))
            return {name: _predict_cases(predictor, cases[test_mask]) for name, predictor in predictors.items()}

        if not self.estimator.is_parallel:  # it reports its own progress
            yield from map(predict_fold, tasks)
            return
        thread_count = get_thread_count(None)
        self.progress.start("Cross-validating", len(tasks), "folds")
        with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
            for result in pool.map(predict_fold, tasks, buffersize=thread_count):
                self.progress.advance()
                yield result
        self.progress.finish()


def _create_training_data(cases: Cases, seed: int, name: str) -> TrainingData:
    """Return the data for selecting hyperparameters on inner folds, and refitting on all `cases`."""
    return TrainingData(cases, create_inner_folds(cases, seed), np.ones(len(cases), bool), name)


def _predict_cases(predictor: Predictor, cases: Cases) -> HeldOutPredictions:
    scores = predictor.model.compute_scores(predictor.compute_inputs(cases))
    return HeldOutPredictions(scores[None], predictor.model.compute_probabilities(scores)[None])


def _check_group_counts(cases: Cases, subject: str, min_count: int = INNER_FOLD_COUNT) -> None:
    """Raise unless each class of `cases` has `min_count` groups. `subject` starts the message."""
    if min(cases.minority_group_counts) < min_count:
        remedy = (
            "Omit each with `exclude=`."
            if cases.is_multiclass
            else "Select the labels to keep with `positive=` and `negative=`."
        )
        raise DermprepError(
            f"{subject} has under {min_count} training patients or lesions of {cases.format_rare_targets(min_count)}. "
            + remedy
        )
