import json
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from scipy.special import expit, log_softmax

from dermprep.model.classification.classifier import compute_log_softmax, compute_sigmoid, load_classifier


def test_sigmoid_matches_scipy():
    logits = np.array([-1000, -3, 0, 0.5, 1000])
    assert compute_sigmoid(logits) == pytest.approx(expit(logits))


def test_log_softmax_matches_scipy():
    logits = np.array([[-1000, 0, 1000], [1, 2, 3]])
    assert compute_log_softmax(logits) == pytest.approx(log_softmax(logits, axis=1))


def test_released_classifier_is_encoded_with_its_original_keys():
    """The encoding determines `Classifier.model_id`."""
    with zipfile.ZipFile(Path(__file__).parents[2] / "fixtures/format4.zip") as archive:
        path = Path(archive.extract("0.4.0/classifier/classifier.json"))
    classifier, _ = load_classifier(path)
    assert msgspec.json.encode(classifier.model) == msgspec.json.encode(json.loads(path.read_text())["model"])
