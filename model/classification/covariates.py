"""Table columns as classifier inputs: reading them, rejecting those that restate the label, and encoding them."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from dermprep.model.data.samples import MAX_NUMERIC_CATEGORY_COUNT, read_column
from dermprep.pipeline.csv_io import MISSING_VALUES
from dermprep.pipeline.datasets.names import is_unknown_label, normalize_label
from dermprep.pipeline.datasets.pairing import Entry, Listing
from dermprep.pipeline.datasets.spec import NONE, SourceOptions
from dermprep.pipeline.datasets.tables.detection import detect_tables
from dermprep.pipeline.datasets.tables.join import RowMatcher, join_tables
from dermprep.pipeline.datasets.tables.parsing import load_tables
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.source_files import locate_file
from dermprep.pipeline.store.index import convert_column
from dermprep.pipeline.store.reader import Store

MAX_CATEGORY_COUNT = 100
MAX_Z_SCORE = 4  # inputs are clipped, so that one extreme value cannot determine a prediction
MAX_LABEL_INFORMATION = 0.8  # adjusted mutual information; a copy of a binary label with 3% errors has 0.8
MIN_COMPARED_ROW_COUNT = 8  # the smallest study that can be fitted; fewer rows often match by chance
_NO_ROLES = dict.fromkeys(("label", "group", "split", "mask"), NONE)

# By column name: floats with NaN for a missing value, or casefolded strings with "" for a missing value.
type CovariateValues = dict[str, np.ndarray]


class Covariate(Struct, kw_only=True):
    """The encoding of one column: a z-score, or centered one-hot indicators of `categories`."""

    name: str
    categories: list[str] | None = None  # None for a numeric column
    mean: list[float]  # of each encoded column, over the training images that have a value
    std: float = 1.0

    @classmethod
    def fit(cls, name: str, values: np.ndarray) -> Self:
        present = values[~_find_missing(values)]
        if values.dtype != float:
            categories, counts = np.unique(present, return_counts=True)
            return cls(name=name, categories=categories.tolist(), mean=(counts / max(len(present), 1)).tolist())
        if not len(present):
            return cls(name=name, mean=[0.0])
        return cls(name=name, mean=[float(present.mean())], std=float(present.std()) if np.ptp(present) else 1.0)

    def find_imputed(self, values: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `values` that are missing, or are a category outside the training set."""
        return np.isnan(values) if self.categories is None else ~np.isin(values, self.categories)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return (images, columns) floats. An imputed value is encoded as the training mean, which is 0."""
        columns = values[:, None] if self.categories is None else values[:, None] == np.array(self.categories, str)
        z_scores = ((columns - np.array(self.mean)) / self.std).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        return np.where(self.find_imputed(values)[:, None], 0, z_scores)


class CovariateEncoder(Struct):
    """Encodes covariates with the statistics of a training set.

    There is no indicator of missing values, because whether a value was recorded often depends on the diagnosis.
    """

    covariates: list[Covariate]

    @classmethod
    def fit(cls, values: CovariateValues) -> Self:
        return cls([Covariate.fit(name, column) for name, column in values.items()])

    @property
    def feature_names(self) -> list[str]:
        """The name of each encoded column."""
        return [
            name
            for item in self.covariates
            for name in ([item.name] if item.categories is None else [f"{item.name}: {x}" for x in item.categories])
        ]

    def encode(self, values: CovariateValues) -> np.ndarray:
        """Return the (images, encoded columns) floats. There must be at least one covariate."""
        return np.hstack([covariate.encode(values[covariate.name]) for covariate in self.covariates])

    def parse_columns(self, columns: Mapping[str, Sequence[str]], ids: Sequence[str]) -> CovariateValues:
        """Convert the text `columns` of the images `ids` to the types that they had in the training set."""
        return {
            item.name: _parse_column(item.name, columns[item.name], ids, is_numeric=item.categories is None)
            for item in self.covariates
        }

    def describe_unseen_categories(self, values: CovariateValues) -> list[str]:
        """Return a note for each covariate whose `values` have a category that the training set lacks."""
        notes = []
        for covariate in self.covariates:
            column = values[covariate.name]
            unseen = column[covariate.find_imputed(column) & ~_find_missing(column)].tolist()
            if unseen:
                notes.append(
                    f"{len(unseen)} images have a value of {covariate.name} that is not in the training set, and is "
                    f"treated as missing: {format_truncated_list(sorted(set(unseen)))}. "
                    f"The training set has {format_truncated_list(covariate.categories or [], 20)}."
                )
        return notes


def list_column_names(names: str | Sequence[str] | None) -> list[str]:
    """Return the distinct `names`. Each may be a comma-separated list."""
    texts = [names] if isinstance(names, str) else names or ()
    stripped_names = (name.strip() for text in texts for name in text.split(","))
    return list({name.casefold(): name for name in stripped_names if name}.values())


def read_covariates(store: Store, rows: Sequence[int], names: Sequence[str]) -> CovariateValues:
    """Return the columns `names` for `rows`. A column is numeric if most of its values are numbers."""
    ids = [store.ids[row] for row in rows]
    covariates = {}
    for name in names:
        texts = read_column(store, rows, name)
        present = [text for text in texts if not _is_missing(text)]
        if not present:
            raise DermprepError(f"`covariates={name!r}` has no value for any labeled image of {store}.")
        number_flags = [_is_number(text) for text in present]
        has_many_values = len(set(present)) > MAX_NUMERIC_CATEGORY_COUNT  # grades such as 1, 2 and 3a are categories
        is_numeric = all(number_flags) or (has_many_values and np.mean(number_flags) > 0.5)
        covariates[name] = _parse_column(name, texts, ids, bool(is_numeric))
        category_count = len({text.casefold() for text in present})
        if not is_numeric and category_count > min(MAX_CATEGORY_COUNT, max(len(present) / 2, 2)):
            raise DermprepError(
                f"`covariates={name!r}` has {category_count} categories in {len(present)} images, like an identifier "
                "or free text. Omit it, or merge its categories."
            )
    return covariates


def check_covariates(values: CovariateValues, labelings: Sequence[np.ndarray], group_ids: np.ndarray) -> None:
    """Raise if a column of `values` restates one of `labelings`, each of which has a class for each image.

    That is so if either nearly determines the other: the column may recode, subdivide or merge the classes.
    """
    for name, column in values.items():
        for labels in labelings:
            is_present = ~_find_missing(column)
            max_count = max(MAX_NUMERIC_CATEGORY_COUNT, len(np.unique(labels)))
            is_continuous = column.dtype == float and len(np.unique(column[is_present])) > max_count
            categories = is_present if is_continuous else column
            codes = [np.unique(array, return_inverse=True)[1] for array in (categories, labels, group_ids)]
            rows = np.column_stack(codes)
            if max(map(_compute_label_information, (rows, rows[is_present]))) >= MAX_LABEL_INFORMATION:
                raise DermprepError(
                    f"`covariates={name!r}` restates the label: one nearly determines the other, so the metrics would "
                    "be meaningless. Omit it."
                )


def read_covariate_table(
    path: StrPath, entries: Sequence[Entry], names: Sequence[str]
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return the text of the columns `names` for `entries`, and by id the error of each image with no valid row."""
    location = resolve_location(path)
    file = locate_file(location, os.path.basename(location))
    if file.is_missing:
        raise DermprepError(f"`table={str(path)!r}` does not exist.")
    tables = load_tables(file, _NO_ROLES)
    matcher = RowMatcher(entries)
    specs = detect_tables(tables, matcher, _NO_ROLES, SourceOptions(), has_known_schema=False)
    if not specs:
        raise DermprepError(
            f"No column of `table={str(path)!r}` names the images. Add a column image with their ids, such as "
            f"{entries[0].id}."
        )
    listing = Listing(list(entries))
    tables_by_name = {table.name: table for table in tables}
    join_tables(listing, [(tables_by_name[spec.name], spec) for spec in specs], matcher, {})
    columns = {normalize_label(name): column for name, column in listing.metadata.items()} | listing.metadata
    if missing_names := [name for name in names if not {name, normalize_label(name)} & columns.keys()]:
        raise DermprepError(
            f"`table={str(path)!r}` has no column {format_truncated_list(missing_names)}, which the classifier needs. "
            f"It has {format_truncated_list(listing.metadata, 20) or 'only the image ids'}."
        )
    errors = {entry.id: entry.table_error for entry in entries if entry.table_error}
    errors |= dict.fromkeys(listing.images_without_row, f"it has no row in {file.name}")
    return {name: columns.get(name) or columns[normalize_label(name)] for name in names}, errors


def _compute_label_information(rows: np.ndarray) -> float:
    """Return the chance-adjusted mutual information of a column and the label, relative to the smaller entropy.

    `rows` has the codes of each image's value, label and group. A group's repeated rows count once.
    """
    from sklearn.metrics import adjusted_mutual_info_score

    values, labels, _ = np.unique(rows, axis=0).T
    counts = [len(np.unique(codes)) for codes in (values, labels)]
    if len(values) < MIN_COMPARED_ROW_COUNT or min(counts) < 2 or max(counts) > len(values) / 2:
        return 0.0
    return adjusted_mutual_info_score(labels, values, average_method="min")


def _parse_column(name: str, texts: Sequence[str], ids: Sequence[str], is_numeric: bool) -> np.ndarray:
    values = ["" if _is_missing(text) else text for text in texts]
    if not is_numeric:
        return np.array([value.casefold() for value in values], str)
    for image_id, value in zip(ids, values, strict=True):
        if value and not _is_number(value):
            raise DermprepError(
                f"The covariate {name} is numeric, but is {value!r} for {image_id}. Write a number or a blank."
            )
    return convert_column(values) if any(values) else np.full(len(values), np.nan)


def _is_number(text: str) -> bool:
    value = convert_column([text])
    return value.dtype == float and bool(np.isfinite(value[0]))


def _is_missing(text: str) -> bool:
    """Symbols such as + and numbers such as -1 are values, although `is_unknown_label` accepts them."""
    return text in MISSING_VALUES or text == "?" or (text[0].isalpha() and is_unknown_label(text))


def _find_missing(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype == float else values == ""
