import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from dermprep.model.classification.cross_validation import HeldOutPredictions
from dermprep.model.classification.metrics import ClassPredictions
from tests.model.classification.helpers import create_array_cases

LABELS = np.random.default_rng(0).choice(3, 90, p=[0.6, 0.3, 0.1])
SCORES = np.random.default_rng(1).normal(size=(90, 3)) + np.eye(3)[LABELS]
PROBABILITIES = softmax(SCORES + np.log([0.6, 0.3, 0.1]), axis=1)


def create_predictions(indices=slice(None), group_ids=None):
    cases = create_array_cases(np.eye(3, dtype=bool)[LABELS[indices]], group_ids, is_multiclass=True)
    return ClassPredictions.from_heads(HeldOutPredictions(SCORES[None, indices], PROBABILITIES[None, indices]), cases)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("balanced_accuracy", metrics.balanced_accuracy_score(LABELS, SCORES.argmax(axis=1))),
        ("macro_f1", metrics.f1_score(LABELS, SCORES.argmax(axis=1), average="macro")),
        ("macro_auc", metrics.roc_auc_score(LABELS, PROBABILITIES, multi_class="ovr")),
    ],
)
def test_macro_metric_matches_scikit_learn(key, expected):
    assert create_predictions().compute_overall_metrics()[key] == pytest.approx(expected)


def test_confusion_matrix_matches_scikit_learn():
    expected = metrics.confusion_matrix(LABELS, SCORES.argmax(axis=1))
    assert create_predictions().compute_confusion_matrix() == expected.tolist()


def test_more_images_of_the_same_patients_do_not_narrow_the_intervals():
    indices = np.repeat(np.arange(90), 4)
    intervals = create_predictions(indices, group_ids=indices).compute_overall_metrics()["intervals"]
    expected = create_predictions().compute_overall_metrics()["intervals"]
    assert intervals["balanced_accuracy"] == pytest.approx(expected["balanced_accuracy"])


def test_absent_class_is_omitted_from_the_means():
    predictions = create_predictions()
    recalls = [item["sensitivity"] for item in predictions.compute_class_metrics()]
    result = predictions.select_images(LABELS < 2).compute_overall_metrics()
    assert (result["class_count"], result["balanced_accuracy"]) == (2, pytest.approx(np.mean(recalls[:2])))


def test_single_class_has_no_balanced_accuracy():
    assert np.isnan(create_predictions(LABELS == 0).compute_overall_metrics()["balanced_accuracy"])


def test_single_patient_has_no_interval():
    intervals = create_predictions(group_ids=np.zeros(90, int)).compute_overall_metrics()["intervals"]
    assert np.isnan(intervals["macro_auc"]).all()
