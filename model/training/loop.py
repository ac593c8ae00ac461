"""The epoch loop, with progressive resizing, validation and checkpoints.

Each epoch's random seeds derive from the run's seed and the epoch's index, so a resumed run is reproduced exactly.
"""

import math
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, fields
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from dermprep.model.devices import seed_torch
from dermprep.model.networks.weights import load_tensors, save_tensors
from dermprep.model.recipes import INPUT_SIZE_MULTIPLE, Recipe
from dermprep.model.runs.layout import CHECKPOINT_FILENAME, LOG_FILENAME
from dermprep.model.runs.records import Epoch
from dermprep.model.runs.run import Run
from dermprep.model.training.batches import BatchSource
from dermprep.model.training.distributed import ProcessGroup
from dermprep.model.training.loader import StoreLoader
from dermprep.model.training.sampling import BatchSampler, EvenBatchSampler
from dermprep.model.training.trainer import Trainer, extract_substate
from dermprep.pipeline.csv_io import write_csv
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.progress import Progress, logger

LOW_RESOLUTION_LR_MULTIPLIER = 2.7  # sustained for longer, it makes the encoder generalize worse to other image types
MIN_PROGRESSIVE_INPUT_SIZE = 128  # a smaller input size is used for all epochs
VALIDATION_BATCH_SIZE = 16
MAX_CHECKPOINT_TIME_FRACTION = 0.05
_HISTORY_KEY = "story"  # a checkpoint's keys are part of the run format

EpochCallback = Callable[[Epoch], object]


class Stage(NamedTuple):
    """The settings of an epoch under progressive resizing."""

    size: int
    augmentation: str
    schedule_epochs: range  # the epochs over which the learning rate warms up and decays once
    is_low_resolution: bool = False  # then validation runs at `size`, and the weights are never the final ones

    @property
    def lr_multiplier(self) -> float:
        return LOW_RESOLUTION_LR_MULTIPLIER if self.is_low_resolution else 1.0

    def get_schedule_fraction(self, elapsed_epochs: float) -> float:
        """Return the elapsed fraction of this stage's schedule, `elapsed_epochs` after the start of the run."""
        return (elapsed_epochs - self.schedule_epochs.start) / len(self.schedule_epochs)


def get_stage(recipe: Recipe, epoch_index: int) -> Stage:
    """Return the stage of an epoch. `epoch_index` starts at 0."""
    if recipe.input_size < MIN_PROGRESSIVE_INPUT_SIZE:
        return Stage(recipe.input_size, recipe.augmentation, range(recipe.epochs))
    reduced_size_end = int(recipe.reduced_size_fraction * recipe.epochs)
    low_resolution_end = min(int(recipe.low_resolution_fraction * recipe.epochs), reduced_size_end)
    if epoch_index < low_resolution_end:
        return Stage(_scale_input_size(recipe, 1 / 2), "strong", range(low_resolution_end), is_low_resolution=True)
    size = _scale_input_size(recipe, 2 / 3 if epoch_index < reduced_size_end else 1)
    return Stage(size, recipe.augmentation, range(low_resolution_end, recipe.epochs))


def _scale_input_size(recipe: Recipe, factor: float) -> int:
    return round(recipe.input_size * factor / INPUT_SIZE_MULTIPLE) * INPUT_SIZE_MULTIPLE


@dataclass(kw_only=True)
class TrainingLoop:
    """Runs the epochs of `run`, and records them in `run.results`."""

    run: Run
    trainer: Trainer
    train_source: BatchSource
    validation_source: BatchSource
    selects_best_epoch: bool  # by the validation metric; otherwise the last epoch is kept
    group: ProcessGroup
    on_epoch: EpochCallback | None = None
    progress: Progress
    sample_weights: Tensor | None = None  # as `BatchSampler.weights`
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    _next_checkpoint_time: float = 0.0

    def __post_init__(self) -> None:
        train_sampler = EvenBatchSampler(
            sample_count=len(self.train_source),
            batch_size=self.run.configuration.recipe.batch_size,
            shuffle=True,
            seed=self.run.configuration.seed,
            group=self.group,
            weights=self.sample_weights,
        )
        validation_sampler = BatchSampler(  # only the leader validates
            sample_count=len(self.validation_source), batch_size=VALIDATION_BATCH_SIZE, group=ProcessGroup()
        )
        self.train_loader = StoreLoader.from_source(self.train_source, train_sampler)
        self.validation_loader = StoreLoader.from_source(self.validation_source, validation_sampler)

    def run_epochs(self) -> dict[str, Tensor]:
        """Train from the checkpoint, or from the start. Returns the state dict of the selected epoch."""
        self._restore_checkpoint()
        recipe = self.run.configuration.recipe
        remaining = range(len(self.run.results.history), recipe.epochs)
        self.progress.start("Training", len(remaining) * len(self.train_source))
        for epoch_index in remaining:
            start_time = time.monotonic()
            stage = get_stage(recipe, epoch_index)
            loss = self._train_epoch(epoch_index, stage)
            if self.group.is_leader:
                score = self._validate_network(stage.size if stage.is_low_resolution else recipe.input_size)
                seconds = time.monotonic() - start_time
                epoch = self.trainer.task.epoch_type(epoch_index + 1, loss, score, self.trainer.learning_rate, seconds)
                self._record_epoch(epoch, stage)
        self.progress.finish()
        return self.best_weights

    def _train_epoch(self, epoch_index: int, stage: Stage) -> float:
        """Return the mean loss over all steps and processes."""
        device = self.trainer.device
        loader = self.train_loader
        loader.set_epoch(epoch_index)
        step_count = len(loader)
        seed_torch(loader.sampler.derive_seed("network", self.group.rank), device)
        self.trainer.network.train()
        total_loss = torch.zeros((), device=device)
        image_count = len(self.train_source)
        for step, batch in enumerate(loader.iterate_batches(stage.augmentation, stage.size), start=1):
            schedule_fraction = stage.get_schedule_fraction(epoch_index + (step - 0.5) / step_count)
            total_loss += self.trainer.train_step(batch, schedule_fraction, stage.lr_multiplier)
            self.progress.advance(step * image_count // step_count - (step - 1) * image_count // step_count)
        loss = self.group.reduce_mean(total_loss) / step_count
        if not math.isfinite(loss):
            raise DermprepError(
                f"The loss is not finite in epoch {epoch_index + 1}. Train again with a value below "
                f"`learning_rate={self.run.configuration.recipe.learning_rate:g}`."
            )
        return loss

    def _validate_network(self, size: int) -> float:
        """Return the task's validation metric, with inputs resized to `size`."""
        trainer = self.trainer
        trainer.network.eval()
        batches = self.validation_loader.iterate_batches()
        return trainer.task.compute_metric((trainer.compute_logits(batch.inputs, size), batch) for batch in batches)

    def _record_epoch(self, epoch: Epoch, stage: Stage) -> None:
        results = self.run.results
        task = self.trainer.task
        score = getattr(epoch, task.metric_key)
        comparable_epochs = results.history[stage.schedule_epochs.start :] if self.selects_best_epoch else []
        if all(score >= getattr(earlier, task.metric_key) for earlier in comparable_epochs):
            weights = self.trainer.network.state_dict()
            self.best_weights = {key: value.to("cpu", copy=True) for key, value in weights.items()}
            results.best_epoch = epoch.epoch
        results.history.append(epoch)
        self._save_checkpoint_if_due()
        column_names = [column.name for column in fields(epoch)]
        write_csv(self.run.directory / LOG_FILENAME, column_names, map(astuple, results.history))
        logger.info(
            f"Epoch {epoch.epoch}/{self.run.configuration.recipe.epochs} at {stage.size} px: loss {epoch.loss:.4f}, "
            f"validation {task.metric_name} {score:.4f}, {epoch.seconds:.0f} s"
        )
        if self.on_epoch:
            self.on_epoch(epoch)

    def _save_checkpoint_if_due(self) -> None:
        """Save after every epoch, or less often if saving would exceed `MAX_CHECKPOINT_TIME_FRACTION` of the time."""
        start_time = time.monotonic()
        if start_time < self._next_checkpoint_time:
            return
        history = bytearray(msgspec.json.encode([self.run.results.history, self.run.results.best_epoch]))
        state = self.trainer.get_state() | {f"best/{key}": value for key, value in self.best_weights.items()}
        state[_HISTORY_KEY] = torch.frombuffer(history, dtype=torch.uint8)
        save_tensors(self.run.directory / CHECKPOINT_FILENAME, state)
        self._next_checkpoint_time = start_time + (time.monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION

    def _restore_checkpoint(self) -> None:
        path = self.run.directory / CHECKPOINT_FILENAME
        if not path.exists():
            return
        state = load_tensors(path)
        self.run.load_weights(self.trainer.network, extract_substate(state, "network"))
        self.trainer.restore_optimizer(state)
        self.best_weights = {key: value.clone() for key, value in extract_substate(state, "best").items()}
        results = self.run.results
        history = state[_HISTORY_KEY].numpy().tobytes()
        epochs, results.best_epoch = msgspec.json.decode(history)
        results.history = [self.trainer.task.epoch_type(**values) for values in epochs]
        logger.info("Resuming after epoch %d.", len(results.history))
