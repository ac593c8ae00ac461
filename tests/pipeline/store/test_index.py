from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr

from dermprep.pipeline import build, open_store
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.store.index import assign_unique_names
from tests.helpers import read_store_files, write_file, write_pair
from tests.pipeline.store.helpers import use_temporary_directory


@pytest.fixture(scope="module")
def feature_store(client, tmp_path_factory):
    """A store of two blocks with every built-in dtype and rank."""
    with use_temporary_directory(tmp_path_factory) as directory:
        source = write_lesions(directory / "data", 18, height=48, width=64)
        return build("folder", source, "store.zarr", size=32, features=True, client=client).store


def test_zarr_reads_the_ids(feature_store):
    assert list(zarr.open_group(feature_store, mode="r")["id"][:]) == open_store(feature_store).ids


@pytest.mark.parametrize("name", ["ready", "has_mask"])
def test_zarr_reads_the_flags(feature_store, name):
    assert zarr.open_group(feature_store, mode="r")[name][:].all()


@pytest.mark.parametrize(("name", "expected"), [("format_version", 2), ("size", 32)])
def test_zarr_reads_the_root_attributes(feature_store, name, expected):
    assert zarr.open_group(feature_store, mode="r").attrs[name] == expected


def test_zarr_reads_every_output(feature_store):
    store = open_store(feature_store)
    group = zarr.open_group(feature_store, mode="r")
    for name in store.outputs:
        np.testing.assert_array_equal(group[name][:][17], store.read(name, 17))


def test_xarray_opens_the_store(feature_store):
    assert xarray.open_zarr(feature_store)["sa"].values.shape == (18, 3, 32, 32)


def test_build_regenerates_deleted_index_files(store_copy, build_store):
    expected_files = read_store_files("store.zarr")
    for key in ("zarr.json", "ready/c/0", "sa/zarr.json"):
        Path("store.zarr", key).unlink()
    assert build_store().built == 0
    assert read_store_files("store.zarr") == expected_files


@pytest.mark.parametrize("prefix", ["question " * 8, "病" * 70, "𠮷" * 70], ids=["1 byte", "3 bytes", "4 bytes"])
def test_build_stores_forty_columns_with_a_long_common_prefix(build_store, prefix):
    write_pair("data/a.jpg", None, 0)
    header = ["image", *(f"{prefix} {index}" for index in range(40))]
    row = ["a.jpg", *(str(1000 + index) for index in range(40))]
    build_store(write_file("data/list.csv", f"{','.join(header)}\n{','.join(row)}"), outputs="rgb")
    group = zarr.open_group("store.zarr", mode="r")
    names = open_store("store.zarr").manifest.column_arrays
    assert sorted(group[name][0] for name in names) == list(range(1000, 1040))


def test_array_names_that_fit_in_255_bytes_are_those_of_existing_stores():
    names = assign_unique_names([f"{'x' * 60}{index}" for index in range(33)], [], as_arrays=True)
    assert list(names.values()) == ["table_" * index + "x" * 60 for index in range(33)]
