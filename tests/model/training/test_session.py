import json
import shutil
from pathlib import Path

import pytest

from dermprep.model import evaluate
from dermprep.pipeline import DermprepError
from tests.helpers import read_csv, write_file
from tests.model.evaluation.helpers import build_clinic_store
from tests.model.training.helpers import enter_temporary_directory, read_weights, train_tiny


def test_training_logs_every_epoch(trained_run):
    assert len(read_csv(trained_run / "log.csv")) == 15


def test_training_reaches_high_validation_jaccard(trained_run):
    assert max(float(row["validation_jaccard"]) for row in read_csv(trained_run / "log.csv")) > 0.7


def test_run_records_scaling_and_provenance(trained_run):
    records = json.loads((trained_run / "run.json").read_text())
    assert len(records["scaling"]["planes"]) == 10
    assert records["fingerprint"]
    assert records["versions"]["torch"]


def test_run_directory_has_no_pickle(trained_run):
    assert {path.suffix for path in trained_run.iterdir()} <= {".json", ".safetensors", ".csv", ".html", ".toml", ""}


@pytest.fixture(scope="module")
def reference_weights(small_store, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory):
        train_tiny(small_store, epochs=2, batch_size=2)
        return read_weights("run")


def test_streaming_from_store_copy_gives_same_weights(small_store, reference_weights):
    train_tiny(shutil.copytree(small_store, "copy.zarr"), epochs=2, batch_size=2, stream=True)
    assert read_weights("run") == reference_weights


def test_other_seed_gives_other_weights(small_store, reference_weights):
    train_tiny(small_store, epochs=2, batch_size=2, seed=1)
    assert read_weights("run") != reference_weights


def test_existing_run_is_not_overwritten_by_default(lesion_store, trained_run):
    with pytest.raises(DermprepError, match=r"holds a run already.*`out=`"):
        train_tiny(lesion_store, trained_run)


@pytest.mark.parametrize("overwrite", [False, True])
def test_directory_with_other_files_is_refused(small_store, overwrite):
    path = write_file("thesis/log.csv", "mine")
    with pytest.raises(DermprepError, match="`out=`"):
        train_tiny(small_store, "thesis", overwrite=overwrite)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(("old_fold_count", "new_fold_count"), [(3, None), (None, 2), (3, 2)])
def test_overwriting_with_other_fold_count_leaves_only_new_runs(small_store, old_fold_count, new_fold_count):
    train_tiny(small_store, folds=old_fold_count)
    train_tiny(small_store, folds=new_fold_count, overwrite=True)
    assert len(evaluate("run", small_store).runs) == (new_fold_count or 1)


@pytest.fixture(scope="module")
def paper_run(small_store, tmp_path_factory):
    """A run of the paper's recipe, and the summary of its evaluation."""
    with enter_temporary_directory(tmp_path_factory):
        (run,) = train_tiny(small_store, recipe="paper", channels="gray,corrected_v").runs
        return run, evaluate("run", small_store).summary


def test_paper_recipe_has_no_post_processing(paper_run):
    settings = paper_run[0].post_processing
    assert (settings.flips, settings.threshold, settings.cleanup) == (False, 0.5, "none")


def test_paper_recipe_is_scored_at_store_size(paper_run):
    assert paper_run[1]["scored_at"] == "32x32"


@pytest.mark.parametrize("departure", ["nearest", "store size", "2-wide", "corrected_v"])
def test_paper_recipe_lists_departure(paper_run, departure):
    assert departure in " ".join(paper_run[1]["departures"])


@pytest.fixture(scope="module")
def cross_validation(client, tmp_path_factory):
    """A store, and 3 folds of its 14 training images. Images 2i and 2i + 1 have the same patient."""
    rows = [(seed, "train" if seed < 14 else "val" if seed < 16 else "test", f"p{seed // 2}") for seed in range(18)]
    with enter_temporary_directory(tmp_path_factory) as directory:
        store = build_clinic_store(directory / "data", rows, client)
        return store, train_tiny(store, directory / "run", folds=3)


def list_held_out_indices(runs):
    training_sets = [{int(image.id.removeprefix("smith")) for image in run.read_images().train} for run in runs]
    return [set(range(14)) - training_set for training_set in training_sets]


def test_each_training_image_is_held_out_in_one_fold(cross_validation):
    folds = list_held_out_indices(cross_validation[1].runs)
    assert sorted(index for fold in folds for index in fold) == list(range(14))


def test_folds_keep_patients_together(cross_validation):
    folds = list_held_out_indices(cross_validation[1].runs)
    assert [{index ^ 1 for index in fold} for fold in folds] == folds


def test_fold_table_has_row_for_each_fold(cross_validation):
    assert len(read_csv(cross_validation[1].folder / "folds.csv")) == 3


def test_folds_are_evaluated_as_ensemble(cross_validation):
    store, trained = cross_validation
    assert len(evaluate(trained.folder, store).runs) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": "rgb,hue"}, "no channel 'hue'"),
        ({"device": "cuda:99"}, "not available"),
        ({"input_size": 50}, "such as 64"),
    ],
)
def test_invalid_option_is_refused_before_writing(small_store, options, message):
    with pytest.raises(DermprepError, match=message):
        train_tiny(small_store, **options)
    assert not Path("run").exists()
