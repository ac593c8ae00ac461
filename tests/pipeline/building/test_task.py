from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dermprep.pipeline import compute_channels, open_store
from dermprep.pipeline.outputs import source_image
from dermprep.pipeline.outputs.registry import BUILT_IN
from tests.helpers import read_store_values, write_pair
from tests.pipeline.store.helpers import count_row_states


@pytest.fixture
def new_intrinsic_version(store_copy, monkeypatch):
    monkeypatch.setitem(BUILT_IN, "intrinsic", replace(BUILT_IN["intrinsic"], version=99))


def test_stored_channels_equal_those_of_the_stored_rgb(template_store):
    store = open_store(template_store)
    expected = compute_channels(store.read_image(5))
    for name in store.channels[1:]:
        assert np.array_equal(store.read(name, 5), expected[name].astype(np.float16))


def test_new_output_version_makes_every_row_stale(new_intrinsic_version):
    assert count_row_states() == [20, 0, 0, 20, 0]


def test_new_output_version_recomputes_its_dependents_without_decoding(
    new_intrinsic_version, template_store, build_store, monkeypatch, computed_outputs
):
    monkeypatch.setattr(source_image, "decode_working_image", None)
    assert (build_store().built, computed_outputs) == (20, {"intrinsic", "sa"})
    assert read_store_values("store.zarr") == read_store_values(template_store)


def test_rewriting_a_block_with_a_missing_shard_recomputes_its_other_rows(store_copy, build_store):
    Path("store.zarr/rgb/c.0.0.0.0").unlink()
    write_pair("data/images/lesion_0002.jpg", None, 50)
    build_store()
    build_store(store="fresh.zarr")
    assert read_store_values("store.zarr") == read_store_values("fresh.zarr")
