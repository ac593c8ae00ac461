import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import read_csv, write_file

BUILD_ARGUMENTS = ("prep", "build", "--dataset", "folder", "--source", "data", "--size", 32, "--workers", 1)
STORE = "cache/folder.zarr"


@pytest.fixture
def source_with_corrupt_image(source_directory):
    write_file(source_directory / "images/corrupt.jpg", b"x")
    write_file(source_directory / "notes.txt", b"x")
    return source_directory


@pytest.fixture
def store_with_failed_image(source_with_corrupt_image, build_store):
    return build_store(store=STORE).store


def test_dry_run_prints_plan_and_writes_nothing(run_cli, source_with_corrupt_image):
    assert "Found 21 images, 20 with a mask" in run_cli(*BUILD_ARGUMENTS, "--dry-run").stdout
    assert not Path("cache").exists()


def test_build_reports_failed_image_and_exits_with_status_1(run_cli, source_with_corrupt_image):
    write_file("model.py", "raise SystemExit('a worker imported the working directory')")
    result = run_cli(*BUILD_ARGUMENTS, status=1)
    assert "20 built, 0 skipped, 1 failed; 1 files ignored" in result.stdout
    assert "corrupt.jpg is not" in result.stderr
    assert Path(STORE).is_dir()


def test_status_finds_store_in_cache_directory(run_cli, store_with_failed_image):
    assert "21 images: 20 ready, 0 missing, 0 stale, 1 failed" in run_cli("prep", "status").stdout


def test_status_prints_counts_as_json(run_cli, store_with_failed_image):
    status = json.loads(run_cli("prep", "status", "--store", STORE, "--verify", "--json").stdout)
    expected = {"images": 21, "ready": 20, "missing": 0, "stale": 0, "failed": 1, "damaged": 0}
    assert {key: status[key] for key in expected} == expected


def test_preview_needs_no_source(run_cli, store_with_failed_image):
    shutil.rmtree("data")
    run_cli("prep", "preview", "--store", STORE, "--out", "preview.png")
    assert Image.open("preview.png").width > 1000


def test_correct_prints_image_count(run_cli, source_directory):
    assert "Wrote 20 corrected" in run_cli("prep", "correct", source_directory / "images", "--out", "out").stdout


def test_features_use_predicted_masks(run_cli, trained_run, source_directory, build_store):
    assert "Wrote 20 masks" in run_cli("predict", trained_run, source_directory / "images", "--out", "masks").stdout
    store = build_store(source_directory / "images").store
    run_cli("prep", "features", "--store", store, "--masks", "masks", "--out", "features.csv", "--workers", 1)
    assert [row["mask"] for row in read_csv("features.csv")] == ["predicted"] * 20
