"""Reading and writing a run directory. Records are JSON and weights are safetensors, so loading executes no code."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import msgspec
import torch
from torch import Tensor, nn

from dermprep.model.networks.encoder_file import ENCODER_KEY_PREFIX, EncoderFile
from dermprep.model.networks.encoder_spec import download_weights, get_weights_url
from dermprep.model.networks.registry import NetworkFactory, compute_probe_logits, create_network
from dermprep.model.networks.weights import load_tensors, read_stored_digest, save_tensors
from dermprep.model.runs.layout import (
    ENCODER_FILENAME,
    IMAGES_FILENAME,
    RECORDS_FILENAME,
    WEIGHTS_FILENAME,
    get_fold_directory,
    get_run_name,
    resolve_run_path,
)
from dermprep.model.runs.postprocessing import PostProcessing
from dermprep.model.runs.records import (
    RUN_FORMAT,
    Configuration,
    Provenance,
    RunImages,
    TrainingResults,
    migrate_format_1,
)
from dermprep.pipeline.errors import DermprepError, check_format_version
from dermprep.pipeline.filesystem import StrPath, resolve_location, write_atomically
from dermprep.pipeline.hashing import compute_digest

PROBE_TOLERANCE = 1e-2  # relative and absolute, on logits


@dataclass
class Run:
    """One trained network, or one in training, with its records."""

    task: ClassVar[str] = "segmentation"
    results_type: ClassVar[type[TrainingResults]] = TrainingResults

    directory: Path
    configuration: Configuration
    provenance: Provenance
    results: TrainingResults = field(default_factory=TrainingResults)
    encoder_path: str = ""  # the caller's file for `results.omitted_encoder`

    @classmethod
    def from_directory(cls, path: StrPath) -> Run:
        """Read the records of the run in `path`, in any format up to `RUN_FORMAT`."""
        records_path = Path(path, RECORDS_FILENAME)
        if not records_path.is_file():
            raise DermprepError(f"{path} is not a run: it has no {RECORDS_FILENAME}. Pass a directory from `train`.")
        with _report_decode_errors(records_path):
            fields = msgspec.json.decode(records_path.read_bytes(), type=dict)
            check_format_version(path, fields["format_version"], RUN_FORMAT)
            if (task := fields.get("task", Run.task)) != cls.task:
                raise DermprepError(f"{path} is a {task} run. Pass a {cls.task} run.")
            if fields["format_version"] == 1:
                fields = migrate_format_1(fields)
            return cls(
                Path(path),
                configuration=msgspec.convert(fields, Configuration),
                provenance=msgspec.convert(fields, Provenance),
                results=msgspec.convert(fields, cls.results_type),
            )

    @property
    def name(self) -> str:
        """The directory as a user names it, which for the packaged model is not a path."""
        return get_run_name(self.directory)

    @property
    def is_finished(self) -> bool:
        return self.results.post_processing is not None

    @property
    def post_processing(self) -> PostProcessing:
        return self.results.post_processing or PostProcessing()

    def save_records(self) -> None:
        """Write ``run.json``."""
        fields = {"format_version": RUN_FORMAT, "task": self.task}
        for record in (self.configuration, self.provenance, self.results):
            fields |= msgspec.to_builtins(record)
        write_atomically(self.directory / RECORDS_FILENAME, msgspec.json.format(msgspec.json.encode(fields)), sync=True)

    def read_images(self) -> RunImages:
        """Read ``images.json``."""
        path = self.directory / IMAGES_FILENAME
        with _report_decode_errors(path):
            return msgspec.json.decode(path.read_bytes(), type=RunImages)

    def save_images(self, images: RunImages) -> None:
        """Write ``images.json``."""
        write_atomically(self.directory / IMAGES_FILENAME, msgspec.json.encode(images), sync=True)

    def save_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Write the weights file, and set `results.weights_digest`."""
        self.results.weights_digest = save_tensors(self.directory / WEIGHTS_FILENAME, weights)

    def get_weights_digest(self) -> str:
        """Return the recorded digest of the weights, or else a digest of their file."""
        return self.results.weights_digest or compute_digest((self.directory / WEIGHTS_FILENAME).read_bytes())

    def load_network(self, factory: NetworkFactory | None = None) -> nn.Module:
        """Return the trained network, on the CPU. A custom network needs its `factory`."""
        path = self.directory / WEIGHTS_FILENAME
        weights = load_tensors(path)
        if self.results.weights_digest not in ("", read_stored_digest(path)):
            raise DermprepError(f"{path} is not the file that this run wrote. Restore it, or train again.")
        with torch.random.fork_rng([]):  # initialization would advance the caller's generator
            network = create_network(
                self.configuration.recipe, self.configuration.scaling.channel_names, factory=factory
            )
        self.load_weights(network, weights | self._read_omitted_tensors(network))
        if self.results.probe_logits:
            actual = torch.tensor(self.probe_network(network))
            expected = torch.tensor(self.results.probe_logits)
            if not torch.allclose(actual, expected, rtol=PROBE_TOLERANCE, atol=PROBE_TOLERANCE):
                raise self._create_mismatch_error("it accepts the weights, but computes something else with them")
        return network

    def find_encoder_path(self) -> str:
        """Return the encoder's weights file: `encoder_path`, the one in the run directory, or else the model hub's."""
        local_path = self.directory / ENCODER_FILENAME
        if self.encoder_path or local_path.is_file():
            return self.encoder_path or str(local_path)
        try:
            return download_weights(self.configuration.recipe.encoder)
        except DermprepError as error:
            raise DermprepError(f"{self.name} does not include the weights of its encoder. {error}") from error

    def matches_encoder_file(self, file: EncoderFile) -> bool:
        """Return whether the run omits encoder tensors, and `file` has them."""
        omitted = self.results.omitted_encoder
        return omitted is not None and file.compute_digest(omitted.keys) == omitted.digest

    def _read_omitted_tensors(self, network: nn.Module) -> dict[str, Tensor]:
        if not (omitted := self.results.omitted_encoder):
            return {}
        path = self.find_encoder_path()
        file = EncoderFile(path)
        if not self.matches_encoder_file(file):
            raise _create_encoder_error(self, path)
        model = network.get_submodule(ENCODER_KEY_PREFIX[:-1])
        tensors = file.convert_for_model(self.configuration.recipe.encoder, model)
        return {ENCODER_KEY_PREFIX + key: tensors[key] for key in omitted.keys}

    def load_weights(self, network: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Load the state dict `weights` into `network`. Raises if their keys or shapes differ."""
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise self._create_mismatch_error(" ".join(str(error).split())[:200]) from error

    def probe_network(self, network: nn.Module) -> list[float]:
        """Return the logits of `network` for a fixed input of this run's shape."""
        in_channels = len(self.configuration.scaling.channel_names)
        return compute_probe_logits(network, in_channels, self.configuration.recipe.input_size)

    def _create_mismatch_error(self, cause: str) -> DermprepError:
        expected = self.configuration.recipe.network_description
        return DermprepError(f"This is not the network of {self.name} ({cause}). Use {expected} as it was in training.")


def open_first_run(directory: Path) -> Run:
    """Open the run in `directory`, or its first fold. It may be unfinished."""
    first_fold = get_fold_directory(directory, 1)
    return Run.from_directory(first_fold if (first_fold / RECORDS_FILENAME).exists() else directory)


def open_runs(
    paths: StrPath | Sequence[StrPath], weights: StrPath | None = None, *, require_weights_used: bool = True
) -> list[Run]:
    """Open the finished runs in `paths`, which may name the packaged model. A directory of folds gives each fold.

    The encoder's file `weights` is for those runs whose omitted tensors it has. By default there must be such a run.
    """
    runs = []
    for directory in map(resolve_run_path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        first = open_first_run(directory)
        runs.append(first)
        if first.directory != directory and first.configuration.fold:
            _, fold_count = first.configuration.fold
            runs += [Run.from_directory(get_fold_directory(directory, number)) for number in range(2, fold_count + 1)]
    for run in runs:
        if not run.is_finished:
            raise DermprepError(f"{run.directory} has not finished training. Continue it with `train --resume`.")
    incomplete_runs = [run for run in runs if run.results.omitted_encoder]
    if weights and incomplete_runs:
        path = resolve_location(weights)
        file = EncoderFile(path)
        for run in incomplete_runs:
            run.encoder_path = path if run.matches_encoder_file(file) else ""
    if weights and require_weights_used and not any(run.encoder_path for run in runs):
        if incomplete_runs:
            raise _create_encoder_error(incomplete_runs[0], os.fspath(weights))
        raise DermprepError(f"`weights={os.fspath(weights)!r}` has no effect: {runs[0].name} includes all its weights.")
    return runs


def copy_runs(path: StrPath, weights: StrPath | None, destination: Path) -> None:
    """Copy the files with which the run or folds in `path` predict offline. The report is omitted: it has images."""
    source = resolve_run_path(path)
    for run in open_runs(source, weights, require_weights_used=False):
        files = {name: run.directory / name for name in (WEIGHTS_FILENAME, IMAGES_FILENAME, RECORDS_FILENAME)}
        if run.results.omitted_encoder:
            files[ENCODER_FILENAME] = Path(run.find_encoder_path())
        for name, file in files.items():
            if file.exists():  # a run can predict without its images.json
                write_atomically(destination / run.directory.relative_to(source) / name, file.read_bytes(), sync=True)


def _create_encoder_error(run: Run, path: str) -> DermprepError:
    encoder = run.configuration.recipe.encoder
    url = get_weights_url(encoder)
    return DermprepError(
        f"{path} does not hold the weights of {encoder} that {run.name} was trained with: their digest differs. "
        f"Pass the right file as `weights=`. Get it from {f'{url} or ' if url else ''}the run's author."
    )


@contextmanager
def _report_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise DermprepError(f"{path} is damaged ({error}). Restore it, or train again.") from error
