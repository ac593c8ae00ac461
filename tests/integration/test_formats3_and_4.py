"""The files of releases 0.3.0 and 0.4.0 give their recorded results. See tests/fixtures/write_formats3_and_4.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import apply_classifier, evaluate, load, predict, train
from tests.helpers import read_csv

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
ARCHIVES = {"0.3.0": "format3.zip", "0.4.0": "format4.zip"}


@pytest.fixture(params=ARCHIVES)
def release(request, isolate_working_directory):
    """Unpack a release's archive beside the store of format1.zip, and return its directory."""
    for name in ("format1.zip", ARCHIVES[request.param]):
        shutil.unpack_archive(FIXTURE_DIRECTORY / name)
    return Path(request.param)


def read_numbers(path, column_name):
    return [float(row[column_name]) for row in read_csv(path)]


@pytest.mark.parametrize("name", ["run", "calibrated", "run.onnx"])
def test_model_gives_recorded_probabilities(release, name):
    prediction = load(release / name).predict(np.asarray(Image.open("source/0.jpg")))
    np.testing.assert_allclose(prediction.scores, np.load(release / "scores.npz")[name], atol=0.02)


@pytest.mark.parametrize("name", ["run", "calibrated"])
def test_run_gives_recorded_jaccard(release, name):
    expected = json.loads((release / "jaccard.json").read_text())[name]
    assert evaluate(release / name, "store.zarr", "all").summary["jaccard"] == pytest.approx(expected, abs=0.002)


def test_interrupted_run_resumes_to_losses_of_uninterrupted_run(release):
    train("store.zarr", release / "interrupted", resume=True, device="cpu")
    expected = read_numbers(release / "uninterrupted.csv", "loss")
    assert read_numbers(release / "interrupted/log.csv", "loss") == pytest.approx(expected, abs=0.02)


def test_classifier_gives_recorded_scores(release):
    apply_classifier(release / "classifier", "scores-again.csv", photographs=release / "images")
    expected = read_numbers(release / "scores.csv", "score")
    assert read_numbers("scores-again.csv", "score") == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("format", ["png", "labelme", "coco"])
def test_predict_accepts_output_directory_of_release(release, format):
    result = predict(release / "run", release / "images", release / format, format=format, overlays=format == "png")
    assert result.written == ["0", "1"]


@pytest.mark.parametrize("format", ["png", "labelme", "coco"])
def test_predictions_of_release_are_not_ground_truth(release, build_store, format):
    shutil.copytree(release / "images", release / format, dirs_exist_ok=True)
    assert build_store(release / format, "new.zarr").plan.predicted_masks == ["0", "1"]
