"""`feature_table`: compute a store's handcrafted features, read them, and write them as CSV."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dermprep.pipeline.building.extend import MeasurementOptions, add_outputs, get_failure_reason, has_output
from dermprep.pipeline.building.plan import DaskClient
from dermprep.pipeline.datasets.names import is_melanoma
from dermprep.pipeline.datasets.pairing import MASK_ROLE
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.features.names import (
    BORDER_DISTANCE,
    CORRECTED_NAMES,
    HARMONIC_NAMES,
    INTUITIVE_NAMES,
    LOW_LEVEL_NAMES,
    MASK_SOURCES,
    STORED,
)
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.outputs.registry import BUILT_IN, FEATURES, PREDICTED_FEATURES
from dermprep.pipeline.predicted_masks import Prediction, find_predictions, require_one_model
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.provenance.outputs import write_output
from dermprep.pipeline.store.reader import Store, open_store

PREDICT_MASKS_HINT = "Write masks with `dermprep predict`, and pass their directory as `masks=`."


@dataclass
class FeatureTable:
    """The features of a store's N ready rows.

    Attributes
    ----------
    store : Store
        The store, opened after the features were computed.
    rows : list of int
        The N row indices.
    values : numpy.ndarray
        Shape (N, F), float64, with the columns of ``features.names.STORED``. NaN where nothing could be measured.
    predictions : dict
        The predicted mask of each row that was measured on one from `masks`, by row index.
    failed : dict of str to str
        Why a ready image could not be measured, by id.

    Examples
    --------
    >>> table = feature_table("cache/waterloo.zarr")
    >>> len(table.values) == len(table.rows), table.failed
    (True, {})
    """

    store: Store
    rows: list[int]
    values: np.ndarray
    predictions: dict[int, Prediction]
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def measured(self) -> np.ndarray:
        """Shape (N,), bool: whether each row has features."""
        return ~np.isnan(self.columns(INTUITIVE_NAMES[:1])[:, 0])

    @property
    def mask_sources(self) -> list[str]:
        """The origin of the mask on which each row was measured, or ""."""
        return get_mask_sources(self.values)

    @property
    def model_id(self) -> str:
        """The model that predicted the masks in `predictions`, or "" if there are none."""
        return next((prediction.record.model_id for prediction in self.predictions.values()), "")

    @property
    def version(self) -> str:
        """The version of the code that computed the features."""
        return self.store.outputs[PREDICTED_FEATURES if self.predictions else FEATURES].version

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """Return the values of some features.

        Parameters
        ----------
        names
            K names from ``features.names.STORED``.

        Returns
        -------
        numpy.ndarray
            Shape (N, K), float64.

        Examples
        --------
        >>> feature_table("cache/waterloo.zarr").columns(["colour_asymmetry", "structural_asymmetry"]).shape[1]
        2
        """
        return self.values[:, [STORED.index(name) for name in names]]

    def write(self, path: StrPath, low_level: bool = False, overwrite: bool = False) -> None:
        """Write the intuitive features as CSV, with a row for each image.

        The mean melanoma border is computed on the training split alone, so that no other label leaks into a column.

        Parameters
        ----------
        path
            The CSV file.
        low_level
            Add the color and texture statistics, with and without illumination correction.
        overwrite
            Replace `path` even if this function did not write it.
        """
        from dermprep.pipeline.features.intuitive import compute_border_distance

        rows = [self.store.rows[index] for index in self.rows]
        is_reference = np.array([row.split == "train" and is_melanoma(row.label) for row in rows]) & self.measured
        if not is_reference.any():
            logger.info("%s is left empty: the training split has no image labelled melanoma.", BORDER_DISTANCE)
        extra_names = (*LOW_LEVEL_NAMES, *CORRECTED_NAMES) if low_level else ()
        distances = compute_border_distance(self.columns(HARMONIC_NAMES), is_reference)
        features = np.column_stack([self.columns(INTUITIVE_NAMES), distances, self.columns(extra_names)]).tolist()
        header = ["id", "split", "label", "mask", *INTUITIVE_NAMES, BORDER_DISTANCE, *extra_names]
        records = (
            [row.id, row.split, row.label, mask_source, *values]
            for row, mask_source, values in zip(rows, self.mask_sources, features, strict=True)
        )
        content = self.store.encode_table(self.rows, header, records)
        input_digest = self.store.compute_input_digest(self.rows)
        write_output(path, content, "features", overwrite=overwrite, model_id=self.model_id, input_digest=input_digest)


def feature_table(
    store: StrPath,
    *,
    masks: StrPath | None = None,
    source: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> FeatureTable:
    """Return the features of a store's images. Those that the store lacks are computed and added to it.

    Parameters
    ----------
    store
        The store's path or fsspec URL.
    masks
        An output directory of `predict`. Its masks are used for the images that have no ground-truth mask.
    source
        The current location of the store's source, if it has moved.
    workers, scheduler, client, progress
        Where to compute, and where to report progress. See `build`.

    Returns
    -------
    FeatureTable

    Examples
    --------
    >>> bool(feature_table("cache/waterloo.zarr").measured.all())
    True
    """
    return compute_feature_table(store, MeasurementOptions(workers, scheduler, client, progress, source, masks))


def compute_feature_table(path: StrPath, options: MeasurementOptions, only_predicted: bool = False) -> FeatureTable:
    """As `feature_table`. With `only_predicted`, `options.masks` is used for all images, and no ground truth."""
    masks = options.masks
    store = open_store(path)
    indices = store.select()
    store.warn_of_failures()
    matches = match_predictions(store, indices, masks) if masks else {}
    predictions = {index: match for index, match in matches.items() if only_predicted or not store.rows[index].has_mask}
    if masks and not predictions:
        logger.warning("`masks=` is not used: each image that has a mask in %s has a mask in the store too.", masks)
    other_indices = dict.fromkeys([] if only_predicted else [index for index in indices if index not in predictions])
    other_rows = (store.rows[index] for index in other_indices)
    if not predictions and not any(MASK_ROLE in row.roles or FEATURES in row.outputs for row in other_rows):
        raise DermprepError(f"No image in {store} has a mask. {PREDICT_MASKS_HINT}")
    add_outputs(store.directory, [BUILT_IN[FEATURES]], other_indices, options)
    add_outputs(store.directory, [BUILT_IN[PREDICTED_FEATURES]], predictions, options)

    store = open_store(path)
    table = FeatureTable(store, indices, np.full((len(indices), len(STORED)), np.nan), predictions)
    unmeasured_ids = defaultdict(list)  # by reason
    for index, values in zip(indices, table.values, strict=True):
        row = store.rows[index]
        name = PREDICTED_FEATURES if index in predictions else FEATURES
        if index not in predictions and index not in other_indices:
            unmeasured_ids[f"no mask in {masks} that was predicted from them"].append(row.id)
        elif not has_output(row, name, predictions.get(index)):
            table.failed[row.id] = get_failure_reason(row, name)
            unmeasured_ids[f"an error ({table.failed[row.id]})"].append(row.id)
        else:
            values[:] = store.read(name, index)
            if np.isnan(values[1]):
                unmeasured_ids["no mask" if np.isnan(values[0]) else "an empty or tiny mask"].append(row.id)
    if not any(table.mask_sources):
        hint = f" {PREDICT_MASKS_HINT}" if "no mask" in unmeasured_ids else ""
        raise DermprepError(
            f"No image in {store} could be measured: they have {format_truncated_list(unmeasured_ids, 1)}.{hint}"
        )
    for reason, ids in unmeasured_ids.items():
        logger.warning("%d images have %s, and so no features: %s", len(ids), reason, format_truncated_list(ids, 20))
    return table


def get_mask_sources(values: np.ndarray) -> list[str]:
    """Return the origin of the mask behind each row of the stored features `values`, or "" if there was none."""
    return ["" if np.isnan(code) else MASK_SOURCES[int(code)] for code in values[:, 0]]


def match_predictions(store: Store, row_indices: Sequence[int], directory: StrPath) -> dict[int, Prediction]:
    """Return the mask in `directory` that was predicted from each row's image file, matched by content digest."""
    predictions_by_digest = find_predictions(resolve_location(directory))
    candidates = {index: predictions_by_digest.get(store.rows[index].file_digest, []) for index in row_indices}
    model_ids = {mask.file.name: mask.record.model_id for masks in candidates.values() for mask in masks}
    require_one_model(directory, model_ids)
    matches = {
        index: max(masks, key=lambda mask: mask.file.name.startswith(f"{store.ids[index]}_"))  # for duplicate images
        for index, masks in candidates.items()
        if masks
    }
    if not matches:
        raise DermprepError(
            f"The masks in {directory} were predicted from other images than those of {store}. {PREDICT_MASKS_HINT}"
        )
    return matches
