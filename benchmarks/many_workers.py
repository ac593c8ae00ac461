"""Coordinator throughput with simulated workers: ``SOURCE STORE WORKER_COUNT``. It prints how many were kept busy.

The scheduler runs in the coordinator's process and uses TLS, as in a local build. The workers only sleep, and share one
other process.
"""

import asyncio
import logging
import multiprocessing
import sys
import time
from contextlib import suppress

import dask
from distributed import Client, LocalCluster, Security, Worker

from dermprep.pipeline import build
from dermprep.pipeline.building import task
from dermprep.pipeline.building.cluster import DASK_CONFIG, LOOPBACK_ADDRESS
from dermprep.pipeline.building.job import BlockResult, BlockTask
from dermprep.pipeline.progress import Progress
from dermprep.pipeline.store.manifest import BLOCK_SIZE

from .timing import print_row

BLOCK_DURATION_SECONDS = 0.13  # the time that a real worker needs for 16 small images


class BuildTimer(Progress):
    """Measures the wall time and the coordinator's CPU time between the first task and the last."""

    def start(self, title, total, unit="images"):
        self.block_count = total / BLOCK_SIZE
        self.start_time, self.start_cpu_time = time.perf_counter(), time.process_time()

    def finish(self):
        self.wall_seconds = time.perf_counter() - self.start_time
        self.cpu_seconds = time.process_time() - self.start_cpu_time
        raise KeyboardInterrupt  # no shard was written, so the build could not be finalized


def main(source, store, worker_count):
    dask.config.set(DASK_CONFIG)
    security = Security.temporary()
    options = {
        "host": LOOPBACK_ADDRESS,
        "dashboard_address": f"{LOOPBACK_ADDRESS}:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    cluster = LocalCluster(n_workers=0, protocol="tls://", security=security, silence_logs=logging.CRITICAL, **options)
    with cluster, Client(cluster) as client:
        arguments = (cluster.scheduler_address, security, worker_count)
        worker_process = multiprocessing.Process(target=run_workers, args=arguments, daemon=True)
        worker_process.start()
        client.wait_for_workers(worker_count)
        timer = BuildTimer()
        with suppress(KeyboardInterrupt):
            build("folder", source, store, client=client, progress=timer)
        worker_process.kill()
    print_row(
        f"{worker_count} simulated workers",
        f"{timer.block_count * BLOCK_DURATION_SECONDS / timer.wall_seconds:.0f} kept busy",
        f"coordinator CPU time {1000 * timer.cpu_seconds / timer.block_count:.2f} ms per block",
    )


def run_workers(scheduler_address, security, worker_count):
    async def serve_tasks():
        options = {
            "nthreads": 1,
            "security": security,
            "host": LOOPBACK_ADDRESS,
            "dashboard_address": f"{LOOPBACK_ADDRESS}:0",
        }
        workers = [
            await Worker(scheduler_address, dashboard=False, memory_limit=0, **options) for _ in range(worker_count)
        ]
        await workers[0].finished()

    task.run_block = simulate_block
    logging.disable(logging.CRITICAL)
    dask.config.set(DASK_CONFIG)
    asyncio.run(serve_tasks())


def simulate_block(block: BlockTask):
    time.sleep(BLOCK_DURATION_SECONDS)
    for row in block.rows:
        row.output_digests = dict.fromkeys(block.job.requested_outputs, "0" * 16)
    return BlockResult(block.rows, 0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
