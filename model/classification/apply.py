"""`apply_classifier`: score a store's images, or image files, with a saved classifier."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dermprep.model.classification.classifier import Classifier, load_classifier
from dermprep.model.classification.covariates import CovariateValues, read_covariate_table
from dermprep.model.classification.inputs import NO_MASKS, Inputs, InputSpec, check_mask_origins
from dermprep.model.data.leakage import (
    ImageIdentity,
    find_matching_indices,
    find_matching_samples,
    find_samples_sharing_group,
)
from dermprep.model.data.samples import create_samples, read_column
from dermprep.model.data.stores import require_same_channels
from dermprep.model.embeddings.outputs import SEGMENTER_FEATURES
from dermprep.model.inference.batch import choose_thread_count, map_batches
from dermprep.model.inference.loading import CPU_COMPATIBLE_DEVICES, limit_torch_threads
from dermprep.model.inference.segmenter import Segmenter
from dermprep.pipeline.building.extend import MeasurementOptions
from dermprep.pipeline.building.plan import DaskClient
from dermprep.pipeline.csv_io import encode_csv
from dermprep.pipeline.datasets.pairing import IMAGE_ROLE, Entry
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.feature_tables import get_mask_sources
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.hashing import compute_digest, compute_value_digest
from dermprep.pipeline.image_batch import list_images
from dermprep.pipeline.images.perceptual_hash import compute_perceptual_hash
from dermprep.pipeline.outputs.preprocess import Preprocessing, Preprocessor
from dermprep.pipeline.outputs.registry import BUILT_IN, FEATURES, RGB, are_features_compatible
from dermprep.pipeline.outputs.source_image import SourceImage
from dermprep.pipeline.outputs.spec import Output, Parameters
from dermprep.pipeline.outputs.step_registry import resolve_steps
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import check_output_file, write_output
from dermprep.pipeline.store.reader import open_store

NO_LESION_WARNING = "no lesion found"
OUTLIER_WARNING = "unlike the training images"
_LEADING_COLUMN_NAMES = ("id", "score", "model_label", "mask", "seen_in_training", "trained_on", "patient_in_training")

type _Columns = dict[str, list[Any]]


class ClassifierResult(TypedDict):
    """The result of `apply_classifier`.

    Attributes
    ----------
    images : int
        The number of images that have a score.
    positive : int
        The number of images that are predicted as `label`.
    no_call : int
        The number of images without a predicted label. The table's column ``warning`` has the reason.
    seen : int
        The number of images that are in the classifier's training set.
    failed : dict of str to str
        The error of each image that could not be read or measured, by id.
    ignored : dict of str to list of str
        The names of the files that were skipped, by reason.
    label : str
        The name of the positive class, or "" if each label is a class.
    trained_on : str
        A description of the classifier's training set.
    table : str
        The path of the CSV file.
    notes : list of str
        Descriptions of the covariates' categories that the training set lacks.
    """

    images: int
    positive: int
    no_call: int
    seen: int
    failed: dict[str, str]
    ignored: dict[str, list[str]]
    label: str
    trained_on: str
    table: str
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class _ScoreTable:
    """The scores of a store or of image files, before they are written."""

    inputs: Inputs
    columns: _Columns
    content: bytes  # the CSV file
    input_digest: str
    failed: dict[str, str]
    ignored: dict[str, list[str]]


class _MeasuredImage(NamedTuple):
    record: ImageIdentity
    features: np.ndarray
    embedding: np.ndarray
    logits: np.ndarray | None = None


def apply_classifier(
    model: StrPath,
    out: StrPath,
    *,
    photographs: StrPath | None = None,
    store: StrPath | None = None,
    table: StrPath | None = None,
    masks: StrPath | None = None,
    overwrite: bool = False,
    device: str | None = None,
    source: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> ClassifierResult:
    """Score image files or a store with a classifier from `classify`, and write a CSV row for each image.

    Parameters
    ----------
    model : path
        The classifier's directory.
    out : path
        The CSV file to write, with each image's ``score``, ``model_label``, ``probability`` and ``warning``.
    photographs : path, optional
        An image file, a directory or a zip archive. The classifier must have a segmenter, or use no masks.
    store : path, optional
        A store's path or fsspec URL. Exactly one of `photographs` and `store` is required.
    table : path, optional
        A CSV or Excel table that has the classifier's covariates for `photographs`. A store has its own columns.
    masks : path, optional
        A directory from `predict` with masks for `store`, from the model that the classifier was fitted with.
    overwrite : bool
        Replace `out` even if `apply_classifier` did not write it.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    source : path, optional
        The current location of the source of `store`, if it has moved.
    workers : int, optional
        The maximum number of threads or Dask workers. By default, one for each core.
    scheduler : str, optional
        The address of a Dask scheduler to use for `store`, in place of a local cluster.
    client : distributed.Client, optional
        A Dask client to use for `store`, in place of a local cluster.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    ClassifierResult
        Counts of the predictions, and the images that failed.

    Examples
    --------
    >>> apply_classifier("runs/for-photographs", "photos.csv", photographs="photos")["failed"]
    {}
    """
    options = MeasurementOptions(
        masks=masks, source=source, workers=workers, scheduler=scheduler, client=client, progress=progress
    )
    classifier, directory = load_classifier(model)
    check_output_file(out, "classify", overwrite)
    if device not in CPU_COMPATIBLE_DEVICES and not (classifier.segmenter or classifier.encoder or classifier.network):
        raise DermprepError(f"`device={device!r}` has no effect: {model} runs no network.")
    if table and not classifier.model.covariate_encoder.covariates:
        raise DermprepError(f"`table={str(table)!r}` has no effect: {model} has no covariates.")
    if masks and classifier.mask_origin == NO_MASKS:
        raise DermprepError(f"`masks={str(masks)!r}` has no effect: {model} scores whole images.")
    if (photographs is None) == (store is None):
        raise DermprepError("Pass either a path of images or `store=`, but not both.")
    if store is None:
        assert photographs is not None
        scores = _score_image_files(classifier, directory, photographs, table, options, device)
    elif table:
        raise DermprepError(f"`table={str(table)!r}` is for image files. Join it to {store} with `prep build --table`.")
    else:
        scores = _score_store(classifier, directory, store, options, device)
    write_output(
        out,
        scores.content,
        "classify",
        overwrite=overwrite,
        model_id=classifier.model_id,
        input_digest=scores.input_digest,
    )
    predicted_labels = scores.columns["model_label"]
    return ClassifierResult(
        images=int(scores.inputs.is_valid.sum()),
        positive=predicted_labels.count(classifier.positive) if classifier.positive else 0,
        no_call=predicted_labels.count(""),
        seen=scores.columns["seen_in_training"].count("yes"),
        failed=scores.failed,
        ignored=scores.ignored,
        label=classifier.positive,
        trained_on=classifier.trained_on,
        table=str(out),
        notes=classifier.model.covariate_encoder.describe_unseen_categories(scores.inputs.covariates),
    )


def _score_store(
    classifier: Classifier, directory: Path, location: StrPath, options: MeasurementOptions, device: str | None
) -> _ScoreTable:
    spec = classifier.load_input_spec(directory, device)
    if options.masks:
        spec = replace(spec, segmenter=None)
    store = open_store(location)
    rows = store.select()
    encoder = classifier.model.covariate_encoder
    texts = {covariate.name: read_column(store, rows, covariate.name) for covariate in encoder.covariates}
    covariates = encoder.parse_columns(texts, [store.ids[row] for row in rows])
    only_predicted = bool(options.masks) and classifier.mask_origin.source == "predicted"
    store_inputs = spec.load_store(location, options, only_predicted)
    _check_features_version(classifier, store_inputs.features_version, directory)
    store = store_inputs.store
    inputs = replace(store_inputs.inputs, covariates=covariates)
    samples = create_samples(store, rows)
    if classifier.network:
        from dermprep.model.classification.network import compute_network_inputs, load_network

        require_same_channels([RGB], classifier.network.preprocessing, str(directory), store)
        inputs = compute_network_inputs(load_network(classifier, directory, device), samples, inputs, options.progress)
    ids = [sample.record.id for sample in samples]
    check_mask_origins(dict(zip(ids, store_inputs.mask_origins, strict=True)), classifier.mask_origin, str(directory))
    trained_samples = find_matching_samples(samples, classifier.training_images)
    related_samples = find_samples_sharing_group(samples, classifier.training_images)
    columns = _create_columns(classifier, ids, inputs, [sample in trained_samples for sample in samples])
    columns["patient_in_training"] = ["yes" if sample in related_samples else "no" for sample in samples]
    columns["warning"] = list(map(store_inputs.failed.get, ids, columns["warning"], strict=True))
    return _ScoreTable(
        inputs=inputs,
        columns=columns,
        content=store.encode_table(rows, *_transpose_columns(columns)),
        input_digest=store.compute_input_digest(rows),
        failed=store.get_failures() | store_inputs.failed,
        ignored={},
    )


def _score_image_files(
    classifier: Classifier,
    directory: Path,
    path: StrPath,
    table_path: StrPath | None,
    options: MeasurementOptions,
    device: str | None,
) -> _ScoreTable:
    spec = classifier.load_input_spec(directory, device)
    if spec.uses_masks and not spec.segmenter:
        raise DermprepError(
            f"{directory} was fitted on {classifier.mask_origin}, and has no segmenter to predict masks for image "
            "files. Fit it again with a run as `segmenter=` or with `lesions=False`, or pass `store=`."
        )
    if options.masks or options.source or options.scheduler:
        raise DermprepError("`masks=`, `source=` and `scheduler=` apply only to `store=`. Omit them for image files.")
    _check_features_version(classifier, str(BUILT_IN[FEATURES].version), directory)
    entries, result = list_images(path)
    covariates, table_errors = _read_table_covariates(classifier, entries, table_path)
    result.failed |= table_errors
    entry_indices = {entry.id: index for index, entry in enumerate(entries)}
    entries = [entry for entry in entries if entry.id not in table_errors]
    outputs = spec.declare_outputs()
    segmenter = spec.segmenter.load_segmenter() if spec.segmenter else None
    parameters = segmenter.spec.parameters if segmenter else Parameters("folder")
    predict_images = None
    if classifier.network:
        from dermprep.model.classification.network import load_network

        parameters = classifier.network.parameters
        _check_preprocessing_available(classifier.network.preprocessing, directory)
        predict_images = load_network(classifier, directory, device).predict_images

    def measure_batch(batch: Sequence[Entry]) -> list[_MeasuredImage]:
        batch_images = []
        for entry in batch:
            with result.record_failure(entry.id):
                batch_images.append(_measure_image(entry, parameters, spec, outputs, predict_images))
        return batch_images

    thread_count = choose_thread_count(entries, options.workers)
    options.progress.start("Classifying", len(entries))
    with _limit_threads(segmenter, thread_count, bool(spec.embedder)):
        images = list(map_batches(measure_batch, entries, thread_count, options.progress))
    options.progress.finish()
    if not images:
        raise DermprepError(f"No image in {path} can be read: {next(iter(result.failed.values()))}")

    records = [image.record for image in images]
    ids = [record.id for record in records]
    indices = [entry_indices[image_id] for image_id in ids]
    inputs = Inputs(
        np.array([image.features for image in images]),
        np.array([image.embedding for image in images]),
        {name: values[indices] for name, values in covariates.items()},
        np.array([image.logits for image in images]) if predict_images else None,
    )
    trained_indices = find_matching_indices(records, classifier.training_images)
    columns = _create_columns(classifier, ids, inputs, [index in trained_indices for index in range(len(ids))])
    header, rows = _transpose_columns(columns)
    for image_id, error in result.failed.items():  # a failed image has a row too
        rows.append(tuple({"id": image_id, "warning": error}.get(column_name, "") for column_name in header))
    return _ScoreTable(
        inputs=inputs,
        columns=columns,
        content=encode_csv(header, sorted(rows, key=lambda row: row[0])),
        input_digest=compute_value_digest([record.file_digest for record in records]),
        failed=result.failed,
        ignored=result.ignored,
    )


def _read_table_covariates(
    classifier: Classifier, entries: Sequence[Entry], table_path: StrPath | None
) -> tuple[CovariateValues, dict[str, str]]:
    """Return the covariates of `entries`, and by id the error of each image that has no valid row."""
    encoder = classifier.model.covariate_encoder
    if not (names := [covariate.name for covariate in encoder.covariates]):
        return {}, {}
    if not table_path:
        raise DermprepError(f"The classifier needs each image's {', '.join(names)}. Pass their table as `table=`.")
    texts, errors = read_covariate_table(table_path, entries, names)
    return encoder.parse_columns(texts, [entry.id for entry in entries]), errors


def _limit_threads(segmenter: Segmenter | None, thread_count: int, uses_encoder: bool) -> AbstractContextManager[None]:
    if segmenter:
        return limit_torch_threads(segmenter, thread_count, uses_encoder)
    from dermprep.model.devices import divide_cpu_threads

    return divide_cpu_threads(thread_count)


def _measure_image(
    entry: Entry,
    parameters: Parameters,
    spec: InputSpec,
    outputs: Sequence[Output],
    predict_images: Callable[[np.ndarray], Sequence[np.ndarray]] | None,
) -> _MeasuredImage:
    """Compute the `outputs` that `spec` declares, as for a store, and the results of a network's `predict_images`."""
    image = SourceImage({IMAGE_ROLE: entry.image}, parameters, BUILT_IN | {output.name: output for output in outputs})
    file_digest = compute_digest(image.read_content(IMAGE_ROLE))
    measured_image = _MeasuredImage(
        record=ImageIdentity(
            id=entry.id,
            split="",
            pixel_digest="",
            perceptual_hash=compute_perceptual_hash(image.original_pixels),
            file_digest=file_digest,
        ),
        features=image.compute_output(SEGMENTER_FEATURES) if spec.has_features else np.empty(0),
        embedding=np.asarray(image.compute_output(outputs[-1].name) if spec.embedder else [], np.float32),
    )
    if not predict_images:
        return measured_image
    (logits,), (embedding,) = predict_images(image.compute_output(RGB)[None])
    return measured_image._replace(logits=logits, embedding=embedding)


def _check_preprocessing_available(expected: Preprocessing, directory: Path) -> None:
    """Raise unless image files can be preprocessed as the store was that the classifier in `directory` is from."""
    try:
        resolve_steps(expected.parameters.preprocess, {})
    except DermprepError as error:
        raise DermprepError(
            f"{directory} was fitted with a custom or outdated step of `prep build --preprocess`. Build a store of the "
            "images with those steps, and pass it as `store=`."
        ) from error
    if differences := expected.list_differences(Preprocessor(expected.parameters).preprocessing, [RGB]):
        raise DermprepError(f"{directory} was fitted on other images: {'; '.join(differences)}. Fit it again.")


def _check_features_version(classifier: Classifier, version: str, directory: Path) -> None:
    if classifier.features_version and not are_features_compatible(version, classifier.features_version):
        raise DermprepError(f"{directory} was fitted on another version of the features. Fit it again with `classify`.")


def _create_columns(classifier: Classifier, ids: list[str], inputs: Inputs, trained_flags: list[bool]) -> _Columns:
    """`trained_flags` says whether each image is in the training set."""
    if classifier.features_version:
        mask_sources = get_mask_sources(inputs.features)
    else:
        mask_sources = np.where(inputs.is_valid, classifier.mask_origin.source, "").tolist()
    return {
        "id": ids,
        **_predict_columns(classifier, inputs),
        "mask": mask_sources,
        "seen_in_training": ["yes" if is_trained else "no" for is_trained in trained_flags],
        "trained_on": [classifier.trained_on] * len(ids),
    }


def _predict_columns(classifier: Classifier, inputs: Inputs) -> _Columns:
    """Return the scores, labels, probabilities and warnings. An image with a warning has no label or probability."""
    model = classifier.model
    scores = model.compute_scores(inputs)
    warnings = np.where(inputs.is_valid, np.where(model.is_outlier(inputs), OUTLIER_WARNING, ""), NO_LESION_WARNING)
    has_prediction = warnings == ""
    probabilities = np.where(has_prediction[:, None], model.compute_probabilities(scores), np.nan)
    columns = {}
    if positive := classifier.positive:
        columns["score"] = scores[:, 0]
        columns["model_label"] = np.where(has_prediction, np.where(scores[:, 0] > 0, positive, f"not {positive}"), "")
        columns["probability"] = probabilities[:, 0]
    if labels := list(classifier.head_indices):
        label_probabilities = probabilities[:, list(classifier.head_indices.values())]
        top_labels = np.array(labels)[label_probabilities.argmax(axis=1)]
        if model.is_multiclass:
            predicted_labels = np.array(labels)[scores[:, list(classifier.head_indices.values())].argmax(axis=1)]
            columns["model_label"] = columns["predicted_label"] = np.where(has_prediction, predicted_labels, "")
        top_label_column = "likeliest_label" if "model_label" in columns else "model_label"
        columns[top_label_column] = np.where(has_prediction, top_labels, "")
        columns |= {f"probability_{label}": label_probabilities[:, index] for index, label in enumerate(labels)}
    columns["warning"] = warnings
    if covariates := model.covariate_encoder.covariates:
        flags = np.column_stack([covariate.find_imputed(inputs.covariates[covariate.name]) for covariate in covariates])
        names = np.array([covariate.name for covariate in covariates])
        columns["imputed_covariates"] = np.array([", ".join(names[row]) for row in flags])
    return {name: values.tolist() for name, values in columns.items()}


def _transpose_columns(columns: _Columns) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Return the header and the rows of `columns`, with those in `_LEADING_COLUMN_NAMES` first."""
    header = list(dict.fromkeys([*(name for name in _LEADING_COLUMN_NAMES if name in columns), *columns]))
    return header, list(zip(*(columns[name] for name in header), strict=True))
