"""A classifier's inputs: which of them it uses, and how they are computed for a store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from dermprep.model.classification.covariates import CovariateValues
from dermprep.model.embeddings.outputs import (
    GROUND_TRUTH_SOURCE,
    PREDICTION_SOURCE,
    SEGMENTER_FEATURES,
    SEGMENTER_SOURCE,
    Embedder,
    SegmenterReference,
    limit_worker_count,
)
from dermprep.model.embeddings.table import find_output_failures, read_output_or_nan
from dermprep.pipeline.building.extend import MeasurementOptions, RowPredictions, add_outputs
from dermprep.pipeline.datasets.pairing import MASK_ROLE
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.feature_tables import compute_feature_table, match_predictions
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.spec import Output
from dermprep.pipeline.store.reader import Store, open_store


class MaskOrigin(Struct, frozen=True):
    """The origin of the masks on which inputs were computed. A classifier is valid for only one."""

    source: str = "dataset"  # or "predicted", or "none" for whole images
    segmenter: str = ""  # the id of the model that predicted them

    def __str__(self) -> str:
        return "drawn masks" if self.source == "dataset" else f"masks predicted by segmenter {self.segmenter}"

    @property
    def is_known(self) -> bool:
        """False for predicted masks that do not record their model."""
        return bool(self.segmenter) or self.source != "predicted"


NO_MASKS = MaskOrigin("none")


@dataclass(frozen=True)
class Inputs:
    """A classifier's inputs. An image's row is NaN if it could not be computed. An unused array has 0 columns."""

    features: np.ndarray  # (images, stored features)
    embeddings: np.ndarray  # (images, dimensions)
    covariates: CovariateValues = field(default_factory=dict)
    logits: np.ndarray | None = None  # (images, targets), from a network that was trained on the targets

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, selection: np.ndarray) -> Inputs:
        return Inputs(
            self.features[selection],
            self.embeddings[selection],
            {name: values[selection] for name, values in self.covariates.items()},
            None if self.logits is None else self.logits[selection],
        )

    @property
    def is_valid(self) -> np.ndarray:
        """For each image, whether it was measured and embedded."""
        return ~np.isnan(self.features[:, 1:2]).any(axis=1) & np.isfinite(self.embeddings).all(axis=1)


@dataclass(frozen=True)
class StoreInputs:
    """The inputs of the ready `rows` of `store`."""

    store: Store
    rows: list[int]
    inputs: Inputs
    mask_origins: list[MaskOrigin | None]  # None for a row without a usable mask
    features_version: str  # "" if no features were measured
    failed: dict[str, str]  # by id, why a row could not be measured or embedded


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The image inputs of a classifier. Nothing else is computed."""

    uses_masks: bool  # if not, `embedder` embeds the whole image
    has_features: bool  # the handcrafted ones, which need masks
    embedder: Embedder | None = None
    segmenter: SegmenterReference | None = None

    def declare_outputs(self, store: Store | None = None) -> list[Output]:
        """Return the outputs that need only an image file: with `segmenter`, or with no masks. An embedding is last."""
        if not self.segmenter:
            return [self.embedder.declare_image_output(store)] if self.embedder else []
        mask_output, features_output = self.segmenter.declare_outputs()
        outputs = [mask_output, features_output] if self.has_features else [mask_output]
        return [*outputs, self.embedder.declare_lesion_output(SEGMENTER_SOURCE, store)] if self.embedder else outputs

    def load_store(self, location: StrPath, options: MeasurementOptions, only_predicted: bool = False) -> StoreInputs:
        """Read the inputs from the store at `location`, after computing those that it lacks.

        The masks are those of `segmenter`, if there is one. Otherwise they are the store's, and ``options.masks`` for
        an image without one. With `only_predicted`, ``options.masks`` is used for every image.
        """
        if self.uses_masks and not self.segmenter:
            return self._load_with_stored_masks(location, options, only_predicted)
        store = open_store(location)
        rows = store.select()
        store.warn_of_failures()
        if outputs := self.declare_outputs(store):
            add_outputs(store.directory, outputs, dict.fromkeys(rows), limit_worker_count(options))
            store = open_store(location)
        inputs = Inputs(
            read_output_or_nan(store, SEGMENTER_FEATURES, rows) if self.has_features else _create_nan_array(rows),
            read_output_or_nan(store, outputs[-1].name, rows) if self.embedder else _create_nan_array(rows),
        )
        origin = MaskOrigin("predicted", self.segmenter.identity) if self.segmenter else NO_MASKS
        origins = [origin if is_valid else None for is_valid in inputs.is_valid]
        version = store.outputs[SEGMENTER_FEATURES].version if self.has_features else ""
        failed = find_output_failures(store, [output.name for output in outputs], rows)
        return StoreInputs(store, rows, inputs, origins, version, failed)

    def _load_with_stored_masks(
        self, location: StrPath, options: MeasurementOptions, only_predicted: bool
    ) -> StoreInputs:
        if self.has_features:
            table = compute_feature_table(location, options, only_predicted)
            store, rows, predictions = table.store, table.rows, table.predictions
            features, version, failed = table.values, table.version, table.failed
            sources = np.where(table.measured, table.mask_sources, "").tolist()
        else:
            store = open_store(location)
            rows = store.select()
            store.warn_of_failures()
            matches = match_predictions(store, rows, options.masks) if options.masks else {}
            predictions = {row: mask for row, mask in matches.items() if only_predicted or not store.rows[row].has_mask}
            features, version, failed = _create_nan_array(rows), "", {}
            sources = [_get_mask_source(store, row, row in predictions, only_predicted) for row in rows]
        origins = [
            MaskOrigin(source, predictions[row].record.model_id if row in predictions else "") if source else None
            for row, source in zip(rows, sources, strict=True)
        ]
        embeddings = _create_nan_array(rows)
        if self.embedder:
            masked_rows = {row: predictions.get(row) for row, source in zip(rows, sources, strict=True) if source}
            embeddings, errors = _embed_lesions(store, rows, masked_rows, self.embedder, options)
            failed = errors | failed
        return StoreInputs(store, rows, Inputs(features, embeddings), origins, version, failed)


def has_masks(store: Store) -> bool:
    """Return whether any ready image of `store` has a ground-truth or a predicted mask."""
    return any(_get_mask_source(store, row) for row in store.select())


def select_mask_origin(origins: Sequence[MaskOrigin | None], store: Store) -> tuple[MaskOrigin, np.ndarray]:
    """Return the mask origin to fit on, and a boolean mask of the `origins` that equal it."""
    known_origins = {origin for origin in origins if origin and origin.is_known}
    if not known_origins:
        raise DermprepError(
            f"No image of {store} has a drawn mask that can be measured. "
            "To fit on predicted masks, pass a run as `segmenter=`."
        )
    selected_origin = known_origins.pop()
    return selected_origin, np.array([origin == selected_origin for origin in origins])


def check_mask_origins(origins: Mapping[str, MaskOrigin | None], expected: MaskOrigin, model_path: str) -> None:
    """Raise if any of `origins`, by image id, differs from the `expected` one of the classifier at `model_path`.

    Features shift with the mask style, by enough to miss many melanomas.
    """
    mismatches = {image_id: origin for image_id, origin in origins.items() if origin and origin != expected}
    if not mismatches:
        return
    origin = next(iter(mismatches.values()))
    if origin.source == "dataset" or (expected.segmenter and not origin.segmenter):
        remedy = "Predict masks with the run that it was fitted with, and pass their directory as `masks=`."
    else:
        remedy = "Predict masks for its labeled images with the same run, and fit it again with `masks=`."
    raise DermprepError(
        f"{model_path} was fitted on {expected}, and its scores are not valid for the "
        f"{origin if origin.is_known else 'predicted masks'} of {format_truncated_list(mismatches, 3)}. {remedy}"
    )


def _get_mask_source(store: Store, row: int, has_prediction: bool = False, only_predicted: bool = False) -> str:
    """Return the `MaskOrigin.source` of the mask to use for `row`, or "" if there is none."""
    if has_prediction or only_predicted:
        return "predicted" if has_prediction else ""
    if store.rows[row].has_mask:
        return "dataset"
    return "predicted" if MASK_ROLE in store.rows[row].roles else ""


def _embed_lesions(
    store: Store, rows: Sequence[int], masked_rows: RowPredictions, embedder: Embedder, options: MeasurementOptions
) -> tuple[np.ndarray, dict[str, str]]:
    """Return the lesion embeddings of `rows`, which are NaN except for `masked_rows`, and the errors by image id."""
    if not masked_rows:
        raise DermprepError(
            f"No image of {store} has a mask. Pass predicted `masks=`, or fit a classifier with `lesions=False`."
        )
    failed: dict[str, str] = {}
    drawn_rows = {row: prediction for row, prediction in masked_rows.items() if not prediction}
    predicted_rows = {row: prediction for row, prediction in masked_rows.items() if prediction}
    embeddings = _create_nan_array(rows)
    for mask_source, source_rows in ((GROUND_TRUTH_SOURCE, drawn_rows), (PREDICTION_SOURCE, predicted_rows)):
        if source_rows:
            output = embedder.declare_lesion_output(mask_source, store)
            add_outputs(store.directory, [output], source_rows, limit_worker_count(options))
            store = open_store(store.directory.location)
            values = read_output_or_nan(store, output.name, list(source_rows))
            failed |= find_output_failures(store, [output.name], list(source_rows))
            if not embeddings.size:
                embeddings = _create_nan_array(rows, values.shape[1])
            embeddings[np.searchsorted(rows, list(source_rows))] = values
    return embeddings, failed


def _create_nan_array(rows: Sequence[int], column_count: int = 0) -> np.ndarray:
    return np.full((len(rows), column_count), np.nan, np.float32)
