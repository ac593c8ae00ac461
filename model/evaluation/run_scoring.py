"""The scoring options, and scoring runs on stored channels. torch is imported only when a run is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from dermprep.model.data.samples import Sample, select_scorable_samples
from dermprep.model.data.stores import require_same_classes
from dermprep.model.evaluation.exclusions import exclude_leaks
from dermprep.model.evaluation.results import Evaluation, EvaluationBuilder
from dermprep.model.inference.loading import check_preprocessing
from dermprep.model.inference.prediction import Prediction
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE, Segmenter
from dermprep.model.inference.training_sets import TrainingSet
from dermprep.model.networks import NetworkLike
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.masks.spec import LESION_CLASSES, MaskClasses
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.step_registry import StepsLike
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.store.reader import Store

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """The options for scoring runs and mask directories. `evaluate` documents them."""

    native: bool | None = None
    outline: str = DEFAULT_OUTLINE
    second_pass: bool | None = None
    lesion: str | None = None
    keep_patients: bool = False
    source: StrPath | None = None
    channels: Sequence[ChannelLike] = ()
    preprocess: StepsLike | None = None
    weights: StrPath | None = None
    network: NetworkLike = None
    device: Any = None  # a `torch.device`, or a name for `choose_device`
    progress: Progress = SILENT


def select_run_samples(runs: Sequence[Run], store: Store, split: str) -> list[Sample]:
    """Return the samples of `split` that have a mask. They have the channels of `runs` too, if those are used."""
    uses_channels = not describe_missing_inputs(runs, store)
    channels = [name for run in runs for name in run.configuration.channels if uses_channels]
    samples = select_scorable_samples(store, split, channels)
    store.warn_of_failures(channels)
    return samples


def score_split(runs: list[Run], store: Store, split: str, options: ScoringOptions) -> Evaluation:
    """Score the ensemble of `runs` on `split` of `store`. Writes no files."""
    return score_samples(runs, select_run_samples(runs, store, split), split, options)


def select_scored_classes(classes: MaskClasses, model_path: str, store: Store) -> tuple[str, ...]:
    """Return the names of the classes to score separately, for a model that predicts `classes`.

    If the model or the store has only a lesion mask, it is compared with the union of the other's classes.
    """
    store_classes = store.parameters.target_classes
    if not store.parameters.classes or (classes == LESION_CLASSES and len(store_classes.names) > 1):
        return ()
    require_same_classes(classes, model_path, store)
    return store_classes.names


def describe_missing_inputs(runs: Sequence[Run], store: Store) -> str:
    """Return why the stored channels of `store` are not the inputs of `runs`, or "" if they are."""
    for run in runs:
        channels = run.configuration.channels
        differences = [f"it lacks {name}" for name in channels if name not in store.outputs]
        differences = differences or run.configuration.preprocessing.list_differences(store.preprocessing, channels)
        if differences:
            return f"The channels of {store} are not the inputs of {run.name}: {'; '.join(differences)}."
    return ""


def predict_store_samples(
    segmenter: Segmenter, runs: Sequence[Run], samples: Sequence[Sample], options: ScoringOptions
) -> Iterator[Prediction]:
    """Yield what `predict` gives for each of `samples`: from stored channels if they suffice, or from its file."""
    from dermprep.model.evaluation.source_inference import predict_from_source

    for store, group in groupby(samples, lambda sample: sample.store):
        reason = describe_missing_inputs(runs, store)
        if not (reason or segmenter.post_processing.second_pass):
            yield from segmenter.predict_samples(list(group), options.progress)
            continue
        if reason:
            logger.info(f"{reason} They are recomputed from the source images.")
        reason = reason or f"{runs[0].name} has a second pass."
        with_code = Segmenter(segmenter.spec, segmenter.backend, options.channels, preprocess=options.preprocess)
        check_preprocessing(with_code, runs[0].name)
        yield from predict_from_source(with_code, list(group), options.source, reason, options.progress)


def score_samples(
    runs: list[Run], requested_samples: Sequence[Sample], split: str, options: ScoringOptions
) -> Evaluation:
    """Score the ensemble of `runs` on the `requested_samples` of `split` that `exclude_leaks` keeps."""
    import torch

    from dermprep.model.devices import choose_device
    from dermprep.model.inference.torch_backend import create_segmenter
    from dermprep.model.networks.registry import resolve_network_factory
    from dermprep.model.recipes import list_departures

    device = options.device if isinstance(options.device, torch.device) else choose_device(options.device)
    native = options.native
    if native is None:
        native = any(run.configuration.recipe.scores_at_native_size for run in runs)
    training_sets = list(map(TrainingSet.from_run, runs))
    samples, overlapping, notes = exclude_leaks(training_sets, requested_samples, split, options.keep_patients)
    segmenter = create_segmenter(runs, device, options.outline, resolve_network_factory(options.network))
    store = requested_samples[0].store
    segmenter = Segmenter(segmenter.spec.select_second_pass(options.second_pass), segmenter.backend)
    predictions = predict_store_samples(segmenter, runs, samples, options)
    configuration = runs[0].configuration
    builder = EvaluationBuilder(
        model_paths=[run.name for run in runs],
        requested_samples=requested_samples,
        split=split,
        native=native,
        class_names=select_scored_classes(segmenter.classes, runs[0].name, store),
        outline=options.outline,
        second_pass=segmenter.post_processing.second_pass,
        model_id=segmenter.spec.model_id,
        overlapping=overlapping,
        runs=runs,
        notes=notes,
        departures=list_departures(configuration.recipe, configuration.preprocessing, configuration.channels),
    )

    options.progress.start("Scoring", len(samples))
    for sample, prediction in zip(samples, predictions, strict=True):
        truth = sample.read_segmentation()
        predicted = prediction.segmentation
        if builder.exclude_if_self_labeled(sample, truth.foreground, predicted.foreground):
            continue
        if not native:
            truth = sample.resize_to_store(truth)
            predicted = prediction.compute_segmentation(*truth.shape)
        row = builder.add_sample(sample, truth, predicted)
        row["confidence"] = prediction.confidence
    options.progress.finish()
    return builder.build_evaluation()
