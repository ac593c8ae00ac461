"""The data that a build runs on: a `Plan` says what to compute, and `ComputeOptions` where."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from dermprep.pipeline.datasets.pairing import MASK_ROLE, Entry, Listing
from dermprep.pipeline.datasets.spec import SourceSpec
from dermprep.pipeline.datasets.tables.review import ACCEPTED, Decision
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.outputs.registry import MASK
from dermprep.pipeline.outputs.spec import Output
from dermprep.pipeline.outputs.step_registry import CustomSteps
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.splits import find_cross_split_groups, find_same_split_duplicates
from dermprep.pipeline.store.index import is_index_current
from dermprep.pipeline.store.manifest import BLOCK_SIZE, Manifest, encode_manifest, read_manifest_digest
from dermprep.pipeline.store.rows import Row

if TYPE_CHECKING:
    from distributed import Client

type DaskClient = Client  # evaluated lazily, so `inspect.signature` works without importing Dask
RowState = Literal["missing", "stale", "failed"]
ROW_STATES: tuple[RowState, ...] = ("missing", "stale", "failed")


@dataclass(frozen=True)
class ComputeOptions:
    """Where tasks run, and where progress is reported. With no `client` or `scheduler`, a local cluster is started."""

    workers: int | None = None
    scheduler: str | None = None
    client: DaskClient | None = None
    progress: Progress = SILENT


@dataclass(kw_only=True, repr=False)
class Plan:
    """The difference between a store and its source and code, and so the work that a build has to do.

    `plan` returns it, ``prep status`` and ``prep build --dry-run`` print it, and `build` executes it. Execution updates
    `manifest`, so afterwards `failed`, `problems` and `splits` describe the result.

    Attributes
    ----------
    wanted : tuple of str
        The outputs that each image is to have.
    to_build : list of str
        The ids of the images that lack one of them.
    work : dict of str to int
        The number of images for which each output is to be computed.
    failed : dict of str to str
        The error of each image that cannot be built, by id.
    problems : dict
        The ids of the images that are not ready, by state (``missing``, ``stale`` or ``failed``) and then by reason.
    ignored : dict of str to list of str
        The source files that belong to no image, by reason.
    accepted_masks : list of str
        The ids of the images whose ground truth is a predicted mask that a review accepted.
    splits : collections.Counter
        The number of images in each split.

    Examples
    --------
    >>> from dermprep.pipeline import plan
    >>> list(plan("folder", "demo/data", "cache/new.zarr", outputs="rgb").work)
    ['rgb', 'mask', 'native_mask']
    """

    directory: Directory
    manifest: Manifest  # the store's, with new rows appended and outdated values invalidated
    manifest_digest: str  # of the manifest file when it was read, or "" for a new store
    stored_bytes: int
    wanted: tuple[str, ...]
    custom_outputs: dict[str, Output]
    custom_steps: CustomSteps
    entries: dict[int, Entry]  # the source files of each row that may be computed, by row index
    listing: Listing
    removed_ids: frozenset[str]  # the images that have left the source since the last build
    rows_fixed: bool  # outputs are added to the existing rows, and a changed source file is an error
    decisions: Sequence[Decision] = ()  # of the review that was passed to this build

    def __repr__(self) -> str:
        return f"<Plan for {self.store}: {len(self.to_build)} of {len(self.entries)} images to build>"

    @property
    def store(self) -> str:
        """The store's absolute path or URL."""
        return str(self.directory)

    @cached_property
    def pending_rows(self) -> set[int]:
        """The indices of the buildable rows that lack an output in `wanted`."""
        output_names = frozenset(self.wanted)
        rows = self.manifest.rows
        return {index for index in self.entries if not rows[index].outputs >= output_names and self.is_buildable(index)}

    @cached_property
    def pending_blocks(self) -> list[int]:
        """The indices of the blocks to write. Each is one task."""
        return sorted({index // BLOCK_SIZE for index in self.pending_rows} | self.manifest.dirty_blocks)

    @cached_property
    def has_changes(self) -> bool:
        """Whether executing the plan would write anything."""
        if self.pending_blocks or compute_digest(encode_manifest(self.manifest)) != self.manifest_digest:
            return True
        return not is_index_current(self.directory, self.manifest)

    def is_buildable(self, row_index: int) -> bool:
        """Return whether the row has an entry with no error, and has not failed permanently."""
        entry = self.entries.get(row_index)
        return entry is not None and not (entry.error or self.manifest.rows[row_index].is_failure_permanent)

    def is_outdated(self) -> bool:
        """Return whether another process has written the manifest since this plan was created."""
        return read_manifest_digest(self.directory) != self.manifest_digest

    @property
    def rows_without_source_split(self) -> list[int]:
        """The indices of the rows whose split is assigned automatically."""
        return [index for index, entry in self.entries.items() if not entry.split]

    @property
    def to_build(self) -> list[str]:
        return [self.manifest.rows[index].id for index in sorted(self.pending_rows)]

    @property
    def work(self) -> dict[str, int]:
        rows = [self.manifest.rows[index] for index in self.pending_rows]
        counts = {name: sum(name not in row.outputs for row in rows) for name in self.wanted}
        return {name: count for name, count in counts.items() if count}

    @property
    def rows(self) -> list[Row]:
        """The row of each image in the source."""
        return [row for row in self.manifest.rows if not row.removed]

    @property
    def ready_rows(self) -> list[Row]:
        required_outputs = self.manifest.required_outputs
        return [row for row in self.manifest.rows if row.is_ready(required_outputs)]

    @property
    def failed(self) -> dict[str, str]:
        failures = {}
        for row in self.rows:
            if row.failure or row.exclusion_reason:
                failures[row.id] = row.failure or row.exclusion_reason
            elif row.error_items and (errors := [row.errors[name] for name in self.wanted if name in row.errors]):
                failures[row.id] = errors[0]
        return failures

    @property
    def problems(self) -> dict[RowState, dict[str, list[str]]]:
        ids: dict[RowState, dict[str, list[str]]] = {state: defaultdict(list) for state in ROW_STATES}
        for row, is_ready in zip(self.manifest.rows, self.manifest.get_ready_flags(), strict=True):
            if not is_ready and (not row.removed or row.id in self.removed_ids):
                state, reason = _get_row_state(row)
                ids[state][reason].append(row.id)
        return {state: dict(ids_by_reason) for state, ids_by_reason in ids.items()}

    @property
    def ignored(self) -> dict[str, list[str]]:
        return dict(self.listing.ignored)

    @property
    def splits(self) -> Counter[str]:
        return Counter(row.split for row in self.rows if not (row.failure or row.exclusion_reason))

    @property
    def notes(self) -> list[str]:
        """Lines that describe how the source was read, such as the role of each table column."""
        return [*(self.source_spec.format_lines() if self.source_spec else ()), *self.listing.notes]

    @property
    def source_spec(self) -> SourceSpec | None:
        """The detected layout of the source."""
        return self.manifest.source_spec

    @property
    def rows_without_image(self) -> list[str]:
        """The table rows that match no image."""
        return self.listing.rows_without_image

    @property
    def images_without_row(self) -> list[str]:
        """The ids of the images that match no table row."""
        return self.listing.images_without_row

    @property
    def without_group(self) -> list[str]:
        """The ids of the images that have no patient, lesion or case id."""
        return [row.id for row in self.rows if not (row.group or row.failure)]

    @property
    def without_mask(self) -> list[str]:
        """The ids of the ready images that have no ground-truth mask."""
        return self._get_ready_ids(row for row in self.manifest.rows if not row.has_mask)

    @property
    def predicted_masks(self) -> list[str]:
        """The ids of the images whose mask file was written by `predict`, and so is not ground truth."""
        return self._get_ready_ids(row for row in self.manifest.rows if not row.has_mask and MASK_ROLE in row.roles)

    @property
    def accepted_masks(self) -> list[str]:
        return self._get_ready_ids(row for row in self.manifest.rows if row.has_mask and row.is_mask_accepted)

    @property
    def unmatched_acceptances(self) -> list[str]:
        """The ids of the accepted `decisions` that are not in `accepted_masks`, once the plan has been executed."""
        image_digests = {row.file_digest for row in self.manifest.rows if row.has_mask and row.is_mask_accepted}
        return [x.image_id for x in self.decisions if x.value == ACCEPTED and x.image_digest not in image_digests]

    @property
    def dark_masks(self) -> list[str]:
        """The ids of the images whose mask file shows the lesion as its dark part."""
        return self._get_ready_ids(row for row in self.manifest.rows if row.has_mask and row.mask_polarity == "dark")

    @property
    def empty_masks(self) -> list[str]:
        """The ids of the images whose stored mask has no lesion pixel."""
        return self._find_constant_masks(0)

    @property
    def full_masks(self) -> list[str]:
        """The ids of the images whose stored mask has no background pixel."""
        return self._find_constant_masks(1)

    @property
    def across_splits(self) -> list[list[str]]:
        """The groups and sets of duplicates that span several of the source's splits."""
        return find_cross_split_groups(self.manifest)

    @property
    def within_splits(self) -> list[list[str]]:
        """The sets of duplicates within one split."""
        return find_same_split_duplicates(self.manifest)

    def _find_constant_masks(self, value: int) -> list[str]:
        expected_digest = compute_digest(bytes([value]) * self.manifest.parameters.size**2)
        rows = (row for row in self.manifest.rows if row.has_mask and MASK in row.outputs)
        return self._get_ready_ids(row for row in rows if row.get_digest(MASK) == expected_digest)

    def _get_ready_ids(self, rows: Iterable[Row]) -> list[str]:
        required_outputs = self.manifest.required_outputs
        return [row.id for row in rows if row.is_ready(required_outputs)]


def _get_row_state(row: Row) -> tuple[RowState, str]:
    """Return the state of a `row` that is not ready, and the reason. The reason is a key in ``status --json``."""
    if row.removed:
        return "stale", "no longer in the source"
    if row.failure or row.exclusion_reason:
        return "failed", row.failure or row.exclusion_reason
    if row.stale_reason:
        return "stale", row.stale_reason
    return "missing", "not built yet"
