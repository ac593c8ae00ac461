import errno
import random

import numpy as np
import pytest

from dermprep.pipeline import DermprepError, open_store
from dermprep.pipeline.building import cluster
from tests.helpers import read_store_files, read_store_values, write_file
from tests.pipeline.store.helpers import fail_after_writes

CRASHING_CHANNEL = "import os\ndef crash(rgb):\n    return rgb[..., 0] if rgb.any() else os.kill(os.getpid(), 9)\n"


@pytest.mark.parametrize("write_count", sorted(random.Random(0).sample(range(1, 55), 6)))
def test_build_resumes_after_a_full_disk(template_store, build_store, write_count):
    source = template_store.with_name("data")
    error = OSError(errno.ENOSPC, "No space left on device")
    with fail_after_writes(write_count, error), pytest.raises(OSError, match="No space"):
        build_store(source)
    ready_values = read_store_values("store.zarr")
    assert ready_values.items() <= read_store_values(template_store).items()
    if len(ready_values) < 20:
        with pytest.raises(DermprepError, match="is incomplete"):
            open_store("store.zarr").select()
    assert build_store(source).skipped == len(ready_values)
    assert read_store_files("store.zarr") == read_store_files(template_store)


def test_image_that_crashes_a_batch_of_blocks_fails_alone(source_directory, template_store, run_cli, monkeypatch):
    monkeypatch.setattr(cluster, "compute_batch_size", lambda *_: 2)
    write_file("data/images/black.png", np.zeros((8, 8, 3), np.uint8))
    write_file("crash.py", CRASHING_CHANNEL)
    arguments = ["--source", "data", "--store", "store.zarr", "--size", 32, "--channel", "crash:crash"]
    output = run_cli("prep", "build", "--dataset", "folder", *arguments, status=1).output
    assert "black: it crashed its worker" in output
    assert "20 built, 0 skipped, 1 failed" in output
    values = read_store_values("store.zarr")
    for image_id, expected in read_store_values(template_store).items():
        assert expected.items() <= values[image_id].items()
