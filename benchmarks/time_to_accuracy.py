"""The wall time from raw files to a target validation IoU."""

import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress

from .timing import chain_commands, create_module_command, create_script_command, print_row, start_process

TARGET_IOU = 0.76
TIMEOUT_SECONDS = 1800
DEFAULT_METHODS = ["fast", "smp:64:8"]  # the fastest settings found for smp; for nnU-Net they are nnunet:64:1000
# The delimiter excludes the final score of `train`, which includes tuned post-processing.
EPOCH_SCORE_PATTERN = re.compile(r"validation Jaccard ([\d.]+)[,\n]")


def create_training_command(method, source, work_directory, seed):
    """`method` is a recipe name, ``smp:SIZE:EPOCHS``, or ``nnunet:SIZE:SECONDS``, which ignores `seed`."""
    name, *settings = method.split(":")
    if name == "smp":
        return create_module_command("baselines.smp_unet", source, *settings, seed)
    if name == "nnunet":
        return create_module_command("baselines.nnunet", source, work_directory, *settings)
    store_option = ("--store", work_directory / "isic.zarr")
    return chain_commands(
        create_script_command("prep", "build", "--dataset", "isic2017", "--source", source, *store_option),
        create_script_command(
            "train", "--out", work_directory / "run", "--recipe", name, "--seed", seed, *store_option
        ),
    )


def time_training(name, command):
    """Run `command` until it logs `TARGET_IOU` or times out, and print a table row."""
    start_time = time.monotonic()
    process = start_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)

    def kill_process_group():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    scores, lines, has_reached_target = [], [], False
    timer = threading.Timer(TIMEOUT_SECONDS, kill_process_group)
    timer.start()
    try:
        for line in process.stdout:
            lines.append(line)
            scores += map(float, EPOCH_SCORE_PATTERN.findall(line))
            if has_reached_target := bool(scores) and scores[-1] >= TARGET_IOU:
                break
    finally:
        timer.cancel()
        kill_process_group()
    print_row(
        f"{name}: {time.monotonic() - start_time:.0f} s",
        f"{TARGET_IOU} {'reached' if has_reached_target else 'not reached'}",
        scores or "".join(lines[-20:]),
    )
