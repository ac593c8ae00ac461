import json
from pathlib import Path

import numpy as np
import pytest

from dermprep.model import compare, evaluate, predict
from dermprep.pipeline import DermprepError
from tests.helpers import read_csv, write_file
from tests.model.evaluation.helpers import generate_truth, write_masks, write_masks_of_two_models


@pytest.fixture
def mask_directories():
    """A directory of exact masks, and one of shifted masks that lacks x5."""
    paths = write_masks("exact/x{}.png"), write_masks("shifted/x{}.png", lambda mask: np.roll(mask, 3, axis=0))
    Path("shifted/x5.png").unlink()
    return paths


@pytest.fixture
def comparison(mask_directories, patient_store):
    return compare(*mask_directories, patient_store)


def test_difference_is_a_minus_b(comparison, patient_store):
    expected = 1 - evaluate("shifted", patient_store).summary["jaccard"]
    assert 0 < comparison["low"] < comparison["difference"] == pytest.approx(expected)


def test_p_value_permutes_patients(comparison):
    assert comparison["p"] == pytest.approx(2 / 2**4, abs=0.02)


def test_swapping_models_negates_interval(comparison, patient_store):
    assert compare("shifted", "exact", patient_store)["high"] == pytest.approx(-comparison["low"])


def test_missing_masks_are_counted_for_each_model(comparison):
    assert comparison["missing"] == [0, 1]


def test_largest_difference_is_listed_first(mask_directories, patient_store, run_cli):
    result = run_cli("compare", *mask_directories, "--store", patient_store, "--json", "--out", "out")
    assert json.loads(result.stdout)["most_different"][0]["id"] == read_csv("out/comparison.csv")[0]["id"] == "x5"


def test_command_replaces_its_output_and_prints_differences(mask_directories, patient_store, run_cli):
    compare(*mask_directories, patient_store, out="out")
    assert "A - B" in run_cli("compare", *mask_directories, "--store", patient_store, "--out", "out").stdout


def test_predicted_masks_score_the_same_as_their_run(trained_run, patient_store):
    predict(trained_run, patient_store.parent / "data", "masks")
    assert abs(compare(trained_run, "masks", patient_store)["difference"]) < 1e-4


def test_masks_of_two_models_are_rejected(clinics):
    write_masks_of_two_models(clinics)
    with pytest.raises(DermprepError, match="several models"):
        compare("masks", clinics / "run", clinics / "internal.zarr")


def test_difference_without_overlap_is_reported(clinics):
    write_file("first/smith3.png", generate_truth(3))
    write_file("second/smith4.png", generate_truth(4))
    comparison = compare("first", "second", clinics / "internal.zarr")
    assert (comparison["difference"], comparison["without_overlap"]["difference"]) == (0, -1)
