import shutil
from pathlib import Path

import pytest


@pytest.fixture
def unpack_store_and_runs(isolate_working_directory):
    """Provide ``source``, ``store.zarr``, ``run``, ``folds``, ``classifier`` and ``predicted`` without training."""
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format1.zip")
