"""Execution of plans. `build` creates a plan, takes the store's lock, runs the tasks, and reports the result."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dermprep.pipeline.building import planner
from dermprep.pipeline.building.changes import update_failures
from dermprep.pipeline.building.cluster import CRASH_MESSAGE, Cluster, open_cluster
from dermprep.pipeline.building.job import BlockResult, BlockTask, Job
from dermprep.pipeline.building.plan import ComputeOptions, DaskClient, Plan
from dermprep.pipeline.filesystem import PARTIAL_SUFFIX, Directory, StrPath
from dermprep.pipeline.locking import LockCheck
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.registry import RGB, LazyFunction
from dermprep.pipeline.outputs.step_registry import StepsLike, resolve_steps
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.splits import assign_splits, update_duplicates
from dermprep.pipeline.store.index import IndexWriter, is_index_current
from dermprep.pipeline.store.manifest import BLOCK_SIZE, BUILD_ID_NAME, Manifest, get_block_range, lock_store

MIN_CHECKPOINT_INTERVAL_SECONDS = 1
MAX_CHECKPOINT_TIME_FRACTION = 0.02
_RUN_BLOCK = LazyFunction("building.task:run_block")  # so that only workers import numba


@dataclass(frozen=True)
class BuildReport:
    """What `build` did, or would do with `dry_run`.

    Attributes
    ----------
    store : str
        The store's absolute path or URL.
    built : int
        The number of images that were computed successfully.
    skipped : int
        The number of images that were already current.
    failed : dict of str to str
        The error of each image that failed, by id.
    removed : int
        The number of rows whose image is no longer in the source.
    plan : Plan
        The details, such as the splits and the ignored files.

    Examples
    --------
    >>> report = build("folder", "demo/data", "cache/new.zarr", dry_run=True)
    >>> report.built == len(report.plan.to_build), report.removed
    (True, 0)
    """

    store: str
    built: int
    skipped: int
    failed: dict[str, str]
    removed: int
    plan: Plan

    @classmethod
    def from_plan(cls, plan: Plan) -> BuildReport:
        failed = plan.failed
        image_count = len(plan.rows)
        built_count = sum(image_id not in failed for image_id in plan.to_build)
        return cls(
            store=plan.store,
            built=built_count,
            skipped=image_count - built_count - len(failed),
            failed=failed,
            removed=len(plan.manifest.rows) - image_count,
            plan=plan,
        )


def build(
    dataset: str,
    source: StrPath | None = None,
    store: StrPath | None = None,
    *,
    size: int | None = None,
    resample: str | None = None,
    preprocess: StepsLike | None = None,
    aspect: str | None = None,
    angle: float | None = None,
    seed: int | None = None,
    group_by: str | None = None,
    lesion: str | None = None,
    classes: str | Sequence[str] | None = None,
    mask_orientation: str | None = None,
    annotator: str | None = None,
    table: StrPath | None = None,
    columns: str | Mapping[str, str] | None = None,
    pairs: StrPath | None = None,
    unannotated: str | None = None,
    blank_groups: str | None = None,
    review: StrPath | None = None,
    outputs: str | Sequence[str] | None = None,
    channels: Iterable[ChannelLike] = (),
    features: bool = False,
    accept_changes: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> BuildReport:
    """Create a store, or update it to match its source. Only missing and outdated values are computed.

    Each parameter from `size` to `blank_groups` that is None keeps the store's value, or has its default in a new
    store. `size`, `resample`, `preprocess`, `aspect`, `angle`, `seed` and `group_by` cannot change in an existing
    store.

    Parameters
    ----------
    dataset
        ``folder``, or the name of a public dataset such as ``isic2017``, ``ham10000`` or ``ph2``.
    source
        A directory, zip file or CSV manifest, as a path or fsspec URL. Defaults to the store's recorded source, or
        else ``data/DATASET``.
    store
        A path or fsspec URL. Defaults to ``cache/isic.zarr`` for ``isic2017``, or else ``cache/DATASET.zarr``.
    size
        The height and width S of the stored images, 128 by default.
    resample
        ``area`` (the default) or ``nearest``.
    preprocess
        Steps to apply, in order, before an image is resized: ``crop-border``, ``remove-hair``, ``color-constancy``,
        functions or ``module:function`` references, as a list or comma-separated text. A function takes the uint8
        (H, W, 3) image at full size, and returns one of the same shape, or the slices ``(rows, columns)`` to keep. It
        must be passed to each build that reads images.
    aspect
        How an image becomes square: ``stretch`` (the default), ``pad`` or ``crop``.
    angle
        The projection angle of the intrinsic image in degrees, for a calibrated camera. By default it is searched for.
    seed
        The seed of the automatic splits, 0 by default.
    group_by
        Where a path gives the patient id: ``folder``, ``name`` or a regular expression.
    lesion
        The lesion in a mask: ``dark``, ``bright``, values such as ``1,2`` or ``red``, or class names.
    classes
        The mask classes to keep apart: ``all``, or a list or comma-separated text of names, indices, colors or
        ``name=value`` pairs.
    mask_orientation
        Whether masks match the EXIF-transposed (``upright``) or the ``stored`` pixels.
    annotator
        For an image with several masks: an annotator's name, ``majority`` or ``union``.
    table
        A CSV file or workbook to join by image id, or ``none``. Defaults to the tables in the source.
    columns
        The column for each role, as a mapping or as text such as ``image=A,label=B,group=C``.
    pairs
        The ``pairs.csv`` of `audit`, to keep each pair in one split; or ``none``.
    unannotated
        Whether an image that an annotation file lists with no shape has no mask (``skip``) or an ``empty`` one.
    blank_groups
        Whether a blank patient or lesion id means that of the ``previous`` row, or ``ungrouped``.
    review
        The decisions that ``review.html`` saves. The source's predicted masks that it accepts become ground truth. The
        store keeps each acceptance until a later file lists that mask otherwise; ``none`` withdraws them all.
    outputs
        The built-in outputs to add, as a list or comma-separated text. A new store gets ``all`` by default. ``rgb``
        and the masks are always stored.
    channels
        Custom channels: functions, `Channel` objects or ``module:function`` references.
    features
        Also compute the features that `feature_table` returns.
    accept_changes
        Proceed even if most of the store's images, masks or labels are missing from the source, or different.
    dry_run
        Write nothing, and report what would be done.
    workers
        The maximum number of local workers. Defaults to one for each core, as far as memory allows.
    scheduler, client
        The address of a Dask scheduler, or a `distributed.Client`, to use in place of a local cluster.
    progress
        Receives progress events.

    Returns
    -------
    BuildReport
        An image that fails does not raise, but is listed in ``failed``.

    Examples
    --------
    >>> report = build("folder", "demo/data", "cache/small.zarr", size=64, outputs="rgb,gray")
    >>> report.built > 0, report.skipped, report.failed
    (True, 0, {})
    """
    plan_build = partial(
        planner.plan,
        dataset,
        source,
        store,
        size=size,
        resample=resample,
        preprocess=preprocess,
        aspect=aspect,
        angle=angle,
        seed=seed,
        group_by=group_by,
        lesion=lesion,
        classes=classes,
        mask_orientation=mask_orientation,
        annotator=annotator,
        table=table,
        columns=columns,
        pairs=pairs,
        unannotated=unannotated,
        blank_groups=blank_groups,
        review=review,
        outputs=outputs,
        channels=tuple(channels),
        features=features,
        accept_changes=accept_changes,
    )
    plan = plan_build()  # before the lock creates the directory, so that an invalid source leaves no store behind
    if not dry_run:
        with lock_store(plan.directory) as check_lock:
            if plan.is_outdated():
                plan = plan_build()
            execute_plan(plan, ComputeOptions(workers, scheduler, client, progress), check_lock)
    return BuildReport.from_plan(plan)


def execute_plan(plan: Plan, options: ComputeOptions, check_lock: LockCheck) -> None:
    """Write the pending blocks of `plan`, then finalize the splits and the index. The caller holds the store's lock."""
    if not plan.has_changes:
        return
    manifest = plan.manifest
    if manifest.parameters.preprocess and RGB in plan.work:
        resolve_steps(manifest.parameters.preprocess, plan.custom_steps)  # raises before anything is written
    writer = IndexWriter(plan.directory, manifest, check_lock)
    was_interrupted = not is_index_current(plan.directory, manifest)
    if plan.pending_blocks:
        with open_cluster(options, len(plan.pending_blocks), manifest.parameters.size, plan.wanted) as cluster:
            Coordinator(plan, cluster, writer, options.progress).run_job()
    if was_interrupted or not plan.rows_fixed:
        # An interrupted build has not searched its blocks for duplicates.
        blocks = manifest.block_indices if was_interrupted else plan.pending_blocks
        changed_rows = {index for block_index in blocks for index in get_block_range(block_index)}
        manifest.duplicates = update_duplicates(manifest.rows, manifest.duplicates, changed_rows)
    if not plan.rows_fixed:
        update_failures(manifest, plan.entries)
        assign_splits(manifest, plan.rows_without_source_split, plan.listing.split_fractions, finalize=True)
    if plan.pending_blocks or was_interrupted:
        _delete_orphaned_files(plan.directory, manifest)
    writer.commit_manifest(final=True)


class Coordinator:
    """Sends the pending blocks of `plan` to `cluster`, and records the results in its manifest."""

    def __init__(self, plan: Plan, cluster: Cluster, writer: IndexWriter, progress: Progress) -> None:
        self.plan = plan
        self.manifest = plan.manifest
        self.job = Job.from_plan(plan)
        self.cluster = cluster
        self.writer = writer
        self.progress = progress
        self._next_checkpoint_time = 0.0

    def run_job(self) -> None:
        """Rewrite the blocks. The manifest is saved periodically, and if the build is interrupted."""
        directory = self.plan.directory
        self.manifest.dirty_blocks.update(self.plan.pending_blocks)
        self.writer.commit_manifest()  # rows are marked as not ready before their values change
        try:
            directory.write_bytes(BUILD_ID_NAME, self.job.id.encode())
            self.cluster.check_workers(self.job.find_worker_error)
            self.progress.start("Building", len(self.plan.pending_rows))
            self._next_checkpoint_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
            # Largest first, so that no worker is left alone with a slow block at the end.
            blocks = sorted(self.plan.pending_blocks, key=self._count_pending_bytes, reverse=True)
            if crashed_blocks := self._run_blocks(blocks, range(BLOCK_SIZE)):
                logger.warning("Workers died. Trying the images of %d blocks one at a time.", len(crashed_blocks))
            for block_index in crashed_blocks:
                self._retry_crashed_block(block_index)
        except BaseException:
            with suppress(OSError):  # on a full disk, the last saved manifest is still valid
                self.writer.commit_manifest(flags_only=True)
            raise
        finally:
            self.progress.finish()
            with suppress(OSError):
                if directory.read_bytes(BUILD_ID_NAME) == self.job.id.encode():
                    directory.delete_file(BUILD_ID_NAME)

    def _list_pending_rows(self, block_index: int) -> list[int]:
        return [index for index in get_block_range(block_index) if index in self.plan.pending_rows]

    def _count_pending_bytes(self, block_index: int) -> int:
        return sum(self.plan.entries[index].image.size for index in self._list_pending_rows(block_index))

    def _retry_crashed_block(self, block_index: int) -> None:
        """Run each pending row in isolation, and fail those that crash their worker."""
        for index in self._list_pending_rows(block_index):
            # Twice, because a worker may also be killed by another process.
            if all(self._run_blocks([block_index], [index % BLOCK_SIZE], isolate=True) for _ in range(2)):
                row = self.manifest.rows[index]
                if self.plan.rows_fixed:
                    row.record_error(self.plan.wanted, CRASH_MESSAGE)
                else:
                    row.failure = CRASH_MESSAGE
                self.progress.advance()
        self._run_blocks([block_index], [], isolate=True)  # so that it is no longer dirty even if every row crashed

    def _run_blocks(self, block_indices: Sequence[int], offsets: Sequence[int], isolate: bool = False) -> list[int]:
        """Build the rows at `offsets` within each block. Returns the indices of the blocks whose workers died."""
        crashed_blocks = []
        tasks = (self._create_task(block_index, offsets) for block_index in block_indices)
        for event in self.cluster.run_tasks(_RUN_BLOCK, tasks, len(block_indices), isolate):
            if event:
                task, result = event
                if result is None:
                    crashed_blocks.append(task.block_index)
                else:
                    self._record_result(task, result)
            self._save_checkpoint_if_due()
        return crashed_blocks

    def _create_task(self, block_index: int, offsets: Iterable[int]) -> BlockTask:
        """Rows that are not pending get their entry too, so that the task can repair any corrupt value it reads."""
        start = block_index * BLOCK_SIZE
        entries = {i: self.plan.entries[start + i] for i in offsets if self.plan.is_buildable(start + i)}
        return BlockTask(self.job, block_index, self.manifest.get_block_rows(block_index), entries)

    def _record_result(self, task: BlockTask, result: BlockResult) -> None:
        start = task.block_index * BLOCK_SIZE
        self.manifest.rows[start : start + len(result.rows)] = result.rows
        self.manifest.block_bytes[task.block_index] = result.stored_bytes
        self.manifest.dirty_blocks.discard(task.block_index)
        self.progress.advance(sum(start + offset in self.plan.pending_rows for offset in task.entries))

    def _save_checkpoint_if_due(self) -> None:
        if time.monotonic() >= self._next_checkpoint_time:
            start_time = time.process_time()
            self.writer.commit_manifest(flags_only=True)
            interval = (time.process_time() - start_time) / MAX_CHECKPOINT_TIME_FRACTION
            self._next_checkpoint_time = time.monotonic() + max(interval, MIN_CHECKPOINT_INTERVAL_SECONDS)


def _delete_orphaned_files(directory: Directory, manifest: Manifest) -> None:
    """Delete the temporary files of killed writers, and the shards of an output whose number of dimensions changed."""
    for key in list(directory.list_keys()):
        name, _, coordinates = key.partition("/c.")
        is_reshaped = name in manifest.outputs and coordinates.count(".") != len(manifest.outputs[name].shape)
        if key.endswith(PARTIAL_SUFFIX) or key == BUILD_ID_NAME or is_reshaped:
            directory.delete_file(key)
