"""Exclusive write locks for stores, runs and downloads. The lock of a killed process is released automatically."""

import errno
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import Directory

LEASE_SECONDS = 60
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)

LockCheck = Callable[[], None]  # raises if the lock has been lost


@contextmanager
def hold_lock(directory: Directory, name: str, busy_message: str) -> Iterator[LockCheck]:
    """Hold the lock file `name` in `directory`, or raise `busy_message` at once if another process holds it."""
    if not directory.remote:
        os.makedirs(directory.location, exist_ok=True)
    if directory.remote or not _has_flock(directory, name):
        with Lease(directory, name if directory.remote else f"{name}.lease", busy_message) as lease:
            yield lease.check_ownership
        return
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(
            directory.get_location(name), timeout=0
        ).acquire()  # the kernel releases it when its holder dies
    except Timeout:
        raise DermprepError(busy_message) from None
    with lock:
        yield lambda: None


class LeaseRecord(msgspec.Struct):
    """The content of a lease file."""

    host: str
    pid: int
    time: float  # of the last renewal
    token: str = msgspec.field(default="", name="holder")


# filelock's SoftFileLease (4.7) does not cover this case. It needs a file descriptor and an inode, so it cannot lock
# an object store, and fsspec has no locks. It also measures expiry from a contender's first attempt, so a contender
# that does not wait can never take over from a holder that was killed on another host.
class Lease:
    """A lock for file systems without `flock`: a file that expires unless renewed within `LEASE_SECONDS`."""

    def __init__(self, directory: Directory, name: str, busy_message: str) -> None:
        self.directory = directory
        self.name = name
        self.busy_message = busy_message
        self.token = os.urandom(8).hex()
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._run_heartbeat, daemon=True)

    def __enter__(self) -> Lease:
        self._acquire_key(self.name)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(OSError):
            if self._is_owner():
                self.directory.delete_file(self.name)

    def check_ownership(self) -> None:
        """Raise if another process has taken the lease over."""
        if not self._is_owner():
            raise DermprepError(
                f"The lease {self.directory.get_location(self.name)} expired: it was not renewed within "
                f"{LEASE_SECONDS} s. "
                f"{self.busy_message}"
            )

    def _acquire_key(self, key: str) -> None:
        """Only the holder of ``<key>.next`` may replace an expired record, so two hosts cannot both take it over."""
        existing = self.directory.read_bytes(
            key
        )  # first, because some object stores ignore a create-only write's condition
        if existing is None and self._create_record(key):
            return
        if existing is None or self._is_record_live(key, existing):
            raise DermprepError(self.busy_message)
        self._acquire_key(f"{key}.next")
        try:
            if self.directory.read_bytes(key) != existing:
                raise DermprepError(self.busy_message)
            self.directory.write_bytes(key, self._encode_record())
        finally:
            self.directory.delete_file(f"{key}.next")

    def _create_record(self, key: str) -> bool:
        """Write this lease's record unless `key` exists, and return whether `key` now holds it."""
        record = self._encode_record()
        try:
            if self.directory.create_exclusively(key, record):
                return True
        except OSError:  # s3fs raises FileExistsError only for AWS's form of a 412 response, and not for MinIO's
            if self.directory.read_bytes(key) is None:
                raise
        return self.directory.read_bytes(key) == record  # a retried request conflicts with its own first attempt

    def _run_heartbeat(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                if self._is_owner():
                    self.directory.write_bytes(self.name, self._encode_record())

    def _encode_record(self) -> bytes:
        return msgspec.json.encode(LeaseRecord(platform.node(), os.getpid(), time.time(), self.token))

    def _is_owner(self) -> bool:
        return self.token.encode() in (self.directory.read_bytes(self.name) or b"")

    def _is_record_live(self, key: str, data: bytes) -> bool:
        import psutil

        try:
            record = msgspec.json.decode(data, type=LeaseRecord)
        except msgspec.DecodeError:  # it is being written, or its writer was killed
            time.sleep(LEASE_SECONDS / 30)
            return self.directory.read_bytes(key) != data
        if record.host == platform.node() and not psutil.pid_exists(record.pid):
            return False
        return time.time() - record.time < LEASE_SECONDS


def _has_flock(directory: Directory, name: str) -> bool:
    """Lustre and NFS can be mounted without `flock`. filelock would then fail, or leave a stale lock after a kill."""
    if os.name == "nt":
        return True
    import fcntl
    import tempfile

    with tempfile.TemporaryFile(dir=directory.location, prefix=name) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _FLOCK_UNSUPPORTED_ERRNOS
    return True
