"""Running tasks on Dask: on a local cluster that this module starts and stops, or on the user's cluster."""

import json
import logging
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

from dermprep.pipeline.building.job import find_version_error, get_code_version, require_valid_worker
from dermprep.pipeline.building.plan import ComputeOptions
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import logger
from dermprep.pipeline.resources import detect_machine, plan_workers

LOOPBACK_ADDRESS = "127.0.0.1"
MIN_REMOTE_QUEUE_LENGTH = 64  # submitted batches, from which an adaptive cluster can tell that it should grow
DISPATCH_SECONDS = 0.008  # the CPU time that the coordinator and the scheduler spend on one batch
WORKER_START_TIMEOUT_SECONDS = 300  # the first start compiles, perhaps on a slow network file system
POLL_INTERVAL_SECONDS = 0.02
CRASH_MESSAGE = "it crashed its worker, or ran it out of memory. Replace or remove it, or use fewer `workers=`."
DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.admin.tick.interval": "1s",
}
WORKER_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")},
    "VECLIB_MAXIMUM_THREADS": "1",
    # glibc would return each image's buffers to the kernel, and page them in again for the next image.
    "MALLOC_MMAP_THRESHOLD_": str(64 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",
}
_TLS_SCHEMES = ("tls://", "wss://")
_RESUME_HINT = "Finished work is kept; run the same command to resume."


def open_cluster(
    options: ComputeOptions, task_count: int, image_size: int, output_names: Sequence[str]
) -> AbstractContextManager[Cluster]:
    """Use `options.client` or `options.scheduler`, or else start a local cluster.

    `task_count` and `image_size` limit the number of local workers, which preload the code of `output_names`.
    """
    if options.client is not None:
        return nullcontext(Cluster(options.client))
    if options.scheduler:
        return connect_to_scheduler(options.scheduler)
    return start_local_cluster(options.workers, task_count, image_size, output_names)


@contextmanager
def start_local_cluster(
    max_workers: int | None, task_count: int, image_size: int, output_names: Sequence[str] = ()
) -> Iterator[Cluster]:
    """Start single-threaded workers, and a scheduler in this process.

    A scheduler runs any code that it is sent, so all listen on loopback only and require a temporary TLS key.
    """
    with ExitStack() as stack:
        supervisor = WorkerSupervisor(output_names)  # its process warms up while this one imports Dask
        stack.callback(supervisor.stop_workers)
        worker_count, message = plan_workers(max_workers, detect_machine(), task_count, image_size)
        logger.info(message)
        import dask
        from distributed import Client, LocalCluster, Security

        stack.enter_context(dask.config.set(DASK_CONFIG))
        stack.enter_context(_suppress_dask_logs())
        security = Security.temporary()
        scheduler = LocalCluster(
            n_workers=0,
            host=LOOPBACK_ADDRESS,
            protocol="tls://",
            security=security,
            dashboard_address=f"{LOOPBACK_ADDRESS}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        stack.enter_context(scheduler)
        client = stack.enter_context(Client(scheduler, set_as_default=False))
        supervisor.connect_workers(worker_count, scheduler.scheduler_address, security)
        stack.callback(supervisor.stop_workers)  # before the scheduler closes, or they would be restarted
        yield Cluster(client, supervisor)


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Cluster]:
    from distributed import Client

    with _suppress_dask_logs():
        _require_certificate(address)
        try:
            client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            reason = ", or it does not accept your certificate" if address.startswith(_TLS_SCHEMES) else ""
            raise DermprepError(f"No Dask scheduler answers at `scheduler={address!r}`{reason}.") from error
        try:
            yield Cluster(client)
        finally:
            with suppress(Exception):  # closing fails if the scheduler has died
                client.close(timeout=2)


class Cluster:
    """Runs tasks through a Dask `client`. `supervisor` is that of a local cluster's workers."""

    def __init__(self, client: Any, supervisor: WorkerSupervisor | None = None) -> None:
        self.client = client
        self.supervisor = supervisor

    def check_workers(self, find_error: Callable[[], str]) -> None:
        """Wait for workers, and raise if any has other code or gets a non-empty message from `find_error`."""
        placeholder = None
        if self.supervisor:
            self._wait_for_local_workers(self.supervisor, self.supervisor.worker_count)
        else:
            if not self._count_threads():
                logger.info("Waiting for a worker to join %s.", self.client.scheduler.address)
            # An adaptive cluster starts a worker only for a task, and keeps it only while it holds a result.
            placeholder = self.client.submit(os.getpid, pure=False)
            while not self._count_threads():  # a batch queue may take hours, so this has no timeout
                time.sleep(POLL_INTERVAL_SECONDS)
        results = self.client.run(_check_worker, get_code_version(), _serialize_value(find_error), on_error="return")
        del placeholder
        errors = [
            f"{address} {result if isinstance(result, str) else f'cannot load dermprep or a channel ({result})'}"
            for address, result in results.items()
            if result and not isinstance(result, OSError)  # an OSError means that the worker has just died
        ]
        if errors:
            raise DermprepError(
                "No work was started, because of these workers:\n  " + "\n  ".join(errors) + "\n"
                "Every worker needs the same dermprep and channels, and the source and store at the same paths."
            )

    def run_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], task_count: int, isolate: bool = False
    ) -> Iterator[tuple[Task, Result | None] | None]:
        """Call `function` on each of `tasks` on the workers, in batches.

        Parameters
        ----------
        tasks
            `task_count` tasks, which are consumed lazily.
        isolate
            Run one task at a time, so that a worker's death can be attributed to it.

        Yields
        ------
        tuple or None
            A task and its result, in order of completion. The result is None if the task's workers died. A bare None
            is yielded after each second without a result, so that the caller can save its state.
        """
        from distributed import KilledWorker

        unsubmitted = iter(tasks)
        retries: list[Task] = []  # from batches whose workers died
        running = dict[Any, list[Task]]()
        completed = queue.SimpleQueue[Any]()
        thread_count = 1
        thread_count_time = 0.0
        task_seconds = math.inf  # the mean duration in the latest batch
        try:
            while True:
                if not isolate and time.monotonic() - thread_count_time > 1:
                    thread_count = self._count_threads()
                    thread_count_time = time.monotonic()
                depth = 1 if task_seconds == math.inf else 4  # the first tasks determine the batch size
                min_queue_length = 4 if self.supervisor else MIN_REMOTE_QUEUE_LENGTH
                while len(running) < (1 if isolate else max(depth * thread_count, min_queue_length)):
                    batch_size = compute_batch_size(thread_count, task_seconds, task_count)
                    batch = [retries.pop()] if retries else list(islice(unsubmitted, batch_size))
                    if not batch:
                        break
                    task_count -= len(batch)
                    payload = _serialize_value((function, batch))
                    future = self.client.submit(run_dermprep_batch, get_code_version(), payload, pure=False)
                    running[future] = batch
                    future.add_done_callback(completed.put)
                if not running:
                    return
                try:
                    future = completed.get(timeout=1)
                    results, task_seconds = pickle.loads(_get_result(future))
                except queue.Empty:
                    if not self._count_threads() and self.supervisor:
                        self._wait_for_local_workers(self.supervisor, 1)
                    yield None
                except KilledWorker:
                    if len(batch := running.pop(future)) == 1:
                        yield batch[0], None
                    else:
                        retries += batch
                else:
                    yield from zip(running.pop(future), results, strict=True)
        finally:
            for future in running:
                future.release()

    def _wait_for_local_workers(self, supervisor: WorkerSupervisor, expected_count: int) -> None:
        """Wait until `expected_count` workers have connected. After `WORKER_START_TIMEOUT_SECONDS`, one is enough."""
        deadline = time.monotonic() + WORKER_START_TIMEOUT_SECONDS
        initial_error_count = supervisor.error_count
        while (connected_count := self._count_threads()) < expected_count:
            if supervisor.error_count > initial_error_count + 1:
                raise DermprepError("The workers exit as they start; their error is above.")
            if time.monotonic() > deadline:
                if connected_count:
                    logger.warning("Only %d of %d workers have started. Continuing.", connected_count, expected_count)
                    return
                raise DermprepError(
                    f"No worker connected within {WORKER_START_TIMEOUT_SECONDS} s. Check that there is free memory, "
                    f"and that no firewall blocks {LOOPBACK_ADDRESS}. {_RESUME_HINT}"
                )
            time.sleep(POLL_INTERVAL_SECONDS)

    def _count_threads(self) -> int:
        with suppress(OSError, AttributeError, RuntimeError):
            if self.client.status == "running":
                return sum(self.client.nthreads().values())
        raise DermprepError(f"Lost the Dask scheduler. {_RESUME_HINT}")


class WorkerSupervisor:
    """Runs the `worker` module as a process, and restarts it when it dies. It preloads the code of `output_names`."""

    def __init__(self, output_names: Sequence[str]) -> None:
        self.output_names = output_names
        self.worker_count = 0
        self.error_count = 0  # exits with an error status, as opposed to deaths by a signal
        self._lock = threading.Lock()
        self._is_stopped = False
        self._start_process()

    def connect_workers(self, worker_count: int, address: str, security: Any) -> None:
        """Connect `worker_count` workers to `address`. The TLS key goes through stdin, which no other user can read."""
        self.worker_count = worker_count
        config = {"worker_count": worker_count, "address": address, **security.get_tls_config_for_role("worker")}
        threading.Thread(target=self._supervise_process, args=(json.dumps(config),), daemon=True).start()

    def stop_workers(self) -> None:
        import psutil

        with self._lock:
            self._is_stopped = True
            workers = []
            if self._process.poll() is None:  # otherwise its pid may have been reused
                with suppress(psutil.Error):
                    workers = psutil.Process(self._process.pid).children()
            self._process.kill()
        for worker in workers:  # they would exit by themselves, but might write first
            with suppress(psutil.Error):
                worker.kill()
        self._process.wait()

    def _start_process(self) -> None:
        search_path = [os.path.abspath(path) for path in (*sys.path, os.curdir)]  # for custom channels
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", *self.output_names],
            stdin=subprocess.PIPE,
            stdout=2,  # a custom channel's prints must not mix with the command's output
            bufsize=0,
            env={**os.environ, **WORKER_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(search_path)},
            start_new_session=True,  # only the coordinator handles Ctrl-C
        )

    def _supervise_process(self, config: str) -> None:
        while True:
            with self._process as process:
                with suppress(OSError, ValueError):
                    process.stdin.write(f"{config}\n".encode())  # type: ignore[union-attr]
                self.error_count += process.wait() > 0
            with self._lock:
                if self._is_stopped:
                    return
                self._start_process()


def compute_batch_size(thread_count: int, task_seconds: float, remaining_count: int) -> int:
    """Return how many of `remaining_count` tasks to submit together, if each takes `task_seconds`.

    The minimum lets the coordinator serve all other threads before the batch is done. Until near the end, batches are
    up to four times as large, which leaves it time to save the manifest.
    """
    min_size = max(math.ceil(DISPATCH_SECONDS * thread_count / task_seconds), 1)
    max_size = math.ceil(4 * DISPATCH_SECONDS * thread_count / task_seconds)
    return max(min(remaining_count // (2 * thread_count + 1), max_size), min_size)


def run_dermprep_batch(code_version: str, payload: bytes) -> bytes:
    """The function that Dask runs. It takes and returns bytes, which the scheduler neither traverses nor unpickles."""
    require_valid_worker(find_version_error(code_version))  # a worker may have joined after `check_workers`
    function, tasks = pickle.loads(payload)
    start_time = time.perf_counter()
    results = list(map(function, tasks))
    return pickle.dumps((results, (time.perf_counter() - start_time) / len(results)))


def _check_worker(code_version: str, payload: bytes) -> str:
    return find_version_error(code_version) or pickle.loads(payload)()


def _serialize_value(value: object) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(value)


def _get_result(future: Any) -> bytes:
    try:
        return future.result()
    except BaseException as error:
        if future.status != "error" and not isinstance(error, KeyboardInterrupt):
            raise DermprepError(f"Lost the Dask scheduler, or it cancelled the work. {_RESUME_HINT}") from error
        raise


def _require_certificate(address: str) -> None:
    from distributed import Security

    if not address.startswith(_TLS_SCHEMES):
        return
    try:
        if Security().get_connection_args("client")["ssl_context"]:
            return
        reason = "none is configured"
    except (OSError, ValueError) as error:
        reason = f"yours cannot be loaded ({error})"
    names = ", ".join(f"DASK_DISTRIBUTED__COMM__TLS__{name}" for name in ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY"))
    raise DermprepError(f"`scheduler={address!r}` needs a TLS certificate, and {reason}. Set its files in {names}.")


@contextmanager
def _suppress_dask_logs() -> Iterator[None]:
    """Dask logs a traceback for each worker death, which the caller reports itself."""
    loggers = [logging.getLogger(name) for name in ("distributed", "distributed.client", "tornado", "asyncio")]
    levels = [dask_logger.level for dask_logger in loggers]
    for dask_logger in loggers:
        dask_logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for dask_logger, level in zip(loggers, levels, strict=True):
            dask_logger.setLevel(level)
