"""`evaluate`: score runs or a mask directory against a store's ground truth."""

import os
from collections.abc import Iterable, Sequence

from dermprep.model.data.samples import categorize_subgroups
from dermprep.model.evaluation.mask_directory import score_mask_directory
from dermprep.model.evaluation.report import encode_table, save_in_run
from dermprep.model.evaluation.results import Evaluation, compute_subgroup_means
from dermprep.model.evaluation.run_scoring import ScoringOptions, score_split
from dermprep.model.inference.loading import CPU_COMPATIBLE_DEVICES, list_paths
from dermprep.model.inference.segmenter import DEFAULT_OUTLINE
from dermprep.model.networks import NetworkLike
from dermprep.model.runs.layout import is_run, resolve_run_path
from dermprep.model.statistics import get_group_ids
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath
from dermprep.pipeline.outputs.custom import ChannelLike
from dermprep.pipeline.outputs.step_registry import StepsLike
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.provenance.outputs import check_output_file, write_output
from dermprep.pipeline.store.reader import Store, open_store

DEFAULT_SPLIT = "test"


def evaluate(
    runs: StrPath | Sequence[StrPath],
    store: StrPath,
    split: str = DEFAULT_SPLIT,
    *,
    by: str | Sequence[str] = (),
    out: StrPath | None = None,
    overwrite: bool = False,
    native: bool | None = None,
    outline: str = DEFAULT_OUTLINE,
    second_pass: bool | None = None,
    lesion: str | None = None,
    keep_patients: bool = False,
    source: StrPath | None = None,
    channels: Iterable[ChannelLike] = (),
    preprocess: StepsLike | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
    device: str | None = None,
    progress: Progress = SILENT,
) -> Evaluation:
    """Score a run, an ensemble or a mask directory against the ground truth of a store.

    Images that the model was trained, validated or calibrated on are excluded, and so are other images of its training
    patients. Without `out`, the table is saved in the first run's directory, and the run's report is updated.
    A shared run, such as the packaged model, is never modified.

    Parameters
    ----------
    runs : path or sequence of paths
        A run directory, ``"pretrained"``, or a directory or zip archive of any tool's masks. Several runs, or a
        directory of folds, form an ensemble.
    store : path
        The store's path or fsspec URL.
    split : {"train", "validation", "test", "all"}
        The split to score.
    by : str or sequence of str
        Columns of the store's table. Metrics are also reported for each of their values.
    out : path, optional
        A CSV file for the metrics of each image. The run directory is then not modified.
    overwrite : bool
        Replace `out` even if `evaluate` did not write it.
    native : bool, optional
        Whether to score at each image's native size, as opposed to the store's size. By default true, except for a
        run of the recipe ``paper``.
    outline : {"tight", "typical", "loose"}
        The mask style of a run.
    second_pass : bool, optional
        Whether to segment a small lesion again, on a crop of the original image. By default, the run's setting.
    lesion : str, optional
        Which pixels of a mask directory are lesion: ``bright`` (the default), ``dark``, or a list of values or colors.
    keep_patients : bool
        Also score images whose patient or lesion id occurs in the training set.
    source : path, optional
        The store's source, if it has moved. It is read for a second pass, or if a run's preprocessing differs.
    channels, preprocess : optional
        The run's custom channels and steps, as `predict` takes them. They are needed only in that case.
    weights : path, optional
        The encoder's safetensors file, for the packaged model or a shared run. By default it is downloaded once.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.
    device : str, optional
        ``cpu``, ``cuda``, ``cuda:N`` or ``mps``. By default, the fastest available.
    progress : Progress
        Receives progress updates.

    Returns
    -------
    Evaluation
        Its `table` has the metrics of each image, and its `summary` their means and 95% intervals.

    Examples
    --------
    >>> evaluation = evaluate("runs/isic-default", "cache/isic.zarr")
    >>> evaluation.summary["split"], 0 <= evaluation.summary["jaccard"] <= 1
    ('test', True)
    """
    options = ScoringOptions(
        native=native,
        outline=outline,
        second_pass=second_pass,
        lesion=lesion,
        keep_patients=keep_patients,
        source=source,
        channels=tuple(channels),
        preprocess=preprocess,
        weights=weights,
        network=network,
        device=device,
        progress=progress,
    )
    paths = list_paths(runs)
    check_paths_exist(paths)
    opened_store = open_store(store)
    column_names = [by] if isinstance(by, str) else list(by)
    for name in column_names:  # reject an invalid column before inference
        categorize_subgroups(opened_store, opened_store.select(split, masked=True), name)
    if out:
        check_output_file(out, "evaluate", overwrite)
    elif overwrite:
        raise DermprepError("`overwrite=True` has no effect without `out=`.")
    check_options_apply(options, paths)
    evaluation = score_paths(paths, opened_store, split, options)
    for name in column_names:
        subgroups, order = categorize_subgroups(opened_store, [sample.row for sample in evaluation.samples], name)
        group_ids = get_group_ids(evaluation.samples)
        evaluation.summary["by"][name] = compute_subgroup_means(evaluation.table, group_ids, subgroups, order)
    if out:
        write_output(
            out,
            encode_table(evaluation),
            "evaluate",
            overwrite=overwrite,
            model_id=evaluation.model_id,
            input_digest=evaluation.input_digest,
        )
        evaluation.summary["table"] = str(out)
    elif evaluation.runs and evaluation.runs[0].provenance.is_shared:  # the report has ids, paths and thumbnails
        logger.info("%s is a shared run, so no table is saved. Pass `out=` to save one.", evaluation.runs[0].name)
    elif evaluation.runs and os.access(evaluation.runs[0].directory, os.W_OK):
        save_in_run(evaluation)
    elif evaluation.runs:
        logger.warning("%s is read-only, so no table is saved. Pass `out=` to save one.", evaluation.runs[0].directory)
    return evaluation


def score_paths(paths: Sequence[StrPath], store: Store, split: str, options: ScoringOptions) -> Evaluation:
    """Score the runs or the mask directory in `paths` on `split`. Writes no files."""
    first_path = resolve_run_path(paths[0])
    if first_path.suffix.lower() == ".onnx":
        raise DermprepError(f"{first_path} cannot be scored. Score its run, or the masks that it predicts.")
    if len(paths) == 1 and not is_run(first_path):
        return score_mask_directory(first_path, store, split, options)
    from dermprep.model.runs.run import open_runs

    return score_split(open_runs(paths, options.weights, require_weights_used=False), store, split, options)


def check_paths_exist(paths: Sequence[StrPath]) -> None:
    """Raise if any of the runs and mask directories in `paths` does not exist."""
    for path in paths:
        if not resolve_run_path(path).exists():
            raise DermprepError(f"{path} is not a run or a mask directory: it does not exist.")


def check_options_apply(options: ScoringOptions, paths: Sequence[StrPath]) -> None:
    """Raise if one of `options` applies to none of the runs and mask directories in `paths`."""
    run_paths = [path for path in paths if is_run(resolve_run_path(path))]
    is_set_by_keyword = {
        f"`outline={options.outline!r}`": options.outline != DEFAULT_OUTLINE,
        f"`second_pass={options.second_pass}`": options.second_pass is not None,
        "`source=`": options.source is not None,
        "`channels=`": bool(options.channels),
        "`preprocess=`": options.preprocess is not None,
        "`weights=`": options.weights is not None,
        "`network=`": options.network is not None,
        f"`device={options.device!r}`": options.device not in CPU_COMPATIBLE_DEVICES,
    }
    if not run_paths and (keywords := [keyword for keyword, is_set in is_set_by_keyword.items() if is_set]):
        raise DermprepError(f"{keywords[0]} applies only to a run, and {paths[0]} is not a run.")
    if options.lesion is not None and len(run_paths) == len(paths):
        raise DermprepError(f"`lesion={options.lesion!r}` applies only to a mask directory, and {paths[0]} is a run.")
    if options.network is not None or options.weights:
        from dermprep.model.inference.torch_backend import require_network_used
        from dermprep.model.runs.run import open_runs

        require_network_used(open_runs(run_paths, options.weights), options.network)
