"""Running a command again after a full disk or a kill."""

from pathlib import Path

import pytest

from tests.helpers import read_tree, write_file
from tests.pipeline.provenance.helpers import simulate_full_disk, unpack_trained_runs

LAST_FILE_BY_COMMAND = {
    "prep export --store store.zarr --format coco --out out": "metadata.csv",
    "classify --store store.zarr --folds 2 --repeats 1 --out out": "classifier.json",
    "predict run source/0.jpg --format coco --out out": "review.html",
    "compare run folds --store store.zarr --out out": "comparison.html",
    "calibrate run --store store.zarr --split test --count 3 --out out": "run.json",
}


@pytest.fixture(autouse=True)
def unpack_inputs(isolate_working_directory):
    unpack_trained_runs()


@pytest.mark.parametrize(("command", "last_file"), LAST_FILE_BY_COMMAND.items())
def test_command_runs_again_after_full_disk(run_cli, monkeypatch, command, last_file):
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, last_file)
        run_cli(*command.split(), status=1)
    run_cli(*command.split())
    assert Path("out", last_file).exists()


def test_export_after_kill_discards_staged_files(run_cli):
    write_file("out/.dermprep-staging/train/images/stale.png", "partial")
    run_cli("prep", "export", "--store", "store.zarr", "--format", "folder", "--out", "out")
    assert not list(Path("out").rglob("stale.png"))


def test_finished_export_is_not_replaced(run_cli):
    run_cli("prep", "export", "--store", "store.zarr", "--format", "folder", "--out", "out")
    before = read_tree("out")
    run_cli("prep", "export", "--store", "store.zarr", "--format", "coco", "--out", "out", status=1)
    assert read_tree("out") == before
