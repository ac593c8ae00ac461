"""Fine-tuning an encoder on image labels: the task, its recipe, and its resumable run directories."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from dermprep.model.data.leakage import identify_images
from dermprep.model.data.samples import Sample, compute_samples_digest
from dermprep.model.data.scaling import Scaling
from dermprep.model.devices import (
    choose_device,
    configure_training,
    describe_device,
    get_hardware_type,
    seed_torch,
    to_device,
)
from dermprep.model.networks.embedder import EmbeddingNetwork, check_weights_complete
from dermprep.model.networks.encoder_spec import DEFAULT_ENCODER, SMALL_ENCODER, EncoderSpec, get_pretrained_config
from dermprep.model.networks.image_classifier import ImageClassifier
from dermprep.model.networks.unet import freeze_layers, is_encoder_supported
from dermprep.model.networks.weights import load_tensors
from dermprep.model.recipes import Recipe, override_recipe, resolve_recipe
from dermprep.model.runs.layout import (
    CHECKPOINT_FILENAME,
    IMAGES_FILENAME,
    LOCK_FILENAME,
    LOG_FILENAME,
    RECORDS_FILENAME,
    WEIGHTS_FILENAME,
    check_run_directory,
    delete_run_files,
    is_run,
    lock_run_directory,
)
from dermprep.model.runs.records import Configuration, Provenance, RunImages, TrainingResults
from dermprep.model.runs.run import Run
from dermprep.model.statistics import compute_auc
from dermprep.model.training.batches import Batch, BatchSource
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.loop import TrainingLoop
from dermprep.model.training.options import describe_change, record_provenance
from dermprep.model.training.trainer import Trainer
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, write_atomically
from dermprep.pipeline.hashing import compute_value_digest
from dermprep.pipeline.outputs.registry import RGB
from dermprep.pipeline.progress import Progress, logger

SAMPLING_EXPONENT = 0.5  # an image's probability is its class's size to the power of minus this
CPU_RECIPE = Recipe(
    name="fine-tune",
    network="image_classifier",
    encoder=SMALL_ENCODER,
    loss="logit_adjusted_cross_entropy",
    trains_depthwise=False,
    upscales_input=False,
    tunes_post_processing=False,
)
CUDA_RECIPE = msgspec.structs.replace(
    CPU_RECIPE,
    encoder=DEFAULT_ENCODER,
    batch_size=32,
    budget_multiplier=1.25,
    trains_depthwise=True,
    upscales_input=True,
)


@dataclass(frozen=True)
class ClassifierEpoch:
    """One row of a classifier's ``log.csv``. `validation_auc` is the mean over the targets, without flips."""

    epoch: int
    loss: float
    validation_auc: float
    learning_rate: float
    seconds: float


class ClassifierTrainingResults(TrainingResults, kw_only=True):
    history: list[ClassifierEpoch] = msgspec.field(default_factory=list)  # type: ignore[assignment]


class ClassifierRun(Run):
    """The records of one fine-tuning."""

    task = "classification"
    results_type = ClassifierTrainingResults

    @property
    def is_finished(self) -> bool:
        return bool(self.results.weights_digest)


class LabeledSamples(NamedTuple):
    samples: Sequence[Sample]
    targets: np.ndarray  # (samples, targets) bool


class ClassificationTask:
    """A logit for each target, trained with the logit-adjusted loss, so that it is as under equal class priors.

    `priors` has the fraction of the sampled training images that have each target.

    References
    ----------
    Menon et al., "Long-tail learning via logit adjustment", ICLR 2021.
    """

    epoch_type: Any = ClassifierEpoch
    metric_key = "validation_auc"
    metric_name = "AUC"

    def __init__(self, recipe: Recipe, priors: Tensor) -> None:
        self.is_multiclass = not recipe.classes_overlap
        self.supports_cuda_graph = is_encoder_supported(recipe.encoder)  # the families that segmentation captures
        priors = priors.clamp(1e-4, 1 - 1e-4)
        self.prior_logits = priors.log() if self.is_multiclass else priors.logit()

    def get_lr_scales(self, network: ImageClassifier) -> dict[nn.Parameter, float]:
        return network.get_lr_scales()

    def compute_losses(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        if self.is_multiclass:
            return [nn.functional.cross_entropy(logits + self.prior_logits, batch.targets)]
        return [nn.functional.binary_cross_entropy_with_logits(logits + self.prior_logits, batch.targets)]

    def compute_metric(self, predictions: Iterable[tuple[Tensor, Batch]]) -> float:
        """Return the mean AUC of the targets that have positive and negative images."""
        pairs = [(logits, batch.targets) for logits, batch in predictions]
        logits, targets = (torch.cat(tensors).cpu() for tensors in zip(*pairs, strict=True))
        scores = logits.log_softmax(dim=1) if self.is_multiclass else logits
        columns = zip(scores.numpy().T, targets.bool().numpy().T, strict=True)
        aucs = [compute_auc(column, flags) for column, flags in columns if 0 < flags.sum() < len(flags)]
        return float(np.mean(aucs)) if aucs else 0.5


class FineTuner:
    """Trains classifiers with one set of options, each in a run directory below `directory`.

    With `resume`, a run that exists there continues, or is only loaded if it has finished. `overrides` has options of
    `Recipe`.
    """

    def __init__(
        self,
        directory: Path,
        *,
        encoder: str | None,
        weights: StrPath | None,
        overrides: dict[str, Any],
        seed: int,
        resume: bool,
        device: str | None,
        progress: Progress,
    ) -> None:
        self.directory = directory
        self.runs: list[Run] = []  # those that `train_network` has returned
        if not resume and any(directory.glob(f"*/{RECORDS_FILENAME}")):
            raise DermprepError(
                f"{directory} holds an unfinished fine-tuning. Add `resume=True`, pass another `out=`, or delete it."
            )
        self.seed = seed
        self.progress = progress
        self.device = choose_device(device)
        recipe = override_recipe(CUDA_RECIPE if self.device.type == "cuda" else CPU_RECIPE, overrides)
        resolve_recipe(recipe, get_hardware_type(self.device), 1, 1)  # reject an invalid `input_size` early
        self.encoder = EncoderSpec.from_name(encoder or recipe.encoder, weights)
        check_weights_complete(EmbeddingNetwork(self.encoder, torch.device("cpu")), self.encoder)
        self.recipe = msgspec.structs.replace(recipe, encoder=self.encoder.name)

    def train_network(
        self, name: str, train: LabeledSamples, validation: LabeledSamples, is_multiclass: bool
    ) -> tuple[ImageClassifier, Run]:
        """Return the network of the last epoch, on the device in evaluation mode. `validation` is only logged."""
        directory = self.directory / name
        check_run_directory(directory, allow_existing_run=True)
        with lock_run_directory(directory), configure_training(self.device):
            run = self._open_run(directory, train, validation, is_multiclass)
            recipe = run.configuration.recipe
            seed_torch(self.seed, self.device)
            network = ImageClassifier(recipe.encoder, recipe.class_count, recipe.input_size, self.encoder.weights)
            if run.is_finished:
                logger.info("%s has finished training.", run.directory)
                run.load_weights(network, load_tensors(run.directory / WEIGHTS_FILENAME))
            else:
                self._fit_network(run, network, train, validation)
        self.runs.append(run)
        return to_device(network, self.device).eval(), run

    def copy_records(self, destination: Path) -> None:
        """Copy the records of `runs`, without the weights, to directories of their names below `destination`."""
        for directory in (run.directory for run in self.runs):
            for name in (RECORDS_FILENAME, IMAGES_FILENAME, LOG_FILENAME):
                write_atomically(destination / directory.name / name, (directory / name).read_bytes())

    def delete_runs(self) -> None:
        """Delete the files of `runs`, and the directories that are then empty."""
        for directory in (run.directory for run in self.runs):
            delete_run_files(directory)
            (directory / LOCK_FILENAME).unlink(missing_ok=True)
            with suppress(OSError):  # it holds other files
                directory.rmdir()
        with suppress(OSError):
            self.directory.rmdir()

    def _open_run(self, directory: Path, train: LabeledSamples, validation: LabeledSamples, is_multiclass: bool) -> Run:
        """Return a new run, or the one in `directory` if its options and data are the same."""
        store = train.samples[0].store
        recipe = resolve_recipe(self.recipe, get_hardware_type(self.device), store.parameters.size, len(train.samples))
        pretrained_config = get_pretrained_config(recipe.encoder)
        configuration = Configuration(
            recipe=msgspec.structs.replace(
                recipe, class_count=train.targets.shape[1], classes_overlap=not is_multiclass
            ),
            channels=(RGB,),
            seed=self.seed,
            fold=None,
            init="",
            weights=self.encoder.weights,
            keep_patients=False,
            parameters=store.parameters,
            outputs={RGB: store.outputs[RGB]},
            scaling=Scaling.from_samples(train.samples, [RGB], (pretrained_config.mean, pretrained_config.std)),
        )
        digests = [(compute_samples_digest(x.samples, [RGB]), x.targets.tolist()) for x in (train, validation)]
        provenance = record_provenance([store], compute_value_digest(self.encoder.digest, digests), self.device)
        if not is_run(directory):
            return ClassifierRun(directory, configuration, provenance, ClassifierTrainingResults())
        run = ClassifierRun.from_directory(directory)
        _check_resumable(run, configuration, provenance)
        return run

    def _fit_network(
        self, run: Run, network: ImageClassifier, train: LabeledSamples, validation: LabeledSamples
    ) -> None:
        recipe = run.configuration.recipe
        logger.info(
            f"{run.directory}: {recipe.encoder} at {network.input_size} px, {recipe.epochs} epochs of "
            f"{len(train.samples)} images, on {describe_device(self.device)}."
        )
        run.save_records()
        run.save_images(RunImages(identify_images(train.samples), identify_images(validation.samples), []))
        freeze_layers(network.encoder, recipe.trains_depthwise)
        sample_weights = compute_sample_weights(train.targets)
        priors = torch.tensor(sample_weights @ train.targets, dtype=torch.float32, device=self.device)
        loop = TrainingLoop(
            run=run,
            trainer=Trainer(network, recipe, self.device, ProcessGroup(), ClassificationTask(recipe, priors)),
            train_source=self._create_source(train, run.configuration),
            validation_source=self._create_source(validation, run.configuration),
            selects_best_epoch=False,  # a few images of a rare class would decide it, and they also calibrate
            group=ProcessGroup(),
            progress=self.progress,
            sample_weights=torch.from_numpy(sample_weights),
        )
        run.save_weights(loop.run_epochs())
        run.save_records()
        (run.directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)

    def _create_source(self, data: LabeledSamples, configuration: Configuration) -> BatchSource:
        """Augmentation upscales the images, but has no antialiasing, so larger ones are downscaled first."""
        input_size = configuration.recipe.input_size
        size = input_size if input_size < configuration.parameters.size else None
        labels = torch.tensor(data.targets, dtype=torch.float32)
        return BatchSource(data.samples, [RGB], configuration.scaling, self.device, size=size, labels=labels)


def compute_sample_weights(targets: np.ndarray) -> np.ndarray:
    """Return each image's sampling probability. A class is a distinct row of `targets`."""
    _, class_indices, counts = np.unique(targets, axis=0, return_inverse=True, return_counts=True)
    weights = counts[class_indices] ** -SAMPLING_EXPONENT
    return weights / weights.sum()


def _check_resumable(run: Run, configuration: Configuration, provenance: Provenance) -> None:
    def get_options(configuration: Configuration) -> dict[str, Any]:
        names = ("encoder", "epochs", "batch_size", "learning_rate", "input_size")
        return {"seed": configuration.seed} | {name: getattr(configuration.recipe, name) for name in names}

    recorded, requested = get_options(run.configuration), get_options(configuration)
    changes = [describe_change(name, recorded[name], x) for name, x in requested.items() if x != recorded[name]]
    if run.configuration.recipe.classes_overlap != configuration.recipe.classes_overlap:
        changes.append("`multiclass=` differs")
    if not changes and run.provenance.data_digest != provenance.data_digest:
        changes.append("the images, their labels or folds, or the encoder's weights differ")
    if changes:
        raise DermprepError(f"{run.directory} cannot resume: {'; '.join(changes)}. Or pass another `out=`.")
