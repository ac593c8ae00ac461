"""Builds whose real processes are killed. benchmarks/kills.py does this at random times."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from dermprep.pipeline import DermprepError, build, open_store
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.store.manifest import lock_store
from tests.helpers import (
    find_free_port,
    has_exited,
    read_store_files,
    read_store_values,
    start_cli,
    wait_until,
    write_file,
)
from tests.integration.blocking_channel import PAUSE_REQUEST, PAUSED_WORKER_PID
from tests.integration.servers import is_listening, run_module
from tests.pipeline.store.helpers import use_temporary_directory

CHANNEL = "tests.integration.blocking_channel:copy_red_band"
IMAGE_COUNT = 21


def get_environment():
    """Return an environment in which another process can import `CHANNEL`."""
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}


def start_paused_build(source, store, *options):
    """Start `prep build`, and return its process once a worker has blocked on the white image."""
    PAUSE_REQUEST.touch()
    PAUSED_WORKER_PID.unlink(missing_ok=True)
    arguments = ["--dataset", "folder", "--source", source, "--store", store, "--size", 32, "--channel", CHANNEL]
    process = start_cli("prep", "build", *arguments, *options, env=get_environment())
    wait_until(lambda: PAUSED_WORKER_PID.exists() or process.poll() is not None)
    return process


def start_paused_local_build(source):
    """Return the build's process and its descendants, once it has saved the first block and paused in the second."""
    process = start_paused_build(source, "store.zarr", "--workers", 32)
    wait_until(lambda: len(read_store_values("store.zarr")) >= 16)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = write_lesions(tmp_path_factory.mktemp("killed") / "data", IMAGE_COUNT - 1, height=48, width=64)
    write_file(directory / "images/white.png", np.full((8, 8, 3), 255, np.uint8))
    return directory


@pytest.fixture(scope="module")
def run_build(source, client):
    def run_build(store):
        return build("folder", source, store, size=32, channels=[CHANNEL], client=client)

    return run_build


@pytest.fixture(scope="module")
def reference_store(run_build, tmp_path_factory):
    """The result of an uninterrupted build on one worker."""
    with use_temporary_directory(tmp_path_factory):
        return run_build("store.zarr").store


@pytest.fixture(scope="module", params=[(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["SIGKILL", "SIGINT"])
def stopped_build(request, source, tmp_path_factory):
    signal_number, expected_status = request.param
    with use_temporary_directory(tmp_path_factory) as directory:
        process, workers = start_paused_local_build(source)
        process.send_signal(signal_number)
        output = process.communicate(timeout=60)[0]
    return SimpleNamespace(
        store=directory / "store.zarr",
        status=process.returncode,
        expected_status=expected_status,
        output=output,
        workers=workers,
    )


def test_stopped_build_leaves_no_process(stopped_build):
    wait_until(lambda: all(map(has_exited, stopped_build.workers)), 20)


def test_stopped_build_exits_with_the_status_of_its_signal(stopped_build):
    assert stopped_build.status == stopped_build.expected_status


def test_stopped_build_prints_no_traceback(stopped_build):
    assert "Traceback" not in stopped_build.output


def test_stopped_build_keeps_only_correct_values(stopped_build, reference_store):
    assert read_store_values(stopped_build.store).items() < read_store_values(reference_store).items()


def test_select_rejects_the_store_of_a_stopped_build(stopped_build):
    with pytest.raises(DermprepError, match="is incomplete"):
        open_store(stopped_build.store).select()


def test_resumed_build_equals_an_uninterrupted_one(stopped_build, run_build, reference_store):
    store = stopped_build.store.copy("store.zarr")
    ready_count = len(read_store_values(store))
    report = run_build(store)
    assert (report.skipped, report.failed) == (ready_count, {})
    assert read_store_files(store) == read_store_files(reference_store)


def test_stopped_build_releases_its_lock(stopped_build):
    with lock_store(Directory(stopped_build.store)):
        pass


@pytest.fixture(scope="module")
def local_worker_kill(source, run_build, tmp_path_factory):
    """Inspects a paused local build, then kills its paused worker and lets it finish."""
    with use_temporary_directory(tmp_path_factory) as directory:
        process, workers = start_paused_local_build(source)
        connections = [item for owner in (psutil.Process(process.pid), *workers) for item in owner.net_connections()]
        try:
            with pytest.raises(DermprepError) as second_build:
                run_build("store.zarr")
            psutil.Process(int(wait_until(PAUSED_WORKER_PID.read_text))).kill()
        finally:
            PAUSE_REQUEST.unlink()
        output = process.communicate(timeout=120)[0]
    return SimpleNamespace(
        store=directory / "store.zarr",
        status=process.returncode,
        output=output,
        process_count=len(workers),
        listening_addresses=[item.laddr.ip for item in connections if item.status == "LISTEN"],
        second_build_error=str(second_build.value),
    )


def test_local_cluster_listens_only_on_loopback(local_worker_kill):
    assert len(local_worker_kill.listening_addresses) > local_worker_kill.process_count
    assert set(local_worker_kill.listening_addresses) == {"127.0.0.1"}


def test_running_build_excludes_another_process(local_worker_kill):
    assert "Another build" in local_worker_kill.second_build_error


def test_build_reports_fewer_workers_than_requested(local_worker_kill):
    assert "not 32" in local_worker_kill.output


def test_killed_local_worker_is_replaced(local_worker_kill, reference_store):
    assert local_worker_kill.status == 0
    assert "Traceback" not in local_worker_kill.output
    assert read_store_files(local_worker_kill.store) == read_store_files(reference_store)


@pytest.fixture(scope="module")
def remote_cluster_kills(source, tmp_path_factory):
    """On a cluster of `dask scheduler` and `dask worker`, one build loses its worker and another its scheduler."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    with use_temporary_directory(tmp_path_factory) as directory, ExitStack() as stack:

        def start_dask(*arguments):
            options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            return stack.enter_context(run_module("dask", *arguments, *options, env=get_environment()))

        scheduler = start_dask("scheduler", "--port", port)
        worker = start_dask("worker", address, "--nthreads", 1, "--no-nanny")
        wait_until(lambda: is_listening(port))
        process = start_paused_build(source, "first.zarr", "--scheduler", address)
        worker.kill()
        PAUSE_REQUEST.unlink()
        start_dask("worker", address, "--nthreads", 1, "--no-nanny")
        first_output = process.communicate(timeout=120)[0]

        process = start_paused_build(source, "second.zarr", "--scheduler", address)
        scheduler.kill()
        second_output = process.communicate(timeout=120)[0]
    return SimpleNamespace(
        directory=directory, first_output=first_output, second_output=second_output, second_status=process.returncode
    )


def test_remote_build_continues_on_a_worker_that_joins(remote_cluster_kills, reference_store):
    assert f"{IMAGE_COUNT} built" in remote_cluster_kills.first_output
    assert read_store_values(remote_cluster_kills.directory / "first.zarr") == read_store_values(reference_store)


def test_remote_build_reports_a_lost_scheduler(remote_cluster_kills):
    assert remote_cluster_kills.second_status == 1
    assert "Lost the Dask scheduler" in remote_cluster_kills.second_output
    assert "Traceback" not in remote_cluster_kills.second_output


def test_build_resumes_after_a_lost_scheduler(remote_cluster_kills, run_build, reference_store):
    report = run_build(remote_cluster_kills.directory / "second.zarr")
    assert read_store_values(report.store) == read_store_values(reference_store)
