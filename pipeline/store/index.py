"""The files derived from the manifest: Zarr's metadata, and the one-dimensional index arrays.

The index arrays are `id`, `ready` and the like, and one array for each other column of the source's tables.
NumPy and zarr are imported only to write them.
"""

import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import msgspec

from dermprep import __version__
from dermprep.pipeline.csv_io import MISSING_VALUES
from dermprep.pipeline.filesystem import Directory
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.locking import LockCheck
from dermprep.pipeline.outputs.registry import BUILT_IN
from dermprep.pipeline.outputs.spec import ArraySpec
from dermprep.pipeline.store.manifest import BLOCK_SIZE, Manifest, save_manifest

if TYPE_CHECKING:
    import numpy as np

ROWS_PER_CHUNK = 8192
MAX_NAME_BYTES = 255  # of a directory name, in UTF-8
_STRING_FIELDS = ("id", "split", "label", "group")
_RESERVED_NAMES = (*_STRING_FIELDS, "ready", "has_mask", "native_height", "native_width", "row", "y", "x")
_CROP_NAMES = ("crop_top", "crop_left", "crop_bottom", "crop_right")
# It does not match an id such as 007, an integer too long for a float, or the ambiguous 1,234.
_NUMBER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,14})(\.\d*|,\d{1,2})?([eE][-+]?\d{1,3})?|[-+]?\.\d+")


class IndexWriter:
    """Writes `manifest` and the files derived from it. `check_lock` raises if the store's lock has been lost."""

    def __init__(self, directory: Directory, manifest: Manifest, check_lock: LockCheck) -> None:
        self.directory = directory
        self.manifest = manifest
        self.check_lock = check_lock
        self._written_digests: dict[str, str] = {}

    def commit_manifest(self, *, flags_only: bool = False, final: bool = False) -> None:
        """Save the manifest, and then update the derived files.

        Parameters
        ----------
        flags_only
            Only rows' readiness has changed since the last commit, so skip the string arrays and Zarr's metadata.
        final
            This is the build's last commit, so record the digests of the derived files and delete obsolete arrays.
        """
        self.check_lock()
        manifest = self.manifest
        array_names = {} if flags_only else _get_column_array_names(manifest)
        manifest.column_arrays = sorted({*manifest.column_arrays, *array_names.values()})
        if final:
            self._delete_column_arrays(set(manifest.column_arrays) - {*array_names.values(), *manifest.outputs})
        files = _render_files(manifest, flags_only, array_names)
        digests = {key: compute_digest(files[key]) for key in sorted(files)}
        manifest.index_digests = digests if final else {}
        save_manifest(self.directory, manifest)
        # Chunks precede metadata, so that no shape includes unwritten rows. `ready` is the last chunk, the root last.
        for key in sorted(files, key=lambda key: (key == "zarr.json", key.endswith(".json"), "ready" in key)):
            if self._written_digests.get(key) != digests[key]:
                self.directory.write_bytes(key, files[key])
                self._written_digests[key] = digests[key]

    def _delete_column_arrays(self, names: set[str]) -> None:
        for name in names:
            for key in list(Directory(self.directory.get_location(name)).list_keys()):
                self.directory.delete_file(f"{name}/{key}")
            if not self.directory.remote:
                shutil.rmtree(self.directory.get_location(name), ignore_errors=True)
        self.manifest.column_arrays = [name for name in self.manifest.column_arrays if name not in names]


def is_index_current(directory: Directory, manifest: Manifest) -> bool:
    """Return whether the last build finished, and every derived file matches its digest in `manifest`."""
    return bool(manifest.index_digests) and all(
        compute_digest(directory.read_bytes(key) or b"") == digest for key, digest in manifest.index_digests.items()
    )


def assign_unique_names(
    column_names: Collection[str], reserved_names: Collection[str], as_arrays: bool = False
) -> dict[str, str]:
    """Map each column name to a unique name that is not in `reserved_names`, ignoring case.

    With `as_arrays`, each result is also a valid directory name. Stores record those, so they must never change.
    """
    used_names = {name.casefold() for name in reserved_names}
    names = {}
    for column_name in column_names:
        candidates = _generate_array_names(column_name) if as_arrays else _generate_prefixed_names(column_name)
        names[column_name] = next(name for name in candidates if name.casefold() not in used_names)
        used_names.add(names[column_name].casefold())
    return names


def convert_column(values: Sequence[str]) -> np.ndarray:
    """Return float64, with NaN for a missing value, if all other `values` are numbers. Otherwise return strings."""
    import numpy as np

    present_values = set(values) - MISSING_VALUES
    if not present_values or not all(map(_NUMBER_PATTERN.fullmatch, present_values)):
        return np.array(values, np.dtypes.StringDType())
    return np.array([np.nan if value in MISSING_VALUES else float(value.replace(",", ".")) for value in values])


def _generate_prefixed_names(name: str) -> Iterator[str]:
    return ("table_" * prefix_count + name for prefix_count in count())


def _generate_array_names(column_name: str) -> Iterator[str]:
    """Yield the prefixed names that fit in `MAX_NAME_BYTES`, then names that end in a digest of `column_name`."""
    stem = re.sub(r"\W+", "_", column_name).strip("_")[:60] or "column"
    yield from takewhile(lambda name: len(name.encode()) <= MAX_NAME_BYTES, _generate_prefixed_names(stem))
    # 50 characters of up to 4 bytes each leave room for the digest.
    yield from (f"{stem[:50]}_{compute_value_digest(column_name, attempt)}" for attempt in count())


def _get_column_array_names(manifest: Manifest) -> dict[str, str]:
    """Return the array name of each column in `manifest.metadata`, by column name."""
    output_names = [name + suffix for name in {*BUILT_IN, *manifest.outputs} for suffix in ("", "_ready", "_plane")]
    crop_names = _CROP_NAMES if manifest.parameters.transforms_image else ()
    return assign_unique_names(manifest.metadata, [*_RESERVED_NAMES, *crop_names, *output_names], as_arrays=True)


def _render_files(manifest: Manifest, flags_only: bool, array_names: Mapping[str, str]) -> dict[str, bytes]:
    """Return the content of each derived file, by key."""
    import zarr

    files: dict[str, Any] = {}
    root = zarr.create_group(zarr.storage.MemoryStore(files), attributes=_get_root_attributes(manifest))
    for name, values in sorted(_collect_index_arrays(manifest, flags_only, array_names).items()):
        root.create_array(
            name,
            data=values,
            chunks=(ROWS_PER_CHUNK,),
            compressors=[zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()],
            dimension_names=["row"],
            config={"write_empty_chunks": True},
        )
    if not flags_only:
        for name, spec in manifest.outputs.items():
            _create_output_array(root, name, spec, len(manifest.rows))
        with warnings.catch_warnings(action="ignore"):  # zarr warns that consolidation is not in the v3 specification
            zarr.consolidate_metadata(root.store)
    return {key: value.to_bytes() for key, value in files.items() if not (flags_only and key.endswith(".json"))}


def _collect_index_arrays(
    manifest: Manifest, flags_only: bool, array_names: Mapping[str, str]
) -> dict[str, np.ndarray]:
    import numpy as np

    rows = manifest.rows
    arrays = {"has_mask": np.array([row.has_mask for row in rows]), "ready": np.array(manifest.get_ready_flags())}
    for name in manifest.outputs.keys() - manifest.required_outputs:
        arrays[f"{name}_ready"] = arrays["ready"] & np.array([name in row.outputs for row in rows])
    for name in ("height", "width"):
        arrays[f"native_{name}"] = np.array([getattr(row, name) for row in rows], np.int32)
    if manifest.parameters.transforms_image:
        crops = np.array([row.crop or (0, 0, row.height, row.width) for row in rows], np.int32).reshape(-1, 4)
        arrays.update(zip(_CROP_NAMES, crops.T, strict=True))
    for name in () if flags_only else _STRING_FIELDS:
        arrays[name] = np.array([getattr(row, name) for row in rows], np.dtypes.StringDType())
    for column_name, name in array_names.items():
        arrays[name] = convert_column(manifest.metadata[column_name])
    return arrays


def _get_root_attributes(manifest: Manifest) -> dict[str, Any]:
    return {
        "format": "dermprep",
        "format_version": manifest.written_format_version,
        "dermprep_version": __version__,
        "coordinates": "id",  # the convention by which xarray makes an array a coordinate
        **msgspec.to_builtins(manifest.parameters),
        "versions": {name: spec.version for name, spec in manifest.outputs.items()},
    }


def _create_output_array(root: Any, name: str, spec: ArraySpec, row_count: int) -> None:
    """Add the metadata with which zarr reads the files of `store.shards` to the group `root`."""
    from zarr.codecs import BloscCodec, Crc32cCodec

    from dermprep.pipeline.store.shards import BLOSC_OPTIONS, STRING_DTYPE, get_item_size

    item_size = get_item_size(spec)
    blosc_options = dict[str, Any](BLOSC_OPTIONS)
    root.create_array(
        name,
        shape=(row_count, *spec.shape),
        dtype=str if spec.dtype == STRING_DTYPE else spec.dtype,
        chunks=(1, *spec.shape),
        shards={"shape": (BLOCK_SIZE, *spec.shape), "index_location": "start"},
        compressors=[
            BloscCodec(**blosc_options, typesize=item_size, shuffle="shuffle" if item_size > 1 else "noshuffle"),
            Crc32cCodec(),
        ],
        fill_value=float("nan") if spec.dtype.startswith("float") else None,
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=["row", *[[], [f"{name}_plane"], ["y", "x"], [f"{name}_plane", "y", "x"]][len(spec.shape)]],
    )
