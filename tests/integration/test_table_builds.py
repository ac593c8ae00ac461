"""Building and rebuilding a store from a directory that has a table."""

import os
from pathlib import Path

import numpy as np
import pytest
import xarray

from dermprep.pipeline import DermprepError, build, feature_table, open_store
from tests.helpers import read_csv, read_store_values, write_file
from tests.pipeline.datasets.helpers import plan_source
from tests.pipeline.datasets.tables.helpers import ROWS, format_csv, write_case_images


@pytest.fixture
def case_store(build_store):
    write_case_images()
    write_file("data/cases.csv", format_csv(ROWS))
    build_store()
    return "store.zarr"


@pytest.fixture(scope="module")
def case_dataset(client, tmp_path_factory):
    """A store whose second table has columns named like the store's arrays, opened with xarray."""
    directory = tmp_path_factory.mktemp("cases")
    write_case_images(directory / "data")
    write_file(directory / "data/cases.csv", format_csv(ROWS))
    write_file(directory / "data/other.csv", "image,gray,ready,../x\nIMG_001,a,b,c")
    build("folder", directory / "data", directory / "store.zarr", size=32, client=client)
    return xarray.open_zarr(directory / "store.zarr")


def test_numeric_column_is_stored_as_floats(case_dataset):
    assert np.array_equal(case_dataset["age"], [45, np.nan, 61.5, 8], equal_nan=True)


def test_text_column_is_stored_verbatim(case_dataset):
    assert case_dataset["skin_type"].values.tolist() == ["II", "=IV", "None", "I"]


def test_transitively_grouped_images_share_a_split(case_dataset):
    assert len(set(case_dataset["split"].values[:3])) == 1


def test_column_named_like_an_array_gets_a_prefix(case_dataset):
    assert [case_dataset[name].values[0] for name in ("table_gray", "table_ready", "table_x")] == ["a", "b", "c"]
    assert case_dataset["gray"].shape == (4, 32, 32)


def test_editing_table_updates_columns_without_recomputing(case_store, build_store):
    before = read_store_values(case_store)
    write_file("data/cases.csv", format_csv(row[:-1] for row in ROWS).replace("45", "46").replace("melanoma", "scar"))
    assert build_store().built == 0
    assert read_store_values(case_store) == before
    dataset = xarray.open_zarr(case_store)
    assert (dataset["age"][0], dataset["label"][1]) == (46, "scar")
    assert not Path(case_store, "skin_type").exists()


def test_feature_table_has_metadata_but_is_not_joined_as_a_source_table(case_store, client):
    feature_table(case_store, client=client).write("data/features.csv")
    assert [row["age"] for row in read_csv("data/features.csv")] == ["45", "", "61.5", "8"]
    assert [table.name for table in plan_source().source_spec.tables] == ["cases.csv"]


def test_invalid_row_keeps_stored_values(case_store, build_store):
    before = read_store_values(case_store)
    write_file("data/cases.csv", f"{format_csv(ROWS)},extra")
    assert list(build_store().failed) == ["IMG_004"]
    assert sum(open_store(case_store).ready) == 3
    write_file("data/cases.csv", format_csv(ROWS))
    assert build_store().built == 0
    assert read_store_values(case_store) == before


def test_unparsable_table_leaves_store_unchanged(case_store, build_store):
    write_file("data/cases.csv", format_csv(ROWS).replace("melanoma", '"melanoma'))
    with pytest.raises(DermprepError, match="line 3: a quote is never closed"):
        build_store()
    assert open_store(case_store).rows[1].label == "melanoma"


def test_deleted_table_leaves_store_unchanged(case_store, build_store):
    os.remove("data/cases.csv")
    with pytest.raises(DermprepError, match="labels and groups are missing"):
        build_store()
    assert open_store(case_store).rows[1].label == "melanoma"


def test_table_option_moves_with_its_source(build_store):
    write_case_images()
    write_file("data/a/b/c/cases.csv", format_csv(ROWS))
    build_store(table="data/a/b/c/cases.csv")
    os.rename("data", "moved")
    assert build_store("moved").plan.rows[1].label == "melanoma"
