"""`classify`: validate a classifier on held-out cases, fit it, and save it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from dermprep.model.classification.cases import (
    INNER_FOLD_COUNT,
    Cases,
    Classes,
    choose_classes,
    choose_multiclass_classes,
    create_cases,
    drop_rare_targets,
)
from dermprep.model.classification.classifier import Classifier, Model
from dermprep.model.classification.covariates import list_column_names
from dermprep.model.classification.cross_validation import ValidationResult, Validator
from dermprep.model.classification.estimator import (
    FEATURE_SETS,
    LinearEstimator,
    list_comparable_sets,
    select_feature_set,
)
from dermprep.model.classification.inputs import InputSpec, MaskOrigin, StoreInputs, has_masks, select_mask_origin
from dermprep.model.classification.report import REPORT_FILE_NAME, write_report
from dermprep.model.classification.results import (
    Classification,
    compute_validation_metrics,
    create_subgroup_masks,
    encode_scores,
    get_head_indices,
)
from dermprep.model.data.leakage import NO_GROUPS_NOTE, identify_images
from dermprep.model.data.samples import read_column
from dermprep.model.embeddings.outputs import Embedder, SegmenterReference
from dermprep.model.inference.loading import CPU_COMPATIBLE_DEVICES, select_encoder_weights
from dermprep.model.networks.encoder_spec import EncoderSpec
from dermprep.pipeline.building.extend import MeasurementOptions
from dermprep.pipeline.building.plan import DaskClient
from dermprep.pipeline.datasets.names import SPLIT_ALIASES
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_empty_directory, find_free_path, write_atomically
from dermprep.pipeline.progress import SILENT, Progress
from dermprep.pipeline.provenance.outputs import OutputDirectory, stage_directory
from dermprep.pipeline.store.reader import Store, open_store

DEFAULT_FOLD_COUNT = 5
DEFAULT_REPEAT_COUNT = 10
TRAINING_DIRECTORY_SUFFIX = ".training"  # beside `out`, which stays empty until the classifier is complete
_EXCLUSIVE_OPTIONS = (
    ("segmenter", "masks"),
    ("lesions", "segmenter"),
    ("lesions", "masks"),
    ("multiclass", "positive"),
    ("multiclass", "negative"),
    ("multiclass", "sensitivity"),
    ("split", "compare_features"),  # the split must not be used to select a model
)

type Labels = str | Sequence[str] | None


def classify(
    store: StrPath,
    out: StrPath | None = None,
    *,
    multiclass: bool = False,
    exclude: str | Sequence[str] | None = None,
    covariates: str | Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    features: str | None = None,
    compare_features: bool = False,
    lesions: bool | None = None,
    correction: bool | None = None,
    segmenter: StrPath | None = None,
    masks: StrPath | None = None,
    encoder: str | None = None,
    weights: StrPath | None = None,
    fine_tune: bool = False,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    input_size: int | None = None,
    resume: bool = False,
    positive: str | Sequence[str] | None = None,
    negative: str | Sequence[str] | None = None,
    sensitivity: float | None = None,
    split: str | None = None,
    hold_out: str | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    seed: int = 0,
    device: str | None = None,
    source: StrPath | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: DaskClient | None = None,
    progress: Progress = SILENT,
) -> Classification:
    """Validate and fit a lesion classifier on the labeled images of a store, and save it for `apply_classifier`.

    By default it runs nested cross-validation with patient-level folds, and then fits on every labeled image. The
    requested features and embeddings that the store lacks are computed and added to it.

    Parameters
    ----------
    store : path
        The store's path or fsspec URL.
    out : path, optional
        A new or empty directory. By default, ``runs/<store>-classifier``.
    multiclass : bool
        Fit one class for each label, with probabilities that sum to 1. This is also done if the store has more than two
        labels, and none is melanoma or `positive`.
    exclude : str or sequence of str, optional
        Labels whose images are omitted from a multiclass classification.
    covariates : str or sequence of str, optional
        Numeric or categorical columns of the store's table to use as inputs too, such as ``"age,sex"``.
    by : str or sequence of str, optional
        Columns of the store's table, for each of whose subgroups the metrics are reported too.
    features : {"intuitive", "low-level", "combined", "embedding", "all"}, optional
        The inputs: handcrafted features for a linear SVM, an encoder's embedding for a linear regression, or ``all``
        for a blend. The default is ``embedding`` with `multiclass` or without masks, ``all`` with `segmenter`,
        `encoder` or `weights`, and otherwise ``combined``.
    compare_features : bool
        Also cross-validate the other feature sets that need no further inputs.
    lesions : bool, optional
        Whether the embedding is of the masked lesion or of the whole image. By default it is of the lesion if there are
        masks, but with `multiclass` only if `segmenter`, `masks` or handcrafted `features` are passed.
    correction : bool, optional
        Whether to correct the illumination for the low-level features. By default true.
    segmenter : path, optional
        A run, ``"pretrained"`` or an ONNX file that predicts the masks. It is saved with the classifier, which can then
        score image files. By default, the store's masks are used.
    masks : path, optional
        A directory from `predict`, whose masks are used for every image.
    encoder : str, optional
        The timm model. By default DINOv2 ViT-S, or ConvNeXt-Atto with `fine_tune` on a device other than CUDA.
    weights : path, optional
        The encoder's ``.safetensors`` file, in place of a download.
    fine_tune : bool
        Train the encoder on the store's whole RGB images, once for each fold and once for the saved classifier.
    epochs : int, optional
        Of each fine-tuning. By default, chosen from the device and the number of training images.
    batch_size : int, optional
        Of fine-tuning. By default 32 on CUDA, and otherwise 16.
    learning_rate : float, optional
        The peak learning rate of the fine-tuned head, 0.001 by default. The encoder's is a fixed fraction of it.
    input_size : int, optional
        Of fine-tuning, a multiple of 32. By default the store's size: at least 224 on CUDA, and otherwise at most 128.
    resume : bool
        Continue an interrupted fine-tuning, which is kept in ``<out>.training``. The other options must be the same.
    positive : str or sequence of str, optional
        The labels to detect. By default, melanoma and its subtypes.
    negative : str or sequence of str, optional
        The labels of the negative class. By default, all other known diagnoses.
    sensitivity : float, optional
        The target sensitivity of the threshold, between 0 and 1. By default, it equals the specificity.
    split : {"validation", "test"}, optional
        Fit on the training split and score this one, in place of cross-validation.
    hold_out : str, optional
        A column of the store's table, such as the site. Each of its values is one fold.
    folds : int, optional
        The number of cross-validation folds. By default 5.
    repeats : int, optional
        The number of cross-validation repeats. By default 10, or 1 with `multiclass` or `fine_tune`.
    seed : int
        The seed of the folds, and of fine-tuning.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    source : path, optional
        The current location of the store's source, if it has moved.
    workers : int, optional
        The maximum number of Dask workers. By default, one for each core.
    scheduler : str, optional
        The address of a Dask scheduler to use in place of a local cluster.
    client : distributed.Client, optional
        A Dask client to use in place of a local cluster.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Classification
        The held-out metrics, with 95% intervals.

    Examples
    --------
    >>> result = classify("cache/waterloo.zarr", "runs/melanoma", repeats=1)
    >>> result["label"], 0 <= result["auc"] <= 1
    ('melanoma', True)
    """
    fold_count, repeat_count = _resolve_protocol(split, hold_out, folds, repeats, multiclass or fine_tune)
    _check_values(seed, sensitivity)
    _check_exclusive_options(
        {"multiclass": multiclass or None, "lesions": False if lesions is False else None, "segmenter": segmenter}
        | {"masks": masks, "positive": positive, "negative": negative, "sensitivity": sensitivity}
        | {"split": split, "compare_features": compare_features or None}
    )
    overrides = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "input_size": input_size}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if fine_tune:
        _reject_options(
            {"features": features, "compare_features": compare_features or None, "lesions": lesions or None}
            | {"correction": correction, "segmenter": segmenter, "masks": masks},
            "has no effect with `fine_tune=True`, which trains on whole images",
        )
        lesions = False
    else:
        _reject_options({**overrides, "resume": resume or None}, "needs `fine_tune=True`")
    if features:
        has_encoder = encoder or (weights and not (segmenter and select_encoder_weights(segmenter, weights)))
        _check_feature_options(features, correction, lesions, bool(has_encoder))
    directory = Path(out) if out else find_free_path(f"runs/{Path(store).stem}-classifier")
    check_empty_directory(directory, "empty")
    opened_store = open_store(store)
    if lesions is None:
        needs_masks = bool(segmenter or masks) or features not in (None, "embedding")
        lesions = needs_masks or (not multiclass and has_masks(opened_store))
    if not features:
        has_network = segmenter or encoder or weights
        features = "embedding" if multiclass or not lesions else "all" if has_network else "combined"
    feature_set = select_feature_set(features, correction)
    feature_names, has_embedding = FEATURE_SETS[feature_set]
    if device not in CPU_COMPATIBLE_DEVICES and not (segmenter or has_embedding):
        raise DermprepError(f"`device={device!r}` has no effect: `features={features!r}` runs no network.")
    if compare_features and not feature_names:
        raise DermprepError(f"`compare_features=True` has no effect: `features={features!r}` has no subsets.")

    # The labels and columns are checked before any input is computed, which may take hours.
    classes = _choose_classes(opened_store, multiclass, exclude, positive, negative, sensitivity)
    cases = create_cases(opened_store, classes, list_column_names(covariates))
    min_group_count = INNER_FOLD_COUNT if multiclass and (split or hold_out) else max(fold_count, INNER_FOLD_COUNT)
    _select_targets(cases, min_group_count, multiclass)
    by_columns = list_column_names(by)
    for column_name in by_columns:
        create_subgroup_masks(cases, column_name)
    if hold_out:
        read_column(opened_store, [], hold_out)

    input_spec = InputSpec(
        uses_masks=lesions,
        has_features=bool(feature_names),
        segmenter=SegmenterReference.from_path(segmenter, device, weights) if segmenter else None,
        embedder=Embedder(EncoderSpec.from_name(encoder, weights), device) if has_embedding and not fine_tune else None,
    )
    options = MeasurementOptions(
        masks=masks, source=source, workers=workers, scheduler=scheduler, client=client, progress=progress
    )
    store_inputs = input_spec.load_store(store, options, only_predicted=bool(masks))
    cases, mask_origin = _attach_inputs(cases, store_inputs)
    cases, notes = _select_targets(cases, min_group_count, multiclass)

    fine_tuning = None
    if fine_tune:
        from dermprep.model.classification.fine_tuning import FineTuner, FineTuningEstimator

        training_directory = Path(f"{directory.resolve()}{TRAINING_DIRECTORY_SUFFIX}")
        tuner = FineTuner(
            training_directory,
            encoder=encoder,
            weights=weights,
            overrides=overrides,
            seed=seed,
            resume=resume,
            device=device,
            progress=progress,
        )
        fine_tuning = FineTuningEstimator(tuner, sensitivity)
    feature_sets = list_comparable_sets(feature_set) if compare_features else [feature_set]
    validator = Validator(
        estimator=fine_tuning or LinearEstimator(feature_sets, sensitivity), seed=seed, progress=progress
    )
    if split:
        validation = validator.validate_on_split(cases, split)
    elif hold_out:
        validation = validator.cross_validate_sites(cases, hold_out)
    else:
        validation = validator.cross_validate_groups(cases, fold_count, repeat_count)

    model, test_cases = validation.predictor.model, validation.test_cases
    labeled_ids = {row.id for row in opened_store.rows if row.label.lower() in classes.positive | classes.negative}
    svm = model.heads[0].svm
    result: Classification = {
        **compute_validation_metrics(validation, classes, by_columns),
        "features": validation.feature_set,
        "covariates": list(cases.inputs.covariates),
        "label": classes.name,
        "positive_labels": sorted(classes.positive),
        "negative_labels": sorted(classes.negative),
        "masks": mask_origin.source,
        "positives": int(test_cases.targets[:, 0].sum()) if classes.name else 0,
        "cases": len(np.unique(test_cases.group_ids)),
        "left_out": len(opened_store.select(split or "all")) - len(test_cases),
        "failed": {image_id: error for image_id, error in store_inputs.failed.items() if image_id in labeled_ids},
        "split": split or "",
        "hold_out": hold_out or "",
        "folds": int(validation.fold_numbers.max()),
        "repeats": len(validation.fold_numbers),
        "weights": dict(zip(svm.feature_names, svm.weights, strict=True)) if svm and classes.name else {},
        "covariate_weights": _get_covariate_weights(model, cases),
        "folder": str(directory),
        "report": str(directory / REPORT_FILE_NAME),
        "notes": [*notes, *_list_notes(validation, opened_store)],
    }
    classifier = Classifier(
        trained_on=_describe_training_set(opened_store, validation.training_cases, classes),
        positive=classes.name,
        head_indices=get_head_indices(cases, classes) if len(model.heads) > 1 else {},
        features_version=store_inputs.features_version,
        validation=dict(result["sets"][validation.feature_set]),
        model=model,
        training_images=identify_images(validation.training_cases.samples),
        mask_origin=mask_origin,
    )
    input_digest = opened_store.compute_input_digest(sample.row for sample in validation.training_cases.samples)
    with stage_directory(OutputDirectory(directory, "classify", mask_origin.segmenter, input_digest)) as staging_path:
        write_atomically(staging_path / "scores.csv", encode_scores(validation, classes, classifier.head_indices))
        if fine_tuning:
            classifier.network = fine_tuning.write_files(staging_path, validation.predictor)
        classifier.write_files(staging_path, input_spec)
        write_report(staging_path, result, classifier, validation)
    if fine_tuning:
        fine_tuning.tuner.delete_runs()
    return result


def _check_values(seed: int, sensitivity: float | None) -> None:
    if seed < 0:
        raise DermprepError(f"`seed={seed}` must be 0 or more.")
    if sensitivity is not None and not 0 < sensitivity < 1:
        raise DermprepError(f"`sensitivity={sensitivity:g}` must be between 0 and 1, such as 0.9.")


def _check_exclusive_options(options: Mapping[str, object]) -> None:
    """Raise if `options`, in which None stands for an omitted one, has both of a pair in `_EXCLUSIVE_OPTIONS`."""
    for pair in _EXCLUSIVE_OPTIONS:
        if all(options[name] not in (None, (), []) for name in pair):
            keywords = [_format_keyword(name, options[name]) for name in pair]
            raise DermprepError(f"{' and '.join(keywords)} are mutually exclusive.")


def _reject_options(options: Mapping[str, object], reason: str) -> None:
    """Raise if any of `options` is not None. `reason` follows its keyword in the message."""
    for name, value in options.items():
        if value is not None:
            raise DermprepError(f"{_format_keyword(name, value)} {reason}.")


def _format_keyword(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        value = value[0]
    return f"`{name}={(str(value) if isinstance(value, PathLike) else value)!r}`"


def _check_feature_options(features: str, correction: bool | None, lesions: bool | None, has_encoder: bool) -> None:
    feature_names, has_embedding = FEATURE_SETS[select_feature_set(features, correction)]
    if has_encoder and not has_embedding:
        raise DermprepError(f"`encoder=` and `weights=` have no effect: `features={features!r}` has no embedding.")
    if feature_names and lesions is False:
        raise DermprepError(f"`features={features!r}` needs masks, which `lesions=False` ignores.")


def _resolve_protocol(
    split: str | None, hold_out: str | None, folds: int | None, repeats: int | None, is_slow: bool
) -> tuple[int, int]:
    """Validate these arguments of `classify`, and return the fold count and the repeat count."""
    if split and hold_out:
        raise DermprepError(f"`split={split!r}` and `hold_out={hold_out!r}` are mutually exclusive.")
    if split and SPLIT_ALIASES.get(split) not in ("validation", "test"):
        raise DermprepError(f"`split={split!r}` must be test or validation.")
    if (split or hold_out) and (folds is not None or repeats not in (None, 1)):
        unused_keyword = f"`repeats={repeats}`" if folds is None else f"`folds={folds}`"
        protocol_keyword = f"`split={split!r}`" if split else f"`hold_out={hold_out!r}`"
        raise DermprepError(f"{unused_keyword} has no effect with {protocol_keyword}.")
    if folds is not None and folds < 2:
        raise DermprepError(f"`folds={folds}` must be 2 or more.")
    if repeats is not None and repeats < 1:
        raise DermprepError(f"`repeats={repeats}` must be 1 or more.")
    return folds or DEFAULT_FOLD_COUNT, repeats or (1 if is_slow else DEFAULT_REPEAT_COUNT)


def _choose_classes(
    store: Store, multiclass: bool, exclude: Labels, positive: Labels, negative: Labels, sensitivity: float | None
) -> Classes:
    labels = [store.rows[row].label for row in store.select()]
    if multiclass:
        return choose_multiclass_classes(labels, exclude, str(store))
    if exclude:
        raise DermprepError("`exclude=` needs `multiclass=True`. For two classes, pass `positive=` and `negative=`.")
    classes = choose_classes(labels, positive, negative, str(store))
    if sensitivity and not classes.name:
        raise DermprepError(
            f"`sensitivity={sensitivity:g}` needs a label of {store} to detect. Pass it as `positive=`."
        )
    return classes


def _select_targets(cases: Cases, min_count: int, requires_all: bool) -> tuple[Cases, list[str]]:
    """Return the result of `drop_rare_targets`. With `requires_all`, a rare target raises an error instead."""
    if requires_all and (rare_targets := cases.format_rare_targets(min_count)):
        can_reduce_folds = (smallest_count := min(cases.minority_group_counts)) >= INNER_FOLD_COUNT
        alternative = f", or pass `folds={smallest_count}`" if can_reduce_folds else ""
        raise DermprepError(
            f"Each class needs {min_count} measurable patients or lesions, so that every fold has one. These have "
            f"fewer: {rare_targets}. Omit each with `exclude=`{alternative}."
        )
    return drop_rare_targets(cases, min_count)


def _attach_inputs(cases: Cases, store_inputs: StoreInputs) -> tuple[Cases, MaskOrigin]:
    """Return the `cases` that have valid inputs from masks of one origin, with those inputs, and that origin."""
    mask_origin, has_origin = select_mask_origin(store_inputs.mask_origins, store_inputs.store)
    indices = np.searchsorted(store_inputs.rows, [sample.row for sample in cases.samples])
    inputs = replace(store_inputs.inputs[indices], covariates=cases.inputs.covariates)
    return replace(cases, inputs=inputs)[has_origin[indices] & inputs.is_valid], mask_origin


def _get_covariate_weights(model: Model, cases: Cases) -> dict[str, dict[str, float]]:
    names = model.covariate_encoder.feature_names
    if not (model.output_layer and names):
        return {}
    class_names = cases.target_names if cases.is_multiclass else cases.target_names[:1]
    rows = zip(class_names, model.output_layer.covariate_weights, strict=False)
    return {target_name: dict(zip(names, weights, strict=True)) for target_name, weights in rows}


def _list_notes(validation: ValidationResult, store: Store) -> list[str]:
    cases = validation.test_cases
    notes = [
        *validation.notes,
        *validation.predictor.model.covariate_encoder.describe_unseen_categories(cases.inputs.covariates),
    ]
    if cases.is_multiclass and (absent_targets := cases.format_rare_targets(1)):
        notes.append(f"The means omit the classes that have no scored image: {absent_targets}.")
    return notes if any(row.group for row in store.rows) else [*notes, NO_GROUPS_NOTE]


def _describe_training_set(store: Store, cases: Cases, classes: Classes) -> str:
    counts = f"{int(cases.targets[:, 0].sum())} {classes.name}" if classes.name else f"{cases.targets.shape[1]} labels"
    return f"{Path(str(store)).name} ({store.parameters.dataset}): {len(cases)} images, {counts}"
