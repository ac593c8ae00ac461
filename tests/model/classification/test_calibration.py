import numpy as np
import pytest
from scipy.special import expit, softmax

from dermprep.model.classification.calibration import calibrate_model, find_sensitivity_threshold, fit_platt_scaling
from dermprep.model.classification.classifier import Head, Model
from dermprep.model.statistics import compute_auc
from tests.model.classification.helpers import create_array_cases

PRIORS = np.array([0.8, 0.15, 0.05])


def test_platt_scaling_recovers_generating_parameters():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=5000)
    assert fit_platt_scaling(scores, rng.random(5000) < expit(2 * scores - 1)) == pytest.approx((2, -1), abs=0.15)


def test_sensitivity_threshold_holds_for_new_cases():
    samples = np.random.default_rng(0).random((500, 29))
    thresholds = [find_sensitivity_threshold(scores, np.ones(29, bool), 0.9) for scores in samples]
    assert 1 - np.mean(thresholds) == pytest.approx(0.9, abs=0.01)


@pytest.fixture(scope="module")
def multiclass_predictions():
    """The true logits under equal priors, and the scores and probabilities that are calibrated from distorted ones."""
    rng = np.random.default_rng(0)
    targets = np.eye(3, dtype=bool)[rng.choice(3, 10000, p=PRIORS)]
    true_logits = rng.normal(size=targets.shape) + targets
    logits = [4, 3, 5] * true_logits + [2, 0, -1]
    cases = create_array_cases(targets, logits=logits, is_multiclass=True)
    model = calibrate_model(Model(heads=[Head()] * 3), logits, cases)
    scores = model.compute_scores(cases.inputs)
    return true_logits, scores, model.compute_probabilities(scores)


def test_multiclass_probabilities_match_posterior_at_training_prevalence(multiclass_predictions):
    true_logits, _, probabilities = multiclass_predictions
    assert np.abs(probabilities - softmax(true_logits + np.log(PRIORS), axis=1)).mean() < 0.01


def test_multiclass_decision_is_bayes_rule_for_equal_priors(multiclass_predictions):
    true_logits, scores, _ = multiclass_predictions
    assert np.mean(scores.argmax(axis=1) == true_logits.argmax(axis=1)) > 0.96


def test_covariate_improves_binary_ranking():
    rng = np.random.default_rng(0)
    targets = rng.random((2000, 1)) < 0.2
    logits = rng.normal(size=targets.shape) + targets
    cases = create_array_cases(targets, logits=logits, covariates={"age": rng.normal(50, 9, 2000) + 9 * targets[:, 0]})
    scores = calibrate_model(Model(heads=[Head()]), logits, cases).compute_scores(cases.inputs)
    assert compute_auc(scores[:, 0], targets[:, 0]) == pytest.approx(0.84, abs=0.02)  # 0.76 without the covariate


def test_threshold_with_covariate_has_requested_sensitivity():
    rng = np.random.default_rng(0)
    targets = rng.random((500, 1)) < 0.4
    logits = rng.normal(size=targets.shape) + targets
    cases = create_array_cases(targets, logits=logits, covariates={"age": rng.normal(size=500) + targets[:, 0]})
    scores = calibrate_model(Model(heads=[Head()]), logits, cases, 0.9).compute_scores(cases.inputs)
    assert np.mean(scores[targets] > 0) == pytest.approx(0.9, abs=0.02)
