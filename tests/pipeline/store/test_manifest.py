import json
import shutil
from pathlib import Path

import msgspec
import pytest

from dermprep.pipeline import DermprepError, build, open_store, store_status
from dermprep.pipeline.errors import CorruptStoreError
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.store.manifest import encode_manifest, load_manifest, lock_store
from tests.helpers import read_splits, read_store_files, read_store_values, write_file
from tests.pipeline.store.helpers import FIXTURE_DIRECTORY, fail_after_writes, use_temporary_directory

MANIFEST_PATH = Path("store.zarr/ledger.json")


@pytest.fixture
def format1_store():
    shutil.unpack_archive(FIXTURE_DIRECTORY / "format1.zip")


@pytest.fixture
def format2_store():
    shutil.unpack_archive(FIXTURE_DIRECTORY / "store2.zip")


@pytest.fixture(scope="module")
def migrated_files(client, tmp_path_factory):
    """The files of the format 1 store after an uninterrupted migration."""
    with use_temporary_directory(tmp_path_factory):
        shutil.unpack_archive(FIXTURE_DIRECTORY / "format1.zip")
        build("folder", "source/list.csv", "store.zarr", client=client)
        return read_store_files("store.zarr")


def test_format1_rows_load_with_every_field(format1_store):
    stored_rows = json.loads(MANIFEST_PATH.read_text())["ledger"]["rows"]
    for stored_fields, row in zip(stored_rows, open_store("store.zarr").rows, strict=True):
        fields = msgspec.to_builtins(row) | {
            "files": {role: [state.digest, state.signature] for role, state in row.files.items()},
            "made": dict(row.output_digests),
            "errors": dict(row.errors),
        }
        assert stored_fields == {key: fields[key] for key in stored_fields}


def test_status_reports_format1_until_migration(format1_store):
    assert store_status("store.zarr")["format_version"] == 1


@pytest.mark.parametrize("write_count", [0, 1, 2, 12])
def test_interrupted_migration_loses_nothing(format1_store, migrated_files, build_store, write_count):
    splits = read_splits("store.zarr")
    with fail_after_writes(write_count, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        build_store("source/list.csv")
    assert {row.id: row.split for row in open_store("store.zarr").rows} == splits
    build_store("source/list.csv")
    assert read_store_files("store.zarr") == migrated_files
    assert store_status("store.zarr")["format_version"] == 2


def test_released_format2_store_keeps_its_splits(format2_store):
    assert read_splits("store.zarr") == json.loads(Path("splits.json").read_text())


def test_released_format2_store_verifies(format2_store):
    assert len(read_store_values("store.zarr")) == store_status("store.zarr", verify=True)["ready"] == 6


def test_released_format2_manifest_is_encoded_with_the_same_values(format2_store):
    released = json.loads(MANIFEST_PATH.read_text())["ledger"]
    encoded = json.loads(encode_manifest(load_manifest(Directory("store.zarr"))))["ledger"]
    del released["parameters"], released["rows"]  # these have gained keys since that release
    assert {key: encoded[key] for key in released} == released


def test_corrupt_manifest_raises(store_copy):
    write_file(MANIFEST_PATH, MANIFEST_PATH.read_text().replace("lesion_0003", "lesion_0004"))
    with pytest.raises(CorruptStoreError, match=r"ledger\.json is damaged"):
        open_store("store.zarr")


@pytest.mark.parametrize("operation", ["build", "open_store"])
def test_newer_format_version_raises(store_copy, build_store, operation):
    root = json.loads(Path("store.zarr/zarr.json").read_text())
    root["attributes"]["format_version"] = 7
    write_file("store.zarr/zarr.json", json.dumps(root))
    with pytest.raises(DermprepError, match="format version 7"):
        build_store() if operation == "build" else open_store("store.zarr")


def test_locked_store_rejects_a_second_build(store_copy, build_store):
    with lock_store(Directory("store.zarr")), pytest.raises(DermprepError, match="Another build"):
        build_store()
