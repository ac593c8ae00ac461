"""Splits, patients and duplicates stay consistent across the stores that one run is trained on."""

from pathlib import Path

import pytest
from PIL import Image

from dermprep.model import StoreDataset, evaluate
from dermprep.pipeline import DermprepError, build
from tests.helpers import write_file, write_pair
from tests.model.evaluation.helpers import TINY_RECIPE
from tests.model.training.conftest import skip_html_report as skip_html_report
from tests.model.training.helpers import enter_temporary_directory, format_options, train_tiny

SPLITS = ["train"] * 6 + ["validation"] * 2 + ["test"] * 2


def build_numbered_store(directory, client, first_seed, patients=None, size=32):
    """Build a store of the images 0 to 9, keeping any that exist. `patients` overrides the id ``<name><index>``."""
    directory = Path(directory)
    rows = ["image,mask,split,patient_id"]
    for index, split in enumerate(SPLITS):
        if not (directory / f"{index}.jpg").exists():
            write_pair(directory / f"{index}.jpg", directory / f"{index}.png", first_seed + index)
        patient_id = (patients or {}).get(index, f"{directory.name}{index}")
        rows.append(f"{index}.jpg,{index}.png,{split},{patient_id}")
    table_path = write_file(directory / "list.csv", "\n".join(rows))
    return Path(build("folder", table_path, f"{directory}.zarr", size=size, client=client).store)


def list_training_ids(run):
    return [f"{'ab'[image.store_index]}{image.id}" for image in run.read_images().train]


@pytest.fixture(scope="module")
def store_paths(client, tmp_path_factory):
    """The stores a and b, which have the same image ids, and no image or patient in common."""
    directory = tmp_path_factory.mktemp("stores")
    return [build_numbered_store(directory / "a", client, 0), build_numbered_store(directory / "b", client, 10)]


@pytest.fixture(scope="module")
def joint_run(store_paths, tmp_path_factory):
    with enter_temporary_directory(tmp_path_factory) as directory:
        return train_tiny(store_paths, directory / "run").runs[0]


def test_train_command_accepts_repeated_store_option(store_paths, run_cli):
    result = run_cli("train", "--store", store_paths[0], "--store", store_paths[1], *format_options(TINY_RECIPE))
    assert "on 4 images" in result.stdout
    assert Path("runs/a+b-scratch/run.json").exists()


def test_run_trains_on_both_stores(joint_run):
    assert list_training_ids(joint_run) == [f"{name}{index}" for name in "ab" for index in range(6)]


def test_dataset_combines_stores(store_paths):
    assert len(StoreDataset(store_paths)) == 12


@pytest.mark.parametrize("store_index", [0, 1])
def test_test_split_of_each_store_is_scored_in_full(joint_run, store_paths, store_index):
    summary = evaluate(joint_run.directory, store_paths[store_index]).summary
    assert (summary["images"], summary["left_out"]) == (2, 0)


@pytest.mark.parametrize("store_index", [0, 1])
def test_training_images_of_each_store_are_reported(joint_run, store_paths, store_index):
    notes = evaluate(joint_run.directory, store_paths[store_index], "all").summary["notes"]
    assert "training images or their duplicates, which inflate the score (6)" in str(notes)


def test_duplicates_and_patients_held_out_by_other_store_are_not_trained_on(store_paths, client):
    write_pair("b/0.jpg", "b/0.png", 9)
    Image.open(store_paths[0].parent / "a/9.jpg").save("b/0.jpg", quality=60)
    second_store = build_numbered_store("b", client, 10, patients={1: "a8", 2: "a6", 3: "a0"})
    (run,) = train_tiny([store_paths[0], second_store]).runs
    assert list_training_ids(run)[6:] == ["b3", "b4", "b5"]
    assert evaluate("run", store_paths[0]).summary["left_out"] == 0


def test_keep_patients_treats_equal_ids_as_different_patients(store_paths, client):
    second_store = build_numbered_store("b", client, 10, patients={1: "a8"})
    (run,) = train_tiny([store_paths[0], second_store], keep_patients=True).runs
    assert len(list_training_ids(run)) == 12
    assert evaluate("run", store_paths[0]).summary["left_out"] == 0


def test_third_store_is_scored_without_training_set_of_either_store(joint_run, client):
    write_pair("c/8.jpg", "c/8.png", 12)
    third_store = build_numbered_store("c", client, 20, patients={7: "a1"})
    assert {row["id"] for row in evaluate(joint_run.directory, third_store, "all").table} == set("01234569")


def test_folds_keep_patient_of_both_stores_together(store_paths, client):
    second_store = build_numbered_store("b", client, 10, patients={index: f"a{5 - index}" for index in range(6)})
    for run in train_tiny([store_paths[0], second_store], folds=3).runs:
        ids = list_training_ids(run)
        assert len(ids) == 8
        assert [f"a{index}" in ids for index in range(6)] == [f"b{5 - index}" in ids for index in range(6)]


def test_stores_of_different_sizes_are_refused(store_paths, client):
    with pytest.raises(DermprepError, match="`size=` is 64 in place of 32"):
        train_tiny([store_paths[0], build_numbered_store("b", client, 10, size=64)])
