"""The Zarr v3 shard codec: one file for each block of an array, with one chunk for each row.

zarr's array API would cost more than computing the values, and returns the fill value for a missing chunk. Tests read
everything written here with plain zarr.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc

from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.outputs.spec import ArraySpec
from dermprep.pipeline.store.manifest import BLOCK_SIZE, count_blocks, get_shard_key

STRING_DTYPE = "string"
BLOSC_OPTIONS = {"cname": "lz4", "clevel": 1, "blocksize": 0}
_MISSING_CHUNK = 2**64 - 1  # the offset and length of a chunk that a shard lacks
_SHARD_INDEX = struct.Struct(f"<{2 * BLOCK_SIZE}Q")  # the offset and length of each chunk
_HEADER_BYTES = _SHARD_INDEX.size + 4  # with its checksum
_CRC32C_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes followed by their own CRC-32C


class ShardReader:
    """Reads the rows of one array. It caches the shard indexes, so that a row costs one request."""

    def __init__(self, directory: Directory, output_name: str, spec: ArraySpec, row_count: int) -> None:
        self.directory = directory
        self.output_name = output_name
        self.spec = spec
        self._byte_ranges = np.zeros((count_blocks(row_count), BLOCK_SIZE, 2), np.uint64)

    def read_row(self, row_index: int, expected_digest: str) -> bytes | None:
        """Return a row's uncompressed bytes, or None if they are missing or do not match `expected_digest`."""
        block_index, chunk_index = divmod(row_index, BLOCK_SIZE)
        key = get_shard_key(self.output_name, self.spec, block_index)
        with suppress(OSError):
            if not self._byte_ranges.item(block_index, chunk_index, 1):
                self._byte_ranges[block_index] = _parse_header(self.directory.read_range(key, 0, _HEADER_BYTES))
            offset, length = self._byte_ranges[block_index, chunk_index].tolist()
            if length and (data := decompress_chunk(self.directory.read_range(key, offset, length), expected_digest)):
                return data
        # A build may have replaced the shard. A single request returns an index and chunks that are consistent.
        self._byte_ranges[block_index] = 0
        return decompress_chunk(unpack_shard(self.directory.read_bytes(key))[chunk_index], expected_digest)


def get_item_size(spec: ArraySpec) -> int:
    """Return the size of one element in bytes."""
    return 1 if spec.dtype == STRING_DTYPE else np.dtype(spec.dtype).itemsize


def encode_chunk(value: Any, spec: ArraySpec) -> tuple[bytes, str]:
    """Return the chunk for one row's `value`, and the digest of its uncompressed bytes."""
    if spec.dtype == STRING_DTYPE:
        data: Any = struct.pack("<II", 1, len(text := value.encode())) + text
    else:
        data = np.ascontiguousarray(value, spec.dtype).reshape(spec.shape or 1)
    shuffle = blosc.SHUFFLE if get_item_size(spec) > 1 else blosc.NOSHUFFLE
    return _append_checksum(blosc.compress(data, b"lz4", BLOSC_OPTIONS["clevel"], shuffle)), compute_digest(data)


def decode_chunk(chunk: bytes | None, spec: ArraySpec, expected_digest: str) -> Any:
    """Return one row's value, or None if `chunk` is missing or does not match `expected_digest`."""
    data = decompress_chunk(chunk, expected_digest)
    return None if data is None else decode_value(data, spec)


def decompress_chunk(chunk: bytes | None, expected_digest: str) -> bytes | None:
    """Return the uncompressed bytes of `chunk`, or None if it is missing or does not match `expected_digest`."""
    data = blosc.decompress(chunk) if _has_valid_checksum(chunk) else None  # Blosc ignores the trailing checksum
    return data if data is not None and compute_digest(data) == expected_digest else None


def decode_value(data: bytes, spec: ArraySpec) -> Any:
    """Return the string or the read-only array that the uncompressed bytes `data` represent."""
    return data[8:].decode() if spec.dtype == STRING_DTYPE else np.frombuffer(data, spec.dtype).reshape(spec.shape)


def pack_shard(chunks: Sequence[bytes | None]) -> bytes | None:
    """Return the shard that holds `chunks`, or None if all are missing."""
    index = [_MISSING_CHUNK] * (2 * BLOCK_SIZE)
    offset = _HEADER_BYTES
    for chunk_index, chunk in enumerate(chunks):
        if chunk:
            index[2 * chunk_index : 2 * chunk_index + 2] = offset, len(chunk)
            offset += len(chunk)
    if offset == _HEADER_BYTES:
        return None
    return b"".join([_append_checksum(_SHARD_INDEX.pack(*index)), *filter(None, chunks)])


def unpack_shard(shard: bytes | None) -> list[bytes | None]:
    """Return the `BLOCK_SIZE` chunks of `shard`, with None for each that is missing."""
    data = shard or b""
    return [data[offset : offset + length] or None for offset, length in _parse_header(data[:_HEADER_BYTES])]


def _parse_header(header: bytes) -> list[tuple[int, int]]:
    """Return each chunk's offset and length. Both are 0 if the chunk is missing or `header` is corrupt."""
    if len(header) != _HEADER_BYTES or not _has_valid_checksum(header):
        return [(0, 0)] * BLOCK_SIZE
    index = _SHARD_INDEX.unpack_from(header)
    return [(0, 0) if pair[0] == _MISSING_CHUNK else pair for pair in zip(index[::2], index[1::2], strict=True)]


def _append_checksum(data: bytes) -> bytes:
    return data + struct.pack("<I", google_crc32c.value(data))


def _has_valid_checksum(data: bytes | None) -> bool:
    return data is not None and len(data) > 4 and google_crc32c.value(data) == _CRC32C_RESIDUE
