import numpy as np
import pytest

from dermprep.model.classification.cross_validation import Validator
from dermprep.model.classification.estimator import LinearEstimator
from dermprep.model.statistics import compute_auc
from dermprep.pipeline.features.names import STORED
from dermprep.pipeline.progress import SILENT
from tests.model.classification.helpers import create_array_cases

GROUP_IDS = np.arange(120) // 2


def cross_validate(cases, feature_sets):
    validator = Validator(estimator=LinearEstimator(feature_sets), seed=0, progress=SILENT)
    return validator.cross_validate_groups(cases, fold_count=2, repeat_count=1).predictions


def test_random_labels_score_at_chance_despite_duplicate_images():
    rng = np.random.default_rng(0)
    aucs = []
    for _ in range(8):
        features, embeddings = rng.random((60, len(STORED)))[GROUP_IDS], rng.random((60, 200), np.float32)[GROUP_IDS]
        is_positive = rng.permutation(np.arange(60) < 30)[GROUP_IDS]
        cases = create_array_cases(is_positive[:, None], GROUP_IDS, features=features, embeddings=embeddings)
        predictions = cross_validate(cases, ["embedding", "combined", "all"])
        aucs.append([compute_auc(item.scores[0, :, 0], is_positive) for item in predictions.values()])
    assert np.mean(aucs, axis=0) == pytest.approx(0.5, abs=0.08)


def test_random_classes_score_at_chance_despite_duplicate_images_and_covariates():
    rng = np.random.default_rng(0)
    accuracies = []
    for _ in range(4):
        labels = rng.permutation(np.arange(60) % 3)[GROUP_IDS]
        cases = create_array_cases(
            np.eye(3, dtype=bool)[labels],
            GROUP_IDS,
            is_multiclass=True,
            embeddings=rng.random((60, 200), np.float32)[GROUP_IDS],
            covariates={"patient": GROUP_IDS.astype(str)},
        )
        accuracies.append(np.mean(cross_validate(cases, ["embedding"])["embedding"].scores[0].argmax(axis=1) == labels))
    assert np.mean(accuracies) == pytest.approx(1 / 3, abs=0.08)


def test_multiclass_blend_uses_the_informative_features():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    features = rng.random((60, len(STORED))) + np.eye(3)[labels][:, np.arange(len(STORED)) % 3]
    targets, embeddings = np.eye(3, dtype=bool)[labels], rng.random((60, 20), np.float32)
    cases = create_array_cases(targets, is_multiclass=True, features=features, embeddings=embeddings)
    assert np.mean(cross_validate(cases, ["all"])["all"].scores[0].argmax(axis=1) == labels) > 0.9
