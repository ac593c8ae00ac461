"""The stores, runs and ONNX files of release 0.5.0 give their recorded results. See tests/fixtures/write_format5.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dermprep.model import evaluate, load
from dermprep.pipeline import store_status
from dermprep.pipeline.hashing import compute_digest
from tests.helpers import read_store_values


@pytest.fixture(params=["padded", "classes"])
def directory(request, isolate_working_directory):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format5.zip")
    return Path(request.param)


@pytest.fixture
def expected(directory):
    return json.loads((directory / "results.json").read_text())


def test_archive_has_the_extended_formats(directory):
    assert store_status(directory / "store.zarr")["format_version"] == 3
    assert json.loads((directory / "run/run.json").read_text())["format_version"] == 5
    assert b'{"format_version":2,' in (directory / "run.onnx").read_bytes()


def test_store_gives_recorded_values(directory, expected):
    rows = read_store_values(directory / "store.zarr")
    digests = {key: {name: compute_digest(value) for name, value in row.items()} for key, row in rows.items()}
    assert digests == expected["rows"]


@pytest.mark.parametrize("name", ["run", "run.onnx"])
def test_model_gives_recorded_probabilities(directory, name):
    prediction = load(directory / name).predict(np.asarray(Image.open(directory / "source/images/0.jpg")))
    np.testing.assert_allclose(prediction.probabilities, np.load(directory / "probabilities.npz")[name], atol=0.02)


@pytest.mark.parametrize("name", ["run", "run.onnx"])
def test_model_keeps_its_id(directory, expected, name):
    assert load(directory / name).spec.model_id == expected["model_ids"][name]


def test_run_gives_recorded_jaccard(directory, expected):
    summary = evaluate(directory / "run", directory / "store.zarr", "all", out="scores.csv").summary
    class_jaccards = {name: scores["jaccard"] for name, scores in summary["by_class"].items()}
    assert summary["jaccard"] == pytest.approx(expected["jaccard"], abs=0.002)
    assert class_jaccards == pytest.approx(expected["class_jaccards"], abs=0.002)
