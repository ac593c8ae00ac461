"""The files of release 0.1.1 give their recorded results. See tests/fixtures/write_format1.py."""

import json
import shutil
from pathlib import Path

import pytest

from dermprep.model import StoreDataset, classify, evaluate, predict, train
from dermprep.pipeline import DermprepError, feature_table, open_store, store_status
from dermprep.pipeline.hashing import compute_digest
from tests.helpers import corrupt_file, read_csv, read_splits, read_store_files, read_store_values

RUN_NAMES = ["run", "folds", "pretrained"]


@pytest.fixture(autouse=True)
def expected(isolate_working_directory):
    """Unpack the archive, and return the results that the release recorded."""
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format1.zip")
    return json.loads(Path("expected.json").read_text())


def test_store_has_recorded_values(expected):
    store = open_store("store.zarr")
    digests = {name: compute_digest(store.read_rows(name, store.select())) for name in expected["values"]}
    assert digests == expected["values"]


def test_store_has_recorded_splits(expected):
    assert read_splits("store.zarr") == expected["splits"]


def test_store_passes_verification():
    status = store_status("store.zarr", verify=True)
    assert (status["ready"], status["damaged"]) == (24, 0)


def test_dataset_serves_all_channels():
    assert StoreDataset("store.zarr", "all")[0][0].shape == (10, 32, 32)


def test_store_has_features_of_every_image():
    assert feature_table("store.zarr").measured.all()


def test_reading_leaves_store_unchanged():
    files, manifest = read_store_files("store.zarr"), Path("store.zarr/ledger.json").read_bytes()
    read_store_values("store.zarr")
    store_status("store.zarr", verify=True)
    StoreDataset("store.zarr", "all")[0]
    feature_table("store.zarr")
    assert read_store_files("store.zarr") == files
    assert Path("store.zarr/ledger.json").read_bytes() == manifest


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_gives_recorded_jaccard(expected, name):
    assert evaluate(name, "store.zarr").summary["jaccard"] == pytest.approx(expected["jaccard"][name], abs=0.002)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_predicts(name):
    assert predict(name, "source/1.jpg", "out").written == ["1"]


def test_fine_tuned_run_forms_ensemble_with_original():
    train("store.zarr", "tuned", init="run", epochs=1, device="cpu")
    assert evaluate(["tuned", "run"], "store.zarr").summary["jaccard"] > 0.5


def test_interrupted_run_resumes_after_logged_epoch():
    (first_row,) = read_csv("interrupted/log.csv")
    train("store.zarr", "interrupted", resume=True, device="cpu")
    rows = read_csv("interrupted/log.csv")
    assert len(rows) == 3
    assert rows[0] == first_row


def test_classifier_gives_recorded_scores(run_cli):
    run_cli("classify", "--store", "store.zarr", "--model", "classifier", "--out", "actual.csv")
    for expected_row, row in zip(read_csv("scores.csv"), read_csv("actual.csv"), strict=True):
        assert float(row.pop("score")) == pytest.approx(float(expected_row.pop("score")), abs=1e-6)
        assert expected_row.items() <= row.items()


def test_new_classifier_fits_on_store():
    assert classify("store.zarr", "other", folds=3, repeats=1)["auc"] > 0.9


def test_upgraded_store_equals_new_store(build_store):
    assert build_store("source/list.csv").failed == {}
    build_store("source/list.csv", "new.zarr")
    assert read_store_values("store.zarr") == read_store_values("new.zarr")


def test_upgrade_preserves_splits_and_scores(build_store, expected):
    build_store("source/list.csv")
    assert read_splits("store.zarr") == expected["splits"]
    assert evaluate("run", "store.zarr").summary["jaccard"] == pytest.approx(expected["jaccard"]["run"], abs=0.002)


def test_build_after_upgrade_computes_nothing(build_store):
    build_store("source/list.csv")
    assert build_store("source/list.csv").built == 0


def test_upgrade_is_refused_when_most_source_images_are_missing(build_store):
    values = read_store_values("store.zarr")
    for path in sorted(Path("source").glob("*.jpg"))[2:]:
        path.unlink()
    with pytest.raises(DermprepError, match="22 of the store's 24 images are missing"):
        build_store("source/list.csv")
    assert read_store_values("store.zarr") == values


def test_prediction_of_release_is_not_ground_truth(build_store):
    shutil.copy("source/0.jpg", "predicted")
    assert build_store("predicted", "new.zarr").plan.predicted_masks == ["0"]


@pytest.mark.parametrize("name", ["run", "pretrained"])
def test_zeroed_weights_are_detected_without_digest(name):
    corrupt_file(f"{name}/weights.safetensors")
    with pytest.raises(DermprepError, match=r"weights\.safetensors is damaged"):
        evaluate(name, "store.zarr")
