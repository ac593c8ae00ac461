"""Samples, each a row of a store, and reading their arrays and metadata columns."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from dermprep.pipeline.csv_io import MISSING_VALUES
from dermprep.pipeline.datasets.names import normalize_label
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.images.frame import Frame
from dermprep.pipeline.masks.rle import RunLengthMask
from dermprep.pipeline.masks.segmentation import Segmentation
from dermprep.pipeline.outputs.registry import NATIVE_CLASS_MASKS, NATIVE_MASK
from dermprep.pipeline.store.index import convert_column
from dermprep.pipeline.store.reader import Store
from dermprep.pipeline.store.rows import Row

MISSING_CATEGORY = "not given"
MAX_NUMERIC_CATEGORY_COUNT = 12  # a column with more distinct numbers, such as age, is binned into quartiles
MAX_SUBGROUP_COUNT = 100
_BUILT_IN_COLUMNS = ("label", "split", "group")


class Sample(NamedTuple):
    """One image: a store, and the index of its row."""

    store: Store
    row: int

    @property
    def record(self) -> Row:
        """The row's entry in the store's manifest."""
        return self.store.rows[self.row]

    @property
    def frame(self) -> Frame:
        """The image's crop and padding."""
        return self.store.get_frame(self.row)

    def read_output(self, name: str) -> Any:
        """Return the stored value of the output `name`."""
        return self.store.read(name, self.row)

    def read_native_mask(self) -> RunLengthMask:
        """Return the ground-truth mask at the source image's resolution."""
        return RunLengthMask.from_text(self.read_output(NATIVE_MASK))

    def read_segmentation(self, native: bool = True) -> Segmentation:
        """Return the classes and ignore pixels of the whole source image, at its resolution or else at (S, S)."""
        if NATIVE_CLASS_MASKS in self.store.outputs:
            segmentation = Segmentation.from_text(self.read_output(NATIVE_CLASS_MASKS))
        else:
            segmentation = Segmentation.from_masks([self.read_native_mask()])
        return segmentation if native else self.resize_to_store(segmentation)

    def resize_to_store(self, segmentation: Segmentation) -> Segmentation:
        """Resize a `segmentation` of the whole source image to (S, S), as the store resizes masks."""
        parameters = self.store.parameters
        size = parameters.size
        return Segmentation.from_array(
            segmentation.to_resized_array(size, size, parameters.resample, parameters.target_classes.overlap)
        )


def create_samples(store: Store, rows: Iterable[int]) -> list[Sample]:
    """Return a sample for each index in `rows`."""
    return [Sample(store, row) for row in rows]


def select_scorable_samples(store: Store, split: str, channels: Sequence[str] = ()) -> list[Sample]:
    """Return the samples of `split` that have a mask and `channels`. Raises if there are none."""
    rows = store.select(split, masked=True, needs=channels)
    if not rows:
        raise DermprepError(
            f"{store} has no image with a mask in the split {split}. Pass another `split=`, or `split='all'`."
        )
    return create_samples(store, rows)


def read_values(samples: Sequence[Sample], name: str) -> np.ndarray:
    """Return the stored values of the output `name`, as (samples, ...)."""
    return _read_by_store(samples, lambda store, rows: store.read_rows(name, rows))


def read_class_masks(samples: Sequence[Sample]) -> np.ndarray:
    """Return the (samples, K, S, S) array of `Store.read_class_masks`."""
    return _read_by_store(samples, Store.read_class_masks)


def _read_by_store(samples: Sequence[Sample], read_rows: Callable[[Store, list[int]], np.ndarray]) -> np.ndarray:
    by_store = groupby(samples, key=lambda sample: sample.store)
    arrays = [read_rows(store, [sample.row for sample in consecutive]) for store, consecutive in by_store]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def compute_samples_digest(samples: Iterable[Sample], output_names: Sequence[str]) -> str:
    """Digest the ids of `samples` and their values of the named outputs."""
    records = (sample.record for sample in samples)
    return compute_value_digest([(record.id, [record.get_digest(name) for name in output_names]) for record in records])


def read_column(store: Store, rows: Sequence[int], name: str) -> list[str]:
    """Return the text of the metadata column `name` for `rows`. `name` may be in any case, with _ for a space."""
    columns = store.get_metadata(rows)
    if name not in columns:
        matches = [key for key in (*columns, *_BUILT_IN_COLUMNS) if normalize_label(key) == normalize_label(name)]
        if not matches:
            choices = format_truncated_list(list(dict.fromkeys([*_BUILT_IN_COLUMNS, *columns])), 40)
            raise DermprepError(
                f"{store} has no column {name!r}. Choose from {choices}; or join one with `prep build --table`."
            )
        name = matches[0]
    values = columns[name] if name in columns else [getattr(store.rows[row], name) for row in rows]
    return [value.strip() for value in values]


def categorize_values(values: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the category of each of a column's `values`, and all categories in order.

    3 and 3.0 are one category, as are II and ii. The last category is `MISSING_CATEGORY`.
    """
    numbers = convert_column(values)
    if numbers.dtype != float:
        spellings = {value.casefold(): value for value in sorted(values, reverse=True)}
        assigned = [MISSING_CATEGORY if value in MISSING_VALUES else spellings[value.casefold()] for value in values]
        return assigned, [*sorted(set(assigned) - {MISSING_CATEGORY}, key=str.casefold), MISSING_CATEGORY]
    present = np.sort(numbers[~np.isnan(numbers)])
    upper_bounds = np.unique(present)
    if len(upper_bounds) > MAX_NUMERIC_CATEGORY_COUNT:
        upper_bounds = np.unique(np.percentile(present, [25, 50, 75, 100], method="lower"))
    lower_bounds = [present[0], *present[np.searchsorted(present, upper_bounds[:-1], side="right")]]
    categories = [
        f"{low:.15g}" if low == high else f"{low:.15g} to {high:.15g}"
        for low, high in zip(lower_bounds, upper_bounds, strict=True)
    ]
    categories.append(MISSING_CATEGORY)
    return [categories[index] for index in np.searchsorted(upper_bounds, numbers)], categories  # NaN sorts last


def categorize_subgroups(store: Store, rows: Sequence[int], column_name: str) -> tuple[list[str], list[str]]:
    """Return the subgroup of each of `rows` by the column `column_name`, and all subgroups in display order."""
    subgroups, order = categorize_values(read_column(store, rows, column_name))
    value_count = len(order) - 1  # the last subgroup is for missing values
    if value_count > MAX_SUBGROUP_COUNT:
        raise DermprepError(f"`by={column_name!r}` has {value_count} values, over the limit of {MAX_SUBGROUP_COUNT}.")
    return subgroups, order
