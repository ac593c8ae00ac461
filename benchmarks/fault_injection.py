"""Kill builds at random times, and check the store after each: ``python -m benchmarks.fault_injection [COUNT]``."""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import zarr

from dermprep.pipeline.images.synthetic import write_lesions
from tests.helpers import has_exited, read_store_files, read_store_values, start_cli, wait_until

BUILD_ARGUMENTS = ["prep", "build", "--dataset", "folder", "--source", "data", "--size", 128, "--store"]
FAULT_TYPES = ("kill coordinator", "kill all", "Ctrl-C") * 2 + ("kill worker",)
STORE = Path("store.zarr")
REFERENCE_STORE = Path("reference.zarr")


def main(fault_count):
    write_lesions(Path("data"), 400)
    assert start_cli(*BUILD_ARGUMENTS, REFERENCE_STORE, "--workers", 2).wait() == 0
    expected_values = read_store_values(REFERENCE_STORE)
    rng, fault_counts, previous_values = random.Random(0), Counter(), {}
    while fault_counts.total() < fault_count or STORE.exists():
        process = start_cli(*BUILD_ARGUMENTS, STORE, "--workers", rng.choice([1, 2]))
        fault_type = rng.choice(FAULT_TYPES)
        if fault_counts.total() < fault_count:
            wait_random_time(process, rng)
            fault_counts[fault_type] += inject_fault(process, fault_type, rng)
        process.wait()
        values = read_store_values(STORE) if (STORE / "ledger.json").exists() else {}
        assert previous_values.items() <= values.items() <= expected_values.items(), "a ready row was lost or is wrong"
        if (STORE / "zarr.json").exists():
            group = zarr.open_group(STORE, mode="r")
            assert set(group["id"][:][group["ready"][:]]) <= values.keys(), "`ready` is true for an unfinished row"
        previous_values = values
        if process.returncode == 0:
            assert read_store_files(STORE) == read_store_files(REFERENCE_STORE), "the files differ from the reference"
            shutil.rmtree(STORE)
            previous_values = {}
        print(f"{fault_counts.total()} faults; {fault_type}: {len(values)} rows ready", flush=True)
    print(f"Nothing was lost or corrupted: {dict(fault_counts)}")


def wait_random_time(process, rng):
    """Sleep for up to 1.5 s: from the start of `process` with probability 0.2, else from its first shard write."""

    def list_shards():
        return {(path, path.stat().st_mtime_ns) for path in (STORE / "rgb").glob("*.0")}

    if rng.random() < 0.8:
        initial_shards = list_shards()
        wait_until(lambda: process.poll() is not None or list_shards() != initial_shards)
    time.sleep(rng.uniform(0, 1.5))


def inject_fault(process, fault_type, rng):
    """Signal the build, wait until all of its processes have exited, and return whether it was still running."""
    workers, was_injected = [], False
    with suppress(psutil.Error, IndexError):
        workers = psutil.Process(process.pid).children(recursive=True)
        if process.poll() is None:
            if fault_type == "kill worker":
                rng.choice(workers).kill()
            else:
                for worker in workers if fault_type == "kill all" else ():
                    worker.kill()
                process.send_signal(signal.SIGINT if fault_type == "Ctrl-C" else signal.SIGKILL)
            was_injected = True
    output = process.communicate(timeout=120)[0]
    assert fault_type != "kill worker" or process.returncode == 0, output
    wait_until(lambda: all(map(has_exited, workers)), 20)
    return was_injected


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
