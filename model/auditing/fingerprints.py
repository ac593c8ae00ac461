"""The fingerprint of each stored image: computed from its `rgb` on the workers, and cached in the user's cache.

Each store and encoder version has a cache directory. Each file in it maps the pixel digests of one task to their
fingerprints, is written atomically, and is named by the digest of its content. Files never change, so the cache needs
no lock, and a corrupt file is detected and recomputed. The audited store is only read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import msgspec
import numpy as np
from platformdirs import user_cache_path

from dermprep.model.data.samples import Sample
from dermprep.model.embeddings.outputs import Embedder, compute_fingerprint, limit_worker_count
from dermprep.pipeline.building.cluster import CRASH_MESSAGE, Cluster, open_cluster
from dermprep.pipeline.building.job import format_task_error
from dermprep.pipeline.building.plan import ComputeOptions
from dermprep.pipeline.errors import CorruptStoreError, DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import MANIFEST_NAME, Directory, is_existing_location, write_atomically
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.outputs.spec import ArraySpec
from dermprep.pipeline.store.manifest import BLOCK_SIZE, get_shard_key
from dermprep.pipeline.store.reader import Store
from dermprep.pipeline.store.shards import decode_chunk, unpack_shard

READ_BATCH_SIZE = 2000  # fingerprints that a consumer holds in memory at once
_SUFFIX = ".msgpack"

FingerprintReader = Callable[[np.ndarray], np.ndarray]  # from N sample indices to (N, length) float32 fingerprints


class FingerprintCache:
    """The cached fingerprints of the store in `directory` for `encoder_version`. Only their paths are in memory."""

    def __init__(self, directory: Directory, encoder_version: str) -> None:
        name = compute_value_digest(directory.location, encoder_version)
        self.directory = user_cache_path("dermprep") / "fingerprints" / name
        self.paths: dict[str, Path] = {}  # by pixel digest
        for path in self.directory.glob(f"*{_SUFFIX}"):
            self.paths.update(dict.fromkeys(_read_cache_file(path), path))

    def add_fingerprints(self, fingerprints: Mapping[str, bytes]) -> None:
        """Save `fingerprints`, the float32 bytes by pixel digest."""
        content = msgspec.msgpack.encode(fingerprints)
        path = self.directory / f"{compute_digest(content)}{_SUFFIX}"
        write_atomically(path, content)
        self.paths.update(dict.fromkeys(fingerprints, path))


@dataclass(frozen=True)
class FingerprintTask:
    """Compute the fingerprints of some rows of one block."""

    directory: Directory
    rgb_spec: ArraySpec
    block_index: int
    rows: dict[str, tuple[int, str]]  # the offset in the block and the image id, by pixel digest


def load_fingerprints(samples: Sequence[Sample], embedder: Embedder, options: ComputeOptions) -> FingerprintReader:
    """Compute the fingerprints of `samples` that are not cached, and return a function that reads any of them."""
    stores = dict.fromkeys(sample.store for sample in samples)
    caches = {str(store): FingerprintCache(store.directory, embedder.version) for store in stores}
    digests = [sample.record.get_digest(RGB) for sample in samples]
    missing: dict[Store, dict[str, int]] = defaultdict(dict)  # one row index for each pixel digest
    for sample, digest in zip(samples, digests, strict=True):
        if digest not in caches[str(sample.store)].paths:
            missing[sample.store].setdefault(digest, sample.row)
    if missing:
        if not any(cache.paths for cache in caches.values()):  # otherwise an earlier audit has checked them
            embedder.check_weights()
        _fill_caches(caches, missing, embedder, limit_worker_count(options))
    paths = [caches[str(sample.store)].paths[digest] for sample, digest in zip(samples, digests, strict=True)]
    return partial(_read_fingerprints, paths, digests)


def _fill_caches(
    caches: Mapping[str, FingerprintCache],
    missing: Mapping[Store, Mapping[str, int]],
    embedder: Embedder,
    options: ComputeOptions,
) -> None:
    """Compute the `missing` fingerprints, and save each task's result as it arrives."""
    tasks = [task for store, row_indices in missing.items() for task in _create_tasks(store, row_indices)]
    image_size = max(store.parameters.size for store in missing)
    with open_cluster(options, len(tasks), image_size, ()) as cluster:
        cluster.check_workers(partial(_find_unreachable_store, [store.directory for store in missing]))
        options.progress.start("Embedding", sum(map(len, missing.values())))
        try:
            for task, fingerprints in _run_tasks(cluster, embedder, tasks):
                caches[str(task.directory)].add_fingerprints(fingerprints)
                options.progress.advance(len(fingerprints))
        finally:
            options.progress.finish()


def _create_tasks(store: Store, row_indices: Mapping[str, int]) -> list[FingerprintTask]:
    blocks: dict[int, dict[str, tuple[int, str]]] = defaultdict(dict)
    for digest, index in row_indices.items():
        blocks[index // BLOCK_SIZE][digest] = index % BLOCK_SIZE, store.rows[index].id
    return [FingerprintTask(store.directory, store.outputs[RGB], index, rows) for index, rows in blocks.items()]


def _run_tasks(
    cluster: Cluster, embedder: Embedder, tasks: Sequence[FingerprintTask]
) -> Iterator[tuple[FingerprintTask, dict[str, bytes]]]:
    """Yield each task with its result. A task whose workers died is retried in isolation."""
    for isolate in (False, True):
        crashed_tasks = []
        for task, result in filter(None, cluster.run_tasks(partial(_run_task, embedder), tasks, len(tasks), isolate)):
            if result is None:
                crashed_tasks.append(task)
            else:
                yield task, result
        if not crashed_tasks:
            return
        tasks = crashed_tasks
    ids = [image_id for task in tasks for _, image_id in task.rows.values()]
    raise DermprepError(f"One of {format_truncated_list(ids, BLOCK_SIZE)} cannot be embedded: {CRASH_MESSAGE}")


def _run_task(embedder: Embedder, task: FingerprintTask) -> dict[str, bytes]:
    """Run on a worker, which reads the pixels from the store so that they do not pass through the scheduler."""
    chunks = unpack_shard(task.directory.read_bytes(get_shard_key(RGB, task.rgb_spec, task.block_index)))
    fingerprints = {}
    for digest, (offset, image_id) in task.rows.items():
        try:
            pixels = decode_chunk(chunks[offset], task.rgb_spec, digest)
            if pixels is None:
                raise CorruptStoreError(f"its pixels are damaged. Run `prep status --verify --store {task.directory}`.")
            fingerprint = compute_fingerprint(embedder.load_network(), np.ascontiguousarray(np.moveaxis(pixels, 0, 2)))
        except Exception as error:
            raise DermprepError(f"{image_id} cannot be embedded: {format_task_error(error)}") from None
        fingerprints[digest] = np.asarray(fingerprint, np.float32).tobytes()
    return fingerprints


def _find_unreachable_store(directories: Sequence[Directory]) -> str:
    unreachable = (
        directory for directory in directories if not is_existing_location(directory.get_location(MANIFEST_NAME))
    )
    return next((f"cannot see the store {directory}" for directory in unreachable), "")


def _read_fingerprints(paths: Sequence[Path], digests: Sequence[str], indices: np.ndarray) -> np.ndarray:
    read_file = lru_cache(1)(_read_cache_file)  # consecutive samples are usually in one file
    fingerprints = []
    for index in indices.tolist():
        content = read_file(paths[index]).get(digests[index])
        if content is None:
            raise DermprepError(f"The cache file {paths[index]} was damaged or deleted during the audit. Run it again.")
        fingerprints.append(np.frombuffer(content, np.float32))
    return np.stack(fingerprints)


def _read_cache_file(path: Path) -> dict[str, bytes]:
    """Return the fingerprints in `path` by pixel digest, or none if the file is missing or corrupt."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return {}
    return msgspec.msgpack.decode(content) if compute_digest(content) == path.stem else {}
