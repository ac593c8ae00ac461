"""No command ignores an option, skips a file or omits a row silently."""

import json
from pathlib import Path

import pytest

from dermprep.model import classify
from dermprep.pipeline import build
from tests.helpers import read_csv, write_file, write_pair, write_tiny_encoder, write_two_class_source


@pytest.fixture(scope="module")
def classifier(trained_run, client, tmp_path_factory):
    """A classifier that has a segmenter."""
    directory = tmp_path_factory.mktemp("classifier")
    store = build(
        "folder", write_two_class_source(directory / "data", range(12)), directory / "a.zarr", size=32, client=client
    ).store
    options = {"segmenter": trained_run, "features": "intuitive", "folds": 2, "repeats": 1, "client": client}
    return classify(store, directory / "model", **options)["folder"]


@pytest.fixture
def incomplete_store_options(build_store, client):
    """The options for a store whose image 0 was deleted from the source, and whose image 1 failed to build."""
    source = write_two_class_source("data", range(14))
    write_file("data/1.jpg", "not an image")
    build_store(source)
    Path("data/0.jpg").unlink()
    return ["--store", "store.zarr", "--scheduler", client.scheduler.address]


@pytest.mark.parametrize(
    "option",
    [
        "--positive nevus",
        "--negative nevus",
        "--features intuitive",
        "--no-correction",
        "--folds 3",
        "--repeats 1",
        "--seed 0",
        "--split test",
    ],
)
def test_classify_with_model_refuses_fitting_option(run_cli, option):
    result = run_cli("classify", "--model", "classifier", "--out", "out.csv", *option.split(), status=2)
    assert option.split()[0] in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("classify --store store.zarr --split test", "--folds 3"),
        ("classify --store store.zarr --hold-out site", "--repeats 2"),
        ("classify --store store.zarr --features intuitive", "--correction"),
        ("classify --store store.zarr", "--device cuda"),
        ("classify --store store.zarr --model classifier --out out.csv", "--device cuda"),
        ("embed --store store.zarr --no-lesions", "--segmenter run"),
        ("embed --store store.zarr", "--overwrite"),
        ("evaluate run --store store.zarr", "--overwrite"),
        ("evaluate run --store store.zarr", "--lesion dark"),
        ("evaluate run --store store.zarr", "--network torch.nn:Identity"),
        ("evaluate predicted --store store.zarr", "--network torch.nn:Identity"),
        ("evaluate predicted --store store.zarr", "--device cuda"),
        ("compare predicted predicted --store store.zarr", "--outline loose"),
        ("compare run folds --store store.zarr", "--lesion dark"),
        ("predict run source/0.jpg --out out", "--network torch.nn:Identity"),
        ("export run --out out.onnx", "--network torch.nn:Identity"),
        ("calibrate run --store store.zarr", "--network torch.nn:Identity"),
    ],
)
def test_option_without_effect_is_refused(unpack_store_and_runs, run_cli, command, option):
    assert option.split()[0] in run_cli(*command.split(), *option.split(), status=1).stderr


def test_preview_refuses_count_with_id(run_cli):
    assert "--count" in run_cli("prep", "preview", "--out", "a.png", "--id", "a", "--count", 2, status=2).stderr


def test_embed_refuses_lesions_without_masks(build_store, run_cli):
    write_pair("data/a.jpg", None, 0)
    assert "--lesions needs masks" in run_cli("embed", "--store", build_store().store, "--lesions", status=1).stderr


def test_unused_masks_option_is_reported(unpack_store_and_runs, run_cli):
    run_cli("predict", "run", "source/0.jpg", "--out", "masks")
    result = run_cli("prep", "features", "--store", "store.zarr", "--masks", "masks", "--out", "out.csv")
    assert "--masks is not used" in result.stderr


@pytest.mark.parametrize("command", ["predict {run}", "prep correct", "classify --model {classifier}"])
class TestSkippedFiles:
    def test_skipped_mask_is_reported(self, run_cli, trained_run, classifier, command):
        write_pair("images/arm.jpg", "images/arm_lesion.png", 0)
        result = run_cli(*command.format(run=trained_run, classifier=classifier).split(), "images", "--out", "out")
        assert "Ignored, taken for a mask (1): arm_lesion.png" in result.stdout

    def test_color_image_named_like_mask_is_processed(self, run_cli, trained_run, classifier, command):
        write_pair("images/arm.jpg", None, 0)
        write_pair("images/arm_lesion.jpg", None, 1)
        result = run_cli(*command.format(run=trained_run, classifier=classifier).split(), "images", "--out", "out")
        assert "Wrote 2 " in result.stdout


def test_classify_lists_skipped_files_in_json(run_cli, classifier):
    write_pair("images/arm.jpg", None, 0)
    write_file("images/notes.txt", "text")
    result = run_cli("classify", "--model", classifier, "images", "--out", "out.csv", "--json")
    assert json.loads(result.stdout)["ignored"] == {"not an image": ["notes.txt"]}


@pytest.mark.parametrize(
    ("command", "failed_ids"),
    [
        ("embed --encoder {encoder} --weights {weights}", ["0", "1"]),
        ("prep features --out out.csv", ["0", "1"]),
        ("classify --model {classifier} --out out.csv", ["0", "1"]),
        ("classify --folds 2 --repeats 1", ["0"]),
    ],
)
def test_missing_rows_fail_by_name(run_cli, incomplete_store_options, classifier, command, failed_ids):
    result = run_cli(
        *command.format(classifier=classifier, **write_tiny_encoder()).split(), *incomplete_store_options, status=1
    )
    assert sorted(line.split(": ")[1] for line in result.stderr.splitlines() if line.startswith("Failed")) == failed_ids


def test_export_fails_for_image_that_failed_to_build(run_cli, incomplete_store_options):
    result = run_cli("prep", "export", "--store", "store.zarr", "--format", "folder", "--out", "out", status=1)
    assert "Failed: 1: " in result.stderr


def test_scores_give_reason_for_missing_row(run_cli, incomplete_store_options, classifier):
    run_cli("classify", "--model", classifier, "--out", "out.csv", *incomplete_store_options, status=1)
    assert "source" in read_csv("out.csv")[0]["warning"]
