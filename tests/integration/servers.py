"""Servers that a test runs on loopback."""

import socket
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def run_module(*arguments, env=None):
    """Run ``python -m`` with `arguments`, and kill the process on exit."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
