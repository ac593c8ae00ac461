"""The estimator of ``classify --fine-tune``: one training for each fit, calibrated on patients that it holds out."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dermprep.model.classification.calibration import calibrate_model, set_outlier_limit
from dermprep.model.classification.cases import INNER_FOLD_COUNT, Cases, Fold, create_group_folds
from dermprep.model.classification.classifier import Head, Model, NetworkRecord
from dermprep.model.classification.cross_validation import Predictor, TrainingData
from dermprep.model.classification.inputs import Inputs
from dermprep.model.classification.linear_models import fit_embedding_scaler
from dermprep.model.classification.network import compute_network_inputs, save_network
from dermprep.model.networks.image_classifier import ImageClassifier
from dermprep.model.runs.run import Run
from dermprep.model.training.fine_tuning import FineTuner, LabeledSamples
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import Progress

FEATURE_SET = "fine-tuned"
TRAINING_DIRECTORY_NAME = "training"
MAX_INNER_FOLD_COUNT = 10
CALIBRATION_GROUP_COUNT = 5  # of the rarest class, if at most 1 in `INNER_FOLD_COUNT` of its groups gives that many
MAX_REFERENCE_IMAGE_COUNT = 64  # of each class, from which the outlier limit is set


@dataclass(frozen=True)
class FineTunedPredictor:
    """A fine-tuned `network`, and the `model` that calibrates its logits."""

    model: Model
    network: ImageClassifier
    run: Run
    progress: Progress

    def compute_inputs(self, cases: Cases) -> Inputs:
        return compute_network_inputs(self.network, cases.samples, cases.inputs, self.progress)


@dataclass(frozen=True)
class FineTuningEstimator:
    """An `Estimator`. `sensitivity` is as for `calibrate_model`."""

    tuner: FineTuner
    sensitivity: float | None
    is_parallel: bool = False

    def fit_predictors(self, data: TrainingData) -> Mapping[str, FineTunedPredictor]:
        cases = data.cases
        train, held_out = (cases[mask] for mask in select_calibration_fold(data, self.tuner.seed))
        train_samples, held_out_samples = (LabeledSamples(part.samples, part.targets) for part in (train, held_out))
        network, run = self.tuner.train_network(data.name, train_samples, held_out_samples, cases.is_multiclass)
        progress = self.tuner.progress

        # Each class has equal weight, or a rare one would be an outlier for being unlike the common ones.
        _, class_indices = np.unique(cases.targets, axis=0, return_inverse=True)
        rng = np.random.default_rng(self.tuner.seed)
        members = (rng.permutation(np.flatnonzero(class_indices == index)) for index in np.unique(class_indices))
        reference = cases[np.concatenate([indices[:MAX_REFERENCE_IMAGE_COUNT] for indices in members])]
        reference_inputs = compute_network_inputs(network, reference.samples, reference.inputs, progress)
        model = replace(fit_embedding_scaler(reference_inputs.embeddings), heads=[Head() for _ in cases.targets.T])
        set_outlier_limit(model, reference_inputs)

        scores = model.compute_scores(compute_network_inputs(network, held_out.samples, held_out.inputs, progress))
        model = calibrate_model(model, scores, held_out, self.sensitivity)
        return {FEATURE_SET: FineTunedPredictor(model, network, run, progress)}

    def write_files(self, directory: Path, predictor: Predictor) -> NetworkRecord:
        """Write the network of `predictor` and the records of all runs in a classifier's `directory`."""
        assert isinstance(predictor, FineTunedPredictor)
        self.tuner.copy_records(directory / TRAINING_DIRECTORY_NAME)
        return save_network(directory, predictor.network, predictor.run.configuration)


def select_calibration_fold(data: TrainingData, seed: int) -> Fold:
    """Return the masks of the cases to train on and to calibrate on. Both have every class, and they share no group.

    They are the store's own splits where `data` has only that fold. Otherwise a tenth to a quarter is held out.
    """
    if len(data.folds) == 1:
        return data.folds[0]
    cases = data.cases
    group_count = min(cases.minority_group_counts)
    fold_count = min(max(group_count // CALIBRATION_GROUP_COUNT, INNER_FOLD_COUNT), MAX_INNER_FOLD_COUNT)
    folds = create_group_folds(cases.strata, cases.group_ids, max(min(fold_count, group_count), 2), seed)
    for fold in (*folds, *data.folds):
        if all(min(cases[mask].minority_group_counts) for mask in fold):
            return fold
    raise DermprepError(
        f"`fine_tune=True` needs patients of every class both to train and to calibrate on, and {data.name} has too "
        f"few of {cases.format_rare_targets(group_count + 1)}. Omit that label, or add images."
    )
