"""The build task, which runs on a worker: assemble a block from verified or recomputed rows, and replace its shards.

The task is idempotent.
"""

from copy import copy
from typing import Any

from dermprep.pipeline.building.changes import invalidate_file
from dermprep.pipeline.building.job import BlockResult, BlockTask, Job, format_task_error, require_valid_worker
from dermprep.pipeline.datasets.pairing import Entry, get_base_role, is_source_role
from dermprep.pipeline.errors import DermprepError, InvalidImageError
from dermprep.pipeline.masks.decode import MultiClassMaskError
from dermprep.pipeline.outputs.registry import BUILT_IN, MASK, REQUIRED_OUTPUTS
from dermprep.pipeline.outputs.source_image import SourceImage, format_changed_file_error
from dermprep.pipeline.predicted_masks import load_prediction_index
from dermprep.pipeline.store.manifest import get_shard_key
from dermprep.pipeline.store.rows import FileState, Row
from dermprep.pipeline.store.shards import decode_chunk, encode_chunk, pack_shard, unpack_shard


def run_block(task: BlockTask) -> BlockResult:
    """Write the block of `task`, and return its updated rows."""
    job = task.job
    rows = list(map(copy, task.rows))
    require_valid_worker(job.find_worker_error())
    keys = {name: get_shard_key(name, spec, task.block_index) for name, spec in job.outputs.items()}
    old_shards = {name: job.directory.read_bytes(key) for name, key in keys.items()}
    chunks = {name: unpack_shard(shard) for name, shard in old_shards.items()}
    for index, row in enumerate(rows):
        digests = row.output_digests
        values = {name: decode_chunk(chunks[name][index], job.outputs[name], digests[name]) for name in digests}
        row.output_digests = {name: digest for name, digest in digests.items() if values[name] is not None}
        if index in task.entries and (row.is_ready(REQUIRED_OUTPUTS) or not job.rows_fixed):
            for name, chunk in _compute_missing_outputs(row, task.entries[index], values, job).items():
                chunks[name][index] = chunk
    require_valid_worker(job.find_worker_error())  # a task that has outlived its build must not write
    stored_bytes = 0
    for name, key in keys.items():
        shard = pack_shard([chunks[name][index] if name in row.outputs else None for index, row in enumerate(rows)])
        stored_bytes += len(shard or b"")
        if shard is None and old_shards[name] is not None:
            job.directory.delete_file(key)
        elif shard is not None and shard != old_shards[name]:
            job.directory.write_bytes(key, shard)
    return BlockResult(rows, stored_bytes)


def _compute_missing_outputs(row: Row, entry: Entry, stored_values: dict[str, Any], job: Job) -> dict[str, bytes]:
    """Return the chunk of each requested output that `row` lacks. Digests and errors are recorded in `row`."""
    outputs = BUILT_IN | job.custom_outputs
    predictions = load_prediction_index(job.provenance_logs)
    image = SourceImage(entry.get_files(), job.parameters, outputs, predictions, job.custom_steps, job.accepted_masks)
    row.failure = ""
    try:
        _read_source_files(row, image, job)
    except Exception as error:
        _record_failure(row, _list_missing_outputs(row, job)[0], error, job)
        return {}
    lossless_names = (name for name in row.outputs if name in outputs and outputs[name].is_lossless)
    image.restore_values({name: stored_values[name] for name in lossless_names}, row.height, row.width, row.crop)
    chunks = {}
    digests = {}
    for name in _list_missing_outputs(row, job):
        spec = job.outputs[name]
        get_row_fields = outputs[name].get_row_fields
        try:
            chunk, digest = encode_chunk(image.compute_stored_output(name, spec), spec)
            row_fields = get_row_fields(image) if get_row_fields else {}
        except Exception as error:
            _record_failure(row, name, error, job)
            if row.failure:
                break
            continue
        for field_name, value in row_fields.items():
            setattr(row, field_name, value)
        chunks[name] = chunk
        digests[name] = digest
    row.record_outputs(digests)
    row.stale_reason = ""
    return chunks


def _list_missing_outputs(row: Row, job: Job) -> list[str]:
    return [name for name in job.requested_outputs if name not in row.outputs]


def _read_source_files(row: Row, image: SourceImage, job: Job) -> None:
    """Read the files that the missing outputs need, and record the digests of the same bytes that will be decoded."""
    while role := _find_unread_role(row, image, job):
        file = image.files[role]
        if not row.files[role].digest:  # so that a file that is rejected without being read is not retried
            row.set_file_state(role, FileState("", file.signature))
        digest = file.compute_content_digest(image.read_content(role))
        if row.files[role].digest not in ("", digest):  # the file has changed since the plan was created
            if job.rows_fixed and is_source_role(role):
                raise DermprepError(format_changed_file_error(file.name))
            invalidate_file(row, role, job.specs)
        row.set_file_state(role, FileState(digest, file.signature))


def _find_unread_role(row: Row, image: SourceImage, job: Job) -> str:
    """Return the role of a file that a missing output needs and `image` has not read, or ""."""
    needs = {need for name in _list_missing_outputs(row, job) for need in job.outputs[name].needs}
    return next((role for role in image.files if get_base_role(role) in needs and role not in image.contents), "")


def _record_failure(row: Row, output_name: str, error: Exception, job: Job) -> None:
    """Record `error` for one output, or for the whole row if that output is required."""
    message = format_task_error(error)
    if output_name == MASK:
        row.mask_values = ",".join(error.values) if isinstance(error, MultiClassMaskError) else ""
    if output_name in job.required_outputs:
        row.failure = message
        row.is_failure_permanent = isinstance(error, InvalidImageError)
    else:
        row.record_error([output_name], message)
