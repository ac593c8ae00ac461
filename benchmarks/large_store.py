"""Time and memory for a large store: opening it, `prep status`, and adding one image."""

import os
import sys
import time

from PIL import Image

from .timing import TimedCommand, create_script_command, print_row, run_interleaved

OPEN_STORE_SCRIPT = """
import sys
from dermprep.pipeline import open_store
store = open_store(sys.argv[1])
store.read("rgb", store.select("train")[-1])
"""
BUILD_SUMMARY_TEXT = "files ignored."  # the exit status is 1, because a few crops have ambiguous masks


def time_store_operations(source, store, repeat_count):
    build_options = ("--dataset", "folder", "--source", source, "--size", 16, "--angle", 150, "--store", store)
    build_command = create_script_command("prep", "build", *build_options)
    status_command = create_script_command("prep", "status", "--store", store)
    TimedCommand("build", build_command, success_text=BUILD_SUMMARY_TEXT).run_once()
    before_change = [
        TimedCommand("open, select a split and read a row", [sys.executable, "-c", OPEN_STORE_SCRIPT, store]),
        TimedCommand("status", status_command),
    ]
    after_change = [
        TimedCommand("status with a new image", status_command),
        TimedCommand("add one image", build_command, success_text=BUILD_SUMMARY_TEXT),
    ]
    for _ in range(repeat_count):
        run_interleaved(1, *before_change)
        add_image(source)
        run_interleaved(1, *after_change)
    for command in (*before_change, *after_change):
        print_row(command, "", "")


def add_image(source):
    index = len(os.listdir(source / "images"))
    for path in (source / "images/ISIC_0000000.jpg", source / "masks/ISIC_0000000.png"):
        rotated = Image.open(path).rotate(index, Image.Resampling.NEAREST, fillcolor=0)
        rotated.save(path.with_stem(f"ISIC_{index:07}"))
    time.sleep(2)  # a more recently modified file has no stat signature, and would be hashed again
