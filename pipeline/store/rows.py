"""The manifest's record of one image, and the columnar encoding of those records.

A store may have 400,000 rows, all in memory. A `Row` therefore keeps its digests packed, shares the tuples and sets of
names with other rows, and creates mappings on access.

Format 2 stores the rows in row groups, and each row group by column. A column is dictionary-encoded: its distinct
values, then each row's index into them. The indices are omitted if all values are equal or all differ. A repeated value
is thus decoded once and shared in memory. A column that a file lacks has its field's default in every row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from types import MappingProxyType
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from dermprep.pipeline.datasets.groups import get_group_keys
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, Entry

DIGEST_BYTES = 8
ROW_GROUP_SIZE = 8192


class FileState(Struct, array_like=True, frozen=True, gc=False):
    """The content digest and the signature of a source file when it was last read. Both are empty until then."""

    digest: str = ""
    signature: str = ""


class Row(Struct, gc=False):
    """One image of a store. Each field's encoded name is a key in the manifest file, and must not change.

    `files`, `output_digests` and `errors` return read-only mappings: assign a new mapping to change one.
    """

    id: str
    split: str = ""
    # An automatically assigned split becomes final once the image has been checked for duplicates.
    is_split_final: bool = field(default=False, name="settled")
    label: str = ""
    group: str = ""
    # The keys of all its groups, if `group` alone does not determine them.
    explicit_group_keys: tuple[str, ...] = field(default=(), name="ties")
    path: str = ""  # its relative path, if `id` is an abbreviation of that
    height: int = 0
    width: int = 0
    has_mask: bool = False
    # How the lesion was identified in the mask file. Empty if it is unambiguously the bright part.
    mask_polarity: str = field(default="", name="shade")
    # Whether the mask was found to match the EXIF-transposed or the stored pixels.
    mask_orientation: str = field(default="", name="drawn_on")
    perceptual_hash: str = field(default="", name="sketch")
    stale_reason: str = field(default="", name="stale")  # why outputs were invalidated
    failure: str = ""  # why a required output cannot be computed
    # The files' content causes `failure`, so the row is retried only when they change.
    is_failure_permanent: bool = field(default=False, name="final")
    exclusion_reason: str = field(default="", name="left_out")  # why it is in no split
    removed: bool = False
    roles: tuple[str, ...] = ()  # of its files, sorted
    file_digests: str = ""  # space-separated, in the order of `roles`
    signatures: str = ""  # likewise
    outputs: frozenset[str] = frozenset()  # the names of those that are current
    packed_digests: bytes = field(default=b"", name="digests")  # of the outputs' values, by sorted name
    error_items: tuple[tuple[str, str], ...] = field(default=(), name="faults")
    mask_values: str = ""  # the distinct values in its mask file, if they are few, for validation across the source
    crop: tuple[int, ...] = ()  # the top, left, bottom and right of the stored part of the image, unless that is all
    is_mask_accepted: bool = False  # with `has_mask`: it is an unedited prediction that a review accepted

    @property
    def files(self) -> Mapping[str, FileState]:
        """The state of each source file, by role."""
        states = map(FileState, self.file_digests.split(" "), self.signatures.split(" "), strict=True)
        return MappingProxyType(dict(zip(self.roles, states, strict=False)))

    @files.setter
    def files(self, files: Mapping[str, FileState]) -> None:
        self.roles = _intern_names(tuple(sorted(files)))
        self.file_digests = " ".join(files[role].digest for role in self.roles)
        self.signatures = " ".join(files[role].signature for role in self.roles)

    @property
    def output_digests(self) -> Mapping[str, str]:
        """The digest of each current output's values, by output name."""
        return MappingProxyType({name: self.get_digest(name) for name in _get_digest_slices(self.outputs)})

    @output_digests.setter
    def output_digests(self, digests: Mapping[str, str]) -> None:
        self.outputs = _intern_names(frozenset(digests))
        self.packed_digests = bytes.fromhex("".join(digests[name] for name in _get_digest_slices(self.outputs)))

    @property
    def errors(self) -> Mapping[str, str]:
        """The error message of each optional output that failed, by output name."""
        return MappingProxyType(dict(self.error_items))

    @errors.setter
    def errors(self, errors: Mapping[str, str]) -> None:
        self.error_items = tuple(errors.items())

    @property
    def file_digest(self) -> str:
        """The content digest of the image file."""
        return self.files[IMAGE_ROLE].digest

    @property
    def aspect_ratio(self) -> float:
        """The source image's height divided by its width."""
        return self.height / self.width

    @property
    def group_keys(self) -> tuple[str, ...]:
        return get_group_keys(self.group, self.explicit_group_keys)

    def is_ready(self, required_outputs: frozenset[str]) -> bool:
        return not (self.failure or self.exclusion_reason) and self.outputs >= required_outputs

    def has_same_signatures(self, entry: Entry) -> bool:
        """Return whether the signatures prove that `entry` has exactly the files that this row last read."""
        signatures = [entry.image.signature, *[mask.signature for mask in entry.masks]]
        return all(signatures) and " ".join(signatures) == self.signatures

    def get_digest(self, output_name: str) -> str:
        return self.packed_digests[_get_digest_slices(self.outputs)[output_name]].hex()

    def set_file_state(self, role: str, state: FileState) -> None:
        self.files = {**self.files, role: state}

    def record_error(self, output_names: Iterable[str], message: str) -> None:
        self.errors = {**self.errors, **dict.fromkeys(output_names, message)}

    def record_outputs(self, digests: Mapping[str, str]) -> None:
        """Mark the outputs in `digests` as current, and clear their errors."""
        self.output_digests = {**self.output_digests, **digests}
        self.errors = {name: message for name, message in self.error_items if name not in digests}

    def invalidate_outputs(self, output_names: Iterable[str], reason: str) -> None:
        """Drop the outputs `output_names` and their errors, and clear the row's failure."""
        names = set(output_names)
        if names & self.outputs:
            self.output_digests = {name: digest for name, digest in self.output_digests.items() if name not in names}
            self.stale_reason = reason
        self.errors = {name: message for name, message in self.error_items if name not in names}
        self.failure = ""
        self.is_failure_permanent = False


_RowGroup = msgspec.defstruct(
    "_RowGroup",
    [
        (column.encode_name, tuple[list[column.type], list[int]], ((column.default,), ()))  # type: ignore[name-defined]
        for column in msgspec.structs.fields(Row)
    ],
)


class _Format1Mappings(Struct):
    """The fields of a format 1 row that `Row` holds in packed form."""

    files: dict[str, FileState] = {}
    digests: dict[str, str] = field(default_factory=dict, name="made")
    errors: dict[str, str] = {}


def encode_row_groups(rows: Sequence[Row]) -> Iterator[Raw]:
    """Yield the JSON of each `ROW_GROUP_SIZE` consecutive `rows`."""
    for start in range(0, len(rows), ROW_GROUP_SIZE):
        columns = zip(*map(msgspec.structs.astuple, rows[start : start + ROW_GROUP_SIZE]), strict=True)
        yield Raw(msgspec.json.encode(_RowGroup(*map(_encode_column, columns)), order="deterministic"))


def decode_row_groups(row_groups: list[Raw]) -> list[Row]:
    """Return the rows of `row_groups`. The list is emptied, so that each item is freed once it is decoded."""
    rows: list[Row] = []
    while row_groups:
        row_group: Any = msgspec.json.decode(row_groups.pop(0), type=_RowGroup)
        row_count = len(row_group.id[1] or row_group.id[0])
        columns = [_decode_column(values, indices, row_count) for values, indices in msgspec.structs.astuple(row_group)]
        rows += map(Row, *columns, strict=True)
    return rows


def decode_format1_rows(objects: Sequence[Raw]) -> list[Row]:
    """Return the rows of a format 1 manifest, which has one JSON object for each."""
    rows = list(map(msgspec.json.Decoder(Row).decode, objects))
    for row, mappings in zip(rows, map(msgspec.json.Decoder(_Format1Mappings).decode, objects), strict=True):
        row.files = mappings.files
        row.output_digests = mappings.digests
        row.errors = mappings.errors
    return rows


def _encode_column(column: Sequence[object]) -> tuple[list[object], list[int]]:
    values = list(dict.fromkeys(column))
    if len(values) in (1, len(column)):
        return values, []
    index_by_value = dict(zip(values, range(len(values)), strict=True))
    return values, list(map(index_by_value.__getitem__, column))


def _decode_column(values: list[Any], indices: list[int], row_count: int) -> Iterator[Any]:
    if indices:
        return map(values.__getitem__, indices)
    return repeat(values[0], row_count) if len(values) == 1 else iter(values)


@lru_cache(1024)
def _intern_names[Names](names: Names) -> Names:
    """Return one shared instance for all equal `names`."""
    return names


@lru_cache(1024)
def _get_digest_slices(output_names: frozenset[str]) -> dict[str, slice]:
    """Return each output's slice of `Row.packed_digests`, in sorted order."""
    return {name: slice(i * DIGEST_BYTES, (i + 1) * DIGEST_BYTES) for i, name in enumerate(sorted(output_names))}
