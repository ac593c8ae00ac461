"""Building a store from a source that is archived, extended, real or invalid."""

import shutil
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from dermprep.pipeline import DermprepError, open_store, store_status
from tests.helpers import read_splits, read_store_values, write_file, write_pair, write_zip

ISIC2017_ROWS = {
    "ISIC_0000000": ("train", "melanoma"),
    "ISIC_0000001": ("validation", "seborrheic_keratosis"),
    "ISIC_0000002": ("test", "nevus"),
}


def write_isic2017():
    """Write one image for each split, with six unrelated files each. Returns the directories."""
    flags_by_split = {"Training": "1.0,0.0", "Validation": "0.0,1.0", "Test_v2": "0.0,0.0"}
    for seed, (split, flags) in enumerate(flags_by_split.items()):
        prefix, name = f"data/ISIC-2017_{split}", f"ISIC_000000{seed}"
        write_pair(f"{prefix}_Data/{name}.jpg", f"{prefix}_Part1_GroundTruth/{name}_segmentation.png", seed)
        write_pair(f"{prefix}_Data/{name}_superpixels.png", None, 9)
        for unrelated in ("metadata.csv", "Thumbs.db", ".DS_Store", f"__MACOSX/._{name}.jpg", "LICENSE.txt"):
            write_file(f"{prefix}_Data/{unrelated}", "unrelated")
        write_file(f"{prefix}_Part3_GroundTruth.csv", f"image_id,melanoma,seborrheic_keratosis\n{name},{flags}\n")
    return [path for path in Path("data").iterdir() if path.is_dir()]


def get_splits_and_labels(report):
    assert report.failed == {}
    assert report.plan.without_mask == []
    return {row.id: (row.split, row.label) for row in report.plan.rows}


def write_clinic(name, first_seed):
    for index in range(4):
        write_pair(f"data/{name}/images/IMG_{index}.jpg", f"data/{name}/masks/IMG_{index}.png", first_seed + index)


def test_isic2017_is_built_without_its_unrelated_files(build_store):
    write_isic2017()
    report = build_store(dataset="isic2017")
    assert get_splits_and_labels(report) == ISIC2017_ROWS
    assert sum(map(len, report.plan.ignored.values())) == 18


@pytest.mark.parametrize("packaging", ["zipped", "zipped and extracted", "nested extraction"])
def test_archived_source_equals_extracted_source(build_store, packaging):
    directories = write_isic2017()
    build_store(store="extracted.zarr", dataset="isic2017")
    for directory in directories:
        archive = write_zip(directory, f"{directory}.zip")
        if packaging != "zipped and extracted":
            shutil.rmtree(directory)
        if packaging == "nested extraction":
            shutil.unpack_archive(archive, directory)
            Path(archive).unlink()
    assert get_splits_and_labels(build_store(dataset="isic2017")) == ISIC2017_ROWS
    assert read_store_values("store.zarr") == read_store_values("extracted.zarr")
    assert build_store(store="extracted.zarr", dataset="isic2017").built == 0


@pytest.mark.parametrize("clinic", ["a_clinic", "z_clinic"])
def test_ids_are_stable_when_a_clinic_with_the_same_file_names_is_added_or_removed(build_store, clinic):
    write_clinic("first", 0)
    build_store()
    splits, values = read_splits("store.zarr"), read_store_values("store.zarr")
    write_clinic(clinic, 50)
    report = build_store()
    assert (report.built, report.skipped, report.removed) == (4, 4, 0)
    assert splits.items() < read_splits("store.zarr").items()
    assert values.items() < read_store_values("store.zarr").items()
    shutil.rmtree("data/first")
    assert build_store().built == 0
    assert sorted(read_splits("store.zarr")) == [f"{clinic}/IMG_{index}" for index in range(4)]
    assert len(open_store("store.zarr")) == 8


def test_store_records_source_spec(build_store):
    write_pair("data/a.jpg", None, 0)
    write_file("data/cases.csv", "image,patient\na,P1")
    spec = build_store().plan.source_spec
    assert open_store("store.zarr").manifest.source_spec == spec
    assert store_status("store.zarr")["source_spec"] == msgspec.to_builtins(spec)


def test_summary_reports_that_no_image_is_ready(run_cli, client):
    write_file("data/a.jpg", "")
    options = ["--dataset", "folder", "--source", "data", "--scheduler", client.scheduler.address]
    assert run_cli("prep", "build", *options, status=1).stdout.endswith("No image is ready.\n")


@pytest.mark.parametrize(
    ("source", "dataset", "message"),
    [
        ("nowhere", "folder", "nowhere does not exist"),
        (".", "folder", "Found no images"),
        (None, "isic2017", "about 12 GB.*prep download isic2017"),
        (None, "ph2", "University of Porto"),
        (None, "isic", "no dataset 'isic'"),
    ],
)
def test_invalid_source_is_refused_and_creates_no_store(build_store, source, dataset, message):
    with pytest.raises(DermprepError, match=message):
        build_store(source, dataset=dataset)
    assert not Path("store.zarr").exists()


def test_real_waterloo_dataset_has_published_counts(build_store, real_data_directory):
    rows = build_store(real_data_directory("waterloo"), dataset="waterloo").plan.rows
    assert Counter(row.label for row in rows if row.has_mask) == {"melanoma": 119, "notmelanoma": 87}
    assert len({row.group for row in rows}) == 167


def test_real_isic2017_dataset_has_official_splits_and_known_duplicates(build_store, real_data_directory):
    report = build_store(real_data_directory("isic2017-small"), dataset="isic2017", size=128)
    assert report.failed == {}
    assert report.plan.splits == {"train": 2000, "validation": 150, "test": 600}
    assert ["ISIC_0012216 (test)", "ISIC_0016001 (test)"] in report.plan.within_splits
