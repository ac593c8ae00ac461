"""A source and a store on an S3 server that is started here on loopback."""

import fsspec
import numpy as np
import pytest
import zarr

from dermprep.pipeline import DermprepError, build, store_status
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.store.manifest import lock_store
from tests.helpers import find_free_port, read_store_values, wait_until
from tests.integration.servers import is_listening, run_module
from tests.pipeline.store.helpers import use_temporary_directory

SOURCE = "s3://lab/data"
STORE = "s3://lab/a.zarr"
OPTIONS = {"size": 32, "outputs": "sa"}
IMAGE_COUNT = 18


@pytest.fixture(scope="module")
def s3_filesystem():
    port = find_free_port()
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
    }
    with run_module("moto.server", "-H", "127.0.0.1", "-p", port), pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        wait_until(lambda: is_listening(port))
        yield fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture(scope="module", autouse=True)
def local_store(s3_filesystem, client, tmp_path_factory):
    """Builds `STORE` from `SOURCE` on a worker process, and returns a local store of the same images."""
    with use_temporary_directory(tmp_path_factory) as directory:
        source = write_lesions(directory / "data", IMAGE_COUNT, height=48, width=64)
        s3_filesystem.mkdir("lab")
        s3_filesystem.put(str(source), SOURCE, recursive=True)
        assert build("folder", SOURCE, STORE, workers=1, **OPTIONS).built == IMAGE_COUNT
        return build("folder", source, "store.zarr", client=client, **OPTIONS).store


def test_values_equal_those_of_a_local_store(local_store):
    assert read_store_values(STORE) == read_store_values(local_store)


def test_zarr_reads_the_store(local_store):
    assert np.array_equal(zarr.open_group(STORE, mode="r")["sa"][:], zarr.open_group(local_store)["sa"][:])


def test_unchanged_source_builds_nothing(build_store):
    assert build_store(SOURCE, STORE).built == 0


def test_lease_excludes_a_second_build(build_store):
    with lock_store(Directory(STORE)), pytest.raises(DermprepError, match="Another build"):
        build_store(SOURCE, STORE)


def test_deleted_shard_is_reported_and_rebuilt(s3_filesystem, build_store):
    s3_filesystem.rm(f"{STORE}/sa/c.1.0.0.0")
    assert store_status(STORE, verify=True)["damaged"] == 2
    assert build_store(SOURCE, STORE).built == 2
