from dataclasses import replace

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.building import cluster, job
from dermprep.pipeline.building.job import Job
from dermprep.pipeline.filesystem import Directory
from tests.helpers import read_store_values, write_file, write_pair


@pytest.mark.parametrize("path", ["pipeline/channels/bands.py", "model/embeddings/outputs.py"])
def test_code_version_covers_all_code_that_workers_run(tmp_path, monkeypatch, path):
    monkeypatch.setattr(job, "__file__", str(tmp_path / "pipeline/building/job.py"))
    write_file(path, "old")
    old_version = job.get_code_version.__wrapped__()
    write_file(path, "new")
    assert job.get_code_version.__wrapped__() != old_version


def assert_build_is_rejected(build_store, message):
    write_pair("data/a.jpg", None, 0)
    with pytest.raises(DermprepError, match=f"(?s)No work was started.*{message}"):
        build_store(outputs="rgb")
    assert read_store_values("store.zarr") == {}


def test_worker_with_other_code_is_reported_before_any_task(build_store, monkeypatch):
    monkeypatch.setattr(cluster, "get_code_version", lambda: "0.0.1")
    assert_build_is_rejected(build_store, r"runs dermprep .*, not 0\.0\.1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probe_location": "/unmounted/a.jpg"}, "cannot see the source"),
        ({"directory": Directory("/unmounted/a.zarr")}, "cannot see the store"),
    ],
)
def test_worker_without_access_is_reported_before_any_task(build_store, monkeypatch, fields, message):
    from_plan = Job.from_plan
    monkeypatch.setattr(Job, "from_plan", lambda plan: replace(from_plan(plan), **fields))
    assert_build_is_rejected(build_store, message)
