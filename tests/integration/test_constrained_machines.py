"""Workers under the limits of SLURM jobs, cgroups and read-only containers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dermprep.pipeline.resources import Machine, plan_workers, read_cgroup_limits
from tests.helpers import write_file


@pytest.mark.parametrize(
    ("core_count", "gigabytes", "environment", "expected_count"),
    [
        (2, 4, {}, 2),
        (32, 128, {}, 32),
        (32, 2, {}, 4),
        (128, 512, {"SLURM_CPUS_PER_TASK": "8"}, 8),
        (128, 512, {"SLURM_CPUS_ON_NODE": "16", "SLURM_MEM_PER_CPU": "200"}, 6),
    ],
)
def test_worker_count_is_limited_by_cores_and_memory(core_count, gigabytes, environment, expected_count):
    count, message = plan_workers(32, Machine(core_count, gigabytes << 30).apply_limits(environment), 172, 128)
    assert (count, "not 32" in message) == (expected_count, expected_count < 32)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/memory.max": "4096", "job/step/memory.max": "max"}),
        (
            "4:memory:/job/step\n3:cpu,cpuacct:/job/step",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "250000\n",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
                "memory/job/memory.limit_in_bytes": "4096\n",
                "memory/job/step/memory.limit_in_bytes": "9223372036854771712\n",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_limits_of_a_parent_cgroup_apply(membership, limits):
    for name, content in limits.items():
        write_file(f"cgroup/{name}", content)
    assert read_cgroup_limits(write_file("membership", membership), Path("cgroup")) == Machine(3, 4096)


def test_numba_compiles_without_a_writable_cache_directory():
    """A file takes the path of each cache directory, which blocks root too."""
    write_file(
        "loop.py", "from dermprep.pipeline.jit import jit_compile\n@jit_compile\ndef double(x):\n    return 2 * x\n"
    )
    file_path = str(write_file("__pycache__", "").resolve())
    environment = {**os.environ, "HOME": file_path, "XDG_CACHE_HOME": file_path, "NUMBA_CACHE_DIR": file_path}
    output = subprocess.check_output([sys.executable, "-c", "import loop; print(loop.double(2))"], env=environment)
    assert output == b"4\n"
