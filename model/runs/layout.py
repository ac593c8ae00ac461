"""Finding, checking, locking and clearing a run directory, and its file names. This does not import torch."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import PARTIAL_SUFFIX, Directory, StrPath, check_empty_directory, resolve_location
from dermprep.pipeline.locking import hold_lock

PACKAGED_RUN_DIRECTORY = Path(__file__).parents[1] / "pretrained"
PACKAGED_RUN_NAME = "pretrained"
PACKAGED_RUN_LOCATION = "dermprep:pretrained"  # the same run, whatever the working directory contains

RECORDS_FILENAME = "run.json"
CONFIG_FILENAME = "config.toml"
IMAGES_FILENAME = "images.json"
WEIGHTS_FILENAME = "weights.safetensors"
CHECKPOINT_FILENAME = "checkpoint.safetensors"
LOG_FILENAME = "log.csv"
LOCK_FILENAME = ".lock"
CARD_FILENAME = "README.md"  # only in a shared run
ENCODER_FILENAME = "encoder.safetensors"  # optional: the source of the tensors that the weights file omits
# In order of deletion. The records are last, so that a partly cleared directory is still a run.
_RUN_FILENAMES = (
    WEIGHTS_FILENAME,
    CHECKPOINT_FILENAME,
    IMAGES_FILENAME,
    CONFIG_FILENAME,
    LOG_FILENAME,
    "report.html",
    "folds.csv",
    RECORDS_FILENAME,
)


def is_packaged_run_name(path: StrPath) -> bool:
    """Return whether `path` names the packaged model. A local run of that name hides it, and any other entry raises.

    A path object is always local, because ``Path("./pretrained")`` equals ``Path("pretrained")``.
    """
    if path == PACKAGED_RUN_NAME and os.path.lexists(path):
        if is_run(Path(path)):
            return False
        raise DermprepError(
            f"The name {path} is ambiguous, because {os.path.abspath(path)} exists. "
            f"Pass ./{path} for that, or {PACKAGED_RUN_LOCATION} for the packaged model."
        )
    return path in (PACKAGED_RUN_NAME, PACKAGED_RUN_LOCATION)


def resolve_run_path(path: StrPath) -> Path:
    """Return the directory of the packaged model if `path` names it, and otherwise `path`."""
    return PACKAGED_RUN_DIRECTORY if is_packaged_run_name(path) else Path(path)


def resolve_run_location(path: StrPath) -> str:
    """Return the form of `path` to record or to send to a worker: absolute, and never the installation's path."""
    return PACKAGED_RUN_LOCATION if is_packaged_run_name(path) else resolve_location(path)


def get_run_name(directory: Path) -> str:
    """Return the name of the run in `directory`, for messages and results."""
    if directory == PACKAGED_RUN_DIRECTORY:
        return PACKAGED_RUN_NAME
    return f"./{directory}" if str(directory) == PACKAGED_RUN_NAME else str(directory)


def get_fold_directory(directory: Path, fold_number: int) -> Path:
    """Return the run directory of a fold. `fold_number` starts at 1."""
    return directory / f"fold-{fold_number}"


def is_run(directory: Path) -> bool:
    """Return whether `directory` holds a run, or the folds of one."""
    return (directory / RECORDS_FILENAME).exists() or (get_fold_directory(directory, 1) / RECORDS_FILENAME).exists()


def _is_shared_run(directory: Path) -> bool:
    for run_directory in (directory, get_fold_directory(directory, 1)):
        with suppress(OSError, ValueError, AttributeError):  # a damaged run may be overwritten
            return bool(json.loads((run_directory / RECORDS_FILENAME).read_bytes()).get("is_shared"))
    return False


def check_run_directory(directory: Path, allow_existing_run: bool) -> None:
    """Raise unless `directory` is missing or empty, or holds an unshared run and `allow_existing_run` is true."""
    if not is_run(directory):
        check_empty_directory(directory, "a run", LOCK_FILENAME)
    elif _is_shared_run(directory):
        raise DermprepError(f"{directory} holds a shared run, which is never modified. Pass another `out=`.")
    elif not allow_existing_run:
        raise DermprepError(
            f"{directory} holds a run already. Pass another `out=`, or add `resume=True` or `overwrite=True`."
        )


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`, and delete the partial files of a killed process."""
    busy_message = f"Another process is training into {directory}. Wait for it, or pass another `out=`."
    with hold_lock(Directory(directory), LOCK_FILENAME, busy_message):
        for path in directory.glob(f"*{PARTIAL_SUFFIX}"):
            path.unlink()
        yield


def delete_run_files(directory: Path) -> None:
    """Delete what `train` and `evaluate` wrote in `directory`, and nothing else."""
    for fold_directory in filter(is_run, directory.glob("fold-*")):
        delete_run_files(fold_directory)
        with suppress(OSError):  # it holds other files
            fold_directory.rmdir()
    shutil.rmtree(directory / "evaluations", ignore_errors=True)
    for name in _RUN_FILENAMES:
        (directory / name).unlink(missing_ok=True)
