import random
import shutil
from pathlib import Path

import pytest

from dermprep.pipeline import open_store, store_status
from dermprep.pipeline.errors import CorruptStoreError
from tests.helpers import read_store_files, write_file


def flip_bit(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


def truncate_file(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])


def delete_file(path, rng):
    path.unlink()


def find_unreadable_ids(output_name):
    store = open_store("store.zarr")
    ids = set()
    for image_id in store.ids:
        try:
            store.read(output_name, image_id)
        except CorruptStoreError:
            ids.add(image_id)
    return ids


@pytest.fixture(params=[flip_bit, truncate_file, delete_file])
def corrupt_shard(request, store_copy):
    """Returns a function that corrupts one shard of the named output, and returns the ids that become unreadable."""
    rng = random.Random(request.param.__name__)

    def corrupt_shard(output_name):
        request.param(rng.choice(sorted(Path("store.zarr", output_name).glob("c.*"))), rng)
        return find_unreadable_ids(output_name)

    return corrupt_shard


def test_verify_reports_exactly_the_unreadable_rows(corrupt_shard):
    expected_ids = set()
    for name in ("rgb", "angle", "native_mask", "sa"):
        unreadable_ids = corrupt_shard(name)
        assert unreadable_ids
        expected_ids |= unreadable_ids
        assert store_status("store.zarr", verify=True)["damaged_ids"] == sorted(expected_ids)


def test_build_repairs_exactly_the_rows_that_verify_reported(corrupt_shard, template_store, build_store):
    for names in (("rgb", "mask"), ("intrinsic", "native_mask")):
        unreadable_ids = set().union(*map(corrupt_shard, names))
        store_status("store.zarr", verify=True)
        assert build_store().built == len(unreadable_ids)
        assert read_store_files("store.zarr") == read_store_files(template_store)


@pytest.mark.parametrize(
    ("remove_values", "missing_count"),
    [
        (lambda: shutil.rmtree("store.zarr/gray"), 20),
        (lambda: Path("store.zarr/mask/c.1.0.0").unlink(), 4),
        (lambda: write_file("store.zarr/rgb/c.1.0.0.0", b""), 4),
    ],
    ids=["deleted array", "deleted shard", "empty shard"],
)
class TestMissingFiles:
    def test_status_detects_them_without_verify(self, store_copy, remove_values, missing_count):
        remove_values()
        assert store_status("store.zarr")["ready"] == 20 - missing_count

    def test_build_restores_them(self, store_copy, template_store, build_store, remove_values, missing_count):
        remove_values()
        assert build_store().built == missing_count
        assert read_store_files("store.zarr") == read_store_files(template_store)
