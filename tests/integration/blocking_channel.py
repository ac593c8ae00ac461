"""A custom channel with which a test pauses a build. Workers import this module."""

import os
import time
from pathlib import Path

PAUSE_REQUEST = Path("pause")
PAUSED_WORKER_PID = Path("paused.pid")


def copy_red_band(rgb):
    """Block on a white image while `PAUSE_REQUEST` exists."""
    while rgb.min() == 255 and PAUSE_REQUEST.exists():
        PAUSED_WORKER_PID.write_text(str(os.getpid()))
        time.sleep(0.05)
    return rgb[..., 0]
