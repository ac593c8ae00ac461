"""The options of `train`: merging them with a TOML file, and resolving them to a run directory and configuration."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
import torch
from msgspec import Struct
from msgspec.structs import replace

from dermprep import __version__
from dermprep.model.data.samples import compute_samples_digest
from dermprep.model.data.scaling import Scaling
from dermprep.model.data.stores import DEFAULT_STORE, StoreCollection, require_same_channels, require_same_classes
from dermprep.model.devices import describe_device, get_hardware_type
from dermprep.model.networks.registry import get_rgb_mean_and_std
from dermprep.model.recipes import (
    DEFAULT_RECIPE,
    NETWORK_OPTIONS,
    RECIPE_OPTIONS,
    RECIPES,
    UNET,
    Recipe,
    adapt_to_classes,
    get_recipe,
    override_recipe,
    resolve_recipe,
)
from dermprep.model.runs.layout import is_run, resolve_run_location
from dermprep.model.runs.records import Configuration, Fold, Provenance, StoreRecord
from dermprep.model.runs.run import Run, open_first_run, open_runs
from dermprep.model.training.splits import DataSplit, create_data_split
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, find_free_path, resolve_location, write_atomically
from dermprep.pipeline.outputs.registry import CLASS_MASKS, MASK, parse_channels
from dermprep.pipeline.progress import logger
from dermprep.pipeline.store.reader import Store


class TrainOptions(Struct, frozen=True, kw_only=True):
    """The keys of a config file, which `train` documents. None defers to the recipe, or to the resumed run."""

    store: str | tuple[str, ...] = DEFAULT_STORE
    out: str | None = None
    device: str | None = None
    resume: bool = False
    overwrite: bool = False
    stream: bool = False

    # These determine the trained weights, so a run records them.
    recipe: str | None = None
    channels: str | tuple[str, ...] | None = None
    network: str | None = None
    encoder: str | None = None
    width: int | None = None
    weights: str | None = None
    init: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    input_size: int | None = None
    seed: int | None = None
    folds: int | None = None
    keep_patients: bool | None = None

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RECIPE_OPTIONS if getattr(self, name) is not None}


def merge_options(arguments: Mapping[str, Any], config: StrPath | None = None) -> TrainOptions:
    """Validate the `arguments` that are not None, applied over the options in the TOML file `config`."""
    fields = _read_config(config) if config else {}
    fields |= {name: _convert_paths(value) for name, value in arguments.items() if value is not None}
    if isinstance(init := arguments.get("init"), os.PathLike):  # a path object never names the packaged model
        fields["init"] = resolve_location(init)
    options = _convert_options(fields, "the options")
    if options.resume and options.overwrite:
        raise DermprepError("`resume=True` and `overwrite=True` are mutually exclusive.")
    if options.folds is not None and options.folds < 2:
        raise DermprepError(f"`folds={options.folds}` must be 2 or more.")
    return replace(
        options,
        channels=None if options.channels is None else parse_channels(options.channels),
        init=options.init and resolve_run_location(options.init),
        weights=options.weights and resolve_location(options.weights),
    )


def write_config(path: Path, run: Run) -> None:
    """Write the TOML file with which `train` repeats `run`."""
    options = {"store": [store.path for store in run.provenance.stores], **_get_recorded_options(run)}
    table = {name.replace("_", "-"): value for name, value in options.items() if value is not None}
    write_atomically(path, tomli_w.dumps(table).encode())


def restore_options(options: TrainOptions, run: Run) -> TrainOptions:
    """Return `options` with the values that `run` recorded. Any that is set must equal the recorded one."""
    recorded = _get_recorded_options(run)
    if changed_names := _find_changed_options(options, run):
        changes = "; ".join(describe_change(name, recorded[name], getattr(options, name)) for name in changed_names)
        raise DermprepError(f"{run.directory} cannot resume with other settings: {changes}. Or pass another `out=`.")
    init, init_digest = run.configuration.init, run.configuration.init_digest
    if init_digest and open_runs(init)[0].get_weights_digest() != init_digest:
        raise DermprepError(
            f"{run.directory} cannot resume, because `init={init!r}` has other weights than when it started, with "
            f"dermprep {run.provenance.versions['dermprep']}. Restore those weights, or pass another `out=`."
        )
    return replace(options, **recorded)


def describe_change(name: str, recorded: Any, requested: Any) -> str:
    """Describe a change of the option `name`, for an error message."""

    def format_value(value: Any) -> str:
        if value in (None, ""):
            return "unset"
        return ",".join(value) if isinstance(value, tuple) else str(value)

    return f"`{name}=` was {format_value(recorded)}, and is now {format_value(requested)}"


def record_provenance(stores: Sequence[Store], data_digest: str, device: torch.device) -> Provenance:
    """Return the provenance of a run that trains on `stores` in this process."""
    return Provenance(
        stores=[StoreRecord(str(store), store.parameters.dataset) for store in stores],
        data_digest=data_digest,
        device=describe_device(device),
        versions={"dermprep": __version__, **{name: version(name) for name in ("torch", "timm", "numpy")}},
    )


def choose_run_directory(stores: StoreCollection, options: TrainOptions) -> Path:
    """Return the run to resume, or else the first unused path of runs/<store>-<recipe>, ...-2 and so on."""
    store_paths = [str(store) for store in stores.members]
    if options.resume and (directory := _find_run_to_resume(store_paths, options)):
        return directory
    return find_free_path(f"runs/{_join_stems(store_paths)}-{options.recipe or DEFAULT_RECIPE}")


class RunPlanner:
    """Resolves `options` to the data split, configuration and provenance of each run.

    `resumed_recipe` is that of a run that has started. The attribute `init_run` is the run that `options.init` names.
    """

    def __init__(
        self, options: TrainOptions, stores: StoreCollection, device: torch.device, resumed_recipe: Recipe | None = None
    ) -> None:
        self.options = options
        self.stores = stores
        self.device = device
        self.init_run = self._open_init_run(options.init) if options.init else None
        self.inherited_images = self.init_run.read_images().training_set if self.init_run else []
        channels = self.init_run.configuration.channels if self.init_run else options.channels
        self.channels = stores.resolve_channels(channels)
        self.recipe = resumed_recipe or adapt_to_classes(self._create_recipe(), stores.mask_classes)
        needs_weights = self.init_run.results.omitted_encoder if self.init_run else self.recipe.encoder
        if options.weights and not needs_weights:
            raise DermprepError(
                f"`weights={options.weights!r}` applies to a new pretrained encoder, or to that of a shared run. To "
                "fine-tune another run, pass only `init=`."
            )

    def split_data(self, fold: Fold | None) -> DataSplit:
        """Return the samples of the run that holds out `fold`."""
        return create_data_split(self.stores, self.channels, fold, self.inherited_images)

    def finalize_recipe(self, data_split: DataSplit) -> Recipe:
        """Fill in the recipe's input size and epochs. The first call decides them for all folds."""
        store_size = self.stores.first.parameters.size
        self.recipe = resolve_recipe(self.recipe, get_hardware_type(self.device), store_size, len(data_split.train))
        return self.recipe

    def create_configuration(self, data_split: DataSplit, fold: Fold | None) -> Configuration:
        """Return the configuration of a new run. Its scaling is the `init` run's, or is fitted to `data_split`."""
        recipe = self.finalize_recipe(data_split)
        if self.init_run:
            scaling = self.init_run.configuration.scaling
        else:
            scaling = Scaling.from_samples(data_split.train, self.channels, get_rgb_mean_and_std(recipe))
        return Configuration(
            recipe=recipe,
            channels=self.channels,
            seed=self.options.seed or 0,
            fold=fold,
            init=self.options.init or "",
            init_digest=self.init_run.get_weights_digest() if self.init_run else "",
            weights=self.options.weights or "",
            keep_patients=self.stores.keep_patients,
            parameters=self.stores.first.parameters,
            outputs=self.stores.first.manifest.specs,
            scaling=scaling,
        )

    def create_provenance(self, data_split: DataSplit) -> Provenance:
        """Return the provenance of a run that trains on `data_split` in this process."""
        has_class_masks = all(CLASS_MASKS in store.outputs for store in self.stores.members)
        output_names = [*self.channels, CLASS_MASKS if has_class_masks else MASK]
        train_digest = compute_samples_digest(data_split.train, output_names)
        validation_digest = compute_samples_digest(data_split.validation, output_names)
        return record_provenance(self.stores.members, f"{train_digest}-{validation_digest}", self.device)

    def _open_init_run(self, path: str) -> Run:
        run, *other_folds = open_runs(path)
        if self.options.weights and run.results.omitted_encoder:
            run.encoder_path = self.options.weights
        if other_folds:
            raise DermprepError(f"`init=` takes one run. Pass one of the folds in {path}.")
        recorded = _get_recorded_options(run)
        for name in ("recipe", "channels", *NETWORK_OPTIONS):
            if getattr(self.options, name) not in (None, recorded[name]):
                raise DermprepError(f"`init={path!r}` keeps that run's recipe, network and channels. Omit `{name}=`.")
        # Every image is resized to the network's input size, so the store's size may differ.
        configuration = run.configuration
        require_same_channels(configuration.channels, configuration.preprocessing, path, self.stores.first, ["size"])
        require_same_classes(configuration.parameters.target_classes, path, self.stores.first)
        return run

    def _create_recipe(self) -> Recipe:
        if self.init_run is None:
            return override_recipe(get_recipe(self.options.recipe or DEFAULT_RECIPE), self.options.recipe_overrides)
        recipe = self.init_run.configuration.recipe
        defaults = get_recipe(recipe.name)
        learning_rate = defaults.learning_rate * defaults.fine_tuning_lr_multiplier
        recipe = replace(recipe, epochs=defaults.epochs, learning_rate=learning_rate, reduced_size_fraction=0.0)
        return override_recipe(recipe, self.options.recipe_overrides)


def _read_config(path: StrPath) -> dict[str, Any]:
    source = f"`config={os.fspath(path)!r}`"
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DermprepError(f"{source} is not TOML in UTF-8: {error}") from error
    fields = {name.replace("-", "_"): value for name, value in table.items()}
    if len(fields) < len(table):
        raise DermprepError(f"{source} sets one option twice, with - and with _. Keep one.")
    _convert_options(fields, source)
    return fields


def _convert_options(fields: Mapping[str, Any], source: str) -> TrainOptions:
    """`source` names the origin of `fields` in error messages."""
    valid_names = TrainOptions.__struct_fields__
    if unknown := [name for name in fields if name not in valid_names]:
        raise DermprepError(f"Unknown option {unknown[0]!r} in {source}. Choose from {', '.join(valid_names)}.")
    try:
        return msgspec.convert(fields, TrainOptions)
    except msgspec.ValidationError as error:
        raise DermprepError(f"Invalid value in {source}: {error}") from error


def _convert_paths(value: Any) -> Any:
    """Replace each path object in `value`, which may be a sequence, by a string."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_convert_paths(item) for item in value]
    return value


def _get_recorded_options(run: Run) -> dict[str, Any]:
    """Return the options that determine the weights of `run`, with None for those that it does not use."""
    configuration = run.configuration
    recipe = configuration.recipe
    return {
        "recipe": recipe.name,
        "channels": configuration.channels,
        "network": recipe.network if recipe.has_custom_network else None,
        "encoder": recipe.encoder or None,
        "width": recipe.width if recipe.network == UNET else None,
        "weights": configuration.weights or None,
        "init": configuration.init or None,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "learning_rate": recipe.learning_rate,
        "input_size": recipe.input_size,
        "seed": configuration.seed,
        "folds": configuration.fold[1] if configuration.fold else None,
        "keep_patients": configuration.keep_patients,
    }


def _find_changed_options(options: TrainOptions, run: Run) -> list[str]:
    """Return the names of the `options` that are set, and differ from those that `run` recorded."""
    return [name for name, value in _get_recorded_options(run).items() if getattr(options, name) not in (None, value)]


def _find_run_to_resume(store_paths: list[str], options: TrainOptions) -> Path | None:
    """Return the latest interrupted run in runs/ that has these stores and `options`.

    Without one, return a run with a default name: repeating a command must not train again, and one with other
    settings is refused by `restore_options`.
    """
    name = _join_stems(store_paths)  # the stores may have moved
    recipes = re.escape(options.recipe) if options.recipe else "|".join(RECIPES)
    default_name = re.compile(rf"{re.escape(name)}-({recipes})(-\d+)?")
    priorities = {}
    for directory in filter(is_run, Path("runs").glob("*")):
        try:
            run = open_first_run(directory)
        except DermprepError as error:
            logger.warning(f"`resume=True` skips a run: {error}")
            continue
        recorded_paths = [store.path for store in run.provenance.stores]
        if _join_stems(recorded_paths) != name:
            continue
        is_compatible = not _find_changed_options(options, run)
        is_interrupted = not _is_complete(directory)
        if (is_compatible and is_interrupted) or default_name.fullmatch(directory.name):
            modified_at = max(path.stat().st_mtime_ns for path in [directory, *directory.glob("fold-*")])
            priorities[directory] = (is_compatible, is_interrupted, recorded_paths == store_paths, modified_at)
    return max(priorities, key=priorities.__getitem__, default=None)


def _join_stems(paths: list[str]) -> str:
    return "+".join(Path(path).stem for path in paths)


def _is_complete(directory: Path) -> bool:
    """Return whether the run in `directory`, or each of its folds, has finished training."""
    try:
        open_runs(directory)
    except DermprepError:
        return False
    return True
