from pathlib import Path

import numpy as np

from dermprep.pipeline.building.extend import MeasurementOptions, add_outputs
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.outputs.spec import Output, Retention
from dermprep.pipeline.store.reader import open_store

MEAN_OUTPUT = Output(
    name="mean",
    title="Mean",
    version=1,
    compute=lambda image: np.float32(image.rgb.mean()),
    needs=("image_file",),
    dtype="float32",
    shape=(),
    retention=Retention.ON_REQUEST,
)


def add_mean(client, row_indices):
    add_outputs(Directory("store.zarr"), [MEAN_OUTPUT], dict.fromkeys(row_indices), MeasurementOptions(client=client))
    return open_store("store.zarr")


def test_output_is_added_only_to_the_requested_rows(store_copy, client):
    rows = add_mean(client, [1, 17]).rows
    assert [index for index, row in enumerate(rows) if "mean" in row.outputs] == [1, 17]


def test_missing_source_image_gives_its_row_an_error(store_copy, client):
    Path("data/images/lesion_0001.jpg").unlink()
    assert list(add_mean(client, [1, 17]).get_failures(["mean"])) == ["lesion_0001"]


def test_missing_shard_of_the_output_is_recomputed_with_the_pending_rows(store_copy, client):
    expected = add_mean(client, [1]).read("mean", 1)
    Path("store.zarr/mean/c.0").unlink()
    assert add_mean(client, [1, 17]).read("mean", 1) == expected
