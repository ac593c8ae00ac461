import os

import psutil
import pytest
from distributed import Client, LocalCluster, Security

from dermprep.pipeline import DermprepError, build
from dermprep.pipeline.building import cluster as cluster_module
from dermprep.pipeline.building.cluster import Cluster, WorkerSupervisor, start_local_cluster
from tests.helpers import find_free_port, wait_until

LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


def is_stdin_the_null_device():
    return os.path.samestat(os.fstat(0), os.stat(os.devnull))


class TestLocalCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def local_client():
        with start_local_cluster(1, 1, 32) as cluster:
            yield cluster.client

    def test_scheduler_uses_tls_on_loopback(self, local_client):
        assert local_client.scheduler.address.startswith("tls://127.0.0.1")

    def test_worker_runs_a_task(self, local_client):
        assert local_client.submit(abs, -1).result() == 1

    @pytest.mark.parametrize("protocol", ["tcp", "tls"])
    def test_client_without_the_key_is_rejected(self, local_client, protocol):
        address = local_client.scheduler.address.replace("tls", protocol)
        security = Security.temporary() if protocol == "tls" else None
        with pytest.raises((OSError, RuntimeError)):
            Client(address, security=security, timeout=1, set_as_default=False)

    def test_worker_has_no_pipe_on_stdin(self, local_client):
        """On Windows, a pending read on that pipe would block child processes and DLL loading."""
        assert local_client.submit(is_stdin_the_null_device).result()

    def test_only_worker_is_restarted_after_a_kill(self, local_client):
        pid = local_client.submit(os.getpid, pure=False).result()
        psutil.Process(pid).kill()
        wait_until(lambda: not psutil.pid_exists(pid))
        assert local_client.submit(os.getpid, pure=False).result(timeout=120) != pid


def test_worker_with_other_code_runs_no_task(client, monkeypatch):
    """It may have joined after `check_workers`."""
    monkeypatch.setattr(cluster_module, "get_code_version", lambda: "0.0.1")
    with pytest.raises(DermprepError, match=r"A worker runs dermprep .*, not 0\.0\.1"):
        list(Cluster(client).run_tasks(abs, [-1], 1))


def test_tls_scheduler_without_a_certificate_raises(source_directory):
    with pytest.raises(DermprepError, match=r"needs a TLS certificate.*DASK_DISTRIBUTED__COMM__TLS__CA_FILE"):
        build("folder", source_directory, "store.zarr", scheduler=f"tls://127.0.0.1:{find_free_port()}")


def test_build_scales_up_an_adaptive_cluster_with_no_workers(source_directory, build_store):
    with LocalCluster(
        n_workers=0, processes=False, protocol="tcp://", threads_per_worker=1, **LOOPBACK_OPTIONS
    ) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=20)
        with Client(cluster, set_as_default=False) as client:
            assert build_store(client=client, outputs="rgb").built == 20


def test_build_runs_on_a_client_of_a_tls_cluster(source_directory, build_store):
    """The manual's SLURM example passes `security=True`, which creates a temporary key as it does here."""
    with (
        LocalCluster(n_workers=1, processes=False, protocol="tls://", security=True, **LOOPBACK_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert build_store(client=client, outputs="rgb").built == 20


def test_build_times_out_when_no_worker_connects(source_directory, monkeypatch):
    def skip_connection(supervisor, worker_count, *_):
        supervisor.worker_count = worker_count

    monkeypatch.setattr(cluster_module, "WORKER_START_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(WorkerSupervisor, "connect_workers", skip_connection)
    with pytest.raises(DermprepError, match="No worker connected within 0 s"):
        build("folder", source_directory, "store.zarr", size=32)
