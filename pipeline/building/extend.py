"""Adding optional outputs, such as features and embeddings, to a store's existing rows.

Only `build` changes which images, masks and labels a store has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from dermprep.pipeline.building.changes import assign_stable_ids, invalidate_file
from dermprep.pipeline.building.execute import execute_plan
from dermprep.pipeline.building.plan import ComputeOptions, Plan
from dermprep.pipeline.building.planner import OutputSelection, RowSelection, StoreState, create_plan, load_store_state
from dermprep.pipeline.datasets.pairing import MASK_ROLE, PREDICTION_ROLE, Entry, Listing
from dermprep.pipeline.datasets.source import list_source
from dermprep.pipeline.datasets.spec import NONE
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import Directory, StrPath, is_existing_location, resolve_location
from dermprep.pipeline.outputs.registry import BUILT_IN, are_features_compatible
from dermprep.pipeline.outputs.spec import Output, get_array_spec
from dermprep.pipeline.predicted_masks import Prediction
from dermprep.pipeline.source_files import SourceFile
from dermprep.pipeline.store.manifest import Manifest, load_manifest, lock_store
from dermprep.pipeline.store.rows import FileState, Row

_MISSING_IMAGE_MESSAGE = "its image is not in the source. Restore it, or pass another `source=`."

RowPredictions = Mapping[int, Prediction | None]  # by row index, the predicted mask to use, if any


@dataclass(frozen=True)
class MeasurementOptions(ComputeOptions):
    """Where to compute optional outputs, and from which files."""

    source: StrPath | None = None  # the current location of the store's source, if it has moved
    masks: StrPath | None = None  # an output directory of `predict`


def add_outputs(
    directory: Directory, outputs: Sequence[Output], rows: RowPredictions, options: MeasurementOptions
) -> None:
    """Compute `outputs`, in this order, for those of `rows` that lack them.

    A row whose image file is missing or has changed gets an error for these outputs, and keeps its other values.
    """
    if not rows or not _count_pending_rows(load_manifest(directory), outputs, rows):
        return
    with lock_store(directory) as check_lock:
        store = load_store_state(directory)
        if options.source or is_existing_location(store.manifest.source):
            execute_plan(_plan_outputs(store, outputs, rows, options.source), options, check_lock)
        elif _count_pending_rows(store.manifest, outputs, rows) == len(rows):
            raise DermprepError(
                f"This needs the source images, and {store.manifest.source} is absent. Pass their `source=`."
            )


def list_store_source(manifest: Manifest, source: StrPath | None) -> Listing:
    """List `source`, or else the recorded source, with the ids that `manifest` has for its images."""
    parameters = manifest.parameters
    options = replace(parameters.source_options, table=NONE)  # only the images are needed
    location = resolve_location(source) if source else manifest.source
    listing = list_source(parameters.dataset, location, options, validate=False)
    assign_stable_ids(manifest.rows, listing.entries)
    return listing


def find_source_images(manifest: Manifest, source: StrPath | None) -> dict[str, SourceFile]:
    """Return, by id, the image files that are present in `source`, or else in the recorded source."""
    if not (source or is_existing_location(manifest.source)):
        return {}
    return {
        entry.id: entry.image for entry in list_store_source(manifest, source).entries if not entry.image.is_missing
    }


def get_measurement_entry(row: Row, entry: Entry | None, prediction: Prediction | None) -> Entry | None:
    """Return the files from which to compute the optional outputs of `row`, or None if its image is missing.

    The ground truth is read from the store, so a mask file is included only if it is a prediction.
    """
    if entry is None or entry.image.is_missing:
        return None
    has_predicted_mask = MASK_ROLE in row.roles and not row.has_mask
    masks = entry.masks[:1] if has_predicted_mask else ()
    return Entry(row.id, entry.image, masks, predicted_mask=prediction.file if prediction else None)


def has_output(row: Row, name: str, prediction: Prediction | None) -> bool:
    """Return whether `row` has the output `name`, computed from `prediction` if that is not None."""
    return name in row.outputs and (prediction is None or _has_prediction(row, prediction))


def get_failure_reason(row: Row, name: str) -> str:
    """Return why `add_outputs` did not compute the output `name` for `row`."""
    return row.errors.get(name, "the source is absent")


def _plan_outputs(store: StoreState, outputs: Sequence[Output], rows: RowPredictions, source: StrPath | None) -> Plan:
    manifest = store.manifest
    listing = list_store_source(manifest, source)
    entries_by_id = {entry.id: entry for entry in listing.entries}
    entries = {}
    for index, prediction in rows.items():
        row = manifest.rows[index]
        if prediction and not _has_prediction(row, prediction):
            invalidate_file(row, PREDICTION_ROLE, manifest.outputs)
            row.set_file_state(PREDICTION_ROLE, FileState())
        if entry := get_measurement_entry(row, entries_by_id.get(row.id), prediction):
            entries[index] = entry
    outdated = [output for output in outputs if not _is_output_current(manifest, output)]
    selection = OutputSelection(
        names=tuple(output.name for output in outputs),
        specs={output.name: get_array_spec(output, manifest.parameters) for output in outdated},
        custom_outputs={output.name: output for output in outputs if output.name not in BUILT_IN},
        custom_steps={},
    )
    plan = create_plan(store, selection, RowSelection(entries, listing))
    for index in rows.keys() - entries.keys():  # afterwards, because invalidating an output clears its errors
        row = manifest.rows[index]
        row.record_error((name for name in plan.wanted if name not in row.outputs), _MISSING_IMAGE_MESSAGE)
    return plan


def _count_pending_rows(manifest: Manifest, outputs: Sequence[Output], rows: RowPredictions) -> int:
    """Count the `rows` that lack a current value of one of `outputs`."""
    if not all(_is_output_current(manifest, output) for output in outputs):
        return len(rows)
    return sum(
        not all(has_output(manifest.rows[index], output.name, prediction) for output in outputs)
        for index, prediction in rows.items()
    )


def _has_prediction(row: Row, prediction: Prediction) -> bool:
    return PREDICTION_ROLE in row.roles and row.files[PREDICTION_ROLE].digest == prediction.digest


def _is_output_current(manifest: Manifest, output: Output) -> bool:
    current_spec = get_array_spec(output, manifest.parameters)
    stored_spec = manifest.outputs.get(output.name)
    if stored_spec and output.name in BUILT_IN:
        return are_features_compatible(stored_spec.version, current_spec.version)
    return stored_spec == current_spec
