"""The local Dask workers: ``python -m ...worker OUTPUT...``. They are forked from this process once it has warmed up.

It reads the worker count and the scheduler's address and key from stdin, and all workers exit when stdin closes. No
worker therefore outlives its build, however the build ends, and none imports the user's script again.
"""

import asyncio
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

STARTUP_FAILURE_EXIT_CODE = 75


def main() -> None:
    gc.disable()  # importing creates many objects and no garbage
    _preload_code(sys.argv[1:])
    gc.freeze()
    gc.enable()
    if line := sys.stdin.readline().strip():
        pipe = _detach_stdin()
        _start_watchdog(lambda: os.read(pipe, 1))
        config = json.loads(line)
        if config["worker_count"] == 1:
            _run_worker(config)
        else:
            _supervise_workers(config)


def _preload_code(output_names: Sequence[str]) -> None:
    """Import Dask, and load or compile the code of `output_names`, while the scheduler starts."""
    import distributed  # noqa: F401

    if not output_names:
        return
    import numpy as np

    from dermprep.pipeline.building import task  # noqa: F401
    from dermprep.pipeline.images.synthetic import generate_lesion
    from dermprep.pipeline.outputs.registry import BUILT_IN, RGB
    from dermprep.pipeline.outputs.source_image import to_float16, wrap_working_image
    from dermprep.pipeline.outputs.spec import Parameters

    to_float16(np.zeros(1))  # numba's first call also imports scipy.linalg, which takes 0.16 s
    image = wrap_working_image(generate_lesion(0, 32, 32)[0], Parameters("folder"), BUILT_IN)
    for name in output_names:
        if name in BUILT_IN and RGB in BUILT_IN[name].needs:
            image.compute_output(name)


def _detach_stdin() -> int:
    """Move the coordinator's pipe to a new, non-inheritable descriptor, and return it. stdin becomes the null device.

    Windows serializes I/O on a pipe. A pending read on stdin would block each child process and each DLL that inspects
    stdin as it starts (https://github.com/python/cpython/issues/78961, https://github.com/numpy/numpy/issues/24290).
    """
    pipe = os.dup(0)
    with open(os.devnull, "rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    return pipe


def _supervise_workers(config: dict[str, Any]) -> None:
    """Keep ``config["worker_count"]`` workers running, and exit if one fails to start."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers: dict[Any, Any] = {}
    while True:
        while len(workers) < config["worker_count"]:
            worker = context.Process(target=_run_worker, args=(config,))
            worker.start()
            workers[worker.sentinel] = worker
        for sentinel in multiprocessing.connection.wait(workers):
            worker = workers.pop(sentinel)
            worker.join()
            if worker.exitcode == STARTUP_FAILURE_EXIT_CODE:
                os._exit(1)


def _run_worker(config: dict[str, Any]) -> None:
    import dask
    from distributed import Security, Worker

    from dermprep.pipeline.building.cluster import DASK_CONFIG, LOOPBACK_ADDRESS

    async def serve_tasks(address: str, ca_file: str, cert: str, key: str, **_: object) -> None:
        try:
            worker = await Worker(
                address,
                nthreads=1,
                security=Security(
                    require_encryption=True, tls_ca_file=ca_file, tls_worker_cert=cert, tls_worker_key=key
                ),
                host=LOOPBACK_ADDRESS,
                dashboard=False,
                dashboard_address=f"{LOOPBACK_ADDRESS}:0",
                memory_limit=0,
            )
        except Exception:
            traceback.print_exc()
            os._exit(STARTUP_FAILURE_EXIT_CODE)
        await worker.finished()

    if parent := multiprocessing.parent_process():
        _start_watchdog(parent.join)
    dask.config.set(DASK_CONFIG)
    logging.disable(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")  # about malformed EXIF data
    asyncio.run(serve_tasks(**config))


def _start_watchdog(wait: Callable[[], object]) -> None:
    """Start a thread that terminates this process as soon as the blocking call `wait` returns."""

    def wait_and_exit() -> None:
        wait()
        os._exit(0)

    threading.Thread(target=wait_and_exit, daemon=True).start()


if __name__ == "__main__":
    main()
