"""Measuring the wall time and peak memory of whole processes, and printing them as table rows."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]
# NumPy programs that run one process per core are fastest without thread pools.
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def create_script_command(script_name, *arguments):
    return [Path(sys.executable).with_name(script_name), *arguments]


def create_module_command(module_name, *arguments):
    return [sys.executable, "-m", f"benchmarks.{module_name}", *arguments]


def chain_commands(*commands):
    return ["sh", "-c", " && ".join(shlex.join(map(str, command)) for command in commands)]


def start_process(command, environment=None, **popen_options):
    variables = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT), **(environment or {})}
    return subprocess.Popen(list(map(str, command)), env=variables, text=True, **popen_options)


@dataclass
class TimedCommand:
    """A command, with the duration of each of its runs and its peak memory."""

    name: str
    command: list
    output_directory: Path | None = None  # deleted before each run
    environment: dict = field(default_factory=dict)
    is_self_timed: bool = False  # the last word of its output is the duration in seconds
    success_text: str = ""  # output that contains this counts as success, whatever the exit status
    durations: list = field(default_factory=list)
    peak_memory_bytes: int = 0

    def __str__(self):
        return f"{self.name}: {statistics.median(self.durations):.3g} s, {self.peak_memory_bytes / 1e6:.0f} MB"

    def run_once(self):
        if self.output_directory:
            shutil.rmtree(self.output_directory, ignore_errors=True)
        with tempfile.TemporaryFile("w+") as output_file:
            start_time, exited = time.perf_counter(), threading.Event()
            process = start_process(self.command, self.environment, stdout=output_file, stderr=output_file)
            threading.Thread(target=self._sample_memory, args=(psutil.Process(process.pid), exited)).start()
            process.wait()
            duration = time.perf_counter() - start_time
            exited.set()
            output_file.seek(0)
            output = output_file.read()
        if process.returncode and not (self.success_text and self.success_text in output):
            sys.exit(f"{self.name} failed:\n{output}")
        self.durations.append(float(output.split()[-1]) if self.is_self_timed else duration)

    def _sample_memory(self, process, exited):
        """Track the summed resident memory of `process` and its descendants until `exited` is set."""
        interval_seconds = 0.02
        while not exited.wait(interval_seconds):
            interval_seconds = min(1.5 * interval_seconds, 0.1)
            with suppress(psutil.Error):
                resident_bytes = sum(member.memory_info().rss for member in (process, *process.children(True)))
                self.peak_memory_bytes = max(self.peak_memory_bytes, resident_bytes)


def run_interleaved(repeat_count, *commands):
    """Run the commands in rotation, so that drift in the machine's speed affects them equally."""
    for _ in range(repeat_count):
        for command in commands:
            command.run_once()


def print_speedup(command, baseline):
    """Print a table row with the baseline's time divided by the command's."""
    _print_ratios(command, baseline, "speedup", _divide_durations(baseline, command))


def print_relative_time(command, baseline, workload_ratio=1):
    """Print a table row with the command's time divided by the baseline's, and by `workload_ratio`."""
    ratios = [ratio / workload_ratio for ratio in _divide_durations(command, baseline)]
    _print_ratios(command, baseline, "relative time", ratios)


def print_row(*values):
    print(f"| {' | '.join(map(str, values))} |", flush=True)


def _divide_durations(numerator, denominator):
    return [a / b for a, b in zip(numerator.durations, denominator.durations, strict=False)]


def _print_ratios(command, baseline, ratio_name, ratios):
    ratio_range = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    print_row(command, baseline, f"{ratio_name} {statistics.median(ratios):.2f}x{ratio_range}")
