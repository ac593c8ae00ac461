import os
import shutil
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from dermprep.pipeline import source_files, store_status
from dermprep.pipeline.building import planner
from tests.helpers import write_file
from tests.pipeline.store.helpers import count_row_states


@pytest.fixture
def list_source_spy(store_copy, build_store, monkeypatch):
    """Updates the store while all its files have signatures, and then records the calls of `list_source`."""
    monkeypatch.setattr(source_files, "MIN_FILE_AGE_NS", 0)
    write_file("data/images/broken.jpg", "not an image")
    write_file("labels.csv", "image,label\nlesion_0000,nevus\n")
    build_store(table=os.path.abspath("labels.csv"))
    spy = Mock(wraps=planner.list_source)
    monkeypatch.setattr(planner, "list_source", spy)
    time.sleep(0.02)  # so that a change gets another timestamp
    return spy


def test_unchanged_source_is_not_listed(list_source_spy):
    assert (store_status("store.zarr")["failed"], list_source_spy.call_count) == (1, 0)


def test_status_is_equal_with_and_without_a_listing(list_source_spy):
    expected = store_status("store.zarr")
    os.utime("labels.csv")
    assert (store_status("store.zarr"), list_source_spy.call_count) == (expected, 1)


@pytest.mark.parametrize(
    ("change_files", "state"),
    [
        (lambda: shutil.copy("data/images/lesion_0001.jpg", "data/images/lesion_0002.jpg"), "stale"),
        (lambda: os.rename("data/images/lesion_0001.jpg", "data/images/other.jpg"), "missing"),
        (lambda: Path("data/masks/lesion_0001.png").unlink(), "stale"),
        (lambda: Path("store.zarr/gray/c.0.0.0").unlink(), "stale"),
    ],
    ids=["replaced image", "renamed image", "deleted mask", "deleted shard"],
)
def test_source_signature_does_not_hide_a_change(list_source_spy, change_files, state):
    change_files()
    assert store_status("store.zarr")[state] > 0


def test_missing_source_is_reported(store_copy):
    shutil.rmtree("data")
    assert "does not exist" in store_status("store.zarr")["not_compared"]


def test_rows_stay_ready_without_the_source(store_copy):
    shutil.rmtree("data")
    assert count_row_states() == [20, 20, 0, 0, 0]
