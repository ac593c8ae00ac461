"""`train`: resolve the options, run the epochs, tune on validation, and write a run directory."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from torch import nn

from dermprep.model.calibration import (
    MIN_VALIDATION_GROUP_COUNT,
    TuningSet,
    get_default_post_processing,
    tune_post_processing,
)
from dermprep.model.data.leakage import identify_images
from dermprep.model.data.stores import StoreCollection
from dermprep.model.devices import choose_device, configure_training, describe_device, seed_torch
from dermprep.model.evaluation.report import save_in_run, write_folds
from dermprep.model.evaluation.results import Summary
from dermprep.model.evaluation.run_scoring import ScoringOptions, score_samples
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.registry import (
    NetworkFactory,
    create_network,
    get_network_name,
    resolve_network_factory,
)
from dermprep.model.runs.layout import (
    CHECKPOINT_FILENAME,
    CONFIG_FILENAME,
    RECORDS_FILENAME,
    check_run_directory,
    delete_run_files,
    get_fold_directory,
    is_run,
    lock_run_directory,
)
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.model.runs.records import Fold, RunImages
from dermprep.model.runs.run import Run, open_first_run
from dermprep.model.training.batches import create_mask_source, oversample_small_stores
from dermprep.model.training.distributed import ProcessGroup, join_process_group
from dermprep.model.training.loop import EpochCallback, TrainingLoop
from dermprep.model.training.options import (
    RunPlanner,
    TrainOptions,
    choose_run_directory,
    merge_options,
    restore_options,
    write_config,
)
from dermprep.model.training.second_pass import tune_second_pass
from dermprep.model.training.splits import DataSplit
from dermprep.model.training.trainer import Trainer
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_output_directory
from dermprep.pipeline.progress import SILENT, Progress, logger


@dataclass
class Trained:
    """The result of `train`.

    Attributes
    ----------
    folder : Path
        The run directory, which `evaluate`, `predict` and `load` take.
    runs : list of Run
        One run, or one for each fold.
    scores : list of dict
        For each run, the `Evaluation.summary` of its validation images, or of its held-out fold. Under ``torchrun``,
        only rank 0 has any.

    Examples
    --------
    >>> trained = train("cache/isic.zarr", "runs/tiny-folds", recipe="scratch", width=2, epochs=1, folds=2)
    >>> [summary["split"] for summary in trained.scores]
    ['held-out', 'held-out']
    """

    folder: Path
    runs: list[Run] = field(default_factory=list)
    scores: list[Summary] = field(default_factory=list)


def train(
    store: StrPath | Sequence[StrPath] | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    recipe: str | None = None,
    channels: str | Sequence[str] | None = None,
    network: NetworkLike = None,
    encoder: str | None = None,
    width: int | None = None,
    weights: StrPath | None = None,
    init: StrPath | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    input_size: int | None = None,
    seed: int | None = None,
    folds: int | None = None,
    keep_patients: bool | None = None,
    resume: bool | None = None,
    overwrite: bool | None = None,
    stream: bool | None = None,
    device: str | None = None,
    on_epoch: EpochCallback | None = None,
    progress: Progress = SILENT,
) -> Trained:
    """Train a segmentation network from one or more stores.

    An option that is None takes its value from `config`, then from the resumed run, and otherwise has the default
    given here. Boolean options default to false.

    Parameters
    ----------
    store : path or sequence of paths, optional
        The default is ``cache/isic.zarr``.
    out : path, optional
        The run directory. The default is a new ``runs/<store>-<recipe>``.
    config : path, optional
        A TOML file with any of these options, except `on_epoch` and `progress`.
    recipe : {"default", "general", "fast", "scratch", "paper"}, optional
        The network and its hyperparameters.
    channels : str or sequence of str, optional
        Such as ``"rgb,gray"``. The default is ``"all"``, for which the network has C = 10 input channels.
    network : callable or str, optional
        A function, or its ``module:function``, that takes C and returns a module from (N, C, H, W) inputs to
        (N, K, H, W) logits. With K > 1 classes, it gets K as ``classes``, ``num_classes`` or ``out_channels``.
    encoder : str, optional
        A timm ViT, ConvNeXt or ResNet, instead of the recipe's.
    width : int, optional
        The filter count of the plain U-Net's first level.
    weights : path, optional
        The encoder's safetensors file. By default it is downloaded.
    init : path, optional
        A run to fine-tune. Its recipe, network and channels are kept.
    epochs : int, optional
        By default, chosen from the device and the number of training images.
    batch_size : int, optional
        Images in a step, over all processes. The default is the recipe's.
    learning_rate : float, optional
        The peak learning rate. The default is the recipe's.
    input_size : int, optional
        H and W, a multiple of 32. By default, chosen from the device and the store's size.
    seed : int, optional
        For initialization, shuffling and augmentation. The default is 0.
    folds : int, optional
        Cross-validate with this many patient-level folds of the training split.
    keep_patients : bool, optional
        Treat equal patient ids in different stores as different people.
    resume : bool, optional
        Continue the run in `out`, or else the latest interrupted run in ``runs/``.
    overwrite : bool, optional
        Replace the run in `out`.
    stream : bool, optional
        Read batches from the store even if it fits in the device's memory.
    device : str, optional
        Such as ``"cpu"`` or ``"cuda:1"``. The default is CUDA if it works, then MPS, then the CPU.
    on_epoch : callable, optional
        Called with an `Epoch` after each epoch.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Trained

    Examples
    --------
    >>> epochs = []
    >>> trained = train("cache/isic.zarr", "runs/tiny", recipe="scratch", width=2, epochs=2, on_epoch=epochs.append)
    >>> trained.folder.name, [epoch.epoch for epoch in epochs]
    ('tiny', [1, 2])
    """
    arguments = locals() | {"network": get_network_name(network)}
    options = merge_options({name: arguments[name] for name in TrainOptions.__struct_fields__}, config)
    if options.out:
        check_output_directory(options.out)
    stores = StoreCollection.from_paths(options.store)
    factory = resolve_network_factory(network or options.network)  # never the one that a resumed run recorded
    torch_device = choose_device(options.device)
    with configure_training(torch_device), join_process_group(torch_device) as group:
        directory = group.broadcast_value(Path(options.out) if options.out else choose_run_directory(stores, options))
        if group.is_leader:
            processes = f", in {group.size} processes" if group.size > 1 else ""
            logger.info("Training on %s%s.", describe_device(torch_device), processes)
            check_run_directory(directory, allow_existing_run=options.resume or options.overwrite)
        resumed_recipe = None
        if group.broadcast_value(options.resume and is_run(directory)):
            resumed_run = open_first_run(directory)
            options = restore_options(options, resumed_run)
            resumed_recipe = resumed_run.configuration.recipe
        stores = StoreCollection(stores.members, bool(options.keep_patients))
        planner = RunPlanner(options, stores, torch_device, resumed_recipe)
        if not group.is_leader:
            return TrainingSession(directory, planner, group, factory).train_runs()
        stores.warn_of_failures(planner.channels)
        return TrainingSession(directory, planner, group, factory, on_epoch, progress).train_runs()


@dataclass
class TrainingSession:
    """One call of `train`, which produces one run, or one for each fold."""

    directory: Path
    planner: RunPlanner
    group: ProcessGroup
    factory: NetworkFactory | None
    on_epoch: EpochCallback | None = None
    progress: Progress = SILENT

    def train_runs(self) -> Trained:
        """Train and score each run. A finished run is only scored."""
        options = self.planner.options
        init_run = self.planner.init_run
        if options.overwrite and init_run and init_run.directory.resolve().is_relative_to(self.directory.resolve()):
            raise DermprepError(f"`overwrite=True` would delete the run `init={options.init!r}`. Pass another `out=`.")
        result = Trained(self.directory)
        if options.folds is None:
            self._train_run(None, result)
            return result
        for fold_number in range(1, options.folds + 1):
            self._train_run((fold_number, options.folds), result)
        if self.group.is_leader:
            write_folds(self.directory, result.scores)
        return result

    def _train_run(self, fold: Fold | None, result: Trained) -> None:
        """Append one run to `result`. No file changes until the options, data and network have been validated."""
        planner = self.planner
        overwrite = planner.options.overwrite
        is_leader = self.group.is_leader
        directory = get_fold_directory(self.directory, fold[0]) if fold else self.directory
        data_split = planner.split_data(fold)
        provenance = planner.create_provenance(data_split)
        is_new = self.group.broadcast_value(overwrite or not (directory / RECORDS_FILENAME).exists())
        if is_new:
            run = Run(directory, planner.create_configuration(data_split, fold), provenance)
        else:
            run = Run.from_directory(directory)
        if run.provenance.data_digest != provenance.data_digest:
            raise DermprepError(f"{planner.stores} has changed since {directory} was started. Pass another `out=`.")
        network = None if run.is_finished else self._initialize_network(run, is_new)

        with lock_run_directory(self.directory) if is_leader else nullcontext():
            if overwrite and is_leader and not result.runs:
                delete_run_files(self.directory)
            if network is not None:
                run.provenance = provenance  # a resumed run's stores may have moved
                self._fit_network(run, network, data_split)
            result.runs.append(run)
            if is_leader:
                result.scores.append(self._score_run(run, data_split))

    def _initialize_network(self, run: Run, is_new: bool) -> nn.Module:
        configuration = run.configuration
        seed_torch(configuration.seed, self.planner.device)
        has_checkpoint = not is_new and (run.directory / CHECKPOINT_FILENAME).exists()
        if self.planner.init_run and not has_checkpoint:
            return self.planner.init_run.load_network(self.factory)
        weights = None if has_checkpoint else configuration.weights
        return create_network(configuration.recipe, configuration.scaling.channel_names, weights, self.factory)

    def _fit_network(self, run: Run, network: nn.Module, data_split: DataSplit) -> None:
        configuration = run.configuration
        device = self.planner.device
        stream = self.planner.options.stream
        if self.group.is_leader:
            self._start_run(run, data_split)
        self.group.wait_for_all()  # the other ranks must not read a checkpoint that the leader is about to delete
        samples = (
            oversample_small_stores(data_split.train) if configuration.recipe.balances_stores else data_split.train
        )
        loop = TrainingLoop(
            run=run,
            trainer=Trainer(network, configuration.recipe, device, self.group),
            train_source=create_mask_source(samples, configuration, device, stream),
            validation_source=create_mask_source(data_split.independent_validation, configuration, device, stream),
            selects_best_epoch=data_split.can_tune,
            group=self.group,
            on_epoch=self.on_epoch,
            progress=self.progress,
        )
        best_weights = loop.run_epochs()
        if not self.group.is_leader:
            return
        run.save_weights(best_weights)
        run.load_weights(network, best_weights)
        post_processing = self._choose_post_processing(run, network, data_split)
        post_processing = self._inherit_calibration(run, network, data_split, post_processing)
        if configuration.recipe.has_custom_network:
            run.results.probe_logits = run.probe_network(network)
        run.results.post_processing = post_processing
        run.save_records()
        (run.directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)

    def _start_run(self, run: Run, data_split: DataSplit) -> None:
        """Log the plan, and write the files from which `run` can be resumed."""
        recipe = run.configuration.recipe
        logger.info(
            f"{run.directory}: {recipe.network_description}, {len(run.configuration.scaling.channel_names)} input "
            f"channels at {recipe.input_size} px, {recipe.epochs} epochs of {len(data_split.train)} images."
        )
        if not data_split.can_tune:
            logger.warning(
                f"Tuning needs {MIN_VALIDATION_GROUP_COUNT} validation patients or distinct images that are not "
                f"trained on, and this run has {len(data_split.validation_groups)}. It keeps the last epoch and the "
                "default post-processing."
            )
        stores = self.planner.stores.members
        images = RunImages(
            train=identify_images(data_split.train, stores),
            validation=identify_images(data_split.validation, stores),
            inherited=self.planner.inherited_images,
        )
        run.save_records()
        run.save_images(images)
        write_config(self.directory / CONFIG_FILENAME, run)

    def _choose_post_processing(self, run: Run, network: nn.Module, data_split: DataSplit) -> PostProcessing:
        recipe = run.configuration.recipe
        if not recipe.tunes_post_processing:
            return PostProcessing()
        if recipe.class_count > 1:  # the cleanup and the threshold search assume one lesion
            return PostProcessing(flips=True)
        if not data_split.can_tune:
            return get_default_post_processing(recipe.tta_by_default)
        groups = data_split.validation_groups
        tuning_set = TuningSet.from_network(run.configuration, network, self.planner.device, groups)
        post_processing = tune_post_processing(tuning_set, recipe.tta_by_default)
        if not recipe.trains_on_crops:
            return post_processing
        return tune_second_pass(run, network, self.planner.device, groups, post_processing)

    def _inherit_calibration(
        self, run: Run, network: nn.Module, data_split: DataSplit, uncalibrated: PostProcessing
    ) -> PostProcessing:
        """Keep the style and threshold of a calibrated `init` run, unless they fit the new masks worse.

        They do once the network has learned the mask style that they compensated for. The training masks show that too,
        so they are included where validation is small.
        """
        init_run = self.planner.init_run
        if not init_run or not (calibration_images := init_run.read_images().calibrated):
            return uncalibrated
        style = init_run.post_processing.style
        threshold = init_run.post_processing.threshold
        calibrated = replace(uncalibrated, style=style, threshold=threshold)
        groups = data_split.validation_groups
        if not data_split.can_tune:
            groups = self.planner.stores.partition_into_groups([*data_split.train, *data_split.validation])
        tuning_set = TuningSet.from_network(run.configuration, network, self.planner.device, groups)
        description = f"The calibration of {init_run.directory} (style {style:g}, threshold {threshold:g})"
        if tuning_set.keep_unless_worse(calibrated, uncalibrated) != calibrated:
            logger.warning(
                f"{description} is not kept: after fine-tuning it lowers the Jaccard index on "
                f"{self.planner.stores}. To fit a new one, run `dermprep calibrate {run.directory}`."
            )
            return uncalibrated
        logger.info(f"{description} is kept.")
        run.save_images(replace(run.read_images(), calibrated=calibration_images))  # marks this run as calibrated too
        return calibrated

    def _score_run(self, run: Run, data_split: DataSplit) -> Summary:
        """Score `run` on its held-out fold, or else on validation, and write its report."""
        is_fold = run.configuration.fold is not None
        # Patients that were trained on are scored only on request, or if validation has no others.
        keep_patients = self.planner.stores.keep_patients or not (is_fold or data_split.validation_groups)
        scoring = ScoringOptions(device=self.planner.device, keep_patients=keep_patients, network=self.factory)
        split = "held-out" if is_fold else "validation"
        evaluation = score_samples([run], data_split.held_out or data_split.validation, split, scoring)
        save_in_run(evaluation, metadata=False)
        return evaluation.summary
