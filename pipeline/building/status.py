"""`store_status`: the summary of a plan that ``prep status`` prints."""

from collections import Counter
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from dermprep.pipeline.building.plan import Plan, RowState
from dermprep.pipeline.building.planner import Planner, load_store_state
from dermprep.pipeline.datasets.names import SPLITS
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import MANIFEST_NAME, Directory, StrPath, resolve_location
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.store.manifest import Manifest
from dermprep.pipeline.store.verify import verify_store


class SplitStatus(TypedDict):
    ready: int
    masks: int


class OutputStatus(TypedDict):
    version: str
    planes: int
    built_in: bool
    ready: int
    failed: dict[str, str]  # the error, by image id


class Status(TypedDict):
    """The dictionary that `store_status` returns and ``prep status --json`` prints.

    Attributes
    ----------
    store, source : str
        The locations of the store and of its source.
    format_version : int
        The version of the store's format.
    not_compared : str
        Why the store could not be compared with its source, or "".
    parameters : dict
        The build parameters, such as ``dataset`` and ``size``.
    bytes : int
        The total size of the store's files.
    images, ready, missing, stale, failed : int
        The number of images, and the number in each state. Each image is in exactly one.
    damaged : int
        The number of images with a corrupt value. Present only with `verify`.
    damaged_ids : list of str
        Their ids. Present only with `verify`.
    splits : dict
        For each split, the number of ``ready`` images, and how many of those have ``masks``.
    outputs : dict
        For each output, its ``version``, its number of ``planes``, whether it is ``built_in``, the number of ``ready``
        images, and the errors of the ``failed`` ones by id.
    groups, without_group : int
        The number of patient or lesion groups, and of images in none.
    empty_masks, full_masks : int
        The number of masks with no lesion pixel, and with no background pixel.
    accepted_masks : int
        The number of masks that are predictions which a review accepted.
    source_spec : dict or None
        The detected layout of the source.
    across_splits : list of list of str
        The groups and sets of duplicates that span several of the source's splits.
    within_splits : list of list of str
        The sets of duplicates within one split.
    problems : dict
        The ids of the images that are not ready, by state and then by reason.

    Examples
    --------
    >>> sorted(store_status("cache/isic.zarr")["problems"])
    ['failed', 'missing', 'stale']
    """

    store: str
    format_version: int
    source: str
    not_compared: str
    parameters: dict[str, Any]
    bytes: int
    images: int
    ready: int
    missing: int
    stale: int
    failed: int
    damaged: NotRequired[int]
    damaged_ids: NotRequired[list[str]]
    splits: dict[str, SplitStatus]
    outputs: dict[str, OutputStatus]
    groups: int
    without_group: int
    empty_masks: int
    full_masks: int
    accepted_masks: int
    source_spec: dict[str, Any] | None
    across_splits: list[list[str]]
    within_splits: list[list[str]]
    problems: dict[RowState, dict[str, list[str]]]


def store_status(
    path: StrPath, source: StrPath | None = None, *, verify: bool = False, progress: Progress = SILENT
) -> Status:
    """Compare a store with its source, and count the images that are ready, missing, stale or failed.

    Parameters
    ----------
    path
        The store's path or fsspec URL.
    source
        The source's current location. Defaults to the recorded one.
    verify
        Also check every stored value against its digest, and mark the corrupt ones for the next build to repair.
    progress
        Receives the progress events of `verify`.

    Returns
    -------
    Status

    Examples
    --------
    >>> status = store_status("cache/isic.zarr")
    >>> status["ready"] == status["images"], status["outputs"]["sa"]["planes"]
    (True, 3)
    """
    directory = Directory(path)
    corrupt_ids = verify_store(directory, progress) if verify else None
    store = load_store_state(directory)
    planner = Planner(store)
    try:
        status = _summarize_plan(planner.plan_for_status(resolve_location(source) if source else store.manifest.source))
    except (DermprepError, OSError) as error:
        status = _summarize_plan(planner.plan_without_source(), source_error=str(error))
    if corrupt_ids is not None:
        status["damaged"] = len(corrupt_ids)
        status["damaged_ids"] = corrupt_ids
    return status


def find_stores(directory: Path) -> list[str]:
    """Return the paths of the stores directly inside `directory`."""
    return sorted(str(path.parent) for path in directory.glob(f"*/{MANIFEST_NAME}"))


def _summarize_plan(plan: Plan, source_error: str = "") -> Status:
    manifest = plan.manifest
    problems = plan.problems
    state_counts = {state: sum(map(len, ids_by_reason.values())) for state, ids_by_reason in problems.items()}
    ready_rows = plan.ready_rows
    ready_counts = Counter(row.split for row in ready_rows)
    mask_counts = Counter(row.split for row in ready_rows if row.has_mask)
    return Status(
        store=plan.store,
        format_version=manifest.format_version,
        source=manifest.source,
        not_compared=source_error,
        parameters=msgspec.to_builtins(manifest.parameters),
        bytes=plan.stored_bytes,
        images=len(ready_rows) + sum(state_counts.values()),
        ready=len(ready_rows),
        missing=state_counts["missing"],
        stale=state_counts["stale"],
        failed=state_counts["failed"],
        splits={
            split: SplitStatus(ready=ready_counts[split], masks=mask_counts[split])
            for split in SPLITS
            if ready_counts[split]
        },
        outputs={name: _summarize_output(manifest, name) for name in manifest.outputs},
        groups=len({row.group for row in manifest.rows if row.group}),
        without_group=len(plan.without_group),
        empty_masks=len(plan.empty_masks),
        full_masks=len(plan.full_masks),
        accepted_masks=len(plan.accepted_masks),
        source_spec=msgspec.to_builtins(plan.source_spec),
        across_splits=plan.across_splits,
        within_splits=plan.within_splits,
        problems=problems,
    )


def _summarize_output(manifest: Manifest, name: str) -> OutputStatus:
    spec = manifest.outputs[name]
    is_required = name in manifest.required_outputs
    failed_rows = [] if is_required else [row for row in manifest.rows if row.error_items and name in row.errors]
    return OutputStatus(
        version=spec.version,
        planes=spec.channel_count,
        built_in=is_required,
        ready=sum(name in row.outputs for row in manifest.rows),
        failed={row.id: row.errors[name] for row in failed_rows},
    )
