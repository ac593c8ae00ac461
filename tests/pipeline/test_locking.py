import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.locking import LEASE_SECONDS, Lease, hold_lock
from tests.helpers import write_file, write_pair


@pytest.fixture
def unsupported_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)


@pytest.fixture
def minio_errors(monkeypatch):
    """Make a create-only write to an existing key fail as it does with s3fs and MinIO."""
    create = Directory.create_exclusively

    def create_or_raise(directory, key, data):
        if not create(directory, key, data):
            raise OSError(errno.EINVAL, "At least one of the pre-conditions you specified did not hold")
        return True

    monkeypatch.setattr(Directory, "create_exclusively", create_or_raise)


def create_lease(directory="."):
    return Lease(Directory(directory), "lease", "busy")


def write_lease_record(path="lease", host="other-host", age_seconds=0, pid=1):
    write_file(path, json.dumps({"host": host, "pid": pid, "time": time.time() - age_seconds}))


def test_lock_without_flock_excludes_a_build_until_released(build_store, unsupported_flock):
    write_pair("data/a.jpg", None, 0)
    assert build_store(outputs="rgb").built == 1
    with hold_lock(Directory("store.zarr"), "build.lock", "busy"), pytest.raises(DermprepError, match="Another build"):
        build_store()
    assert build_store().skipped == 1


def test_lease_of_a_dead_local_process_is_taken_over_immediately(build_store, unsupported_flock):
    write_pair("data/a.jpg", None, 0)
    process = subprocess.Popen([sys.executable, "-c", ""])
    process.wait()
    write_lease_record("store.zarr/build.lock.lease", socket.gethostname(), pid=process.pid)
    assert build_store(outputs="rgb").built == 1
    assert not Path("store.zarr/build.lock.lease").exists()


def test_live_lease_of_another_host_is_busy():
    write_lease_record()
    with pytest.raises(DermprepError, match="busy"), create_lease():
        pass


def test_expired_lease_of_another_host_is_taken_over():
    write_lease_record(age_seconds=2 * LEASE_SECONDS)
    with create_lease() as lease:
        lease.check_ownership()
    assert os.listdir() == []


@pytest.mark.parametrize("request_number", range(1, 6))
def test_only_one_of_two_hosts_takes_over_an_expired_lease(monkeypatch, request_number):
    """The second host makes its whole attempt just before that request of the first."""
    write_lease_record(age_seconds=2 * LEASE_SECONDS)
    first, second = create_lease(), create_lease()
    holders, requests = [], []

    def try_acquire(lease):
        with suppress(DermprepError):
            holders.append(lease.__enter__())

    def wrap_request(request):
        def send_request(*arguments):
            requests.append(request)
            if len(requests) == request_number:
                try_acquire(second)
            return request(*arguments)

        return send_request

    for name in ("create_exclusively", "read_bytes", "write_bytes"):
        monkeypatch.setattr(first.directory, name, wrap_request(getattr(first.directory, name)))
    try_acquire(first)
    assert len(requests) >= request_number
    assert len(holders) == 1
    holders[0].__exit__()


def test_check_ownership_raises_after_a_takeover():
    with create_lease() as lease:
        write_lease_record()
        with pytest.raises(DermprepError, match=f"expired: it was not renewed within {LEASE_SECONDS} s"):
            lease.check_ownership()


def test_release_after_a_takeover_keeps_the_new_record():
    with create_lease():
        write_lease_record()
    assert "other-host" in Path("lease").read_text()


def test_expired_lease_is_taken_over_on_minio(minio_errors):
    write_lease_record(age_seconds=2 * LEASE_SECONDS)
    with create_lease() as lease:
        lease.check_ownership()


def test_losing_a_race_on_minio_reports_a_busy_lock(minio_errors, monkeypatch):
    create = Directory.create_exclusively
    monkeypatch.setattr(Directory, "create_exclusively", lambda *arguments: write_lease_record() or create(*arguments))
    with pytest.raises(DermprepError, match="busy"), create_lease():
        pass


def test_live_lease_is_busy_where_create_only_writes_overwrite(monkeypatch):
    monkeypatch.setattr(Directory, "create_exclusively", lambda *arguments: Directory.write_bytes(*arguments) or True)
    write_lease_record()
    with pytest.raises(DermprepError, match="busy"), create_lease():
        pass


def test_other_errors_of_a_create_only_write_are_raised():
    with pytest.raises(FileNotFoundError), create_lease("absent"):
        pass
