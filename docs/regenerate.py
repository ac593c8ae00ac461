"""Regenerate the tutorial's output and the manual's figures from generated images: ``python docs/regenerate.py``."""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from PIL import Image

from dermprep.pipeline.images.synthetic import write_lesions

DOCS_DIRECTORY = Path(__file__).parent
# A code block, and the block for its output if one follows it directly.
CODE_BLOCK_PATTERN = re.compile(
    r"(?P<block>```(?P<language>sh|python)\n(?P<code>[^`]*)```\n)(?P<output>\n```text\n.*?```\n)?", re.DOTALL
)
PROGRESS_LINE_PATTERN = re.compile(r"^.*/s, [\d:]+ left\n", re.MULTILINE)  # a terminal shows a bar instead
FIGURE_COMMANDS = """
prep build --dataset folder --source data --store store.zarr
prep preview --store store.zarr --count 3 --out channels.png
prep explain lesion_0003 --store store.zarr --out explanation.png
"""


def regenerate_tutorial(directory):
    path = DOCS_DIRECTORY / "tutorial.md"
    path.write_text(CODE_BLOCK_PATTERN.sub(partial(run_block, directory=directory), path.read_text()))


def regenerate_figures(directory):
    write_lesions(directory / "data", 100, height=384, width=512)
    run_code("sh", FIGURE_COMMANDS, directory)
    for path in directory.glob("*.png"):
        Image.open(path).convert("RGB").quantize(256).save(DOCS_DIRECTORY / path.name, optimize=True)


def run_block(match, directory):
    """Run a match of `CODE_BLOCK_PATTERN`, and return its text with the new output."""
    output = run_code(match["language"], match["code"], directory)
    return f"{match['block']}\n```text\n{output}```\n" if match["output"] else match["block"]


def run_code(language, code, directory):
    """Return the output of shell or Python `code`, with paths relative to `directory`. Exit if it fails."""
    command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"XDG_STATE_HOME": str(directory / ".state")}  # leave the user's record of predictions unchanged
    process = subprocess.run(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if process.returncode:
        sys.exit(f"{code}{process.stdout}")
    return PROGRESS_LINE_PATTERN.sub("", process.stdout).replace(f"{directory}{os.sep}", "")


if __name__ == "__main__":
    for regenerate in (regenerate_tutorial, regenerate_figures):
        with tempfile.TemporaryDirectory() as temporary_directory:
            regenerate(Path(temporary_directory).resolve())
