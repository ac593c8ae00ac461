import numpy as np
import pytest

from dermprep.model import evaluate
from dermprep.model.data.samples import categorize_values
from dermprep.pipeline import DermprepError
from tests.helpers import read_csv, write_file, write_pair
from tests.model.evaluation.helpers import write_masks


def test_output_file_has_row_for_each_scored_image(trained_run, patient_store):
    table = evaluate(trained_run, patient_store, out="scores.csv").table
    assert [row["id"] for row in read_csv("scores.csv")] == [row["id"] for row in table]


def test_metrics_are_reported_by_column_value(patient_store):
    write_masks()
    write_file("masks/x2.png", np.zeros((48, 64), bool))
    subgroups = evaluate("masks", patient_store, by="skin_type").summary["by"]["skin_type"]
    expected = {"II": (4, 1), "V": (2, 0.5), "not given": (2, 1)}
    assert {name: (means["images"], means["jaccard"]) for name, means in subgroups.items()} == expected


def test_unknown_column_error_lists_columns(patient_store, run_cli):
    assert "Skin type" in run_cli("evaluate", write_masks(), "--store", patient_store, "--by", "age", status=1).output


def test_numeric_subgroups_are_sorted_numerically():
    assert categorize_values(["10", "3", "3.0", "NA"]) == (["10", "3", "3", "not given"], ["3", "10", "not given"])


def test_many_numeric_values_are_binned_into_quartiles():
    subgroups, order = categorize_values([str(age) for age in range(20, 60)])
    assert order[:4] == ["20 to 29", "30 to 39", "40 to 49", "50 to 59"]
    assert subgroups.count("30 to 39") == 10


@pytest.mark.parametrize(("name", "value"), [("size", 64), ("resample", "nearest"), ("angle", 1)])
def test_store_with_different_preprocessing_gives_equal_scores(build_store, trained_run, name, value):
    write_pair("data/a.jpg", "data/a.png", 500)
    stores = build_store().store, build_store(store="other.zarr", **{name: value}).store
    expected, actual = (evaluate(trained_run, store, "all", out="scores.csv").table for store in stores)
    assert actual == expected


@pytest.mark.parametrize(("name", "value"), [("outline", "loose"), ("device", "cuda")])
def test_run_option_is_rejected_for_mask_directory(patient_store, name, value):
    with pytest.raises(DermprepError, match=f"`{name}='{value}'` applies only to a run"):
        evaluate(write_masks(), patient_store, **{name: value})


def test_mask_option_is_rejected_for_run(trained_run, patient_store):
    with pytest.raises(DermprepError, match="`lesion='dark'` applies only to a mask directory"):
        evaluate(trained_run, patient_store, lesion="dark")
