import errno
import os
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures"


def unpack_trained_runs(directory=None):
    """Unpack the runs `run` and `folds`, with their `store.zarr` and `source`. This is faster than training."""
    shutil.unpack_archive(FIXTURES / "format1.zip", directory)


def simulate_full_disk(monkeypatch, file_name):
    """Make the write of `file_name` fail with ENOSPC."""
    replace = os.replace

    def replace_or_fail(source, target):
        if Path(target).name == file_name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)
