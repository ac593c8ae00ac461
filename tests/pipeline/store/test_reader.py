import pytest

from dermprep.pipeline import open_store
from dermprep.pipeline.errors import CorruptStoreError
from tests.helpers import write_pair


@pytest.mark.parametrize("name", ["sa", "angle"])
def test_read_rows_keeps_the_requested_order(template_store, name):
    store = open_store(template_store)
    assert store.read_rows(name, [17, 0, -1]).tolist() == [store.read(name, index).tolist() for index in (17, 0, 19)]


@pytest.mark.parametrize("name", ["sa", "angle"])
def test_read_rows_accepts_no_rows(template_store, name):
    store = open_store(template_store)
    assert store.read_rows(name, []).shape == (0, *store.outputs[name].shape)


def test_open_store_reads_an_unchanged_row_of_a_replaced_shard(store_copy, build_store):
    store = open_store("store.zarr")
    expected = store.read("rgb", 3)
    write_pair("data/images/lesion_0002.jpg", None, 50)
    build_store()
    assert (store.read("rgb", 3) == expected).all()


def test_open_store_raises_for_a_row_that_a_build_changed(store_copy, build_store):
    store = open_store("store.zarr")
    store.read("rgb", 3)  # caches the shard's index
    write_pair("data/images/lesion_0002.jpg", None, 50)
    build_store()
    with pytest.raises(CorruptStoreError, match="a build has changed it"):
        store.read("rgb", 2)
