"""Verification of stored values against the manifest. A corrupt value is invalidated, and the next build repairs it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.store.index import IndexWriter, is_index_current
from dermprep.pipeline.store.manifest import Manifest, get_shard_key, load_manifest, lock_store

CORRUPT_REASON = "damaged on disk"  # a value of `Row.stale_reason` that manifests record
THREAD_COUNT = 4


def verify_store(directory: Directory, progress: Progress = SILENT) -> list[str]:
    """Verify every value, and return the ids of the corrupt rows. A writable store records them as not ready."""
    manifest = load_manifest(directory)
    try:
        with lock_store(directory) as check_lock:
            manifest = load_manifest(directory)
            is_finished = bool(manifest.index_digests)
            is_index_corrupt = is_finished and not is_index_current(directory, manifest)
            if is_index_corrupt:
                logger.warning("The index arrays or metadata of %s were damaged, and are written again.", directory)
            if _invalidate_corrupt_values(directory, manifest, progress) or is_index_corrupt:
                IndexWriter(directory, manifest, check_lock).commit_manifest(final=is_finished)
    except OSError as error:
        logger.warning(
            "Cannot write to %s (%s), so the result will not be recorded.", directory, error.strerror or error
        )
        _invalidate_corrupt_values(directory, manifest, progress)
    return [row.id for row in manifest.rows if row.stale_reason == CORRUPT_REASON]


def invalidate_missing_values(directory: Directory, manifest: Manifest) -> int:
    """Verify only the blocks that lack a shard or have changed in size. Returns the store's total size in bytes."""
    file_sizes = dict(directory.get_sizes())
    for block_index in manifest.block_indices:
        shard_sizes = {
            name: file_sizes.get(get_shard_key(name, spec, block_index), 0) for name, spec in manifest.outputs.items()
        }
        size = sum(shard_sizes.values())
        is_resized = block_index not in manifest.dirty_blocks and size != manifest.block_bytes.get(block_index, size)
        missing = {name for name, shard_size in shard_sizes.items() if not shard_size}
        if is_resized or (missing and any(missing & row.outputs for row in manifest.get_block_rows(block_index))):
            _verify_block(directory, manifest, block_index)
            manifest.dirty_blocks.add(block_index)
    return sum(file_sizes.values())


def _invalidate_corrupt_values(directory: Directory, manifest: Manifest, progress: Progress) -> int:
    """Verify all blocks, and return the number of corrupt values."""
    progress.start("Verifying", len(manifest.rows))
    corrupt_count = 0
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        counts = pool.map(partial(_verify_block, directory, manifest), manifest.block_indices)
        for block_index, count in enumerate(counts):
            corrupt_count += count
            progress.advance(len(manifest.get_block_rows(block_index)))
    progress.finish()
    return corrupt_count


def _verify_block(directory: Directory, manifest: Manifest, block_index: int) -> int:
    """Invalidate the corrupt values of one block, and return their number."""
    from dermprep.pipeline.store.shards import decompress_chunk, unpack_shard

    corrupt_count = 0
    for name, spec in manifest.outputs.items():
        chunks = unpack_shard(directory.read_bytes(get_shard_key(name, spec, block_index)))
        for row, chunk in zip(manifest.get_block_rows(block_index), chunks, strict=False):
            if name in row.outputs and decompress_chunk(chunk, row.get_digest(name)) is None:
                row.invalidate_outputs([name], CORRUPT_REASON)
                manifest.source_signature = ""  # the row's failure was cleared too, and only a listing restores it
                corrupt_count += 1
    return corrupt_count
