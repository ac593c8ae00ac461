"""The manifest is a store's source of truth: its rows, their source files, and a digest of every stored value.

Only the holder of the store's lock writes it. This module does not import NumPy.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import asdict

from dermprep.pipeline.datasets.spec import SourceSpec
from dermprep.pipeline.datasets.tables.review import MaskKey
from dermprep.pipeline.errors import CorruptStoreError, DermprepError, check_format_version
from dermprep.pipeline.filesystem import MANIFEST_NAME, Directory
from dermprep.pipeline.hashing import compute_digest
from dermprep.pipeline.locking import LockCheck, hold_lock
from dermprep.pipeline.outputs.registry import BUILT_IN, CLASS_OUTPUTS, get_default_outputs
from dermprep.pipeline.outputs.spec import ArraySpec, Parameters, find_dependents
from dermprep.pipeline.store.rows import Row, decode_format1_rows, decode_row_groups, encode_row_groups

# The latest. Format 3 adds preprocessing steps, padding, crops and mask classes to format 2, and 4 adds accepted masks.
FORMAT_VERSION = 4
LOCK_NAME = "build.lock"
BUILD_ID_NAME = "build.id"  # holds the id of the running build
BLOCK_SIZE = 16  # rows in a shard, and in a task


class Manifest(Struct):
    """The content of ``ledger.json``. Each field's encoded name is a key in that file, and must not change."""

    parameters: Parameters
    format_version: int = 2  # of the file that it was read from
    source: str = ""
    source_signature: str = ""  # of all source files, when the rows were last synchronized with them
    source_spec: SourceSpec | None = None  # how the last build read the source
    outputs: dict[str, ArraySpec] = {}  # the stored outputs
    intermediates: dict[str, ArraySpec] = {}  # dependencies of `outputs` that are not stored
    rows: list[Row] = []
    metadata: dict[str, list[str]] = {}  # the tables' other columns, with a value for each row
    column_arrays: list[str] = []  # the arrays that may exist besides `outputs`, mostly for `metadata`
    # Blocks whose shards may hold values that the rows no longer list.
    dirty_blocks: set[int] = field(default_factory=set, name="untidy")
    block_bytes: dict[int, int] = {}  # the total size of each block's shards
    duplicates: list[list[int]] = []  # the row indices of each set of duplicate images
    # Digests of the files derived from the manifest. Empty until a build has finished.
    index_digests: dict[str, str] = field(default_factory=dict, name="mirror")
    accepted_masks: list[MaskKey] = []  # the predictions that reviews have made ground truth, sorted

    @property
    def block_indices(self) -> range:
        return range(count_blocks(len(self.rows)))

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return self.intermediates | self.outputs

    @property
    def required_outputs(self) -> frozenset[str]:
        """The outputs that a row must have to be ready."""
        return frozenset(self.outputs).intersection([*get_default_outputs(), *CLASS_OUTPUTS])

    @property
    def written_format_version(self) -> int:
        """The oldest format that can hold this manifest."""
        if self.accepted_masks:
            return 4
        return 3 if self.parameters.needs_extended_format else 2

    def get_block_rows(self, block_index: int) -> list[Row]:
        return self.rows[block_index * BLOCK_SIZE : (block_index + 1) * BLOCK_SIZE]

    def get_ready_flags(self) -> list[bool]:
        required_outputs = self.required_outputs
        return [row.is_ready(required_outputs) for row in self.rows]

    def get_linked_rows(self) -> list[list[int]]:
        """Return the row indices of each group and each set of duplicates. The rows of each belong in one split."""
        groups = defaultdict(list)
        for index, row in enumerate(self.rows):
            if row.group or row.explicit_group_keys:
                for key in row.group_keys:
                    groups[key].append(index)
        return [*groups.values(), *self.duplicates]

    def update_specs(self, specs: Mapping[str, ArraySpec], added_outputs: Iterable[str]) -> None:
        """Record `specs`, and invalidate the values of each output whose spec changes, with its dependents.

        `added_outputs` are stored from now on. Any other new name in `specs` becomes an intermediate.
        """
        recorded_specs = self.specs
        changed_names = [name for name, spec in specs.items() if recorded_specs.get(name, spec) != spec]
        stored_names = {*self.outputs, *added_outputs}
        merged_specs = recorded_specs | dict(specs)
        names = [name for name in BUILT_IN | merged_specs if name in merged_specs]
        self.outputs = {name: merged_specs[name] for name in names if name in stored_names}
        self.intermediates = {name: merged_specs[name] for name in names if name not in stored_names}
        if changed_names:
            outdated_names = find_dependents(merged_specs, changed_names)
            for row in self.rows:
                row.invalidate_outputs(outdated_names, f"the version of {', '.join(changed_names)} changed")
            self.dirty_blocks.update(self.block_indices)

    def remove_outputs(self, names: Iterable[str]) -> None:
        """Stop storing the outputs `names`. The build's last commit deletes their arrays."""
        if removed_names := self.outputs.keys() & names:
            self.outputs = {name: spec for name, spec in self.outputs.items() if name not in removed_names}
            self.column_arrays = sorted({*self.column_arrays, *removed_names})
            for row in self.rows:
                row.invalidate_outputs(removed_names, row.stale_reason)
            self.dirty_blocks.update(self.block_indices)


class _Envelope(Struct):
    """The top level of the manifest file."""

    format_version: int  # readable even if `content` has a newer schema
    digest: str = ""  # of `content`
    content: Raw = field(default=Raw(b"null"), name="ledger")


class _EncodedManifest(Manifest):
    """A manifest with its rows still encoded."""

    # Format 1 has no such key. Released readers choose the row decoder by it, so it must repeat the envelope's.
    format_version: int = 1
    rows: list[Raw] = []  # type: ignore[assignment]


def count_blocks(row_count: int) -> int:
    return -(-row_count // BLOCK_SIZE)


def get_block_range(block_index: int) -> range:
    """Return the row indices of a block. In the last block, some may exceed the row count."""
    return range(block_index * BLOCK_SIZE, (block_index + 1) * BLOCK_SIZE)


def get_shard_key(output_name: str, spec: ArraySpec, block_index: int) -> str:
    return f"{output_name}/c.{block_index}" + ".0" * len(spec.shape)


def lock_store(directory: Directory) -> AbstractContextManager[LockCheck]:
    """Hold the write lock of the store in `directory`, or raise if another process does."""
    busy_message = f"Another build or verify is running on {directory}. Wait for it to finish, or stop it."
    return hold_lock(directory, LOCK_NAME, busy_message)


def encode_manifest(manifest: Manifest) -> bytes:
    fields = asdict(manifest)
    fields.update(format_version=manifest.written_format_version, rows=list(encode_row_groups(manifest.rows)))
    content = msgspec.json.encode(_EncodedManifest(**fields))
    del fields  # frees a second copy of all rows
    return msgspec.json.encode(_Envelope(manifest.written_format_version, compute_digest(content), Raw(content)))


def save_manifest(directory: Directory, manifest: Manifest) -> None:
    """Replace the manifest file atomically, so that a kill leaves either the old or the new one, in any format."""
    directory.write_bytes(MANIFEST_NAME, encode_manifest(manifest), sync=True)


def load_manifest(directory: Directory) -> Manifest:
    """Read and verify the manifest of the store in `directory`, in any released format."""
    fields = asdict(_read_encoded_manifest(directory))
    if fields["format_version"] == 1:
        fields["rows"] = decode_format1_rows(fields["rows"])
    else:
        # The originals are views of the file's bytes, which are thus freed before the rows are allocated.
        fields["rows"] = [row_group.copy() for row_group in fields["rows"]]
        fields["rows"] = decode_row_groups(fields["rows"])
    return Manifest(**fields)


def read_manifest_digest(directory: Directory) -> str:
    """Return the digest of the manifest file in `directory`, or "" if there is none."""
    data = directory.read_bytes(MANIFEST_NAME)
    return "" if data is None else compute_digest(data)


def _read_encoded_manifest(directory: Directory) -> _EncodedManifest:
    data = directory.read_bytes(MANIFEST_NAME)
    if data is None:
        raise DermprepError(
            f"There is no dermprep store at {directory}. Check `store=`, or create one with `prep build`."
        )
    check_format_version(directory, _read_root_attributes(directory).get("format_version"), FORMAT_VERSION)
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        check_format_version(directory, envelope.format_version, FORMAT_VERSION)
        if compute_digest(envelope.content) == envelope.digest:
            return msgspec.json.decode(envelope.content, type=_EncodedManifest)
    except msgspec.DecodeError, UnicodeDecodeError:
        pass
    raise CorruptStoreError(
        f"{directory.get_location(MANIFEST_NAME)} is damaged. Restore it from a copy, or build into a new `store=`."
    )


def _read_root_attributes(directory: Directory) -> dict[str, Any]:
    try:
        return dict(msgspec.json.decode(directory.read_bytes("zarr.json") or b"")["attributes"])
    except msgspec.DecodeError, ValueError, KeyError, TypeError:
        return {}  # the next build regenerates the file from the manifest
