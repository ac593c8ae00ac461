"""`load`: create a `Segmenter` from runs or an ONNX file. torch is imported only for runs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dermprep.model.inference.onnx_backend import OnnxBackend, is_exported, load_onnx_file
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE, Backend, Segmenter, SegmenterSpec
from dermprep.model.networks import NetworkLike
from dermprep.model.runs.layout import PACKAGED_RUN_LOCATION, resolve_run_path
from dermprep.pipeline.errors import DermprepError, format_truncated_list
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.step_registry import StepsLike, resolve_steps
from dermprep.pipeline.progress import logger
from dermprep.pipeline.resources import get_thread_count

if TYPE_CHECKING:
    from dermprep.model.runs.run import Run

CPU_COMPATIBLE_DEVICES = (None, "auto", "cpu")  # the values of `device` that are valid where no torch network runs


def load(
    path: StrPath | Sequence[StrPath] | None = None,
    *,
    outline: str = DEFAULT_OUTLINE,
    flips: bool | None = None,
    second_pass: bool | None = None,
    channels: Iterable[ChannelLike] = (),
    preprocess: StepsLike | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    device: str | None = None,
    threads: int | None = None,
) -> Segmenter:
    """Load the packaged model, a run, an ensemble of runs, or an ONNX file from `export`.

    Parameters
    ----------
    path : path or sequence of paths, optional
        A run directory, or an ONNX file, which runs on the CPU without importing torch. Several run directories, or a
        directory of folds, form an ensemble. The default is the packaged model, which ``"pretrained"`` also names.
    outline : {"tight", "typical", "loose"}
        The mask style.
    flips : bool, optional
        Whether to use test-time augmentation. By default, each run's setting from validation.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    channels : iterable of callable or str
        The custom channels that the run was trained on, as `build` takes them.
    preprocess : callable, str or sequence of them, optional
        The custom preprocessing steps that the run records, as `build` takes them. Built-in ones need not be given.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    threads : int, optional
        The number of threads for each call of an ONNX file. By default, one for each core.

    Returns
    -------
    Segmenter
        Its `predict` method segments an (H, W, 3) image.

    Examples
    --------
    >>> import numpy as np
    >>> segmenter = load("runs/isic-default", device="cpu")
    >>> segmenter.predict(np.full((300, 400, 3), 180, np.uint8)).mask.shape
    (300, 400)
    """
    paths = list_paths(PACKAGED_RUN_LOCATION if path is None else path)
    if not paths:
        raise DermprepError("The list of runs is empty. Pass at least one run.")
    runs: list[Run] = []
    if any(is_exported(resolve_run_path(path)) for path in paths):
        if weights:
            raise DermprepError(f"`weights={os.fspath(weights)!r}` has no effect: an ONNX file has all its weights.")
        spec, backend = _load_onnx_backend(paths, flips, network, device, get_thread_count(threads))
    else:
        runs, spec, backend = _load_torch_backend(paths, flips, weights, network, device)
    segmenter = Segmenter(
        spec.select_outline(outline).select_second_pass(second_pass), backend, channels, runs, preprocess
    )
    check_preprocessing(segmenter, paths[0])
    return segmenter


def list_paths(paths: StrPath | Sequence[StrPath]) -> list[StrPath]:
    """Return one path, or a sequence of paths, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def select_encoder_weights(path: StrPath, weights: StrPath | None) -> str | None:
    """Return the absolute path of `weights` if that file has the tensors which the model at `path` omits."""
    if not weights or is_exported(resolve_run_path(path)):
        return None
    from dermprep.model.runs.run import open_runs

    return max(run.encoder_path for run in open_runs(path, weights, require_weights_used=False)) or None


@contextmanager
def limit_torch_threads(segmenter: Segmenter, caller_count: int, uses_encoder: bool = False) -> Iterator[None]:
    """Divide torch's intra-op threads among `caller_count` threads that call `segmenter` concurrently.

    For an ONNX file this does nothing, unless `uses_encoder` says that the callers also run a torch encoder.
    """
    if isinstance(segmenter.backend, OnnxBackend) and not uses_encoder:
        yield
        return
    from dermprep.model.devices import divide_cpu_threads

    with divide_cpu_threads(caller_count):
        yield


def _load_onnx_backend(
    paths: Sequence[StrPath], flips: bool | None, network: NetworkLike, device: str | None, thread_count: int
) -> tuple[SegmenterSpec, Backend]:
    if len(paths) > 1:
        raise DermprepError("An ONNX file cannot be part of an ensemble. Pass all the runs to `dermprep export`.")
    if network is not None or device not in CPU_COMPATIBLE_DEVICES:
        raise DermprepError(f"{paths[0]} contains its network, and runs on the CPU. Omit `network=` and `device=`.")
    spec, backend = load_onnx_file(Path(paths[0]), thread_count)
    if any(flips not in (None, averages_flips) for _, averages_flips in spec.members):
        raise DermprepError(f"Test-time augmentation is fixed in {paths[0]}. Export it again with `flips={flips}`.")
    return spec, backend


def _load_torch_backend(
    paths: Sequence[StrPath], flips: bool | None, weights: StrPath | None, network: NetworkLike, device: str | None
) -> tuple[list[Run], SegmenterSpec, Backend]:
    from dermprep.model.devices import choose_device
    from dermprep.model.inference.torch_backend import TorchBackend, create_spec, load_members, require_network_used
    from dermprep.model.networks.registry import resolve_network_factory
    from dermprep.model.runs.run import open_runs

    runs = open_runs(paths, weights)
    require_network_used(runs, network)
    spec = create_spec(runs, flips)
    members = load_members(runs, spec, resolve_network_factory(network))
    return runs, spec, TorchBackend(members, choose_device(device))


def check_preprocessing(segmenter: Segmenter, path: StrPath) -> None:
    """Raise unless `segmenter` computes its channels as they were computed for training the model at `path`."""
    preprocessor = segmenter.preprocessor
    steps = segmenter.spec.parameters.preprocess
    resolve_steps(steps, preprocessor.custom_steps)
    if unused_steps := [step.name for step in segmenter.requested_steps if step not in steps]:
        raise DermprepError(f"{path} was trained without the step {unused_steps[0]}. Omit it from `preprocess=`.")
    if missing_names := [name for name in segmenter.channels if name not in preprocessor.outputs]:
        raise DermprepError(
            f"The run needs the channel {format_truncated_list(missing_names)}. Pass it with `channels=`."
        )
    if unused_names := [name for name in preprocessor.custom_outputs if name not in segmenter.channels]:
        logger.warning(
            "%s in `channels=` is not used: %s was trained without it.", format_truncated_list(unused_names), path
        )
    if differences := segmenter.spec.preprocessing.list_differences(preprocessor.preprocessing, segmenter.channels):
        raise DermprepError(
            f"The preprocessing would differ from that of {path}: {'; '.join(differences)}. "
            "Use the run's parameters and channel code, or train again."
        )
