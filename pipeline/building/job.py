"""The messages between the coordinator and its workers, and the check that a worker can run a job."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from dermprep import __version__
from dermprep.pipeline.building.plan import Plan
from dermprep.pipeline.datasets.pairing import Entry
from dermprep.pipeline.datasets.tables.review import MaskKey
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import Directory, is_existing_location, read_bytes
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.outputs.custom import CustomChannelFunction, compute_source_digest
from dermprep.pipeline.outputs.spec import ArraySpec, Output, Parameters
from dermprep.pipeline.outputs.step_registry import CustomSteps
from dermprep.pipeline.predicted_masks import add_user_log
from dermprep.pipeline.source_files import SourceFile
from dermprep.pipeline.store.manifest import BUILD_ID_NAME
from dermprep.pipeline.store.rows import Row


@dataclass(frozen=True)
class Job:
    """The data that all tasks of one build share."""

    directory: Directory
    probe_location: str  # a source file that every worker must be able to access
    parameters: Parameters
    outputs: dict[str, ArraySpec]  # all stored outputs
    specs: dict[str, ArraySpec]  # those, and the intermediates
    required_outputs: frozenset[str]  # those without which a row is not ready
    requested_outputs: tuple[str, ...]  # those that this build computes
    custom_outputs: dict[str, Output]
    custom_steps: CustomSteps
    provenance_logs: tuple[SourceFile, ...]  # they identify the masks that `predict` has written
    accepted_masks: frozenset[MaskKey]  # those of them that are ground truth
    rows_fixed: bool
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    @classmethod
    def from_plan(cls, plan: Plan) -> Job:
        manifest = plan.manifest
        image_locations = (entry.image.location for entry in plan.entries.values() if entry.image.size)
        return cls(
            directory=plan.directory,
            probe_location=next(image_locations, plan.store),
            parameters=manifest.parameters,
            outputs=manifest.outputs,
            specs=manifest.specs,
            required_outputs=manifest.required_outputs,
            requested_outputs=plan.wanted,
            custom_outputs=plan.custom_outputs,
            custom_steps=plan.custom_steps,
            provenance_logs=add_user_log(plan.listing.provenance_logs),
            accepted_masks=frozenset(manifest.accepted_masks),
            rows_fixed=plan.rows_fixed,
        )

    def find_worker_error(self) -> str:
        """Return why the calling process must not run this job's tasks, or ""."""
        if self.directory.read_bytes(BUILD_ID_NAME) != self.id.encode():
            return f"cannot see the store {self.directory}"
        if not is_existing_location(self.probe_location):
            return f"cannot see the source {self.probe_location}"
        for name, output in self.custom_outputs.items():
            compute = output.compute
            if isinstance(compute, CustomChannelFunction) and not _is_module_current(
                compute.channel.function, str(output.version)
            ):
                return f"has loaded another version of the channel {name}"
        for record, function in self.custom_steps.items():
            if not _is_module_current(function, record.version):
                return f"has loaded another version of the step {record.name}"
        return ""


@dataclass(frozen=True)
class BlockTask:
    """Rewrite the shards of one block, and compute the missing outputs of the rows that have an entry."""

    job: Job
    block_index: int
    rows: list[Row]
    entries: dict[int, Entry]  # by index into `rows`


@dataclass(frozen=True)
class BlockResult:
    rows: list[Row]
    stored_bytes: int  # the total size of the block's shards


@cache
def get_code_version() -> str:
    """Return the release and a digest of the code that workers run. That includes `model`, for embeddings and masks."""
    root = Path(__file__).parents[2]
    digests = []
    for package in ("pipeline", "model"):
        for directory, _, names in os.walk(root / package):
            digests += [compute_digest(read_bytes(f"{directory}/{name}")) for name in names if name.endswith(".py")]
    return f"{__version__} ({compute_value_digest(sorted(digests))[:8]})"


def find_version_error(expected_version: str) -> str:
    """Return why the calling process's code differs from the coordinator's `expected_version`, or ""."""
    version = get_code_version()
    return "" if version == expected_version else f"runs dermprep {version}, not {expected_version}"


def require_valid_worker(error: str) -> None:
    """Raise if `error`, the reason why a worker must not run tasks, is not empty."""
    if error:
        raise DermprepError(f"A worker {error}. Restart it with the same code and disks, then run this again.")


def format_task_error(error: Exception) -> str:
    return str(error) if isinstance(error, DermprepError) else f"{type(error).__name__}: {error}"


def _is_module_current(custom_function: Callable[..., Any], version: str) -> bool:
    """A long-lived worker keeps the module that it first imported, even after the file has changed."""
    function = getattr(custom_function, "func", custom_function)
    module = sys.modules.get(function.__module__)
    if module is None or getattr(module, getattr(function, "__name__", ""), None) is not function:
        return True  # the function was pickled by value
    source = Path(module.__file__ or "").read_bytes()
    imported_source = vars(module).setdefault("__dermprep_source__", source)
    return imported_source == source and version.endswith(compute_source_digest(custom_function))
