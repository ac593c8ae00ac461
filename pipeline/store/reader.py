"""Read access to a store. Every value is verified against its digest in the manifest."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dermprep.pipeline.csv_io import encode_csv
from dermprep.pipeline.datasets.names import SPLIT_ALIASES
from dermprep.pipeline.errors import CorruptStoreError, DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import Directory, StrPath
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.masks.spec import IGNORE_INDEX
from dermprep.pipeline.outputs.preprocess import Preprocessing
from dermprep.pipeline.outputs.registry import BUILT_IN, CLASS_MASKS, MASK, RGB, parse_channels
from dermprep.pipeline.outputs.spec import PAD, ArraySpec
from dermprep.pipeline.progress import logger
from dermprep.pipeline.store.index import assign_unique_names
from dermprep.pipeline.store.manifest import load_manifest
from dermprep.pipeline.store.shards import ShardReader, decode_value

if TYPE_CHECKING:
    from dermprep.pipeline.images.frame import Frame


def open_store(path: StrPath) -> Store:
    """Open a store for reading.

    Parameters
    ----------
    path
        The store's path or fsspec URL.

    Returns
    -------
    Store
        A snapshot of the store's rows. Values are read on demand.

    Examples
    --------
    >>> store = open_store("cache/isic.zarr")
    >>> store.read_rows("sa", store.select("train")[:2]).shape
    (2, 3, 128, 128)
    """
    return Store(path)


class Store:
    """A read-only snapshot of a store. It holds no open file, so it can be forked and pickled.

    Parameters
    ----------
    path
        The store's path or fsspec URL.

    Attributes
    ----------
    rows : list of Row
        ``rows[i]`` has the id, split, label, group and native size of the image in row i of every array.
    parameters : Parameters
        The parameters with which the store was built, such as ``size``.
    outputs : dict of str to ArraySpec
        The version, dtype and row shape of each stored array, by name.

    Examples
    --------
    >>> store = Store("cache/isic.zarr")
    >>> store.parameters.size, store.outputs["rgb"].shape
    (128, (3, 128, 128))
    """

    def __init__(self, path: StrPath) -> None:
        self.directory = Directory(path)
        self.manifest = load_manifest(self.directory)
        self.parameters = self.manifest.parameters
        self.outputs = self.manifest.outputs
        self.rows = self.manifest.rows
        self._readers = {
            name: ShardReader(self.directory, name, spec, len(self)) for name, spec in self.outputs.items()
        }

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.directory)

    @cached_property
    def ids(self) -> list[str]:
        """The image id of every row, ready or not."""
        return [row.id for row in self.rows]

    @cached_property
    def ready(self) -> list[bool]:
        """For each row, whether it has all required outputs."""
        return self.manifest.get_ready_flags()

    @property
    def channels(self) -> list[str]:
        """The names of the arrays that can be the input of a network."""
        return [name for name, spec in self.outputs.items() if spec.is_channel]

    @property
    def preprocessing(self) -> Preprocessing:
        """The parameters and output versions with which the channels were computed."""
        return Preprocessing(self.parameters, self.manifest.specs)

    def select(self, split: str = "all", *, masked: bool = False, needs: Sequence[str] = ()) -> list[int]:
        """Return the indices of the ready rows of a split.

        Parameters
        ----------
        split
            ``train``, ``validation``, ``test`` or ``all``.
        masked
            Select only the rows that have a ground-truth mask.
        needs
            Optional outputs, such as custom channels, that each selected row must have too.

        Returns
        -------
        list of int
            Row indices in ascending order.

        Raises
        ------
        DermprepError
            If no build has finished the store, or the outputs in `needs`.

        Examples
        --------
        >>> store = open_store("cache/isic.zarr")
        >>> {store.rows[index].split for index in store.select("test", masked=True)}
        {'test'}
        """
        if split != "all" and split not in SPLIT_ALIASES:
            raise DermprepError(f"There is no split {split!r}. Choose train, validation, test or all.")
        self.require_outputs(needs)
        output_names = self.manifest.required_outputs.union(needs)
        self._require_complete_build(output_names)
        return [
            index
            for index, row in enumerate(self.rows)
            if (split == "all" or row.split == SPLIT_ALIASES[split])
            and row.is_ready(output_names)
            and (row.has_mask or not masked)
        ]

    def read(self, name: str, row: int | str) -> Any:
        """Return one image's value of an array.

        Parameters
        ----------
        name
            The array's name, such as ``rgb`` or ``mask``.
        row
            A row index or an image id.

        Returns
        -------
        numpy.ndarray or str
            Read-only, in the stored dtype. A channel has shape (S, S) or (C, S, S), where S is the store's size.

        Raises
        ------
        DermprepError
            If the value has not been built, or does not match its digest.

        Examples
        --------
        >>> store = open_store("cache/isic.zarr")
        >>> store.read("gray", store.ids[0]).shape
        (128, 128)
        """
        spec = self._get_spec(name)
        return decode_value(self._read_bytes(name, self.get_row_index(row) if isinstance(row, str) else row), spec)

    def read_rows(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """Return several rows of a numeric array.

        Parameters
        ----------
        name
            The array's name.
        rows
            N row indices, in any order.

        Returns
        -------
        numpy.ndarray
            Shape (N, ...), in the stored dtype.

        Examples
        --------
        >>> open_store("cache/isic.zarr").read_rows("mask", [2, 0]).shape
        (2, 128, 128)
        """
        spec = self._get_spec(name)
        values = np.empty((len(rows), *spec.shape), spec.dtype)
        buffer = values.reshape(-1).view(np.uint8).data
        row_bytes = len(buffer) // max(len(rows), 1)
        for index, row_index in enumerate(rows):
            buffer[index * row_bytes : (index + 1) * row_bytes] = self._read_bytes(name, row_index)
        return values

    def read_image(self, row_index: int) -> np.ndarray:
        """Return a row's `rgb` as uint8 of shape (S, S, 3)."""
        return np.moveaxis(self.read(RGB, row_index), 0, 2)

    def read_class_masks(self, row_indices: Sequence[int]) -> np.ndarray:
        """Return the ground truth of several rows, for each class.

        Parameters
        ----------
        row_indices
            N row indices, in any order.

        Returns
        -------
        numpy.ndarray
            uint8 of shape (N, K, S, S): 1 on a class, 255 on ignore pixels and padding, and 0 elsewhere. K is 1 for
            binary masks.

        Examples
        --------
        >>> open_store("cache/isic.zarr").read_class_masks([2, 0]).shape
        (2, 1, 128, 128)
        """
        if CLASS_MASKS in self.outputs:
            return self.read_rows(CLASS_MASKS, row_indices)
        masks = self.read_rows(MASK, row_indices)[:, None]
        if self.parameters.aspect == PAD:
            for mask, frame in zip(masks, map(self.get_frame, row_indices), strict=True):
                mask[:] = frame.add_padding(frame.remove_padding(mask), IGNORE_INDEX)
        return masks

    def get_frame(self, row_index: int) -> Frame:
        """Return the crop and the padding of a built row."""
        row = self.rows[row_index]
        return self.parameters.create_frame(row.height, row.width, row.crop)

    def get_row_index(self, image_id: str) -> int:
        if image_id not in self._row_indices:
            raise DermprepError(
                f"{self} has no image {image_id!r}. Its ids are like {format_truncated_list(self.ids[:3])}."
            )
        return self._row_indices[image_id]

    def get_metadata(self, row_indices: Sequence[int], reserved_names: Collection[str] = ()) -> dict[str, list[str]]:
        """Return the tables' other columns for `row_indices`. A column named like `reserved_names` gets a prefix."""
        columns = self.manifest.metadata
        return {
            name: [columns[column_name][index] for index in row_indices]
            for column_name, name in assign_unique_names(columns, reserved_names).items()
        }

    def encode_table(
        self, row_indices: Sequence[int], header: Sequence[str], records: Iterable[Sequence[object]]
    ) -> bytes:
        """Return a CSV file of `records`, one for each of `row_indices`, with the metadata columns appended."""
        metadata = self.get_metadata(row_indices, header)
        extended_records = ([*record, *values] for record, *values in zip(records, *metadata.values(), strict=True))
        return encode_csv([*header, *metadata], extended_records)

    def compute_input_digest(self, row_indices: Iterable[int]) -> str:
        """Digest the image files of `row_indices`, for the provenance of an output."""
        return compute_value_digest([self.rows[index].file_digest for index in row_indices])

    def require_outputs(self, names: Sequence[str]) -> None:
        """Raise unless the store has the outputs `names`. The message gives the command that adds them."""
        if missing := [name for name in names if name not in self.outputs]:
            raise DermprepError(self.format_missing_outputs(missing))

    def format_missing_outputs(self, missing: Sequence[str]) -> str:
        """Return the message that the store lacks the outputs `missing`, with the command that adds them."""
        channels = ", ".join(self.channels)
        command = f"prep build --dataset {self.parameters.dataset} --store {shlex.quote(str(self))}"
        if unknown := [name for name in missing if name not in BUILT_IN]:
            return (
                f"{self} has no channel {unknown[0]!r}. Choose from {channels}; "
                f"or, if it is a custom channel, add it with `{command} --channel MODULE:FUNCTION`."
            )
        return (
            f"{self} does not keep {format_truncated_list(missing, 9)}. Its channels are {channels}. "
            f"Add {'it' if len(missing) == 1 else 'them'} with `{command} --outputs {','.join(missing)}`."
        )

    def choose_channels(self, channels: str | Sequence[str]) -> tuple[str, ...]:
        """Parse `channels` with `parse_channels`, and raise unless each is a channel of this store."""
        names = parse_channels(channels)
        self.require_outputs(names)
        if invalid := [name for name in names if name not in self.channels]:
            raise DermprepError(
                f"{format_truncated_list(invalid)} is no channel. Choose from {', '.join(self.channels)}."
            )
        return names

    def get_failures(self, needs: Sequence[str] = ()) -> dict[str, str]:
        """Return, by id, why an image failed to build or has an error for one of the outputs in `needs`."""
        rows = (row for row in self.rows if (row.failure or row.error_items) and not row.removed)
        reasons = {row.id: row.failure or next(filter(None, map(row.errors.get, needs)), "") for row in rows}
        return {image_id: reason for image_id, reason in reasons.items() if reason}

    def warn_of_failures(self, needs: Sequence[str] = ()) -> None:
        """Log the images that failed to build, are in no split, or have an error for an output in `needs`."""
        ids = [
            row.id
            for row in self.rows
            if row.failure or row.exclusion_reason or (row.error_items and row.errors.keys() & needs)
        ]
        if ids:
            logger.warning(
                "%s is incomplete: %d failed to build and are excluded: %s", self, len(ids), format_truncated_list(ids)
            )

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {image_id: index for index, image_id in enumerate(self.ids)}

    def _require_complete_build(self, output_names: frozenset[str]) -> None:
        """Raise unless each usable row has a final split, and a value or an error for each of `output_names`."""
        rows = [row for row in self.rows if not (row.removed or row.failure or row.exclusion_reason)]
        unbuilt_count = sum(
            not row.is_split_final or not (output_names <= row.outputs or output_names <= {*row.outputs, *row.errors})
            for row in rows
        )
        if unbuilt_count:
            hint = " with its custom channels" if output_names - BUILT_IN.keys() else ""
            raise DermprepError(
                f"{self} is incomplete: {unbuilt_count} of {len(rows)} images are not built yet. "
                f"Run `prep build`{hint} to finish it, or wait for the build that is running."
            )

    def _get_spec(self, name: str) -> ArraySpec:
        if name not in self.outputs:
            self.require_outputs([name])
        return self.outputs[name]

    def _read_bytes(self, name: str, row_index: int) -> bytes:
        row = self.rows[row_index]
        if name not in row.outputs:
            raise DermprepError(f"{name} of {row.id} is not ready in {self}. `prep status` gives the reason.")
        data = self._readers[name].read_row(row_index % len(self.rows), row.get_digest(name))
        if data is None:
            raise CorruptStoreError(
                f"{name} of {row.id} in {self} is damaged, or a build has changed it since the store was opened. "
                f"Run `prep status --verify --store {self}`, then `prep build` to repair it."
            )
        return data
