"""Creation of plans. `create_plan` is the only constructor; each command selects its outputs and rows, and calls it.

Planning writes nothing.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from dermprep.pipeline.building.acceptance import apply_review
from dermprep.pipeline.building.changes import synchronize_rows, update_failures
from dermprep.pipeline.building.job import get_code_version
from dermprep.pipeline.building.plan import Plan
from dermprep.pipeline.datasets.discovery import resolve_table_location
from dermprep.pipeline.datasets.pairing import PREDICTION_ROLE, Entry, Listing
from dermprep.pipeline.datasets.source import check_dataset_name, list_source
from dermprep.pipeline.datasets.spec import NONE
from dermprep.pipeline.datasets.tables.review import Decision, read_decisions
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import (
    Directory,
    StrPath,
    check_unused_directory,
    is_existing_location,
    resolve_location,
)
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.masks.spec import AUTO
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.preprocess import Preprocessor
from dermprep.pipeline.outputs.registry import CLASS_OUTPUTS, FEATURES, REQUIRED_OUTPUTS, get_default_outputs
from dermprep.pipeline.outputs.spec import ArraySpec, Output, add_dependencies, choose_parameters
from dermprep.pipeline.outputs.step_registry import (
    CustomSteps,
    StepsLike,
    declare_steps,
    select_custom_steps,
    update_built_in_versions,
)
from dermprep.pipeline.source_files import SourceFile, compute_signature, locate_file, walk_source
from dermprep.pipeline.splits import assign_splits
from dermprep.pipeline.store.manifest import LOCK_NAME, Manifest, load_manifest, read_manifest_digest
from dermprep.pipeline.store.verify import invalidate_missing_values


class MissingSourceError(DermprepError):
    """No `source` was passed or recorded, and the default directory has no data."""


class StoreState(NamedTuple):
    """The store to plan for. `manifest_digest` is that of the file behind `manifest`, or "" for a new store."""

    directory: Directory
    manifest: Manifest
    manifest_digest: str


class OutputSelection(NamedTuple):
    """The outputs of a plan."""

    names: tuple[str, ...]  # the outputs that each selected row is to have
    specs: Mapping[str, ArraySpec]  # current specs; stored values with another spec are invalidated
    custom_outputs: dict[str, Output]  # the declarations of those that are not built in
    custom_steps: CustomSteps


@dataclass(frozen=True)
class RowSelection:
    """The rows of a plan. The fields are those of `Plan`."""

    entries: dict[int, Entry] = field(default_factory=dict)
    listing: Listing = field(default_factory=Listing)
    removed_ids: frozenset[str] = frozenset()
    rows_fixed: bool = True
    decisions: Sequence[Decision] = ()


def plan(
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
) -> Plan:
    """Return what `build` would do with the same arguments. Nothing is written, and no cluster is started.

    Parameters
    ----------
    dataset, source, store
        What to read, and where to write it. See `build`.
    size, resample, preprocess, aspect, angle, seed
        The parameters that are fixed for a store. See `build`.
    group_by, lesion, classes, mask_orientation, annotator, table, columns, pairs, unannotated, blank_groups, review
        How to read the source. See `build`.
    outputs, channels, features, accept_changes
        What to compute. See `build`.

    Returns
    -------
    Plan

    Examples
    --------
    >>> planned = plan("folder", "demo/data", "cache/new.zarr", outputs="rgb")
    >>> planned.to_build[:2], planned.wanted, planned.failed
    (['lesion_0000', 'lesion_0001'], ('rgb', 'mask', 'native_mask'), {})
    """
    check_dataset_name(dataset)
    directory = Directory(store or f"cache/{'isic' if dataset == 'isic2017' else dataset}.zarr")
    if table is not None and table not in (AUTO, NONE):
        table = resolve_location(table)
    if pairs is not None:
        pairs = AUTO if pairs == NONE else resolve_location(pairs)
    if isinstance(columns, Mapping):
        columns = ",".join(f"{role}={name}" for role, name in columns.items())
    steps = declare_steps(preprocess)
    parameters = {
        "dataset": dataset,
        "size": size,
        "resample": resample,
        "preprocess": None if preprocess is None else tuple(step.record for step in steps),
        "aspect": aspect,
        "angle": angle,
        "seed": seed,
        "group_by": group_by,
        "lesion": lesion,
        "classes": classes if classes is None or isinstance(classes, str) else ",".join(map(str, classes)),
        "mask_orientation": mask_orientation,
        "annotator": annotator,
        "table": table,
        "columns": columns,
        "pairs": pairs,
        "unannotated": unannotated,
        "blank_groups": blank_groups,
    }
    planner = Planner(
        _load_or_create_store(directory, parameters), outputs, channels, features, select_custom_steps(steps)
    )
    if source is not None:
        return planner.plan_from_source(resolve_location(source), accept_changes, review=review)
    manifest = planner.store.manifest
    source = _find_source(manifest)
    adds_only_channels = (outputs or planner.preprocessor.custom_outputs) and FEATURES not in planner.output_names
    if adds_only_channels and not steps and review is None and not is_existing_location(source):
        return planner.plan_without_source()
    is_fallback_source = manifest.source not in ("", source)
    return planner.plan_from_source(source, accept_changes, is_fallback_source, review)


def create_plan(store: StoreState, outputs: OutputSelection, rows: RowSelection) -> Plan:
    """Return the plan that computes `outputs` for `rows`. It takes over `store.manifest`, and updates it.

    Values that have another version, or are missing from the disk, are invalidated. Unless `rows.rows_fixed`, failures
    and provisional splits are updated too.
    """
    manifest = store.manifest
    manifest.update_specs(outputs.specs, outputs.names)
    stored_bytes = invalidate_missing_values(store.directory, manifest) if store.manifest_digest else 0
    entries = rows.entries
    if rows.rows_fixed:
        entries = {index: entry for index, entry in entries.items() if manifest.rows[index].is_ready(REQUIRED_OUTPUTS)}
    else:
        update_failures(manifest, entries)
    result = Plan(
        directory=store.directory,
        manifest=manifest,
        manifest_digest=store.manifest_digest,
        stored_bytes=stored_bytes,
        wanted=outputs.names,
        custom_outputs=outputs.custom_outputs,
        custom_steps=outputs.custom_steps,
        entries=entries,
        listing=rows.listing,
        removed_ids=rows.removed_ids,
        rows_fixed=rows.rows_fixed,
        decisions=rows.decisions,
    )
    if not rows.rows_fixed and result.has_changes:
        assign_splits(manifest, result.rows_without_source_split, rows.listing.split_fractions, finalize=False)
    return result


def load_store_state(directory: Directory) -> StoreState:
    """Read the manifest of an existing store. The digest is read first, so a concurrent write makes it outdated."""
    manifest_digest = read_manifest_digest(directory)
    return StoreState(directory, load_manifest(directory), manifest_digest)


class Planner:
    """Selects the outputs and rows for ``prep build`` and ``prep status``. The other arguments are those of `build`."""

    def __init__(
        self,
        store: StoreState,
        outputs: str | Sequence[str] | None = None,
        channels: Iterable[ChannelLike] = (),
        features: bool = False,
        custom_steps: CustomSteps | None = None,
    ) -> None:
        self.store = store
        self.preprocessor = Preprocessor(store.manifest.parameters, channels, custom_steps)
        self.output_names = self._resolve_output_names(outputs, features)

    def plan_from_source(
        self, source: str, accept_changes: bool = False, is_fallback_source: bool = False, review: StrPath | None = None
    ) -> Plan:
        """List `source`, and synchronize the rows with it. See `synchronize_rows` and `build` for the parameters."""
        decisions = None if review is None or review == NONE else read_decisions(review)
        manifest = self.store.manifest
        if table := manifest.parameters.table:  # a relative path stays valid when the source is moved
            manifest.parameters = replace(manifest.parameters, table=table.removeprefix(f"{source}/"))
        listing = list_source(manifest.parameters.dataset, source, manifest.parameters.source_options)
        mask_classes = listing.spec.mask_classes if listing.spec else None
        steps = update_built_in_versions(manifest.parameters.preprocess)
        manifest.parameters = replace(manifest.parameters, mask_classes=mask_classes, preprocess=steps)
        self.preprocessor.parameters = manifest.parameters
        previous_rows = [index for index, row in enumerate(manifest.rows) if not row.removed]
        location = self.store.directory.location
        entries = synchronize_rows(manifest, listing, source, location, accept_changes, is_fallback_source)
        if review is not None:
            listing.notes.append(apply_review(manifest, entries, decisions))
        if mask_classes is None:
            manifest.remove_outputs(CLASS_OUTPUTS)
        manifest.source_signature = _compute_source_signature(manifest, source, listing.signature)
        removed_ids = frozenset(manifest.rows[index].id for index in previous_rows if index not in entries)
        rows = RowSelection(entries, listing, removed_ids, rows_fixed=False, decisions=decisions or ())
        return create_plan(self.store, self._select_outputs(has_source=True), rows)

    def plan_without_source(self) -> Plan:
        """Select only the outputs that are computed from stored values. Those that need a source file are kept."""
        rows = enumerate(self.store.manifest.rows)
        entries = {index: Entry(row.id, SourceFile(row.id, "", is_missing=True)) for index, row in rows}
        return create_plan(self.store, self._select_outputs(has_source=False), RowSelection(entries))

    def plan_for_status(self, source: str) -> Plan:
        """As `plan_from_source`, but skip pairing the files if none has changed since a finished build."""
        manifest = self.store.manifest
        if not (manifest.source_signature and manifest.index_digests):
            return self.plan_from_source(source)
        # The files are not retained, which bounds memory. A changed source is therefore walked a second time.
        files_signature = compute_signature(walk_source(source, sort_names=False))
        if _compute_source_signature(manifest, source, files_signature) != manifest.source_signature:
            return self.plan_from_source(source)
        result = create_plan(self.store, self._select_outputs(has_source=True), RowSelection())
        if manifest.dirty_blocks:  # invalidating values has cleared failures that only a listing restores
            return Planner(load_store_state(self.store.directory)).plan_from_source(source)
        return result

    def _resolve_output_names(self, outputs: str | Sequence[str] | None, features: bool) -> tuple[str, ...]:
        """An existing store keeps its outputs. Only a new one gets the default outputs when `outputs` is None."""
        declared = self.preprocessor.outputs
        if outputs is None:
            outputs = [] if self.store.manifest_digest else ["all"]
        names = {name.strip() for name in (outputs.split(",") if isinstance(outputs, str) else outputs)}
        choices = ["all", *(name for name, output in declared.items() if PREDICTION_ROLE not in output.needs)]
        choices = [name for name in choices if name not in CLASS_OUTPUTS]
        if unknown := sorted(names.difference(choices)):
            raise DermprepError(f"There is no output {unknown[0]!r}. Choose `outputs=` from {', '.join(choices)}.")
        if "all" in names:
            names.update(get_default_outputs())
        if features:
            names.add(FEATURES)
        names.update(REQUIRED_OUTPUTS, self.store.manifest.required_outputs, self.preprocessor.custom_outputs)
        return tuple(name for name in declared if name in names and name not in CLASS_OUTPUTS)

    def _select_outputs(self, has_source: bool) -> OutputSelection:
        """With a source, the versions of all stored outputs are checked. Without one, only those of the selected."""
        manifest = self.store.manifest
        declared = self.preprocessor.outputs
        if has_source:
            names = (*self.output_names, *(CLASS_OUTPUTS if manifest.parameters.mask_classes else ()))
            checked = [*(name for name in declared if name in manifest.outputs), *names]
        else:
            names = tuple(name for name in self.output_names if not self._get_spec(name).reads_files)
            checked = list(names)
        specs = {name: self._get_spec(name) for name in add_dependencies(declared, checked)}
        specs = {name: spec for name, spec in specs.items() if name in checked or not spec.reads_files}
        return OutputSelection(names, specs, self.preprocessor.custom_outputs, self.preprocessor.custom_steps)

    def _get_spec(self, name: str) -> ArraySpec:
        return self.preprocessor.get_spec(name, self.store.manifest.specs.get(name))


def _load_or_create_store(directory: Directory, explicit_parameters: dict[str, Any]) -> StoreState:
    """Return the state of an existing or new store, with the `explicit_parameters` that are not None applied."""
    if manifest_digest := read_manifest_digest(directory):
        manifest = load_manifest(directory)
        manifest.parameters = choose_parameters(explicit_parameters, manifest.parameters, str(directory))
    else:
        check_unused_directory(directory, "a dermprep store", LOCK_NAME, "`store=`")
        manifest = Manifest(choose_parameters(explicit_parameters, None, str(directory)))
    return StoreState(directory, manifest, manifest_digest)


def _find_source(manifest: Manifest) -> str:
    """Prefer the recorded source to the default directory, which may hold another copy of the dataset."""
    dataset = manifest.parameters.dataset
    if manifest.source and is_existing_location(manifest.source):
        return manifest.source
    default = resolve_location(f"data/{dataset}")
    if os.path.isdir(default) and any(not name.startswith(".") for name in os.listdir(default)):
        return default
    if manifest.source:
        return manifest.source
    from dermprep.pipeline.datasets.download import format_download_hint

    raise MissingSourceError(
        f"There is no {dataset} data in data/{dataset}, and no `source=` was given. {format_download_hint(dataset)}"
    )


def _compute_source_signature(manifest: Manifest, source: str, files_signature: str) -> str:
    """Digest every input of a listing: the code, the source's files and external tables. Empty if one is unknown."""
    parameters = manifest.parameters
    tables = [name for name in (parameters.table, parameters.pairs) if name and name != NONE]
    tables_signature = compute_signature(locate_file(resolve_table_location(name, source), name) for name in tables)
    if not (files_signature and tables_signature):
        return ""
    return compute_value_digest(get_code_version(), source, files_signature, tables_signature)
