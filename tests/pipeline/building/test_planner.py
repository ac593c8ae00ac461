import inspect
import os
import shutil
from pathlib import Path

import pytest

from dermprep.pipeline import DermprepError, build, plan
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.outputs.spec import Parameters
from tests.helpers import read_store_files, read_store_values, write_file

EXECUTION_KEYWORDS = {"dry_run", "workers", "scheduler", "client", "progress"}


def test_plan_has_the_parameters_and_defaults_of_build():
    expected = [value for name, value in inspect.signature(build).parameters.items() if name not in EXECUTION_KEYWORDS]
    assert list(inspect.signature(plan).parameters.values()) == expected


def test_build_forwards_every_store_parameter():
    write_lesions(Path("data"), 1, height=48, width=64)
    write_file("cases.csv", "name,diagnosis\nlesion_0000,nevus")
    write_file("pairs.csv", "a,b\nlesion_0000,lesion_0000")
    parameters = {
        "size": 48,
        "resample": "nearest",
        "angle": 10.0,
        "seed": 3,
        "group_by": r"(lesion_\d+)",
        "lesion": "bright",
        "mask_orientation": "stored",
        "annotator": "union",
        "table": os.path.abspath("cases.csv"),
        "columns": "image=name",
        "pairs": os.path.abspath("pairs.csv"),
        "unannotated": "empty",
        "blank_groups": "ungrouped",
    }
    report = build("folder", "data", "store.zarr", dry_run=True, **parameters)
    assert report.plan.manifest.parameters == Parameters("folder", **parameters)


def test_dry_run_assigns_provisional_splits(source_directory):
    report = build("folder", source_directory, "store.zarr", dry_run=True)
    assert report.plan.splits == {"train": 14, "validation": 2, "test": 4}


def test_dry_run_writes_nothing(source_directory):
    build("folder", source_directory, "store.zarr", dry_run=True)
    assert os.listdir() == ["data"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 64}, "size.*32.*64"),
        ({"angle": 1}, "differently.*angle"),
        ({"dataset": "ph2"}, "differently.*dataset"),
    ],
)
def test_build_rejects_parameters_that_differ_from_the_store(store_copy, template_store, build_store, options, message):
    with pytest.raises(DermprepError, match=message):
        build_store(**options)
    assert read_store_files("store.zarr") == read_store_files(template_store)


def test_build_rejects_a_non_empty_directory_that_is_no_store(build_store, source_directory):
    write_file("thesis/chapter.tex", "text")
    with pytest.raises(DermprepError, match="not a dermprep store"):
        build_store(store="thesis")
    assert os.listdir("thesis") == ["chapter.tex"]


@pytest.fixture
def two_sources(build_store, tmp_path):
    """A store of the six images in ``study``, and an older copy with four of them in the default directory."""
    write_lesions(tmp_path / "data/folder", 4, height=48, width=64)
    build_store(write_lesions(tmp_path / "study", 6, height=48, width=64), outputs="rgb")


def test_recorded_source_precedes_the_default_directory(two_sources, build_store):
    assert build_store(None).skipped == 6


def test_default_directory_is_rejected_if_it_differs_from_the_recorded_source(two_sources, build_store):
    shutil.rmtree("study")
    with pytest.raises(DermprepError, match="Pass the `source=`"):
        build_store(None)
    assert len(read_store_values("store.zarr")) == 6
