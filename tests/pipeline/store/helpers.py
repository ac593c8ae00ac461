"""A built store that is cheap to copy, and helpers for fixtures that outlive one test."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from dermprep.pipeline import build, store_status
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.store.manifest import load_manifest, save_manifest

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures"


@contextmanager
def use_temporary_directory(tmp_path_factory):
    """Isolate a module-scoped fixture as `isolate_working_directory` isolates a test, and yield its directory."""
    directory = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield directory


@pytest.fixture(scope="session")
def template_store(client, tmp_path_factory):
    """A store of the images of `source_directory`, with that source in ``data`` beside it. Tests must not change it."""
    with use_temporary_directory(tmp_path_factory) as directory:
        build(
            "folder", write_lesions(directory / "data", 20, height=48, width=64), "store.zarr", size=32, client=client
        )
    return directory / "store.zarr"


@pytest.fixture
def store_copy(template_store, tmp_path):
    """A copy of `template_store` in ``store.zarr``, whose recorded source is a copy in ``data``."""
    shutil.copytree(template_store.parent, tmp_path, dirs_exist_ok=True)
    directory = Directory("store.zarr")
    manifest = load_manifest(directory)
    manifest.source = str(tmp_path / "data")
    save_manifest(directory, manifest)


def count_row_states():
    """Return the numbers of all, ready, missing, stale and failed images in ``store.zarr``."""
    status = store_status("store.zarr")
    return [status[key] for key in ("images", "ready", "missing", "stale", "failed")]


@contextmanager
def fail_after_writes(write_count, error):
    """Make `Directory.write` raise `error` after `write_count` calls."""
    write = Directory.write_bytes
    remaining_writes = iter(range(write_count))

    def write_or_raise(*arguments, **options):
        if next(remaining_writes, None) is None:
            raise error
        write(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Directory, "write_bytes", write_or_raise)
        yield
