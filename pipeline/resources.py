"""The CPU and memory limits of this process (affinity, cgroups, SLURM), and the worker counts that fit them."""

import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dermprep.pipeline.errors import DermprepError

MIB = 1 << 20
WORKER_MEMORY_BYTES = 400 * MIB  # libraries, and one 30-megapixel image with its mask
COORDINATOR_MEMORY_BYTES = 300 * MIB
BLOCK_BYTES_PER_PIXEL = 1000  # a block's old and new shards
DEFAULT_MAX_THREAD_COUNT = 8  # each thread holds a full-resolution image
_CGROUP_MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
_CGROUP_CPU_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


@dataclass(frozen=True)
class Machine:
    """Upper limits on CPU cores and memory."""

    core_count: int
    memory_bytes: int

    def apply_limits(self, environment: Mapping[str, str]) -> Machine:
        """Return these limits, reduced to the SLURM allocation in `environment` if it has one."""

        def get_slurm_value(name: str) -> int:
            return int(value) if (value := environment.get(f"SLURM_{name}", "")).isdigit() else 0

        allocated_cores = get_slurm_value("CPUS_PER_TASK") or get_slurm_value("CPUS_ON_NODE")
        core_count = min(self.core_count, allocated_cores or self.core_count)
        allocated_bytes = (get_slurm_value("MEM_PER_NODE") or get_slurm_value("MEM_PER_CPU") * core_count) * MIB
        return Machine(core_count, min(self.memory_bytes, allocated_bytes or self.memory_bytes))


def detect_machine() -> Machine:
    """Return the cores and the memory that are currently available to this process."""
    import psutil
    from distributed.system import memory_limit

    memory_bytes = min(memory_limit(), read_cgroup_limits().memory_bytes, psutil.virtual_memory().available)
    return Machine(count_available_cores(), memory_bytes).apply_limits(os.environ)


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    return detect_machine().memory_bytes


def count_available_cores() -> int:
    """Return the number of cores that CPU affinity, cgroups and SLURM allow this process."""
    core_count = min(os.process_cpu_count() or 1, read_cgroup_limits().core_count)
    return Machine(core_count, 0).apply_limits(os.environ).core_count


def read_cgroup_limits(
    membership_path: Path = Path("/proc/self/cgroup"), mount_point: Path = Path("/sys/fs/cgroup")
) -> Machine:
    """Return the lowest limits on this process's cgroup and its ancestors. Dask reads only one level."""
    core_limits = [sys.maxsize]
    memory_limits = [sys.maxsize]
    for line in _read_text_or_empty(membership_path).splitlines():
        # cgroup v2 has an empty controller list, and is mounted directly at `mount_point`.
        _, controllers, cgroup_path = line.split(":", 2)
        for path in (PurePosixPath(cgroup_path), *PurePosixPath(cgroup_path).parents):
            directory = mount_point / controllers / str(path).lstrip("/")
            values = (_read_text_or_empty(directory / name).strip() for name in _CGROUP_MEMORY_FILES)
            memory_limits += [int(value) for value in values if value.isdigit()]
            match "".join(_read_text_or_empty(directory / name) for name in _CGROUP_CPU_FILES).split():
                case [quota, period] if quota.isdigit():
                    core_limits.append(math.ceil(int(quota) / int(period)))
    return Machine(min(core_limits), min(memory_limits))


def plan_workers(max_workers: int | None, limits: Machine, block_count: int, size: int) -> tuple[int, str]:
    """Return the number of single-threaded build workers to start, and a log message that explains it.

    Parameters
    ----------
    max_workers
        The caller's ``workers=``, if any.
    block_count
        The number of blocks to build.
    size
        The store's image size in pixels.
    """
    _validate_worker_count(max_workers)
    bytes_per_worker = WORKER_MEMORY_BYTES + BLOCK_BYTES_PER_PIXEL * size**2
    memory_bound = max((limits.memory_bytes - COORDINATOR_MEMORY_BYTES) // bytes_per_worker, 1)
    upper_bound, reason = min(
        (limits.core_count, f"{limits.core_count} cores are available"),
        (memory_bound, f"{limits.memory_bytes / 2**30:.1f} GiB of memory is available"),
        (block_count, f"there {'is 1 block' if block_count == 1 else f'are {block_count} blocks'} to build"),
        key=lambda bound: bound[0],
    )
    worker_count = min(upper_bound, max_workers or upper_bound)
    message = f"Starting {worker_count} workers" if worker_count > 1 else "Starting 1 worker"
    if max_workers and worker_count < max_workers:
        message += f", not {max_workers}: {reason}"
    return worker_count, f"{message}."


def get_thread_count(workers: int | None) -> int:
    """Return `workers`, or by default `DEFAULT_MAX_THREAD_COUNT`, limited to the available cores."""
    _validate_worker_count(workers)
    return min(workers or DEFAULT_MAX_THREAD_COUNT, count_available_cores())


def _validate_worker_count(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise DermprepError(f"`workers={workers}` must be 1 or more.")


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
